"""`linear` against float64 on the values that its operands hold."""

import pytest
import torch

import latens
from latens.bench import gemm, timing
from latens.bench.suite import WrongResultError
from support.gemm_cases import ACTIVATIONS, PAIRS, check, operands
from support.matrices import BLOCKS, QUANTIZED, among_nan, expected_product, uneven, values_of

pairs = pytest.mark.parametrize("pair", PAIRS, ids="-".join)


@pairs
@pytest.mark.parametrize("tokens", [1, 3, 8, 13, 32, 50, 100, 300])
def test_products(backend, pair, tokens):
    x, w = operands(pair, tokens, 272, 1280, backend.device)
    check(backend, x, w)
    check(backend, x, w, uneven(1, 272, backend.device)[0].bfloat16(), "swiglu", torch.bfloat16)


@pairs
def test_odd_sizes(backend, pair):
    shapes = [
        (1, 1, 1),
        (1, 7, 80),
        (2, 33, 576),
        (9, 17, 67),
        (17, 131, 208),
        (70, 5, 1001),
        (257, 129, 272),
    ]
    for shape in shapes:
        check(backend, *operands(pair, *shape, backend.device))


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32], ids=str)
@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_bias_and_activations(backend, activation, dtype):
    for tokens, features in (1, 2), (5, 74), (40, 74), (130, 290), (300, 272):
        x, w = operands(("bf16", "nvfp4"), tokens, features, 256, backend.device)
        check(backend, x, w, uneven(1, features, backend.device)[0].to(dtype), activation, dtype)


@pairs
@pytest.mark.parametrize("margins", [(16, 32), (1, 2)], ids=["aligned", "unaligned"])
def test_strided_operands_among_nan(backend, pair, margins):
    for tokens, columns in (1, 256), (1, 80), (1, 2368), (20, 320), (140, 320), (140, 768):
        x, w = operands(pair, tokens, 40, columns, backend.device)
        check(backend, among_nan(x, *margins), among_nan(w, *margins))


@pytest.mark.parametrize("pair", [("bf16", "nvfp4"), ("fp8", "fp8"), ("fp16", "fp16")], ids="-".join)
@pytest.mark.parametrize("tokens", [1, 16, 31, 64, 1100])
def test_more_tiles_than_the_gpu_holds_give_the_same_bits_twice(gpu_backend, pair, tokens):
    for features, columns in (20000, 1024), (4096, 5632):
        x, w = operands(pair, tokens, features, columns, "cuda")
        check(gpu_backend, x, w)
        first, second = (latens.linear(x, w, backend=gpu_backend.name) for _ in range(2))
        assert torch.equal(first, second)


@pytest.mark.parametrize("format", ["nvfp4", "fp8"])
def test_a_few_tokens_by_a_large_matrix(gpu_backend, format):
    """Hopper takes these in tiles, and not as it does a small one."""
    check(gpu_backend, *operands(("bf16", format), 5, 8200, 4096, "cuda"))


@pytest.mark.parametrize("activation", ACTIVATIONS)
@pytest.mark.parametrize("pair", [("bf16", "nvfp4"), ("fp16", "mxfp4")], ids="-".join)
def test_a_wide_4_bit_product_with_ragged_edges(gpu_backend, pair, activation):
    """On Hopper, this is one round of the widest tiles."""
    x, w = operands(pair, 245, 24012, 1056, gpu_backend.device)
    check(gpu_backend, x, w, uneven(1, 24012, gpu_backend.device)[0], activation, torch.bfloat16)


@pytest.mark.parametrize("activation", ACTIVATIONS)
def test_a_large_fp8_product_with_ragged_edges(gpu_backend, activation):
    x, w = operands(("fp8", "fp8"), 530, 3084, 656, gpu_backend.device)
    bias = uneven(1, 3084, gpu_backend.device)[0]
    check(gpu_backend, among_nan(x, 16, 32), among_nan(w, 16, 32), bias, activation, torch.bfloat16)


@pytest.mark.parametrize("pair", [("bf16", "nvfp4"), ("fp8", "fp8")], ids="-".join)
@pytest.mark.parametrize("tokens", [1, 40, 200])
def test_a_graph_of_dependent_calls(gpu_backend, pair, tokens):
    """Each launch overlaps the one before it, which writes its input."""
    x, w = operands(("bf16", pair[1]), tokens, 1024, 1024, "cuda")

    def chain(values, wait):
        for _ in range(6):
            given = latens.quantize(values, "fp8") if pair[0] == "fp8" else values
            values = latens.linear(given, w, backend=gpu_backend.name)
            wait()
        return values

    chain(x, torch.cuda.synchronize)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = chain(x, lambda: None)
    x.copy_(uneven(tokens, 1024, "cuda", 3))
    graph.replay()
    assert torch.equal(out, chain(x, torch.cuda.synchronize))


