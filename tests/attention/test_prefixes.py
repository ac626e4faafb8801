"""Requests whose page tables begin alike. A GPU looks for them only where many bytes are at stake."""

import pytest
import torch

from support.cases import INT_MAX, assert_same_bits, memory_of
from support.prefix_cases import SHAPES, sharing
from support.runtime import captured

some_shapes = pytest.mark.parametrize("shape", [SHAPES[0], SHAPES[5]], ids=str)


def common(case):
    """How many pages every request has."""
    return min(case.kv_lens) // case.shape.page


def assert_was_shared(case, result, **options):
    """With a copy of its pages for each request, keys are summed in another order and leave other bits."""
    used = case.table != INT_MAX
    pages = case.table[used].long()
    unshared = case.shape.cache(len(pages), case.device)
    for name, tensor in memory_of(unshared).items():
        tensor.view(torch.uint8).copy_(memory_of(case.cache)[name].view(torch.uint8)[pages])
    case.cache, case.table[used] = unshared, torch.arange(len(pages), device=case.device).int()
    assert not torch.equal(case.run(**options)[1], result[1])


@some_shapes
def test_a_plan_may_leave_prefixes_unshared(backend, shape):
    case = sharing(backend, shape)
    plan = case.plan(share_prefixes=False)
    assert not any(name.endswith("on_shared_prefixes") for name in plan.kernels)
    case.expected().check(*plan(case.q, case.cache, scale=case.scale))


@pytest.mark.parametrize("shape", SHAPES, ids=str)
def test_groups_in_any_order(backend, shape):
    case = sharing(backend, shape)
    assert any(name.endswith("on_shared_prefixes") for name in case.plan().kernels)
    assert_was_shared(case, case.check())


@some_shapes
def test_with_every_option_but_a_window(backend, shape):
    case = sharing(backend, shape, [2, 1, 2, 2, 1, 2, 2, 1, 2], shard=(0, 2, 3))
    options = case.options("softcap", "sinks", "tree_mask")
    assert_was_shared(case, case.check(**options), **options)


@some_shapes
def test_beside_prefill_and_with_more_rows_than_a_tile(backend, shape):
    case = sharing(backend, shape, [1, 150, *[2] * 36, 70, 1])
    assert_was_shared(case, case.check())


@some_shapes
def test_pages_shared_in_other_patterns(backend, shape):
    case = sharing(backend, shape)
    case.table[2, 0], case.table[4, 3] = case.table[1, 0], case.table[0, 2]
    case.table[-1, 1 : common(case)] = case.table[1, 1 : common(case)]
    case.find_slots()
    case.check()
    case.check(window=300)


@some_shapes
def test_invariant_bits_do_not_depend_on_sharing(backend, shape):
    case = sharing(backend, shape)
    together = case.run(invariant=True)
    case.q, case.table, case.lens, case.starts = case.q[2:3], case.table[2:3], case.lens[2:3], None
    assert_same_bits(case.run(invariant=True), [result[2:3] for result in together])


@some_shapes
def test_a_graph_finds_groups_as_they_come_and_go(gpu_backend, shape):
    case = sharing(gpu_backend, shape)
    plan, outputs, shared = case.plan(), case.outputs(), case.table.clone()

    def step():
        plan.update(*case.batch)
        return plan(case.q, case.cache, scale=case.scale, **outputs)

    graph, results = captured(step)
    apart = shared.clone()
    for request in range(len(apart)):
        apart[request, : common(case)] = shared[request, : common(case)].roll(request)
    for table in [shared, apart, shared]:
        case.table.copy_(table)
        graph.replay()
        assert_same_bits(results, case.run())
