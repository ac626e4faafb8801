"""latens.compat.flash_attn against float64, called as FlashAttention's users, vLLM and SGLang call it."""

import math

import pytest
import torch

from latens import _core
from latens.compat.flash_attn import flash_attn_func, flash_attn_varlen_func, flash_attn_with_kvcache
from support.cases import gqa, int32, mla
from support.drop_ins import by_request, case_on, check, packed, starts_of


@pytest.mark.parametrize(
    ("dim", "kv_heads", "queries", "keys", "causal"),
    [
        (32, 6, 113, 203, True),
        (40, 1, 128, 217, False),
        (59, 2, 108, 256, True),
        (64, 3, 239, 1, True),
        (72, 2, 70, 300, False),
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
        ({"window_size": torch.tensor([30, 0])}, {"window": 31}),
        ({"window_size": (None, None)}, {"causal": False}),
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


@pytest.mark.parametrize("version", [{}, {"ver": 3}, {"ver": 4}], ids=str)
def test_mla_as_sglang_calls_it(device, version):
    case = case_on(device, mla(page=1), [300, 0, 90], [1, 1, 20])
    (q_latent, q_rope), records = case.q.tensor_split([512], 2), case.cache.data[:, :, None]
    options = {"page_table": case.table, "cache_seqlens": case.lens, "cu_seqlens_q": case.starts, **version}
    options |= {
        "cu_seqlens_k_new": case.starts,
        "max_seqlen_q": 20,
        "causal": True,
        "return_softmax_lse": True,
    }
    out, lse = flash_attn_with_kvcache(q_rope, records[..., 512:], records[..., :512], qv=q_latent, **options)
    check(case.expected(), out, lse if version == {"ver": 4} else lse.T)


@pytest.mark.parametrize("version", [3, 4])
def test_mla_as_vllm_calls_it(device, version):
    case = case_on(device, mla(), [300, 0, 90], [1, 1, 20])
    (q_latent, q_rope), records = case.q.tensor_split([512], 2), case.cache.data[:, :, None]
    options = {"block_table": case.table, "seqused_k": case.lens, "cu_seqlens_q": case.starts, "causal": True}
    options |= {"q_v": q_latent, "fa_version": version, "return_softmax_lse": True}
    out, lse = flash_attn_varlen_func(q_rope, records[..., 512:], records[..., :512], **options)
    case.scale = 64**-0.5  # vLLM's default, unlike SGLang's
    check(case.expected(), out, lse if version == 4 else lse.T)
    assert lse.is_contiguous()


def test_an_empty_row_where_no_version_is_named(device):
    case = case_on(device, gqa(), [40, 0], [3, 3])
    expected, caches, lse = case.expected(False), (case.cache.k, case.cache.v), {"return_softmax_lse": True}
    # As SGLang attends to a chunk of the prefixes.
    out, own = flash_attn_varlen_func(
        case.q, *packed(case), case.starts, starts_of([40, 0], device), 3, 40, **lse
    )
    check(expected, out, own.T, -math.inf)
    out, own = flash_attn_varlen_func(
        case.q, *caches, case.starts, seqused_k=case.lens, block_table=case.table, **lse
    )
    check(expected, out, own.T, math.inf)
    for table, empty in ("page_table", -math.inf), ("block_table", math.inf):
        out, own = flash_attn_with_kvcache(
            by_request(case), *caches, cache_seqlens=case.lens, **{table: case.table}, **lse
        )
        check(expected, out, own.mT, empty)


def rotated(x, angles, interleaved):
    """By complex products, on the first columns of [T, heads, D]."""
    width, x = 2 * angles.shape[1], x.double()
    pairs = (
        x[..., :width].unflatten(2, (-1, 2)) if interleaved else torch.stack(x[..., :width].chunk(2, 2), 3)
    )
    turned = torch.view_as_real(torch.view_as_complex(pairs.contiguous()) * (1j * angles[:, None]).exp())
    return torch.cat([(turned if interleaved else turned.transpose(2, 3)).flatten(2), x[..., width:]], 2)


@pytest.mark.parametrize(
    ("dim", "page", "interleaved", "causal"),
    [(64, 256, True, True), (72, 16, False, False), (64, None, None, True), (59, None, True, True)],
)
def test_appending_to_a_cache(device, dim, page, interleaved, causal):
    case = case_on(device, gqa("fp16", dim=dim, page=page or 400), [339, 3, 130], 3)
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


@pytest.mark.parametrize("appends", [False, True])
@pytest.mark.parametrize("layout", ["rows", "heads first", "tokens first", "pages"])
def test_left_padding(device, layout, appends):
    case, pads = case_on(device, gqa(), [200, 3, 77], 3), [37, 0, 179]
    k, v = caches = case.q.new_full((2, 3, 256, 2, 128), math.nan)
    for cache, rows in zip(caches, packed(case), strict=True):
        for row, pad, own in zip(cache, pads, rows.split(case.kv_lens), strict=True):
            row[pad : pad + len(own)] = own
    options = {"cache_leftpad": int32(pads, device), "cache_seqlens": case.lens + int32(pads, device)}
    if appends:
        options["cache_seqlens"] -= 3
        new = (
            torch.arange(3, device=device)[:, None],
            options["cache_seqlens"][:, None] + torch.arange(3, device=device),
        )
        options |= {"k": k[new], "v": v[new]}
        k[new] = v[new] = math.nan
    if layout == "pages":
        order = torch.randperm(48, generator=torch.Generator().manual_seed(0)).to(device)
        k, v = caches.view(2, 48, 16, 2, 128)[:, order]
        options["page_table"] = order.argsort().int().view(3, 16)
    elif layout != "rows":
        axes = (2, 3) if layout == "heads first" else (1, 2)
        k, v = caches.flip(1).transpose(*axes).contiguous().transpose(*axes)
        options["cache_batch_idx"] = int32([2, 1, 0], device)
    out = flash_attn_with_kvcache(by_request(case), k, v, window_size=(99, 0), **options)
    check(case.expected(window=100), out)


def test_a_head_size_of_72_copies_no_cache(device, monkeypatch):
    case, attention, read = case_on(device, gqa(dim=72), [900, 0, 37], 2), _core.attention, []
    monkeypatch.setattr(_core, "attention", lambda *call: read.append(call[1]) or attention(*call))
    k, v = case.cache.k, case.cache.v
    out = flash_attn_with_kvcache(
        by_request(case), k, v, cache_seqlens=case.lens, block_table=case.table, causal=True
    )
    check(case.expected(), out)
    assert [(cache.k.data_ptr(), cache.v.data_ptr()) for cache in read] == [(k.data_ptr(), v.data_ptr())]


@pytest.mark.parametrize(
    "options",
    [
        {"dropout_p": 0.1},
        {"alibi_slopes": torch.ones(2)},
        {"window_size": (4, 4)},
        {"window_size": torch.tensor([4, 0, 0])},
        {"attention_chunk": 8},
        {"score_mod": abs},
        {"cp_world_size": 2},
    ],
    ids=lambda options: next(iter(options)),
)
def test_what_cannot_be_honoured_is_refused_by_name(options):
    with pytest.raises(ValueError, match=next(iter(options))):
        flash_attn_func(*torch.zeros(3, 1, 8, 2, 16), **options)


def test_gradients_are_refused():
    q, k, v = torch.ones(3, 1, 2, 2, 16)
    with pytest.raises(ValueError, match="v needs a gradient"):
        flash_attn_func(q, k, v.clone().requires_grad_())


@pytest.mark.parametrize(
    ("named", "fault"),
    [
        ("attention_chunk", lambda q: {"attention_chunk": 4}),
        ("cache_seqlens must be int32", lambda q: {"cache_seqlens": q.new_zeros(2, dtype=torch.int64)}),
        ("cache_seqlens must have 2", lambda q: {"cache_seqlens": q.new_zeros(1, dtype=torch.int32)}),
        ("cache_leftpad must be int32", lambda q: {"cache_leftpad": q.new_zeros(2, dtype=torch.int64)}),
        ("page_table must be int32", lambda q: {"block_table": torch.arange(2, device=q.device)[:, None]}),
        ("q must be", lambda q: {"q": q.half()}),
        ("q must have a positive multiple", lambda q: {"q": q[:, :, :1]}),
        ("k and v must have q's batch", lambda q: {"k": q.view(1, 4, 2, 16)}),
        ("out must have shape", lambda q: {"out": torch.empty_like(q[..., :8])}),
        ("sinks must have shape", lambda q: {"sinks": q.new_zeros(3)}),
        ("scale must be finite", lambda q: {"softmax_scale": math.inf}),
        ("window_size", lambda q: {"window_size": (1, 1)}),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_refused_call_appends_nothing(device, named, fault):
    q = torch.ones(2, 2, 2, 16, dtype=torch.bfloat16, device=device)
    k_cache, v_cache = caches = q.new_zeros(2, 2, 8, 2, 16)
    call = {"q": q, "k_cache": k_cache, "v_cache": v_cache, "k": q, "v": q, "cache_seqlens": 3}
    with pytest.raises((TypeError, ValueError), match=named):
        flash_attn_with_kvcache(**call | fault(q))
    assert not caches.any()


@pytest.mark.parametrize(
    ("named", "lengths", "table"),
    [
        ("from 0 to 6, got 7", [0, 7], [[0, 1], [2, 3]]),
        ("from 0 to 6, got -1", [0, -1], [[0, 1], [2, 3]]),
        (r"page_table\[1, 0\]", [0, 5], [[0, 1], [9, 3]]),
    ],
)
def test_a_call_with_a_wrong_index_appends_nothing(named, lengths, table):
    q, caches = torch.ones(2, 2, 2, 16), torch.zeros(2, 4, 4, 2, 16)
    with pytest.raises(ValueError, match=named):
        flash_attn_with_kvcache(
            q, *caches, q, q, cache_seqlens=int32(lengths, "cpu"), block_table=int32(table, "cpu")
        )
    assert not caches.any()