@pytest.mark.parametrize("format", [*QUANTIZED, "bf16", "fp32"])
def test_float32_on_the_cpu(format):
    for tokens in 1, 9:
        x, w = operands(("fp32", format), tokens, 40, 576, "cpu")
        expected = expected_product(x, w)
        assert (latens.linear(x, w) - expected).norm() < 1e-4 * expected.norm()


def test_result_types_and_leading_axes(device):
    x, w = operands(("fp16", "nvfp4"), 6, 8, 64, device)
    flat = latens.linear(x, w)
    assert flat.dtype == torch.float16
    assert torch.equal(latens.linear(x.view(2, 3, 64), w), flat.view(2, 3, 8))
    assert latens.linear(x[0], w, activation="swiglu").shape == (4,)
    assert latens.linear(latens.quantize(x, "fp8"), w).dtype == torch.bfloat16


def test_empty_sizes(backend):
    def product(tokens, features, columns):
        x, w = (torch.ones(rows, columns, device=backend.device).bfloat16() for rows in (tokens, features))
        bias = torch.full((features,), 3.0, device=backend.device)
        return latens.linear(x, latens.quantize(w, "nvfp4"), bias, backend=backend.name)

    assert product(0, 4, 16).shape == (0, 4)
    assert product(4, 0, 16).shape == (4, 0)
    assert (product(2, 3, 0) == 3).all()
    assert (product(200, 3, 0) == 3).all()


def test_a_nan_stays_in_its_token(backend):
    for tokens in 2, 12, 130:
        x, w = operands(("bf16", "nvfp4"), tokens, 24, 256, backend.device)
        x[-1, 70] = torch.nan
        out = latens.linear(x, w, backend=backend.name)
        assert out[-1].isnan().all()
        assert out[:-1].isfinite().all()


# Faults that users have met in other libraries.


def filled(rows, columns, byte, device):
    return torch.full((rows, columns), byte, dtype=torch.uint8, device=device)


