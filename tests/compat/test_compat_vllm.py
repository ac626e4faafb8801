"""latens.compat.vllm against float64, and against Latens's own caches."""

import math

import pytest
import torch

from latens.compat import vllm as ops
from support import reference
from support.cases import assert_same_bits, fill, gqa, memory_of, mla
from support.drop_ins import case_on, check


@pytest.mark.parametrize(("heads", "page", "with_lse"), [(16, 16, True), (32, 64, False), (128, 128, True)])
def test_mla_decode(device, heads, page, with_lse):
    case = case_on(device, mla(heads=heads, page=page), [128, 1024, 2])
    out, lse = (
        case.q.new_full((3, 128, 512), 7),
        torch.full((3, 128) if with_lse else (0,), 7.0, device=device),
    )
    q_nope, q_pe = (part.contiguous() for part in case.q.tensor_split([512], 2))
    workspace = out.new_empty(ops.sm100_cutlass_mla_get_workspace_size(1024, 3, 132, -1))
    ops.sm100_cutlass_mla_decode(
        out, lse, q_nope, q_pe, case.cache.data, case.lens, case.table, workspace, case.scale, -1
    )
    check(case.expected(), out[:, :heads], lse[:, :heads] if with_lse else None)
    assert (out[:, heads:] == 7).all()


@pytest.mark.parametrize(
    ("tokens", "heads", "dim", "with_context"), [(256, 4, 32, None), (613, 48, 96, 600), (1, 8, 256, 0)]
)
@pytest.mark.parametrize("turned", [False, True], ids=["dense lse", "strided lse"])
def test_merge(device, tokens, heads, dim, with_context, turned):
    torch.manual_seed(0)
    outs, lses = (
        torch.randn(2, tokens, heads, dim).to(device, torch.bfloat16),
        torch.randn(3, tokens, heads).to(device),
    )
    lses[0, ::3], lses[1, ::5] = math.inf, -math.inf
    outs[0, ::3] = outs[1, ::5] = math.nan
    absent = lses[:2].masked_fill(lses[:2].isinf(), -math.inf)
    absent[0, tokens if with_context is None else with_context :] = -math.inf
    out, theirs = (
        torch.empty_like(outs[0]),
        lses.transpose(1, 2) if turned else lses.transpose(1, 2).contiguous(),
    )
    ops.merge_attn_states(out, outs[0], theirs[0], outs[1], theirs[1], theirs[2], with_context)
    expected_out, expected_lse = reference.merge(outs, absent)
    torch.testing.assert_close(out, expected_out.bfloat16())
    torch.testing.assert_close(theirs[2].T, expected_lse.float())
    ops.merge_attn_states(
        again := torch.empty_like(out), outs[0], theirs[0], outs[1], theirs[1], None, with_context
    )
    assert torch.equal(again, out)


@pytest.mark.parametrize(
    ("name", "shape"),
    [
        ("auto", mla()),
        ("fp8", mla("fp8")),
        ("fp8_ds_mla", mla("fp8_block")),
        ("nvfp4_ds_mla", mla("nvfp4")),
        ("auto", gqa("fp16")),
        ("fp8_e4m3", gqa("fp8")),
    ],
    ids=str,
)
def test_cache_writers_take_padded_inputs(device, name, shape):
    case = case_on(device, shape, [42], scales=(0.5, 2.0) if shape.format == "fp8" else (1.0, 1.0))
    slots, scales = case.slots[:40].clone(), torch.tensor([0.5, 2.0], device=device)
    slots[3] = -1
    a, b = (case.v[:, 0], case.k[:, 0, 512:]) if shape.mla else (case.k, case.v)
    fill(case.cache).append(a[:40], b[:40], slots)
    expected = list(memory_of(case.cache).values())
    buffers = [x.clone() if name == "auto" else x.view(torch.uint8).clone() for x in expected]
    for buffer in buffers:
        buffer.view(torch.uint8).fill_(0xFF)
    if shape.mla:
        ops.concat_and_cache_mla(a, b, *buffers, slots, name, scales[0])
    else:
        ops.reshape_and_cache_flash(a, b, *buffers, slots, name, *scales)
    assert_same_bits([x.view(torch.uint8) for x in buffers], [x.view(torch.uint8) for x in expected])


def test_what_cannot_be_honoured_is_refused_by_name():
    rows, one = torch.zeros(1, 1, 16), torch.ones(1)
    with pytest.raises(ValueError, match="output_scale is not supported"):
        ops.merge_attn_states(rows, rows, rows[..., 0], rows, rows[..., 0], output_scale=one)
    with pytest.raises(ValueError, match=r"kv_cache_dtype must be one of .*, got 'fp8_e5m2'"):
        ops.reshape_and_cache_flash(rows, rows, rows[None], rows[None], one.long(), "fp8_e5m2", one, one)
