"""Many queries on a paged cache. The large cases are for GPUs, whose prefill has kernels of its own."""

import itertools
import random

import pytest
import torch

from support.cases import FP16, KV_FORMATS, Case, assert_same_bits, gqa, query_dtypes
from support.runtime import captured

DIMS = [(64, 64), (128, 128), (256, 256), (192, 128), (192, 192)]
KINDS = [gqa("bf16"), gqa("nvfp4", 3, 1, 64), gqa("fp8", 2, 2, 256), gqa("fp16", 2, 2, 192, v_dim=128)]
every_kind = pytest.mark.parametrize("shape", KINDS, ids=str)


def matrix():
    """Every dimension, format, query type and kind of page. Groups take turns."""
    groups = itertools.cycle([1, 3, 4, 8, 3])
    for (dim, v_dim), format, page in itertools.product(DIMS, KV_FORMATS, [16, 64, 3]):
        for dtype in query_dtypes(format):
            yield gqa(format, 2 * next(groups), 2, dim, v_dim=v_dim, page=page, dtype=dtype)


@pytest.mark.parametrize("shape", list(matrix()), ids=str)
def test_matrix(gpu_backend, shape):
    """Whole prompts, chunks, a decode and more queries than keys, with full and part-filled tiles."""
    scales = (0.3, 2.0) if shape.format in {"fp8", "nvfp4"} else (1.0, 1.0)
    case = Case(gpu_backend, shape, [128, 259, 700, 0, 513, 50], [128, 259, 97, 2, 1, 190], scales=scales)
    case.q *= 4
    backend = gpu_backend.name if shape.is_tuned_on(gpu_backend) else "auto"
    case.check(splits=(None, 3), backend=backend)
    case.check(causal=False, backend=backend)


@every_kind
@pytest.mark.parametrize("name", ["window", "softcap", "sinks", "tree_mask", "all"])
def test_options(gpu_backend, shape, name):
    shard = (0, 2, 3) if name == "all" else None
    case = Case(gpu_backend, shape, [300, 900, 40], [250, 131, 70], shard=shard)
    case.q *= 3
    names = ["window", "softcap", "sinks", "tree_mask"] if name == "all" else [name]
    case.check(splits=(None, 2), **case.options(*names))


@every_kind
def test_lengths_around_the_edges_of_tiles(gpu_backend, shape):
    edges = [1, 31, 33, 63, 64, 65, 127, 128, 129]
    query_lens, contexts = zip(*itertools.product(edges, [0, 1, 63, 128]), strict=True)
    case = Case(gpu_backend, shape, map(sum, zip(query_lens, contexts, strict=True)), query_lens)
    case.q *= 4
    case.check()


@pytest.mark.parametrize("shape", KINDS[:2], ids=str)
def test_a_prompt_in_chunks(backend, shape):
    case = Case(backend, shape, [300], 300)
    case.q *= 3
    expected, q, results = case.expected(), case.q, []
    for start, end in itertools.pairwise([0, 128, 129, 200, 203, 300]):
        case.q = q[start:end]
        case.lens.fill_(end)
        results.append(case.run())
    expected.check(*map(torch.cat, zip(*results, strict=True)))


@every_kind
def test_a_mixed_batch_of_thousands_of_tiles(gpu_backend, shape):
    """Enough work that every worker's ring of buffers wraps, within tiles and between them."""
    kinds = [(1, 700), (4, 65), (0, 9), (70, 70), (260, 260), (130, 400)]
    query_lens, kv_lens = zip((1100, 5000), *random.Random(0).choices(kinds, k=600), strict=True)
    case = Case(gpu_backend, shape, kv_lens, query_lens)
    case.q *= 3
    case.check()


@pytest.mark.parametrize("slope", [0.002, 0.05, 1.0, -0.05])
@pytest.mark.parametrize("shape", [*KINDS, gqa("nvfp4", dtype=FP16)], ids=str)
def test_scores_that_keep_rising(gpu_backend, shape, slope):
    case = Case(gpu_backend, shape, [1500], 200)
    case.ramp(slope)
    case.check(splits=(1, None))


@every_kind
def test_invariant_bits_alone_and_in_a_batch(gpu_backend, shape):
    case = Case(gpu_backend, shape, [2000, 300, 900], [150, 300, 1])
    together = case.check(invariant=True)
    case.q, case.table, case.lens, case.starts = case.q[:150], case.table[:1], case.lens[:1], None
    assert_same_bits(case.run(invariant=True), [result[:150] for result in together])


@every_kind
def test_a_plan_gives_the_same_bits_on_every_replay(gpu_backend, shape):
    """A race, or a counter that is not reset, shows as a difference."""
    case = Case(gpu_backend, shape, [1000, 3000, *[500] * 40], [1000, 300, *[1] * 40])
    plan, outputs, first = case.plan(), case.outputs(), case.check()
    graph, results = captured(lambda: plan(case.q, case.cache, scale=case.scale, **outputs))
    for _ in range(30):
        outputs["out"].fill_(torch.nan)
        graph.replay()
        assert_same_bits(results, first)
