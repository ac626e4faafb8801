"""E4M3 queries on an FP8 or NVFP4 cache. Only Hopper's kernels round more for them."""

import math

import pytest
import torch

from support.cases import BF16, Case, assert_same_bits, gqa, mla
from support.reference import Expected

E4M3 = torch.float8_e4m3fn
DIMS = [64, 128, 192, 256]


def check(case, q_scale=0.25, splits=(None,), **options):
    """`case.q` is quantized here. Returns the last result."""
    group = case.shape.heads // case.shape.kv_heads
    factor = q_scale.repeat_interleave(group)[:, None] if torch.is_tensor(q_scale) else q_scale
    case.q = (case.q.float() / factor).to(E4M3)
    eight_bits = ("p" if case.shape.format == "fp8" else "kvp") * case.rounds_to_fp8()
    lens = case.kv_lens, case.query_lens
    expected = Expected(
        case.q.float() * factor,
        *case.held(),
        *lens,
        case.scale,
        **options,
        rounding=BF16,
        eight_bits=eight_bits,
    )
    out, lse = case.check(splits=splits, expected=expected, q_scale=q_scale, **options)
    assert out.dtype == BF16
    return out, lse


@pytest.mark.parametrize("page", [16, 3])
@pytest.mark.parametrize("dim", DIMS)
def test_prefill(backend, dim, page):
    shape = gqa("fp8", 6, 2, dim, page=page, v_dim=128 if dim == 192 else dim)
    case = Case(backend, shape, [128, 259, 700, 0, 513, 50], [128, 259, 97, 2, 1, 190], scales=(0.3, 2.0))
    case.q *= 2
    check(case, torch.tensor([0.25, 2.0], device=case.device), splits=(None, 3))
    assert any("q8" in name for name in case.plan().kernels) == (backend.name == "sm90")


@pytest.mark.parametrize(
    "shape", [gqa("fp8"), mla("fp8"), mla("fp8", 128), gqa("nvfp4"), mla("nvfp4", 64)], ids=str
)
def test_decode(backend, shape):
    case = Case(backend, shape, [300, 0, 65], scales=(0.5, 1.0 if shape.mla else 2.0))
    case.q *= 3
    check(case, splits=(None, 2))


def test_options_and_a_negative_scale(backend):
    case = Case(backend, gqa("fp8"), [300, 900], [250, 131])
    case.q *= 2
    case.scale *= -1
    check(case, **case.options("window", "softcap", "sinks", "tree_mask"))


def test_queries_at_an_odd_address_and_a_plan(backend):
    case = Case(backend, gqa("fp8"), [200], 100)
    first = check(case)
    padded = torch.zeros((100, 8, 129), dtype=torch.uint8, device=case.device)
    padded[..., 1:] = case.q.view(torch.uint8)
    q = padded[..., 1:].view(E4M3)
    assert_same_bits(case.plan()(q, case.cache, scale=case.scale, q_scale=0.25), first)


@pytest.mark.parametrize("slope", [0.05, -0.05, -1.0])
@pytest.mark.parametrize("queries", [1, 100])
def test_scores_that_keep_rising_or_falling(backend, slope, queries):
    case = Case(backend, gqa("fp8"), [600], queries)
    case.ramp(slope)
    check(case, q_scale=0.25 if abs(slope) < 1 else 0.5, splits=(1,))


def test_a_long_sum_keeps_its_bits(gpu_backend):
    """Half of the values are 1 and half 0, so an accumulator that stalls cannot come out right."""
    case = Case(gpu_backend, gqa("fp8", 4, 1), [131072], 32)
    case.v[:65536], case.v[65536:] = 0, 1
    case.write()
    case.q = torch.zeros_like(case.q).to(E4M3)
    out, lse = case.run(splits=1, causal=False)
    assert (out == 0.5).all()
    assert (lse - math.log(131072)).abs().max() < 1e-3


@pytest.mark.parametrize("place", [0, -1])
def test_small_probabilities_do_not_vanish(gpu_backend, place):
    case = Case(gpu_backend, gqa("fp8", 4, 1), [16385], 32)
    case.k[:], case.v[:] = 0, 1
    case.k[place, :, 0], case.v[place, :, 0] = 8, 0
    case.write()
    case.q = torch.ones_like(case.q).to(E4M3)
    out, _ = case.run(splits=1, causal=False, scale=1.0)
    assert (out[..., 1:] == 1).all()
    assert (out[..., 0] - 16384 / (16384 + math.exp(8))).abs().max() < 0.01


def test_refusals(backend):
    case = Case(backend, gqa("fp8"), [20])
    with pytest.raises(ValueError, match="q_scale needs q to be"):
        case.run(q_scale=2.0)
    case.q = case.q.to(E4M3)
    with pytest.raises(ValueError, match="q_scale must be positive"):
        case.run(q_scale=0.0)
    with pytest.raises(TypeError, match="out_dtype must be"):
        case.run(out_dtype=torch.float16)
    case.cache = gqa("bf16").cache(4, case.device)
    with pytest.raises(TypeError, match="q must be"):
        case.run()
