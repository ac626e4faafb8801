"""The shapes that sm90 alone is tuned for: other latents and head sizes, and interleaved V scales."""

import itertools

import pytest

from support.cases import SM90_ALONE, Case, gqa, interleave_v_scales, mla, query_dtypes
from support.sparse_cases import draw
from support.transforms import TransformedCase

RAGGED = [1, 0, 63, 64, 130, 17, 555]


def shapes(group):
    pages = itertools.cycle([64, 3, 16, 53, 8])
    for _ in range(group):  # so that a shape's page differs between groups
        next(pages)
    for (is_mla, key_dim, value_dim), formats in SM90_ALONE.items():
        for format in formats:
            for dtype in query_dtypes(format):
                common = {"page": next(pages), "dtype": dtype}
                if is_mla:
                    yield mla(format, group, latent=value_dim, rope=key_dim - value_dim, **common)
                else:
                    yield gqa(format, 2 * group, 2, key_dim, **common)


def each_shape(*groups, formats=("bf16", "fp8", "nvfp4")):
    chosen = [shape for group in groups for shape in shapes(group) if shape.format in formats]
    return pytest.mark.parametrize("shape", chosen, ids=str)


@pytest.fixture
def sm90(gpu_backend):
    if gpu_backend.name != "sm90":
        pytest.skip("these shapes are tuned for sm90 alone")
    return gpu_backend


@each_shape(3, 16, 22, 64, 70)
def test_each_tile_of_rows(sm90, shape):
    case = Case(sm90, shape, RAGGED, scales=(0.3, 2.0) if shape.format != "bf16" else (1.0, 1.0))
    case.check()
    case.q *= 8  # peaked scores, where a wrong rescale or merge shows
    case.check(splits=(1, 3))


@each_shape(8)
def test_a_mixed_batch_with_every_option(sm90, shape):
    case = Case(sm90, shape, [300, 70, 9, 0, 2, 129, 64], [1, 40, 0, 2, 5, 4, 19])
    case.q *= 3
    case.check(causal=False)
    case.check(splits=(None, 2), **case.options("window", "softcap", "sinks", "tree_mask"))


@each_shape(8, 64, formats=["fp8", "nvfp4"])
def test_a_transform(sm90, shape):
    TransformedCase(sm90, shape, RAGGED).check(splits=(None, 2))


@each_shape(8, 64, formats=["nvfp4"])
def test_a_sum_that_is_flushed(sm90, shape):
    Case(sm90, shape, [17_000, 5]).check(splits=(1,))


@pytest.mark.parametrize("block_size", [4, 8])
@pytest.mark.parametrize("shape", [gqa("nvfp4", 12, 1, 192), gqa("nvfp4", 16, 2, 256, page=64)], ids=str)
def test_small_blocks(sm90, shape, block_size):
    case = Case(sm90, shape, [3, 2500, 90], [3, 1, 2])
    case.check(**draw(case, 512, block_size))


@pytest.mark.parametrize("block_size", [None, 128])
@pytest.mark.parametrize(("group", "queries", "page"), [(16, 1, 128), (3, 2, 4), (16, 5, 20)])
def test_interleaved_v_scales(sm90, group, queries, page, block_size):
    case = Case(sm90, gqa("nvfp4", 4 * group, 4, page=page), [7, 63, 64, 130, 17, 555], queries)
    case.q *= 4
    selection = draw(case, 3, block_size) if block_size else {}
    expected = case.expected(**selection)
    interleave_v_scales(case.cache)
    case.check(splits=(None, 2), expected=expected, **selection)
