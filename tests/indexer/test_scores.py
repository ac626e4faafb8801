"""block_scores and token_scores against float64."""

import itertools
import math

import pytest
import torch

import latens
from support.cases import BF16, FP16, INT_MAX, assert_same_bits, memory_of, query_dtypes
from support.indexers import FORMATS, IndexCase, index
from support.matrices import BLOCKS
from support.refusals import refused

MIXED = ([700, 0, 129, 3, 40, 2300], [1, 2, 70, 5, 0, 4])  # with no keys, too few keys and no queries
every_format = pytest.mark.parametrize("format", FORMATS)


@pytest.mark.parametrize(
    "shape", [index(format, dtype=dtype) for format in FORMATS for dtype in query_dtypes(format)], ids=str
)
def test_a_mixed_batch(backend, shape):
    scales = (0.25 if shape.format in ("fp8", "nvfp4") else 1.0, 1.0)
    IndexCase(backend, shape, *MIXED, scales=scales).check_both()


@pytest.mark.parametrize("block_size", [16, 32, 48, 64, 128, 256])
@pytest.mark.parametrize("format", ["bf16", "nvfp4", "mxfp4"])
def test_block_sizes(backend, format, block_size):
    IndexCase(backend, index(format, 3), [2600, 17, 300], [2, 17, 100]).check_blocks(block_size)


@pytest.mark.parametrize("page", [1, 3, 8, 64, 256])
@pytest.mark.parametrize("format", ["bf16", "fp8_block", "mxfp4"])
def test_page_sizes(backend, format, page):
    IndexCase(backend, index(format, page=page), [page + 1, 513], 2).check_both(32)


@pytest.mark.parametrize(
    ("format", "dim"),
    [
        *itertools.product(["bf16", "fp8_block", "nvfp4"], [16, 48, 64, 192, 576]),
        *itertools.product(["mxfp4"], [32, 64, 96, 192, 576]),
    ],
)
def test_dimensions(backend, format, dim):
    IndexCase(backend, index(format, 20, dim=dim), [200, 70], [1, 4]).check_both(16)


@pytest.mark.parametrize("heads", [1, 7, 20, 64, 100, 130])
def test_head_counts(backend, heads):
    IndexCase(backend, index("bf16", heads), [150, 600], [7, 1]).check_both(64)


@pytest.mark.parametrize("format", ["bf16", "fp8", "nvfp4"])
def test_an_ordinary_cache(backend, format):
    scale = 1.0 if format == "bf16" else torch.tensor([0.5, 2.0, 0.125], device=backend.device)
    IndexCase(backend, index(format, 15, 3, v_dim=64), [300, 90], [1, 60], scales=(scale, 1.0)).check_blocks(
        64
    )


def test_a_prefill_of_several_stretches(backend):
    IndexCase(backend, index(heads=2), [4500], [330]).check_blocks()


@pytest.mark.parametrize("format", ["bf16", "fp8_block", "mxfp4"])
def test_token_scores_of_a_prefill_of_several_stretches(backend, format):
    IndexCase(backend, index(format, 24), [4500, 2100], [19, 8]).check_tokens()


def test_more_requests_than_the_planner_has_threads(backend):
    IndexCase(backend, index(heads=2), [i % 37 for i in range(600)], [i % 3 for i in range(600)]).check_both(
        16
    )


@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_sixteen_bit_weights(backend, dtype):
    case = IndexCase(backend, index(), [100], 3)
    case.weights = case.weights.to(dtype)
    case.check_tokens()


@pytest.mark.parametrize("format", ["fp32", *FORMATS])
@pytest.mark.parametrize("dim", [32, 80])
def test_the_cpu_takes_float32_and_any_block_size(backend, format, dim):
    if backend.device != "cpu":
        pytest.skip("only the CPU takes float32")
    dim += -dim % BLOCKS.get(format, 1)
    IndexCase(backend, index(format, dim=dim, dtype=torch.float32), [333, 9], [2, 9]).check_both(7)


@pytest.mark.parametrize("format", ["fp8", "nvfp4", "mxfp4"])
def test_queries_far_outside_fp16s_range(backend, format):
    case = IndexCase(backend, index(format), [200], 2)
    case.q *= torch.tensor([1e-12, 1, 3e5, 1e20], dtype=BF16, device=case.device)[:, None]
    case.check_blocks(16)


@pytest.mark.parametrize("kv_heads", [1, 2])
def test_mxfp4_keys_far_outside_fp16s_range(backend, kv_heads):
    """Each block has a size of its own, and each head of a group sees one block alone."""
    case = IndexCase(backend, index("mxfp4", 4 * kv_heads, kv_heads), [200], 2)
    exponents = torch.randint(-100, 101, (200, kv_heads, 4), generator=case.generator, device=case.device)
    case.k *= exponents.float().exp2().repeat_interleave(32, -1)
    case.q *= torch.eye(4, device=case.device).repeat_interleave(32, -1).repeat(kv_heads, 1)
    case.write()
    case.check_both(16)


@pytest.mark.parametrize("name", ["block_scores", "token_scores"])
def test_mxfp4_refuses_fp16_queries(backend, name):
    with refused("index_q", "bfloat16", "float16"):
        IndexCase(backend, index("mxfp4", dtype=FP16), [20]).call(name)


