"""Where `append` writes, and `wrap` on the layouts that engines use."""

import pytest
import torch

import latens
from support.cases import BF16, EVERY_FORMAT, Case, assert_same_bits, fill, gqa, memory_of, mla
from support.decoders import held

every_format = pytest.mark.parametrize("shape", EVERY_FORMAT, ids=str)


def rows_for(shape, tokens, device):
    generator = torch.Generator(device).manual_seed(0)
    size = (tokens, 576) if shape.mla else (tokens, shape.kv_heads, 2 * shape.key_dim)
    fused = torch.randn(size, generator=generator, device=device).to(BF16)
    return fused[..., : shape.value_dim], fused[..., shape.value_dim :]


def written_slots(cache):
    """For each of the cache's tensors, the slots that no longer hold 0xFF."""
    changed = [tensor.view(torch.uint8).flatten(2).ne(0xFF).any(2) for tensor in memory_of(cache).values()]
    return [mask.flatten().nonzero().flatten().tolist() for mask in changed]


@every_format
@pytest.mark.parametrize("dtype", [torch.int32, torch.int64], ids=str)
def test_negative_slots_are_skipped(device, shape, dtype):
    cache = fill(shape.cache(2, device))
    a, b = rows_for(shape, 3, device)
    cache.append(a, b, torch.tensor([3, -1, -77], dtype=dtype, device=device))
    assert all(slots == [3] for slots in written_slots(cache))
    kept = held(cache, torch.tensor([3], device=device))[0]
    assert (kept - a[:1]).norm() < 0.15 * a[0].float().norm()


@every_format
def test_no_tokens(device, shape):
    cache, slots = fill(shape.cache(2, device)), torch.empty(0, dtype=torch.int64, device=device)
    a, b = rows_for(shape, 0, device)
    cache.append(a, b, slots)
    assert not any(written_slots(cache))
    assert [part.shape for part in cache.read(slots)] == [a.shape, b.shape]


@every_format
def test_strided_rows_write_the_same_bytes(device, shape):
    strided, packed = (fill(shape.cache(2, device)) for _ in range(2))
    a, b = (part[::2] for part in rows_for(shape, 40, device))
    slots = torch.arange(7, 27, device=device)
    strided.append(a, b, slots)
    packed.append(a.contiguous(), b.contiguous(), slots)
    assert_same_bits(memory_of(strided).values(), memory_of(packed).values())


def test_more_tokens_than_a_grid_s_second_axis(device):
    shape = gqa("bf16", 1, 1, 16, page=1)
    cache, (k, v) = fill(shape.cache(70_000, device)), rows_for(shape, 70_000, device)
    slots = torch.arange(70_000, device=device).flip(0)
    cache.append(k, v, slots)
    assert_same_bits(cache.read(slots), [k.float(), v.float()])


def rewrapped(cache, memory, **more):
    names = (
        ["scale", "latent_dim", "rope_dim"] if isinstance(cache, latens.MLACache) else ["k_scale", "v_scale"]
    )
    return type(cache).wrap(
        **memory, format=cache.format, **{name: getattr(cache, name) for name in names}, **more
    )


@every_format
def test_a_cache_can_be_saved_and_wrapped_again(backend, shape, tmp_path):
    case = Case(backend, shape, [70, 9], scales=(0.5, 3.0) if shape.format in {"fp8", "nvfp4"} else ())
    before = case.check()
    torch.save(memory_of(case.cache), tmp_path / "cache.pt")
    loaded = torch.load(tmp_path / "cache.pt")
    case.cache = rewrapped(case.cache, loaded)
    assert all(memory_of(case.cache)[name].data_ptr() == loaded[name].data_ptr() for name in loaded)
    assert_same_bits(case.run(), before)


def padded_pages(tensor):
    """A layer of an engine's [pages, layers, ...] buffer."""
    return torch.stack([tensor] * 3, 1)[:, 1]


def padded_tokens(tensor):
    return torch.stack([tensor] * 2, 2)[:, :, 1]


