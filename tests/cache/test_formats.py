"""The bytes that `append` writes and the values that `read` finds, against ml_dtypes."""

import math

import ml_dtypes
import numpy as np
import pytest
import torch

import latens
from support.cases import BF16, FP16, KV_FORMATS, MLA_FORMATS, assert_same_bits, fill, gqa, memory_of, mla
from support.decoders import e4m3, held, nvfp4_scale_bytes
from support.encoders import nibbles
from support.indexers import index

E4M3, E2M1 = ml_dtypes.float8_e4m3fn, ml_dtypes.float4_e2m1fn
SHAPES = [
    *(
        mla(f, latent=latent, rope=rope, page=5)
        for f in MLA_FORMATS
        for latent, rope in [(512, 64), (256, 32), (512, 0)]
    ),
    *(gqa(f, 3, 3, dim, v_dim=v_dim, page=5) for f in KV_FORMATS for dim, v_dim in [(128, 128), (80, 48)]),
]


def to_e4m3(x):
    return np.clip(x, -448, 448).astype(E4M3)


def nvfp4_values(blocks, scale_bytes):
    scales = scale_bytes.astype(np.uint8).view(E4M3).astype(np.float32)[..., None]
    codes = np.clip(blocks / np.where(scales == 0, 1, scales), -6, 6).astype(E2M1)
    return codes.astype(np.float32) * scales


def nearest_scale_bytes(blocks):
    amax = np.abs(blocks).max(-1)
    return np.maximum(to_e4m3(amax / np.float32(6)).view(np.uint8), amax > 0).astype(int)


def varied(*size, seed=0):
    """Gaussian rows whose sizes run from below every format's smallest value to past its largest."""
    generator = torch.Generator().manual_seed(seed)
    sizes = torch.logspace(-5, 4, size[0]).view(-1, *[1] * (len(size) - 1))
    return torch.randn(size, generator=generator) * sizes


def store(x, format, device, layout="mla", scale=1.0, **options):
    """Appends x [T, 512] as latents or as keys. Returns the cache and what its bytes mean."""
    x, slots = x.to(device), torch.arange(len(x), device=device)
    if layout == "mla":
        cache = fill(latens.MLACache(1, len(x), format=format, scale=scale, device=device))
        cache.append(x, x[:, :64], slots, **options)
    else:
        cache = fill(latens.KVCache(1, len(x), 4, 128, format=format, k_scale=scale, device=device))
        cache.append(x.view(-1, 4, 128), x.view(-1, 4, 128), slots, **options)
    return cache, held(cache, slots)[0].flatten(1).float().cpu().numpy()


def block_scale_bytes(cache):
    if isinstance(cache, latens.MLACache):
        return cache.data.view(torch.uint8)[0][:, nvfp4_scale_bytes(512, 64)].cpu().numpy()
    return cache.k_block_scales.view(torch.uint8)[0].flatten(1).cpu().numpy()


layouts = pytest.mark.parametrize("layout", ["mla", "kv"])
methods = pytest.mark.parametrize("method", ["nearest", "search"])


@pytest.mark.parametrize(
    ("shape", "expected"),
    [
        *zip([mla(f) for f in MLA_FORMATS], [1152, 1152, 576, 656, 352], strict=True),
        (mla("nvfp4", latent=256, rope=32), 176),
        (mla("fp8_block", latent=256, rope=32), 336),
        (mla("nvfp4", rope=0), 288),
        (index("mxfp4"), 68),
        *zip([gqa(f, 8, 8) for f in KV_FORMATS], [4096, 4096, 2048, 1152], strict=True),
    ],
    ids=str,
)
def test_bytes_per_token_counts_everything(shape, expected):
    cache = shape.cache(3, "cpu")
    assert cache.bytes_per_token == expected
    assert sum(tensor.nbytes for tensor in memory_of(cache).values()) == 3 * shape.page * expected


@pytest.mark.parametrize("shape", [*SHAPES, index("mxfp4", 3, 3, 96, page=5)], ids=str)
def test_read_decodes_any_bytes(device, shape):
    cache = shape.cache(40, device, *([0.37, 5.0] if shape.format in {"fp8", "nvfp4"} else []))
    generator = torch.Generator(device).manual_seed(0)
    for tensor in memory_of(cache).values():
        tensor.view(torch.uint8).random_(0, 256, generator=generator)
    slots = torch.randperm(200, generator=generator, device=device)
    for got, expected in zip(cache.read(slots), held(cache, slots), strict=True):
        assert got.dtype == torch.float32
        expected = got.new_empty(200, 3, 0) if expected is None else expected
        torch.testing.assert_close(got, expected.float(), rtol=2**-22, atol=1e-44, equal_nan=True)


