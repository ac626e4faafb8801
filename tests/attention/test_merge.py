"""Merging partial results."""

import math

import pytest
import torch

import latens
from support.cases import BF16, FP16, TYPICAL, Case, assert_same_bits, poisoned_allocations
from support.merge_cases import assert_merged, partials


def merge(*arguments, **options):
    with poisoned_allocations():
        return latens.merge(*arguments, **options)


@pytest.mark.parametrize("dtype", [BF16, FP16, torch.float32], ids=str)
@pytest.mark.parametrize(("parts", "dim"), [(1, 64), (2, 512), (3, 80), (8, 576), (70, 16), (300, 128)])
@pytest.mark.parametrize("offset", [0, 200, -200])
def test_merge(device, dtype, parts, dim, offset):
    outs, lses = partials(device, parts, dim, dtype)
    lses += offset
    stacked = merge(outs, lses)
    assert stacked[0].dtype == dtype
    assert_merged(*stacked, outs, lses)
    assert_same_bits(merge(list(outs), list(lses)), stacked)


def test_all_at_once_equals_one_at_a_time(device):
    outs, lses = partials(device, 40)
    lses[::3, 0] = lses[:20, 1] = -math.inf
    out, lse = outs[0], lses[0]
    for part in range(1, 40):
        out, lse = merge([out, outs[part]], [lse, lses[part]])
    torch.testing.assert_close((out, lse), merge(outs, lses), rtol=1e-5, atol=1e-5)
    assert_merged(out, lse, outs, lses)


def test_an_absent_part_may_hold_anything(device):
    outs, lses = partials(device, 3)
    outs[1], lses[1] = math.nan, -math.inf
    outs[:, 2], lses[:, 2] = math.nan, -math.inf
    out, lse = merge(outs, lses)
    assert_same_bits([out, lse], merge(outs[::2], lses[::2]))
    assert_merged(out, lse, outs, lses)
    assert (out[2] == 0).all()
    assert (lse[2] == -math.inf).all()


def test_no_tokens_and_very_many(device):
    for tokens in (0, 70_000):
        outs, lses = partials(device, 2, 16, tokens=tokens)
        assert_merged(*merge(outs, lses), outs, lses)


def test_parts_with_their_own_strides(device):
    outs, lses = partials(device, 2, dtype=BF16)
    head_major = outs[0].transpose(0, 1).contiguous().transpose(0, 1)
    sliced = torch.cat([outs[1], outs[1]], 2)[..., 64:]
    wide_lse = torch.cat([lses[1], lses[1]], 1)[:, 3:]
    assert_same_bits(merge([head_major, sliced], [lses[0], wide_lse]), merge(outs, lses))


def test_float32_output(device):
    outs, lses = partials(device, 4, dtype=BF16)
    out, lse = merge(outs, lses, out_dtype=torch.float32)
    assert out.dtype == torch.float32
    assert_merged(out, lse, outs, lses)


@pytest.mark.parametrize("shape", TYPICAL, ids=str)
def test_attention_in_two_halves(backend, shape):
    case = Case(backend, shape, [300, 150], 2)
    case.q *= 4
    expected, pages = case.expected(), 128 // shape.page
    table, lens = case.table, case.lens
    case.table, case.lens = table[:, :pages], torch.full_like(lens, 128)
    early = case.run(causal=False, out_dtype=torch.float32)
    case.table, case.lens = table[:, pages:], lens - 128
    late = case.run(out_dtype=torch.float32)
    expected.check(*merge(*zip(early, late, strict=True)))


def test_bad_parts(device):
    outs, lses = partials(device, 2)
    for name, arguments in [
        ("outs", ([], [])),
        ("lses", (outs, lses[:1])),
        ("lses", (outs, lses[:, :4])),
        ("lses", (outs, lses.to(BF16))),
        ("outs", (outs.double(), lses)),
        ("outs", ([outs[0], outs[1, ..., :32]], lses)),
        ("outs", (outs[..., ::2], lses)),
        ("outs", ([outs[0], None], lses)),
    ]:
        with pytest.raises((ValueError, TypeError), match=name):
            latens.merge(*arguments)
    with pytest.raises((ValueError, TypeError), match="out_dtype"):
        latens.merge(outs, lses, out_dtype=torch.int32)
