"""latens.compat.flash_attn against float64, called as FlashAttention's users, vLLM and SGLang call it."""

import math

import pytest
import torch

from cases import gqa, int32, mla
from drop_ins import by_request, case_on, check, packed, starts_of
from latens.compat.flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache


@pytest.mark.parametrize(
    ("dim", "kv_heads", "queries", "keys", "causal"),
    [
        (32, 6, 113, 203, True),
        (40, 1, 128, 217, False),
        (59, 2, 108, 256, True),
        (64, 3, 239, 1, True),
        (96, 6, 1, 147, False),
        (111, 2, 127, 113, True),
        (128, 2, 256, 256, True),
        (160, 1, 3, 799, False),
        (256, 2, 64, 128, True),
    ],
)
def test_a_batch_of_one_length(device, dim, kv_heads, queries, keys, causal):
    case = case_on(device, gqa("fp16" if dim % 64 else "bf16", 6, kv_heads, dim), [keys] * 2, queries)
    operands = [by_request(case, x) for x in (case.q, *packed(case))]
    out, lse, _ = flash_attn_func(*operands, 0.0, None, causal, return_attn_probs=True)
    assert (out.shape, lse.shape) == ((2, queries, 6, dim), (2, 6, queries))
    check(case.expected(causal), out, lse.transpose(1, 2), math.inf)
    assert torch.equal(flash_attn_func(*operands, causal=causal), out)


@pytest.mark.parametrize(
    ("theirs", "ours"),
    [
        ({}, {"causal": False}),
        ({"causal": True, "window_size": (30, 7), "softcap": 2.0}, {"window": 31, "softcap": 2.0}),
        ({"window_size": (0, 0)}, {"window": 1}),
    ],
    ids=str,
)
def test_packed_requests(device, theirs, ours):
    case = case_on(device, gqa(), [113, 0, 217, 5], [113, 2, 40, 9])
    starts = case.starts, starts_of(case.kv_lens, device)
    out, lse, _ = flash_attn_varlen_func(
        case.q, *packed(case), *starts, 113, 217, return_attn_probs=True, **theirs
    )
    check(case.expected(**ours), out, lse.T, math.inf)


@pytest.mark.parametrize("format", ["bf16", "fp8"])
def test_as_vllm_calls_it(device, format):
    scales = (0.5, 2.0) if format == "fp8" else (1.0, 1.0)
    case = case_on(device, gqa(format), [300, 0, 90], [1, 1, 50], scales=scales)
    k_descale, v_descale = (torch.tensor(scale, device=device).expand(3, 2) for scale in scales)
    sinks, out = case.options("sinks")["sinks"].bfloat16(), case.outputs()["out"]
    options = {"out": out, "cu_seqlens_q": case.starts, "max_seqlen_q": 50, "seqused_k": case.lens}
    options |= {"max_seqlen_k": 300, "causal": True, "window_size": [127, 0], "block_table": case.table}
    options |= {
        "softcap": 0,
        "scheduler_metadata": case.lens,
        "fa_version": 3,
        "num_splits": 32,
        "cp_rank": 0,
    }
    options |= {"q_descale": k_descale, "k_descale": k_descale, "v_descale": v_descale, "s_aux": sinks}
    _, lse = flash_attn_varlen_func(
        q=case.q, k=case.cache.k, v=case.cache.v, return_softmax_lse=True, **options
    )
    check(case.expected(window=128, sinks=sinks.float()), out, lse.T)


def test_mla_as_sglang_calls_it(device):
    case = case_on(device, mla(page=1), [300, 0, 90], [1, 1, 20])
    (q_latent, q_rope), records = case.q.tensor_split([512], 2), case.cache.data[:, :, None]
    options = {"page_table": case.table, "cache_seqlens": case.lens, "cu_seqlens_q": case.starts, "ver": 3}
    options |= {
        "cu_seqlens_k_new": case.starts,
        "max_seqlen_q": 20,
        "causal": True,
        "return_softmax_lse": True,
    }
    out, lse = flash_attn_with_kvcache(q_rope, records[..., 512:], records[..., :512], qv=q_latent, **options)
    check(case.expected(), out, lse.T)