def test_mxfp4_pages_that_end_with_their_scales(backend):
    case = IndexCase(backend, index("mxfp4", 64, page=64), [700, 65], [1, 9])
    packed = case.cache
    pages = torch.full((packed.num_pages, 64 * 68), 0xFF, dtype=torch.uint8, device=case.device)
    k, scales = (part.view(len(pages), 64, 1, -1) for part in pages.split([64 * 64, 64 * 4], 1))
    case.cache = latens.KVCache.wrap(k, None, format="mxfp4", k_block_scales=scales)
    case.write()
    assert torch.equal(pages, torch.cat([packed.k.flatten(1), packed.k_block_scales.flatten(1)], 1))
    case.check_both()


def test_a_block_of_negative_products_stays_negative(backend):
    case = IndexCase(backend, index(), [130], 3)
    case.q, case.k = case.q.abs(), -case.k.abs()
    case.write()
    assert (case.check_blocks() < 0).all()


@every_format
def test_unused_memory_never_reaches_a_score(backend, format):
    cases = [IndexCase(backend, index(format), [17, 200], [1, 40], unused=byte) for byte in (0, 0xFF)]
    for name in ("block_scores", "token_scores"):
        assert_same_bits(*([case.call(name)] for case in cases))


@every_format
def test_a_nan_key_spoils_only_the_scores_that_see_it(backend, format):
    case = IndexCase(backend, index(format), [200], 50)
    page, offset = divmod(int(case.slots[170]), case.shape.page)
    for tensor in memory_of(case.cache).values():
        tensor.view(torch.uint8)[page, offset] = 0xFF
    assert case.check_blocks(32).isnan().sum() == 30 * 4
    assert case.check_tokens().isnan().sum() == 30


def test_rows_past_the_last_request_see_nothing(backend):
    case = IndexCase(backend, index(), [50, 60], [2, 3])
    case.q = torch.cat([case.q, torch.full_like(case.q, math.nan)])
    case.weights = torch.cat([case.weights, torch.full_like(case.weights, math.nan)])
    case.check_both()
    assert (case.call("select_blocks", k=2)[5:] == -1).all()


@pytest.mark.parametrize(("kv_lens", "query_lens"), [([], 1), ([], []), ([5], [0]), ([0, 0], 1)])
def test_nothing_to_score(backend, kv_lens, query_lens):
    case = IndexCase(backend, index(), kv_lens, query_lens)
    for width in (case.table.shape[1], 0) if sum(kv_lens) == 0 else (2,):
        case.table = case.table[:, :width]
        assert (case.call("block_scores") == -math.inf).all()
        assert case.call("token_scores").shape == (len(case.q), 16 * width)
        assert torch.equal(case.call("select_tokens", k=3).cpu(), torch.full((len(case.q), 3), -1).int())


def shifted(tensor, by):
    """A copy whose rows lie `by` elements into longer ones."""
    wider = torch.full(
        (*tensor.shape[:-1], (tensor.shape[-1] + by) * tensor.itemsize), 0xFF, dtype=torch.uint8
    )
    view = wider.to(tensor.device).view(tensor.dtype)[..., by:]
    view.view(torch.uint8).copy_(tensor.view(torch.uint8))
    return view


@every_format
@pytest.mark.parametrize("by", [1, 16])
def test_strided_inputs(backend, format, by):
    case = IndexCase(backend, index(format), [90, 300], [3, 20])
    case.q, case.weights, case.table = (shifted(tensor, by) for tensor in (case.q, case.weights, case.table))
    memory = {name: shifted(tensor, by) for name, tensor in memory_of(case.cache).items()}
    case.cache = latens.KVCache.wrap(v=None, format=format, **memory)
    if by == 1 and backend.tuned:
        with pytest.raises(ValueError, match=f"backend {backend.name} cannot score"):
            case.call("block_scores", backend=backend.name)
    else:
        case.check_both()


@pytest.mark.parametrize("format", ["bf16", "nvfp4", "mxfp4"])
def test_long_requests_among_short_ones(gpu_backend, format):
    IndexCase(gpu_backend, index(format), [300_000, 5, 70_001], [1, 1, 2]).check_both()


def test_every_block_of_a_gpu_runs_several_tasks(gpu_backend):
    IndexCase(gpu_backend, index(heads=8), [9000, 2000], [1200, 2000]).check_blocks()


@pytest.mark.parametrize("name", ["block_scores", "select_blocks", "select_tokens"])
def test_wrong_indices_stay_inside_the_tensors(gpu_backend, name, monkeypatch):
    case = IndexCase(gpu_backend, index(), [100, 300, 50], [2, 70, 1])
    options = {"k": 4} if "select" in name else {}
    good = case.call(name, **options)
    case.table[1] = torch.tensor([-7, INT_MAX] * 10)
    case.lens[1:] = torch.tensor([INT_MAX, -INT_MAX])
    case.starts[-1] = INT_MAX
    monkeypatch.setenv("LATENS_CHECK", "0")
    assert_same_bits([case.call(name, **options)[:2]], [good[:2]])
    monkeypatch.setenv("LATENS_CHECK", "1")
    with pytest.raises(ValueError, match="query_starts"):
        case.call(name, **options)