def head_major(tensor):
    """[pages, heads, page, dim], as FlashInfer's HND. MLA has no heads, so its tokens go outermost."""
    first = tensor.dim() - 3
    return tensor.transpose(first, first + 1).contiguous().transpose(first, first + 1)


@every_format
@pytest.mark.parametrize("layout", [padded_pages, padded_tokens, head_major])
def test_any_page_token_and_head_stride(backend, shape, layout):
    case = Case(backend, shape, [150, 9], 2)
    packed = case.cache
    memory = {name: layout(x.view(torch.uint8)).view(x.dtype) for name, x in memory_of(packed).items()}
    case.cache = fill(rewrapped(packed, memory))
    case.write()
    assert_same_bits(memory.values(), memory_of(packed).values())
    assert_same_bits(case.cache.read(case.slots), packed.read(case.slots))
    case.check(splits=(1, 2))


@pytest.mark.parametrize("format", ["fp8", "nvfp4"])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.float8_e4m3fn], ids=str)
def test_e4m3_tensors_may_be_typed_or_bytes(backend, format, dtype):
    case = Case(backend, gqa(format), [40])
    before, memory = case.run(), memory_of(case.cache)
    for name in ["k", "v"] if format == "fp8" else ["k_block_scales", "v_block_scales"]:
        memory[name] = memory[name].view(dtype)
    case.cache = rewrapped(case.cache, memory)
    assert_same_bits(case.run(), before)


def interleaved(scales):
    """Scale (t, s) of each page and head moves to (t/4)*4*S + 4*s + t%4."""
    pages, page_size, heads, count = scales.shape
    groups = scales.view(torch.uint8).transpose(1, 2).reshape(pages, heads, page_size // 4, 4, count)
    return groups.transpose(3, 4).reshape(pages, heads, page_size, count).transpose(1, 2)


def test_interleaved_v_scales(backend):
    case = Case(backend, gqa("nvfp4"), [150, 9], 2)
    plain, expected = case.cache, case.expected()
    memory = {name: head_major(x.view(torch.uint8)) for name, x in memory_of(plain).items()}
    case.cache = fill(rewrapped(plain, memory, interleaved_v_scales=True))
    case.write()
    assert_same_bits([memory["v_block_scales"]], [interleaved(plain.v_block_scales)])
    assert_same_bits(case.cache.read(case.slots), plain.read(case.slots))
    if backend.name == "sm100":
        with pytest.raises(ValueError, match=backend.name):
            case.run()
    expected.check(*case.run(backend="auto" if backend.name == "sm100" else backend.name))


def test_index_keys_before_their_scales_in_each_page(device):
    memory = torch.full((3, 64 * 132), 0xFF, dtype=torch.uint8, device=device)
    k, scales = memory[:, : 64 * 128].view(3, 64, 1, 128), memory[:, 64 * 128 :].view(torch.float32)
    cache = latens.KVCache.wrap(k, None, format="fp8_block", k_block_scales=scales.view(3, 64, 1, 1))
    keys = rows_for(gqa(heads=1, kv_heads=1), 2, device)[0]
    slots = torch.tensor([63, 130], device=device)
    cache.append(keys, None, slots)
    assert written_slots(cache) == [[63, 130]] * 2
    assert (held(cache, slots)[0] - keys).norm() < 0.04 * keys.float().norm()


@pytest.mark.parametrize("shape", [mla("bf16"), gqa("bf16")], ids=str)
def test_tensors_that_are_not_16_byte_aligned(backend, shape):
    def shifted(tensor):
        return torch.nn.functional.pad(tensor, (1, 0))[..., 1:]

    case = Case(backend, shape, [70, 9], 2)
    expected = case.expected()
    case.q = shifted(case.q)
    case.cache = rewrapped(case.cache, {name: shifted(x) for name, x in memory_of(case.cache).items()})
    if backend.tuned:
        with pytest.raises(ValueError, match=backend.name):
            case.run()
    name = "auto" if backend.tuned else backend.name
    expected.check(*case.run(backend=name, out=shifted(case.outputs()["out"])))