def rotated(x, angles, interleaved):
    """By complex products, on the first columns of [T, heads, D]."""
    width, x = 2 * angles.shape[1], x.double()
    pairs = (
        x[..., :width].unflatten(2, (-1, 2)) if interleaved else torch.stack(x[..., :width].chunk(2, 2), 3)
    )
    turned = torch.view_as_real(torch.view_as_complex(pairs.contiguous()) * (1j * angles[:, None]).exp())
    return torch.cat([(turned if interleaved else turned.transpose(2, 3)).flatten(2), x[..., width:]], 2)


@pytest.mark.parametrize(
    ("page", "interleaved", "causal"), [(256, True, True), (16, False, False), (None, None, True)]
)
def test_appending_to_a_cache(device, page, interleaved, causal):
    case = case_on(device, gqa("fp16", dim=64, page=page or 400), [339, 3, 130], 3)
    old, new = (
        case.lens - 3,
        (starts_of(case.kv_lens, device)[1:, None] + int32([-3, -2, -1], device)).flatten(),
    )
    q, k, v = case.q, case.k[new].half(), case.v[new].half()
    options = {"block_table": case.table} if page else {"cache_batch_idx": case.table[:, 0]}
    if interleaved is not None:
        angles, positions = case.gaussian(400, 16).double(), old[:, None] + torch.arange(3, device=device)
        options |= {"rotary_cos": angles.cos().float(), "rotary_sin": angles.sin().float()}
        options["rotary_interleaved"] = interleaved
        case.k[new] = rotated(k, angles[positions.flatten()], interleaved).float()
        case.q = rotated(
            q, angles[positions.flatten() if causal else old.repeat_interleave(3)], interleaved
        ).half()
        case.write()
    expected, (keys, values) = case.expected(causal), case.held()
    case.cache.append(*torch.zeros(2, *k.shape, device=device), case.slots[new])
    operands = by_request(case, q), case.cache.k, case.cache.v, by_request(case, k), by_request(case, v)
    out, lse = flash_attn_with_kvcache(
        *operands, cache_seqlens=old, causal=causal, return_softmax_lse=True, **options
    )
    check(expected, out, lse.transpose(1, 2), math.inf)
    torch.testing.assert_close(case.held(), (keys, values), rtol=1e-3, atol=1e-6)


@pytest.mark.parametrize("length", [None, 50])
def test_a_cache_with_a_row_for_each_request(device, length):
    case = case_on(device, gqa(), [length or 80] * 2)
    k, v = (by_request(case, x) for x in packed(case))
    k, v = (torch.nn.functional.pad(x, (0, 0, 0, 0, 0, 80 - x.shape[1]), value=math.nan) for x in (k, v))
    check(case.expected(), flash_attn_with_kvcache(by_request(case), k, v, cache_seqlens=length))


@pytest.mark.parametrize(
    "options",
    [
        {"dropout_p": 0.1},
        {"alibi_slopes": torch.ones(2)},
        {"window_size": (4, 4)},
        {"attention_chunk": 8},
        {"score_mod": abs},
        {"cp_world_size": 2},
    ],
    ids=lambda options: next(iter(options)),
)
def test_what_cannot_be_honoured_is_refused_by_name(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        flash_attn_func(*torch.zeros(3, 1, 8, 2, 16), **options)


def test_gradients_are_refused_and_a_refused_call_appends_nothing():
    q, k, v = torch.ones(3, 1, 2, 2, 16)
    with pytest.raises(ValueError, match="v needs a gradient"):
        flash_attn_func(q, k, v.clone().requires_grad_())
    caches = torch.zeros(2, 1, 8, 2, 16)
    with pytest.raises(ValueError, match="attention_chunk"):
        flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=0, attention_chunk=4)
    with pytest.raises(ValueError, match="must be from 0 to 8"):
        flash_attn_with_kvcache(q, *caches, k, v, cache_seqlens=8)
    assert not caches.any()
