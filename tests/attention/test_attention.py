"""Attention against float64, over the shapes and data that choose or strain different kernels."""

import itertools
import random

import pytest
import torch
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

import latens
from support.cases import (
    BF16,
    EVERY_FORMAT,
    FP16,
    KV_FORMATS,
    MLA_FORMATS,
    TYPICAL,
    Backend,
    Case,
    gqa,
    mla,
    query_dtypes,
)
from support.decoders import e4m3

RAGGED = [1, 0, 63, 64, 130, 17, 555]

# (heads for each KV head, query tokens), by the tile that holds their product: full and part-filled.
ROWS = {
    8: [(8, 1), (1, 1), (3, 2)],
    16: [(16, 1), (9, 1), (4, 4)],
    32: [(32, 1), (7, 3), (4, 8)],
    64: [(64, 1), (11, 3), (16, 4)],
    "more": [(128, 1), (65, 1), (24, 8)],
}


def matrix():
    """Every layout, format, query type, row tile and kind of page. The rest is drawn, with a seed."""
    draw = random.Random(0).choice
    for dim, formats in [(576, MLA_FORMATS), (64, KV_FORMATS), (128, KV_FORMATS), (256, KV_FORMATS)]:
        for format, tile, pages in itertools.product(formats, ROWS, [(16, 48, 64, 256), (1, 3, 53)]):
            for dtype in query_dtypes(format):
                (group, queries), kv_heads = draw(ROWS[tile]), draw([1, 2, 3] if dim < 256 else [1, 2])
                common = {"page": draw(pages), "dtype": dtype}
                shape = mla(format, group, **common)
                if dim != 576:
                    shape = gqa(format, group * kv_heads, kv_heads, dim, **common)
                yield pytest.param(shape, queries, id=f"{shape}-q{queries}-rows_{tile}")


def with_query_dtypes(heads):
    return [mla(f, heads, dtype=dtype) for f in MLA_FORMATS for dtype in query_dtypes(f)] + [
        gqa(f, heads, dtype=dtype) for f in KV_FORMATS for dtype in query_dtypes(f)
    ]


@pytest.mark.parametrize(("shape", "queries"), list(matrix()))
def test_matrix(backend, shape, queries):
    case = Case(backend, shape, RAGGED, queries)
    case.check()
    case.q *= 8  # peaked scores, where a wrong rescale or merge shows
    case.check(splits=(1, 3))


@pytest.mark.parametrize(
    "shape",
    [
        *(mla(f, 5, latent=256, rope=32, page=16) for f in MLA_FORMATS),
        *(mla(f, 20, latent=512, rope=0, page=7) for f in MLA_FORMATS),
        *(gqa(f, 4, 2, 192, v_dim=128) for f in KV_FORMATS),
        *(gqa(f, 6, 3, 80, page=5) for f in KV_FORMATS),
        *(gqa("bf16", 2, 1, dim) for dim in (8, 16, 32, 48, 96, 112, 136, 320, 576)),
        gqa("fp16", 6, 3, 72, page=5),
        gqa("bf16", 40, 1, 64, v_dim=40),
        gqa("nvfp4", 3, 3, 16, v_dim=576),
    ],
    ids=str,
)
def test_other_dimensions_run_or_are_refused(backend, shape):
    case = Case(backend, shape, RAGGED, 2)
    case.q *= 4
    if backend.tuned and not shape.is_tuned_on(backend):
        with pytest.raises(ValueError, match=backend.name):
            case.run()
        case.check(backend="auto")
    else:
        case.check(splits=(None, 2))


@pytest.mark.parametrize("format", ["fp32", "fp8", "nvfp4"])
@pytest.mark.parametrize("layout", [mla, gqa])
def test_float32_queries_are_for_the_cpu(backend, layout, format):
    shape = layout(format, dtype=torch.float32)
    if backend.name == "cpu":
        Case(backend, shape, RAGGED, 2).check(splits=(None, 3))
    else:
        with pytest.raises((ValueError, TypeError), match=r"fp32|float32"):
            Case(backend, shape, RAGGED, 2).run()


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("shape", EVERY_FORMAT, ids=str)
def test_mixed_batch(backend, shape, causal):
    case = Case(backend, shape, [300, 70, 9, 0, 2, 129, 64], [1, 70, 0, 2, 5, 4, 19])
    case.q *= 3
    case.check(causal=causal, splits=(None, [3, 2, 1, 4, 2, 8, 1]))


