"""Attention on a cache with a key transform means what it does on any other."""

import math

import pytest
import torch

from support import prefix_cases
from support.cases import FP16, Case, assert_same_bits, gqa, int32, mla
from support.refusals import refused
from support.runtime import captured
from support.sparse_cases import draw
from support.transforms import TransformedCase

SHAPES = [gqa("nvfp4"), gqa("fp8", 6, 2, 64, page=5, dtype=FP16), mla("nvfp4"), mla("fp8", 64, page=16)]
every_shape = pytest.mark.parametrize("shape", SHAPES, ids=str)
two_shapes = pytest.mark.parametrize("shape", SHAPES[::2], ids=str)
# Prompts of one token and of several, decodes, a chunk, more queries than keys, and no keys or no queries.
KV_LENS, QUERY_LENS = [1, 5, 300, 2, 150, 3, 0, 64], [1, 5, 1, 1, 70, 4, 1, 0]


@every_shape
@pytest.mark.parametrize("residuals", [True, False])
def test_a_mixed_batch(backend, shape, residuals):
    TransformedCase(backend, shape, KV_LENS, QUERY_LENS, residuals=residuals).check(splits=(None, 3))


@two_shapes
def test_a_prompt_long_enough_for_threads_to_take_several_heads(gpu_backend, shape):
    TransformedCase(gpu_backend, shape, [700] * 4, 700).check()


@every_shape
def test_decode(backend, shape):
    scales = 0.3, 1.0 if shape.mla else 2.0
    TransformedCase(backend, shape, [1, 2, 700, 65], scales=scales).check(splits=(None, 1))


@two_shapes
@pytest.mark.parametrize("names", ["window", "sinks", "tree_mask", "window sinks tree_mask"])
def test_masks_and_sinks(backend, shape, names):
    case = TransformedCase(backend, shape, [1, 9, 40, 200, 0], [1, 9, 8, 3, 1])
    case.check(splits=(None, 2), **case.options(*names.split()))


@two_shapes
def test_without_the_causal_mask(backend, shape):
    TransformedCase(backend, shape, KV_LENS, QUERY_LENS).check(causal=False)


@two_shapes
@pytest.mark.parametrize("mean", [True, False])
def test_softcap_acts_on_the_original_scores(backend, shape, mean):
    case = TransformedCase(backend, shape, KV_LENS, QUERY_LENS, mean=mean)
    options = case.options("softcap", "sinks")
    if mean and backend.tuned:
        with refused("softcap", "portable"):
            case.run(**options)
        options["backend"] = "auto"
    case.check(splits=(None, 2), **options)


@two_shapes
@pytest.mark.parametrize("rank", [0, 1])
def test_shards(backend, shape, rank):
    case = TransformedCase(backend, shape, [1, 4, 200], [1, 4, 6], shard=(rank, 2, 3))
    case.check(**case.options("sinks"))


@two_shapes
@pytest.mark.parametrize("block_size", [None, 16])
def test_a_selection_reads_no_residuals(backend, shape, block_size):
    case = TransformedCase(backend, shape, [3, 200, 90], [3, 1, 20], refined=False)
    case.check(**draw(case, 6, block_size), **case.options("sinks"))


@pytest.mark.parametrize("shape", [gqa("nvfp4", 8, 4), mla("nvfp4", 8)], ids=str)
def test_shared_prefixes(backend, shape, monkeypatch):
    monkeypatch.setattr(prefix_cases, "Case", TransformedCase)
    case = prefix_cases.sharing(backend, shape)
    assert any(name.endswith("on_shared_prefixes") for name in case.plan().kernels)
    case.check()


def test_eight_bit_queries(backend):
    case = TransformedCase(backend, gqa("fp8"), [1, 90], [1, 40])
    codes, q_scale = (case.q.float() * 8).to(torch.float8_e4m3fn), torch.tensor([0.125, 0.25]).to(case.device)
    case.q = (codes.float() * q_scale.repeat_interleave(4)[:, None]).bfloat16()
    expected, case.q = case.expected(eight_bits="qkvp" * (backend.name == "sm90")), codes
    assert case.rounds_to_fp8() == (backend.name == "sm90")
    case.check(expected=expected, q_scale=q_scale)


@two_shapes
def test_a_bias_of_hundreds_costs_no_precision(backend, shape):
    """No 16-bit type could hold these keys, so the promised bound would test nothing."""
    case = TransformedCase(backend, shape, [300, 40], [1, 7], bias=300, residuals=False)
    expected, (out, lse) = case.expected(), case.run(out_dtype=torch.float32)
    centre = case.cache.transform.mean[0, : shape.value_dim] if shape.mla else 0
    assert (out - expected.out).norm() < 3e-3 * (expected.out - centre).norm()
    assert (lse - expected.lse).abs().max() < 3e-3


@two_shapes
def test_a_plan_with_padding_and_a_smaller_step(backend, shape):
    case = TransformedCase(backend, shape, [70, 1, 20], [2, 1, 5])
    plan, sinks = case.plan(), case.options("sinks")
    assert (plan.kernels[0], plan.kernels[-1]) == ("prepare_queries", "finish_rows")
    expected = case.expected(**sinks)
    expected.check(*plan(case.q, case.cache, scale=case.scale, **sinks, **case.outputs()))
    plan.update(case.table[:2], case.lens[:2], case.starts[:3])
    out, lse = plan(case.q[:6], case.cache, scale=case.scale, **sinks)
    assert (lse[:3] - expected.lse[:3]).abs().max() < 5e-3
    assert not out[3:].any()
    assert (lse[3:] == -math.inf).all()


def test_a_plan_is_for_caches_with_a_transform_or_for_those_without(backend):
    cases = [kind(backend, gqa("fp8"), [9]) for kind in (Case, TransformedCase)]
    for planned, other in cases, cases[::-1]:
        with refused("transform"):
            planned.plan()(other.q, other.cache, scale=1.0)


@two_shapes
def test_a_graph_follows_new_lengths(gpu_backend, shape):
    case = TransformedCase(gpu_backend, shape, [200, 1, 70])
    plan, results, lens = case.plan(), case.outputs(), int32([0, 0, 1], case.device)

    def step():
        plan.update(case.table, lens)
        plan(case.q, case.cache, scale=case.scale, **results)

    graph, _ = captured(step)
    lens.copy_(case.lens)
    graph.replay()
    case.expected().check(*results.values())


@two_shapes
def test_invariant_rows_do_not_depend_on_the_batch(backend, shape):
    case = TransformedCase(backend, shape, [1500, 40, 1])
    together = case.run(invariant=True)
    case.q, case.table, case.lens = case.q[:1], case.table[:1], case.lens[:1]
    assert_same_bits(case.run(invariant=True), [result[:1] for result in together])