@layouts
@pytest.mark.parametrize(("format", "dtype"), [("bf16", ml_dtypes.bfloat16), ("fp16", np.float16)])
def test_16_bit_formats_round_to_nearest(device, layout, format, dtype):
    x = varied(200, 512)
    assert np.array_equal(store(x, format, device, layout)[1], x.numpy().astype(dtype).astype(np.float32))


@layouts
@pytest.mark.parametrize("scale", [1.0, 0.25])
def test_fp8_of_every_finite_bf16_value(device, layout, scale):
    x = torch.arange(-(2**15), 2**15).to(torch.int16).view(BF16).nan_to_num(0, 0, 0).view(-1, 512)
    expected = to_e4m3((x.double() / scale).numpy()).astype(np.float32) * scale
    assert np.array_equal(store(x, "fp8", device, layout, scale)[1], expected)


def test_block_fp8_scales_are_powers_of_two(device):
    x = varied(200, 512)
    x[0], x[1, :128] = 0, 448  # the floor, and a maximum that needs no rounding up
    cache, values = store(x, "fp8_block", device)
    blocks = x.view(-1, 4, 128).numpy()
    scales = np.exp2(np.ceil(np.log2(np.maximum(np.abs(blocks).max(-1).astype(np.float64) / 448, 1e-4))))
    records = cache.data.view(torch.uint8)[0].cpu()
    assert np.array_equal(records[:, 512:528].view(torch.float32).numpy(), scales)
    expected = to_e4m3(blocks / scales[..., None]).astype(np.float32) * scales[..., None]
    assert np.array_equal(values, expected.reshape(-1, 512))
    assert torch.equal(records[:, 528:].view(BF16), x[:, :64].to(BF16))


def test_index_keys_have_one_scale_a_token(device):
    k = varied(60, 1, 128).to(device)
    cache = fill(latens.KVCache(1, 60, 1, 128, v_dim=0, format="fp8_block", device=device))
    slots = torch.arange(60, device=device)
    cache.append(k, None, slots)
    scales = k.abs().amax(-1).clamp(min=1e-4) / 448
    torch.testing.assert_close(cache.k_block_scales.flatten(), scales.flatten(), rtol=2**-22, atol=0)
    expected = to_e4m3((k / cache.k_block_scales.view(60, 1, 1)).cpu().numpy()).astype(np.float64)
    assert np.array_equal(e4m3(cache.k.view(torch.uint8)[0]).cpu().numpy(), expected)
    torch.testing.assert_close(cache.read(slots)[0], held(cache, slots)[0].float(), rtol=2**-22, atol=0)
    assert cache.bytes_per_token == 132


def store_mxfp4(x, device, **options):
    """Appends x [T, dim] as keys. Returns their code bytes, their scale bytes and what `read` finds."""
    cache = fill(latens.KVCache(1, len(x), 1, x.shape[1], v_dim=0, format="mxfp4", device=device))
    slots = torch.arange(len(x), device=device)
    cache.append(x[:, None].to(device), None, slots, **options)
    return cache.k[0, :, 0].cpu(), cache.k_block_scales[0, :, 0].cpu(), cache.read(slots)[0][:, 0].cpu()


def assert_mxfp4_bytes(x, device, **options):
    codes, scales, _ = store_mxfp4(x, device, **options)
    blocks = x.double().unflatten(1, (-1, 32))
    exponents = np.ceil(np.log2(blocks.abs().amax(2).clamp(min=6 * 2.0**-126).numpy() / 6))
    assert np.array_equal(scales.numpy(), exponents + 127)
    assert torch.equal(codes, nibbles(blocks / torch.from_numpy(np.exp2(exponents))[..., None]))


@methods
@pytest.mark.parametrize("dtype", [torch.float32, BF16, FP16], ids=str)
def test_mxfp4_scales_are_the_least_powers_that_clip_nothing(device, dtype, method):
    x = varied(200, 128)
    x[0], x[1, :32], x[2, 32:64] = 0, 6, 6 + 2**-21  # the floor, and both sides of a power's edge
    assert_mxfp4_bytes(x.to(dtype), device, method=method)