@pytest.mark.parametrize(
    "shape", [*EVERY_FORMAT, mla("nvfp4", 64), mla("bf16", 128), mla("fp8", 32)], ids=str
)
def test_more_requests_than_workers(backend, shape):
    draw, requests = random.Random(1), 700 if backend.device == "cuda" else 70
    case = Case(backend, shape, draw.choices([0, 1, 5, 17, 65, 200], [3, 9, 9, 4, 2, 1], k=requests))
    case.q *= 3
    case.check()


@pytest.mark.parametrize("shape", [*EVERY_FORMAT, mla("nvfp4", 64), mla("bf16", 128)], ids=str)
def test_long_requests_of_several_tiles_each(gpu_backend, shape):
    """Enough work that every worker's ring of buffers wraps, within requests and between them."""
    lengths = [1, 40_000, *[700, 333, 1029, 64] * 50]
    case = Case(gpu_backend, shape, lengths)
    case.q *= 3
    case.check(splits=(None, 1))


@pytest.mark.parametrize("slope", [0.002, 0.05, 1.0, -0.05])
@pytest.mark.parametrize("shape", [*EVERY_FORMAT, mla("nvfp4", 64, dtype=FP16), mla("bf16", 128)], ids=str)
def test_scores_that_keep_rising(backend, shape, slope):
    """Every tile has a new maximum: by too little to force a rescale, by about enough, and by far more."""
    case = Case(backend, shape, [1500])
    case.ramp(slope)
    case.check(splits=(1, None))


@pytest.mark.parametrize("exponent", [-1, 1], ids=["tiny_cache", "huge_cache"])
@pytest.mark.parametrize("shape", [*with_query_dtypes(16), mla("nvfp4", 64), mla("fp8_block", 64)], ids=str)
def test_extreme_magnitudes(backend, shape, exponent):
    """The cache is scaled one way and q the other, so the scores are ordinary."""
    size = (3e6 if shape.dtype == BF16 else 700.0) ** exponent  # BF16 goes far past FP16's range
    scale = size if shape.format in {"fp8", "nvfp4"} else 1.0
    case = Case(backend, shape, [200, 3], 2, scales=(scale, scale))
    # An NVFP4 record's RoPE part has no scale, so it cannot follow.
    scaled = slice(shape.value_dim if shape.mla and shape.format == "nvfp4" else None)
    case.k[..., scaled] *= size
    case.q[..., scaled] /= size
    if not shape.mla:
        case.v *= size
    case.write()
    case.check(splits=(1, 2))


@pytest.mark.parametrize("shape", with_query_dtypes(16), ids=str)
def test_magnitudes_that_differ_by_token_and_head(backend, shape):
    """Block scales run from E4M3's subnormals to its top, and q's rows from zero upwards."""
    case = Case(backend, shape, [150] * 4)
    sizes = torch.tensor([0.01, 1.0, 30.0, 400.0], device=case.device).repeat_interleave(150)
    sizes *= torch.rand(600, generator=case.generator, device=case.device)
    case.k *= sizes[:, None, None]
    if not shape.mla:
        case.v *= sizes[:, None, None]
    case.q /= torch.tensor([0.01, 1.0, 30.0, 400.0], device=case.device)[:, None, None]
    case.q *= torch.logspace(-6, 0.5, shape.heads, device=case.device)[:, None]
    case.q[:, 3] = 0
    case.write()
    case.check(splits=(1, 2))


@pytest.mark.parametrize("shape", with_query_dtypes(16), ids=str)
def test_outliers(backend, shape):
    case = Case(backend, shape, [300, 40])
    for x in [case.k] if shape.mla else [case.k, case.v]:
        x.copy_((2 * case.gaussian(*x.shape)).exp().clamp(max=2000) * x.sign() / 20)
    case.write()
    case.check(splits=(1, 2))


@pytest.mark.parametrize("dtype", [BF16, FP16], ids=["bfloat16", "float16"])
@pytest.mark.parametrize("heads", [8, 16, 64, 128])
def test_block_fp8_scales_need_not_be_powers_of_two(backend, heads, dtype):
    case = Case(backend, mla("fp8_block", heads, dtype=dtype), RAGGED)
    records = case.cache.data.view(torch.uint8).flatten(0, 1)
    scales = records[:, 512:528].view(torch.float32)
    scales *= torch.rand(scales.shape, generator=case.generator, device=case.device) + 0.3
    assert e4m3(records[case.slots, :512]).abs().max() > 200
    case.q *= 4
    case.check(splits=(1, None))


