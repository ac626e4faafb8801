"""A plan's life: updates, smaller batches, padding, and one plan for many layers."""

import math

import pytest
import torch

from support.cases import TYPICAL, Case, assert_same_bits, gqa, int32

pytestmark = pytest.mark.parametrize("shape", TYPICAL, ids=str)


def call(plan, case):
    return plan(case.q, case.cache, scale=case.scale, **case.outputs())


def test_a_plan_gives_attention_s_bits_in_the_caller_s_tensors(backend, shape):
    case = Case(backend, shape, [300, 0, 41], [2, 1, 5])
    outputs = case.outputs()
    out, lse = case.plan()(case.q, case.cache, scale=case.scale, **outputs)
    assert out is outputs["out"]
    assert lse is outputs["lse"]
    assert_same_bits([out, lse], case.check())


def test_one_plan_serves_many_layers(backend, shape):
    first, second = (Case(backend, shape, [900, 41]) for _ in range(2))
    second.k *= -2
    second.q *= 2
    second.write()
    plan = first.plan()
    for layer in (first, second, first):
        layer.expected().check(*call(plan, layer))


def test_updates_follow_a_growing_batch(backend, shape):
    case = Case(backend, shape, [700, 130, 66])
    plan, lens = case.plan(max_query_len=1), case.lens
    for drop in (66, 65, 2, 1, 0):
        case.lens = lens - drop
        plan.update(case.table, case.lens)
        assert_same_bits(call(plan, case), case.run())
    case.expected().check(*call(plan, case))


def test_update_copies_what_it_needs(backend, shape):
    case = Case(backend, shape, [300, 41], [2, 3])
    plan, expected = case.plan(), case.expected()
    plan.update(*case.batch)
    for tensor in case.batch:
        tensor.zero_()
    expected.check(*call(plan, case))


def test_a_smaller_batch_leaves_padding_rows_empty(backend, shape):
    case = Case(backend, shape, [300, 41, 90, 500], [2, 3, 1, 4])
    plan = case.plan()
    call(plan, case)
    plan.update(case.table[:2], case.lens[:2], case.starts[:3])
    case.kv_lens, case.query_lens = case.kv_lens[:2], case.query_lens[:2]
    case.q[5:] = math.nan
    out, lse = call(plan, case)
    case.expected().check(out, lse)
    assert (out[5:] == 0).all()
    assert (lse[5:] == -math.inf).all()


def test_a_smaller_batch_with_fewer_query_rows(backend, shape):
    case = Case(backend, shape, [300, 41, 90, 500], 2)
    plan, beyond = case.plan(), case.outputs()
    plan.update(case.table[:2], case.lens[:2])
    case.kv_lens, case.query_lens, case.q = case.kv_lens[:2], case.query_lens[:2], case.q[:4]
    outputs = {name: tensor[:4] for name, tensor in beyond.items()}
    case.expected().check(*plan(case.q, case.cache, scale=case.scale, **outputs))
    assert all(tensor[4:].isnan().all() for tensor in beyond.values())


def test_an_update_to_no_requests(backend, shape):
    case = Case(backend, shape, [300, 41], [2, 3])
    plan = case.plan()
    plan.update(case.table[:0], case.lens[:0], int32([0], case.device))
    out, lse = call(plan, case)
    assert (out == 0).all()
    assert (lse == -math.inf).all()


def test_a_plan_without_a_mask(backend, shape):
    case = Case(backend, shape, [300, 2], 4)
    case.expected(causal=False).check(*call(case.plan(causal=False), case))


def test_a_call_must_suit_its_plan(backend, shape):
    case, other = Case(backend, shape, [30]), Case(backend, gqa("fp16", 4, 4, 256), [30])
    plan, outputs = case.plan(), case.outputs()
    with pytest.raises((ValueError, TypeError), match=r"\bq\b|cache"):
        call(plan, other)
    with pytest.raises(ValueError, match=r"\bq\b"):
        plan(case.q.repeat(2, 1, 1), case.cache, scale=1.0)
    with pytest.raises(ValueError, match=r"page_table|kv_lens"):
        plan.update(case.table.repeat(2, 1), case.lens.repeat(2))
    with pytest.raises(ValueError, match="page_table"):
        plan.update(case.table.repeat(1, 2), case.lens)
    with pytest.raises((ValueError, TypeError), match="lse"):
        plan(case.q, case.cache, scale=1.0, out=outputs["out"], lse=outputs["lse"].to(torch.float16))
    assert outputs["out"].isnan().all()
    case.expected().check(*call(plan, case))