@pytest.mark.parametrize("large", [False, True])
def test_a_deep_fp8_sum_loses_nothing(backend, large):
    tokens, features = (1, 16) if not large else (100, 16) if backend.name == "cpu" else (1024, 2560)
    x, w = (
        latens.QuantizedTensor(
            filled(rows, 32768, 0x38, backend.device), torch.ones(rows, device=backend.device), None, "fp8"
        )
        for rows in (tokens, features)
    )
    out = torch.empty(tokens, features, device=backend.device)
    assert (latens.linear(x, w, out=out, backend=backend.name) == 32768).all()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@pytest.mark.parametrize(
    ("format", "scale_bytes"), [("nvfp4", (0, 127)), ("mxfp4", (30, 230)), ("fp8", (0, 127))]
)
def test_every_code_and_scale_decodes_exactly(backend, format, scale_bytes, dtype):
    """Subnormal scales and codes among them."""
    column = torch.arange(*scale_bytes, device=backend.device).byte()[:, None]
    codes = (torch.arange(128, device=backend.device) * 37 + column).byte()
    if format == "fp8":
        codes = torch.where(codes % 128 == 127, 0, codes).repeat(1, 2)
        w = latens.QuantizedTensor(codes, torch.ones(len(codes), device=backend.device), None, format)
    else:
        scales = column.repeat(1, 256 // BLOCKS[format])
        w = latens.QuantizedTensor(codes, scales, 1.0 if format == "nvfp4" else None, format)
    identity = torch.eye(256, dtype=dtype, device=backend.device)
    for picked in slice(5, 6), slice(200, 232), slice(None):
        out = torch.empty(len(identity[picked]), len(codes), device=backend.device)
        latens.linear(identity[picked], w, out=out, backend=backend.name)
        assert torch.equal(out.double(), values_of(w).T[picked])


@pytest.mark.parametrize("tokens", [1, 200])
def test_gate_and_up_keep_their_own_global_scales(backend, tokens):
    gate, up = (latens.quantize(uneven(24, 256, backend.device, size) * size, "nvfp4") for size in (1, 4))
    codes, scales = torch.cat([gate.codes, up.codes]), torch.cat([gate.scales, up.scales])
    g = torch.cat([gate.global_scale, up.global_scale]).repeat_interleave(24)
    fused = latens.QuantizedTensor(codes, scales, g, "nvfp4")
    assert torch.equal(values_of(fused), torch.cat([values_of(gate), values_of(up)]))
    check(backend, uneven(tokens, 256, backend.device).bfloat16(), fused, activation="swiglu")


@pytest.mark.parametrize("tokens", [1, 200])
def test_an_fp16_result_whose_unscaled_sum_overflows(backend, tokens):
    codes, scales = filled(8, 2048, 0x77, backend.device), filled(8, 256, 0x38, backend.device)
    x = torch.full((tokens, 4096), 4.0, dtype=torch.float16, device=backend.device)
    w = latens.QuantizedTensor(codes, scales, 1 / 1024, "nvfp4")
    assert (latens.linear(x, w, backend=backend.name) == 96).all()


@pytest.mark.parametrize("size", [1e-25, 1e25])
def test_bf16_activations_keep_their_range(backend, size):
    for tokens, format in (1, "nvfp4"), (200, "nvfp4"), (1, "fp8"), (200, "fp8"):
        x, w = operands(("bf16", format), tokens, 24, 256, backend.device)
        check(backend, x * size, w)


X = torch.ones(4, 32, dtype=torch.bfloat16)


@pytest.mark.parametrize(
    ("arguments", "error", "message"),
    [
        ({"x": [1.0]}, TypeError, "x must be a torch.Tensor or a QuantizedTensor, got list"),
        ({"x": X.double()}, TypeError, "x must be .* got float64"),
        ({"x": X[:, :16]}, ValueError, "w must have K = 16 columns, as x has, got 32"),
        ({"w": X[0]}, ValueError, r"w must have shape \[N, K\], got \[32\]"),
        ({"w": X[:3], "activation": "swiglu"}, ValueError, "even number of rows for swiglu, got 3"),
        ({"activation": "gelu"}, ValueError, "activation must be one of .* got 'gelu'"),
        ({"bias": X[0]}, ValueError, r"bias must have shape \[4\], got \[32\]"),
        ({"out": X.clone()}, ValueError, r"out must have shape \[4, 4\], got \[4, 32\]"),
        ({"out": X[:, :4].int()}, TypeError, "out must be .* got int32"),
        ({"out": X[:, 8:12]}, ValueError, "out must not overlap x"),
        ({"x": X[None], "out": X[:, :4].clone()}, ValueError, r"out must be .* \[1, 4, 4\], got \[4, 4\]"),
        ({"backend": "sm90"}, ValueError, "backend must be auto or cpu on cpu, got sm90"),
    ],
)
def test_bad_input(arguments, error, message):
    with pytest.raises(error, match=f"linear: .*{message}"):
        latens.linear(**{"x": X, "w": latens.quantize(X, "nvfp4")} | arguments)


def test_out_may_lie_beside_x_in_one_buffer(device):
    buffer = torch.ones(3, 40, dtype=torch.bfloat16, device=device)
    latens.linear(buffer[:, :32], torch.ones_like(buffer[:2, :32]), out=buffer[:, 36:38])
    assert buffer[:, 35:39].tolist() == [[1, 32, 32, 1]] * 3


def test_a_gpu_refuses_what_it_would_have_to_round(gpu):
    x = X.to(gpu)
    with pytest.raises(TypeError, match="x must be bfloat16, float16 or quantized on a GPU, got float32"):
        latens.linear(x.float(), x)
    with pytest.raises(TypeError, match="w must be quantized or bfloat16, as x is, got float16"):
        latens.linear(x, x.half())
    with pytest.raises(ValueError, match=r"w must be on cuda:0, as x is, got cpu"):
        latens.linear(x, X)


@pytest.mark.parametrize("name", ["nvfp4-3x40x64", "fp8-16x48x64", "mxfp4-nvfp4-130x40x96"])
def test_a_bench_row_checks_its_result(device, name, monkeypatch):
    monkeypatch.setattr(timing, "copies_for", lambda _: 2)
    monkeypatch.setattr(timing, "_CPU_WINDOW_S", 0)
    row = gemm.measure(name, torch.device(device), peers=True)
    assert 0 < row.error < 3e-3
    assert min(row.us, *row.peers.values()) > 0
    monkeypatch.setattr(latens, "linear", lambda *_, out, **__: out.zero_())
    with pytest.raises(WrongResultError, match="got an error of 1"):
        gemm.measure(name, torch.device(device), peers=False)