@pytest.mark.parametrize("format", ["fp8", "nvfp4"])
def test_scales_for_each_head(backend, format):
    scales = torch.tensor([[0.03, 1.0, 0.7], [2.0, 0.011, 0.3]], device=backend.device)
    Case(backend, gqa(format, 6, 3), RAGGED, scales=tuple(scales)).check(splits=(1, 2))


@pytest.mark.parametrize("shape", TYPICAL, ids=str)
def test_zero_and_negative_softmax_scales(backend, shape):
    case = Case(backend, shape, [70, 2], 3)
    for case.scale in (0.0, -0.2):
        case.check(splits=(1, 2))


@pytest.mark.parametrize("shape", TYPICAL, ids=str)
def test_float32_output_is_not_rounded_on_the_way(backend, shape):
    case = Case(backend, shape, RAGGED)
    for splits in (1, 3):
        out, _ = case.check(splits=[splits], out_dtype=torch.float32)
        assert out.dtype == torch.float32
        assert (out[-1] != out[-1].to(shape.dtype)).float().mean() > 0.9


def test_auto_chooses_the_device_s_best_backend(device):
    kernels = " ".join(Case(Backend("auto", device), mla("nvfp4"), [5]).plan().kernels)
    assert ("cpu" if device == "cpu" else latens._core.gpus()[0][2]) in kernels


def test_the_named_backend_is_the_one_that_runs(backend, request):
    name, kernels = request.node.callspec.params["backend"], Case(backend, gqa(), [5]).plan().kernels
    if backend.name == "cpu":
        assert name in kernels  # whole, as cpu_avx512 also begins cpu_avx512_bf16
    else:
        assert any(kernel.startswith(f"{name}_") for kernel in kernels)


@st.composite
def problems(draw):
    is_mla = draw(st.booleans())
    format = draw(st.sampled_from(MLA_FORMATS if is_mla else KV_FORMATS))
    common = {
        "page": draw(st.sampled_from([1, 2, 7, 16, 32, 61, 64, 128])),
        "dtype": draw(st.sampled_from(query_dtypes(format))),
    }
    if is_mla:
        shape = mla(format, draw(st.integers(1, 128)), **common)
    else:
        kv_heads, dim = draw(st.integers(1, 5)), draw(st.sampled_from([64, 128, 256]))
        shape = gqa(format, kv_heads * draw(st.integers(1, 17)), kv_heads, dim, **common)
    queries = st.integers(0, 9) if is_mla else st.integers(0, 9) | st.integers(10, 70)
    requests = draw(st.lists(st.tuples(st.integers(0, 400), queries), min_size=1, max_size=5))
    return shape, *zip(*requests, strict=True)


shards = st.integers(1, 4).flatmap(
    lambda world: st.tuples(st.integers(0, world - 1), st.just(world), st.sampled_from([1, 3, 16, 64]))
)


@settings(
    max_examples=40,
    derandomize=True,
    deadline=None,
    database=None,
    phases=["generate"],  # no shrinking: a failing example prints as it is, and soon
    suppress_health_check=list(HealthCheck),
)
@given(
    problem=problems(),
    sharpness=st.sampled_from([0.1, 1, 6]),
    mask=st.sampled_from([{}, {"causal": False}]) | st.fixed_dictionaries({"window": st.integers(1, 300)}),
    extras=st.sets(st.sampled_from(["softcap", "sinks", "tree_mask"])),
    shard=st.none() | shards,
    sharing=st.lists(st.tuples(st.integers(0, 4), st.integers(0, 4), st.integers(1, 400)), max_size=4),
    options=st.sampled_from([{}, {"invariant": True}, {"splits": [1]}, {"splits": [2]}, {"splits": [13]}]),
    seed=st.integers(0, 999),
)
def test_any_problem(backend, problem, sharpness, mask, extras, shard, sharing, options, seed):
    case = Case(backend, *problem, seed=seed, shard=shard)
    case.q *= sharpness
    for request, source, pages in sharing:
        case.share(request % len(case.kv_lens), source % len(case.kv_lens), pages)
    if "causal" in mask or not len(case.q):
        extras = extras - {"tree_mask"}
    case.check(**mask, **case.options(*sorted(extras)), **options)