def test_mxfp4_under_every_finite_bf16_maximum(device):
    largest = torch.arange(0x7F80).to(torch.int16).view(BF16)
    shares = torch.linspace(-1, 0.9, 32)
    assert_mxfp4_bytes((largest[:, None] * torch.cat([shares, -shares.flip(0)])).to(BF16), device)


def test_mxfp4_ties_go_to_even_and_the_even_element_is_the_low_nibble(device):
    block = torch.tensor([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5])
    codes, scales, _ = store_mxfp4(8 * torch.cat([block, -block]).repeat(1, 2), device)
    assert codes.tolist() == [[0x07, 0x22, 0x44, 0x66, 0x8F, 0xAA, 0xCC, 0xEE] * 2]
    assert scales.tolist() == [[130]]


def test_mxfp4_keeps_nan_and_infinity_to_their_blocks(device):
    x = torch.ones(1, 128)
    x[0, 3], x[0, 60], x[0, 70] = math.nan, math.nan, -math.inf
    _, scales, values = store_mxfp4(x, device)
    assert scales.tolist() == [[255, 255, 253, 125]]
    assert values[0, :64].isnan().all()
    assert values[0, 64:].tolist() == [0] * 6 + [-math.inf] + [0] * 25 + [1] * 32


@layouts
def test_nvfp4_ties_go_to_even_and_the_even_element_is_the_low_nibble(device, layout):
    block = torch.tensor([6, 0.25, 0.75, 1.25, 1.75, 2.5, 3.5, 5])
    cache, values = store(torch.cat([block, -block]).repeat(1, 32), "nvfp4", device, layout, method="nearest")
    assert values[0, :16].tolist() == [6, 0, 1, 1, 2, 2, 4, 4, -6, 0, -1, -1, -2, -2, -4, -4]
    codes = cache.data if layout == "mla" else cache.k
    assert codes.view(torch.uint8).flatten()[:4].tolist() == [0x07, 0x22, 0x44, 0x66]


@layouts
@pytest.mark.parametrize("dtype", [torch.float32, BF16, FP16], ids=str)
@pytest.mark.parametrize("scale", [1.0, 2**-5])
def test_nvfp4_nearest(device, layout, dtype, scale):
    x = varied(200, 512).to(dtype)
    cache, values = store(x, "nvfp4", device, layout, scale, method="nearest")
    blocks = x.float().view(200, 32, 16).numpy() / np.float32(scale)
    assert np.array_equal(block_scale_bytes(cache), nearest_scale_bytes(blocks))
    assert np.array_equal(values, nvfp4_values(blocks, nearest_scale_bytes(blocks)).reshape(200, 512) * scale)


@layouts
def test_nvfp4_search_keeps_the_least_error_and_is_the_default(device, layout):
    x = varied(200, 512)
    x[100] = 3  # 6 x 1/2 and 4 x 3/4 are both exact, so the nearest must stay
    cache, values = store(x, "nvfp4", device, layout)
    blocks = x.view(200, 32, 16).numpy()
    nearest, chosen = nearest_scale_bytes(blocks), block_scale_bytes(cache)

    def error(scale_bytes):
        return np.square(nvfp4_values(blocks, scale_bytes).astype(np.float64) - blocks).sum(-1)

    least = np.min([error(np.clip(nearest + step, 1, 0x7E)) for step in range(-2, 7)], 0)
    assert (error(chosen) <= least * (1 + 1e-5)).all()
    assert ((chosen >= nearest - 2) & (chosen <= nearest + 6)).all()
    assert (chosen[100] == nearest[100]).all()
    assert np.array_equal(values, nvfp4_values(blocks, chosen).reshape(200, 512))


@pytest.mark.parametrize(("method", "error"), [("nearest", 0.095), ("search", 0.081)])
def test_nvfp4_error_on_gaussian_data(device, method, error):
    x = torch.randn(1024, 512, generator=torch.Generator().manual_seed(0))
    values = store(x, "nvfp4", device, scale=float(x.abs().max()) / 2688, method=method)[1]
    assert math.isclose(np.linalg.norm(values - x.numpy()) / x.norm(), error, abs_tol=1e-3)


def test_nvfp4_rope_is_unscaled_e4m3(device):
    x = varied(200, 512)
    cache, _ = store(x, "nvfp4", device, scale=0.01)
    rope = cache.read(torch.arange(200, device=device))[1]
    assert np.array_equal(rope.cpu().numpy(), to_e4m3(x[:, :64].numpy()).astype(np.float32))


