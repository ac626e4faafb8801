"""The edges of the ranges that promise 6 covers, and a tighter bound on `lse` than it gives."""

import pytest
import torch

from support.cases import BF16, FP16, Case, gqa, mla
from support.sparse_cases import SM90, draw, on_hopper

QUANTIZED = [
    *((mla(format, heads), 1) for format in ("fp8", "fp8_block", "nvfp4") for heads in (16, 64)),
    *((gqa(format), queries) for format in ("fp8", "nvfp4") for queries in (1, 40)),
]
PLAIN = [
    (mla("bf16", 16), 1),
    (mla("bf16", 64), 1),
    (mla("fp16", 64), 1),
    (gqa("bf16"), 40),
    (gqa("fp16"), 40),
]


@pytest.mark.parametrize("exponent", [23, 29, 60])
@pytest.mark.parametrize(("shape", "queries"), QUANTIZED + PLAIN, ids=str)
def test_huge_scores(backend, shape, queries, exponent):
    case = Case(backend, shape, [400], queries)
    case.scale *= 2.0**exponent
    case.check(splits=(1, 2))


@pytest.mark.parametrize(
    ("shape", "queries"), [pair for pair in QUANTIZED + PLAIN if pair[0].format != "fp8_block"], ids=str
)
def test_huge_scores_that_are_all_alike(backend, shape, queries):
    """A row's are all positive or all negative, and its output is the mean of its values."""
    case = Case(backend, shape, [400], queries)
    case.q[..., :-1], case.k[..., -16:] = 0, 1.5
    case.write()
    case.scale *= 2.0**34
    case.check(splits=[1])


@on_hopper
@pytest.mark.gpu
@pytest.mark.parametrize("format", ["bf16", "fp16"])
def test_huge_scores_in_block_sparse_prefill(format):
    case = Case(SM90, gqa(format, 16, 2), [2100], 2100)
    selection = draw(case, 16, 128)
    assert "sm90_sparse_prefill" in case.plan(**selection).kernels
    case.scale *= 2.0**34
    expected, (out, lse) = case.expected(**selection), case.run(**selection)
    seen = expected.lse.isfinite()
    assert out.isfinite().all()
    torch.testing.assert_close(lse[seen].double(), expected.lse[seen], rtol=1e-3, atol=0)
    # Among so many rows, a few have two scores that float32 cannot tell apart.
    assert ((out - expected.out).norm(dim=-1) > 0.01 * expected.out.norm(dim=-1)).sum() <= 3


def test_huge_scores_of_eight_bit_queries(gpu_backend):
    case = Case(gpu_backend, gqa("fp8"), [400], 100)
    case.q[..., :-1], case.k[..., -16:] = 0, 1.5
    case.write()
    case.q = case.q.to(torch.float8_e4m3fn).to(BF16)
    case.scale *= 2.0**34
    expected = case.expected(eight_bits="p")
    case.q = case.q.to(torch.float8_e4m3fn)
    case.check(splits=[1], expected=expected)


@pytest.mark.parametrize("exponent", [-50, 50])
@pytest.mark.parametrize(("shape", "queries"), QUANTIZED, ids=str)
def test_the_least_and_greatest_scales(backend, shape, queries, exponent):
    size = 2.0**exponent
    is_block = shape.format == "fp8_block"
    case = Case(backend, shape, [200], queries, scales=(1.0, 1.0) if is_block else (size, size))
    size *= 128 if is_block else 1  # its scales are about that much below Gaussian values
    if shape.mla and shape.format == "nvfp4":
        case.k[..., 512:] = case.q[..., 512:] = 0  # RoPE has no scale, so it cannot follow
    case.k *= size
    if not shape.mla:
        case.v *= size
    case.write()
    case.scale /= size
    case.check(splits=(1, 2))
    case.scale *= size
    case.q /= size
    case.check(splits=(1, 2))


@pytest.mark.parametrize(("shape", "queries"), QUANTIZED, ids=str)
def test_heads_that_are_far_apart(backend, shape, queries):
    """The large heads' keys are all alike, so each head has an ordinary softmax."""
    case = Case(backend, shape, [200], queries)
    case.k[..., -16:] = case.q[:, ::2] = 0
    case.q[:, ::2, -16:] = 2.0**25  # the others' largest are about 2 to 4
    case.write()
    case.check(splits=(1, 2))


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=["bfloat16", "float16"])
@pytest.mark.parametrize("heads", [16, 64])
def test_block_scales_that_are_far_apart(backend, heads, dtype):
    """One block of each token is large and meets no query, and then one token is, and has no weight."""
    case = Case(backend, mla("fp8_block", heads, dtype=dtype), [200])
    case.k[..., :512] /= 2**4
    case.q[..., :512] *= 2**4
    case.q[..., :128] = 0
    ordinary = case.k.clone()
    case.k[..., :128] *= 2**16
    case.write()
    case.check(splits=(1, 2))
    case.k[:] = ordinary
    case.k[7, :, :128] *= 2**16
    case.k[..., -16:], case.q[..., -16:] = 0, 16
    case.k[7, :, -16:] = -6
    case.write()
    case.check(splits=(1, 2))


@pytest.mark.parametrize("heads", [16, 64, 128])
@pytest.mark.parametrize("format", ["fp8_block", "fp8", "nvfp4", "fp16", "bf16"])
def test_lse_is_within_flash_mlas_bound(backend, format, heads):
    """A few keys hold the weight, so the rounding of one would show."""
    case = Case(backend, mla(format, heads), [512] * 4)
    case.q *= 2
    case.k[..., -16:], case.q[..., -16:] = 1.5, -3  # which brings lse near 3
    case.write()
    selection = draw(case, 64)
    _, lse = case.run(**selection)
    exact = case.expected(**selection).lse
    away_from_zero = exact.abs() > 0.1  # where float32's own rounding of the scores is over the bound
    assert ((lse - exact).abs() <= 1e-6 + 1.2e-4 * exact.abs())[away_from_zero].all()