@layouts
@methods
def test_nvfp4_zero_and_faint_blocks(device, layout, method):
    x = torch.zeros(2, 512)
    x[1, 0], x[1, 16], x[1, 32] = 1, 1e-5, 1e-30
    cache, values = store(x, "nvfp4", device, layout, scale=1 / 2688, method=method)
    scales = block_scale_bytes(cache)
    assert (values[0] == 0).all()
    assert (scales & 0x7F != 0x7F).all()
    assert 1 <= scales[1, 1] <= 7  # a subnormal
    assert scales[1, 2] == 1
    assert math.isclose(values[1, 0], 1, rel_tol=1e-6)
    assert math.isclose(values[1, 16], 1e-5, rel_tol=0.15)


@layouts
@methods
@pytest.mark.parametrize(("format", "largest"), [("nvfp4", 2688), ("fp8", 448)])
def test_values_past_the_scale_saturate(device, layout, method, format, largest):
    x = torch.tensor([2, -2, 3e38, -1e9]).repeat(1, 128)
    _, values = store(x, format, device, layout, scale=1 / largest, method=method)
    np.testing.assert_allclose(values, x.sign().numpy(), rtol=1e-6)


@methods
@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_cpu_and_gpu_write_the_same_bytes(gpu, shape, method):
    sizes = [(shape.value_dim,), (shape.key_dim - shape.value_dim,)]
    if not shape.mla:
        sizes = [(3, shape.key_dim), (3, shape.value_dim)]
    slots = torch.randperm(400, generator=torch.Generator().manual_seed(0))
    scales = [0.37, 5.0] if shape.format in {"fp8", "nvfp4"} else []
    for dtype in (torch.float32, BF16):
        parts, written = [varied(400, *size, seed=i).to(dtype) for i, size in enumerate(sizes)], []
        for device in ("cpu", gpu):
            cache = fill(shape.cache(80, device, *scales))
            cache.append(*(x.to(device) for x in (*parts, slots)), method=method)
            written.append([tensor.cpu() for tensor in memory_of(cache).values()])
        assert_same_bits(*written)


def awkward(tokens, width):
    """`varied` rows, with values that lie on ties, and blocks that are zero, tiny, huge or not finite."""
    generator = torch.Generator().manual_seed(tokens)
    x = varied(tokens, width, seed=width)
    blocks = x.view(-1, 8)
    kinds = torch.randint(40, (len(blocks) // 2,), generator=generator).repeat_interleave(2)
    blocks[kinds < 6] = torch.randint(-24, 25, blocks[kinds < 6].shape, generator=generator) / 8
    for kind, factor in enumerate([0, 1e-40, 1e-30, 1e20], 6):
        blocks[kinds == kind] *= factor
    for kind, value in enumerate([math.nan, math.inf, -math.inf, -0.0], 10):
        blocks[kinds == kind, kind % 8] = value
    return x


@methods
@pytest.mark.parametrize(
    "tokens", [1, 12, 25, 50, 700]
)  # the number of lanes that share a block follows this
@pytest.mark.parametrize(
    "shape",
    [
        *map(mla, MLA_FORMATS),
        *(gqa(format, 8, 8) for format in KV_FORMATS),
        gqa("nvfp4", 3, 3, 192, v_dim=80),
        index("fp8_block", dim=256),
        index("fp8_block", dim=80),
        index("mxfp4", 3, 3, 96),
    ],
    ids=str,
)
def test_cpu_and_gpu_agree_on_awkward_values(gpu, shape, tokens, method):
    slots = torch.randperm(704, generator=torch.Generator().manual_seed(0))[:tokens]
    slots[1::7] = -1
    scaled = shape.format in {"fp8", "nvfp4"}
    for dtype, scale in (BF16, 1.0), (FP16, 0.37), (torch.float32, 3e-3), (BF16, 1e-12):
        written = []
        for device in "cpu", gpu:
            scales = [torch.tensor([scale], device=device), 7 * scale] if scaled else []
            cache = fill(shape.cache(704 // shape.page, device, *scales))
            sizes = [(tokens, *part.shape[1:]) for part in cache.read(slots[:0].to(device))]
            a, b = (
                awkward(tokens, math.prod(size[1:])).view(size).to(dtype).to(device) if size[-1] else None
                for size in sizes
            )
            cache.append(a, b, slots.to(device, torch.int64 if dtype == BF16 else torch.int32), method=method)
            written.append([tensor.cpu() for tensor in memory_of(cache).values()])
        assert_same_bits(*written)
