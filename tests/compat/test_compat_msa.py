"""latens.compat.msa against float64, in MSA's layouts: heads before tokens in a page, and flat page lists."""

import math

import pytest
import torch

import latens
from latens.compat import msa
from support import reference
from support.cases import gqa, int32
from support.drop_ins import case_on, check, packed, starts_of
from support.indexers import expected_topk

KV_LENS, QUERY_LENS = [700, 129, 300], [1, 4, 140]


def paged(device, format="bf16", query_lens=QUERY_LENS, **options):
    return case_on(device, gqa(format, 32, 2, page=128), KV_LENS, query_lens, **options)


def head_major(x):
    return x.transpose(1, 2).contiguous()


def page_list(case):
    return case.table[case.table < case.cache.num_pages]


def plan_for(case, **options):
    lens = int32(case.query_lens, "cpu"), int32(case.kv_lens, "cpu")
    return msa.fmha_sm100_plan(*lens, case.shape.heads, case.shape.kv_heads, device=case.device, **options)


def some_blocks(case):
    """[T, kv_heads, 16]: three of each request's blocks, ascending."""
    counts = ((case.lens + 127) // 128).repeat_interleave(int32(case.query_lens, case.device))
    return expected_topk(case.gaussian(len(case.q), 2, 6), 16, counts).where(
        torch.arange(16, device=case.device) % 2 == 1, -1
    )


def expected_scores(case, q, keys, causal=True):
    """[H, blocks, T]"""
    parts = []
    for own_q, own_k in zip(
        q.double().split(case.query_lens), keys.double().split(case.kv_lens), strict=True
    ):
        scores = torch.einsum("thd,shd->hts", own_q, own_k.repeat_interleave(q.shape[1] // keys.shape[1], 1))
        scores.masked_fill_(~reference.visible(len(own_q), len(own_k), q.device, causal), -math.inf)
        scores = torch.nn.functional.pad(scores, (0, 768 - len(own_k)), value=-math.inf)
        parts.append(scores.unflatten(2, (6, 128)).amax(3))
    return torch.cat(parts, 1).transpose(1, 2).float()


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize("with_pages", [True, False])
def test_dense_attention_and_its_scores(device, causal, with_pages):
    case = paged(device)
    k, v = (head_major(case.cache.k), head_major(case.cache.v)) if with_pages else packed(case)
    plan = plan_for(case, causal=causal, output_maxscore=True, page_size=128 if with_pages else -1)
    call = case.q, k, v, plan, page_list(case) if with_pages else None
    out, scores = msa.fmha_sm100(*call)
    check(case.expected(causal), out)
    assert scores.shape == (32, 128, 145)
    assert (scores[:, 6:] == -math.inf).all()
    torch.testing.assert_close(
        scores[:, :6], expected_scores(case, case.q, case.held()[0], causal), atol=1e-3, rtol=0
    )
    buffer = torch.empty(145, 32, 128, device=device)
    assert msa.fmha_sm100(*call, max_score=buffer, output_o=False)[0] is None
    assert torch.equal(buffer.permute(1, 2, 0), scores)


@pytest.mark.parametrize("late", [False, True], ids=["qo_offset", "q_offset_override"])
def test_queries_that_are_not_the_last_tokens(device, late):
    case, offsets = paged(device), int32([500, 0, 100], device)
    plan = plan_for(case, page_size=128, qo_offset=None if late else offsets)
    call = case.q, head_major(case.cache.k), head_major(case.cache.v), plan, page_list(case)
    out, _ = msa.fmha_sm100(*call, q_offset_override=offsets if late else None)
    case.kv_lens, case.stored = [501, 4, 240], int32([501, 4, 240], device)
    case.find_slots()
    check(case.expected(), out)


def interleaved(scales):
    """V's block scales, [pages, heads, 128, 8], with those of four tokens side by side."""
    return scales.unflatten(2, (32, 4)).transpose(3, 4).reshape(scales.shape)


def nvfp4_parts(case):
    cache = case.cache
    k, v, k_sf, v_sf = (
        head_major(x.view(torch.uint8))
        for x in (cache.k, cache.v, cache.k_block_scales, cache.v_block_scales)
    )
    return k, v, k_sf, v_sf


@pytest.mark.parametrize("format", ["bf16", "fp8", "nvfp4"])
def test_sparse_attention_through_a_plan(device, format):
    case = paged(device, format, scales=(1.0, 1.0) if format == "bf16" else (0.5, 2.0))
    blocks, k, v = some_blocks(case), head_major(case.cache.k), head_major(case.cache.v)
    if format == "nvfp4":
        k, v, k_sf, v_sf = nvfp4_parts(case)
        slots = [
            torch.cat([codes.flatten(2), sf.flatten(2)], 2)
            for codes, sf in ((k, k_sf), (v, interleaved(v_sf)))
        ]
        whole = torch.stack(slots, 2).view(len(k), 4, 128, 72)
        k, v = whole[:, 0::2], whole[:, 1::2]
    plan, scales = (
        plan_for(case, page_size=128, kv_block_num=16),
        {"k_scale": case.cache.k_scale, "v_scale": case.cache.v_scale},
    )
    out, scores = msa.fmha_sm100(case.q, k, v, plan, page_list(case), blocks, **scales)
    assert scores is None
    check(case.expected(blocks=blocks), out)


def test_top_k(device):
    torch.manual_seed(0)
    scores, lengths = torch.randn(50, 4, 128).to(device), torch.randint(1, 100, (50,)).to(device)
    theirs = scores.permute(1, 2, 0).contiguous()
    assert torch.equal(msa.sparse_topk_select(theirs, 16, 10), expected_topk(scores[..., :10], 16))
    expected = expected_topk(scores, 16, lengths, 1, 2)
    assert torch.equal(msa.sparse_topk_select(theirs, 16, lengths, None, 1, 2), expected)
    table, output = (
        (torch.arange(128, device=device).int() + 1000).expand(50, 4, 128),
        torch.empty_like(expected),
    )
    msa.sparse_topk_select(scores, 16, lengths, output, 1, 2, "THK", table)
    assert torch.equal(output, torch.where(expected < 0, -1, expected + 1000))


def tiled(scales):
    """[rows, 8] as the tiles of 128 rows by 4 columns that tensor cores read."""
    rows, columns = torch.meshgrid(torch.arange(len(scales)), torch.arange(8), indexing="ij")
    places = (rows // 128 * 2 + columns // 4) * 512 + rows % 32 * 16 + rows % 128 // 32 * 4 + columns % 4
    flat = scales.new_zeros(-(-len(scales) // 128) * 1024)
    flat[places.to(scales.device)] = scales
    return flat


@pytest.mark.parametrize("layout", ["packed", "paged", "legacy", "vllm"])
def test_sparse_prefill(device, layout):
    case = paged(device, "bf16" if layout in ("packed", "paged") else "nvfp4")
    blocks, kv_starts = some_blocks(case), starts_of(KV_LENS, device)
    selection = (
        *msa.build_k2q_csr(blocks.transpose(0, 1).contiguous(), case.starts, kv_starts, 128, total_k=1129),
        16,
    )
    options = {
        "cu_seqlens_q": case.starts,
        "cu_seqlens_k": kv_starts,
        "max_seqlen_q": 140,
        "max_seqlen_k": 700,
    }
    options |= {"causal": True, "return_softmax_lse": True}
    if layout != "packed":
        options |= {"page_table": case.table, "seqused_k": case.lens}
    if case.shape.format == "bf16":
        k, v = packed(case) if layout == "packed" else (head_major(case.cache.k), head_major(case.cache.v))
        result = msa.sparse_atten_func(case.q, k, v, *selection, **options)
    else:
        k, v, k_sf, v_sf = nvfp4_parts(case)
        scales = (
            (k_sf, interleaved(v_sf)) if layout == "vllm" else (tiled(x.view(-1, 8)) for x in (k_sf, v_sf))
        )
        result = msa.sparse_atten_nvfp4_kv_func(
            case.q, k, v, *scales, None, None, *selection, kv_layout=layout, **options
        )
    check(case.expected(blocks=blocks), *result)


@pytest.mark.parametrize("is_sparse", [True, False])
def test_decode(device, is_sparse):
    case = paged(device, "fp8", 4)
    blocks = some_blocks(case) if is_sparse else None
    options = {"page_table": case.table, "seqused_k": case.lens, "seqlen_q": 4, "max_seqlen_k": 700}
    operands = (
        case.q,
        head_major(case.cache.k),
        head_major(case.cache.v),
        blocks.transpose(0, 1) if is_sparse else None,
    )
    check(
        case.expected(blocks=blocks),
        *msa.sparse_decode_atten_func(*operands, return_softmax_lse=True, **options),
    )


@pytest.mark.parametrize(
    ("layout", "causal", "offsets"),
    [("public", False, False), ("preordered_mma", True, False), ("public", True, True)],
)
def test_fp4_indexer(device, layout, causal, offsets):
    case = case_on(device, gqa("nvfp4", 4, 1, page=128), KV_LENS, QUERY_LENS)
    q, (k, _, k_sf, _) = latens.quantize(case.q.flatten(0, 1), "nvfp4", global_scale=1.0), nvfp4_parts(case)
    q_sf = q.scales.view(torch.uint8).view(145, 4, 8)
    if layout != "public":
        q_sf, k_sf = torch.stack([tiled(head) for head in q_sf.unbind(1)]), tiled(k_sf.view(-1, 8))
    starts = case.starts, starts_of(KV_LENS, device), starts_of([6, 2, 3], device)
    options = {"max_seqlen_q": 140, "max_seqlen_k": 700, "kv_indices": page_list(case), "fp4_format": "nvfp4"}
    options |= {
        "causal": causal,
        "scale_layout": layout,
        "qo_offset": case.lens - case.starts.diff() if offsets else None,
    }
    scores = msa.fp4_indexer_block_scores(q.codes.view(145, 4, 64), k, q_sf, k_sf, *starts, **options)
    expected = expected_scores(case, q.dequantize().view(145, 4, 128), case.held()[0], causal)
    torch.testing.assert_close(scores, expected, atol=1e-3, rtol=0)


def test_a_selection_is_taken_when_it_is_built(device):
    case = paged(device)
    blocks, starts = some_blocks(case), (case.starts, starts_of(KV_LENS, device))
    selection = msa.build_k2q_csr(theirs := blocks.transpose(0, 1).contiguous(), *starts, 128)
    theirs.fill_(-1)
    options = {"cu_seqlens_q": starts[0], "cu_seqlens_k": starts[1], "max_seqlen_k": 700, "causal": True}
    check(
        case.expected(blocks=blocks), msa.sparse_atten_func(case.q, *packed(case), *selection, 16, **options)
    )


def test_a_refused_call_writes_no_scores(device):
    case, buffer = paged(device), torch.zeros(145, 32, 128, device=device)
    with pytest.raises(ValueError, match="out must have shape"):
        msa.fmha_sm100(
            case.q, *packed(case), plan_for(case, output_maxscore=True), out=case.q[1:], max_score=buffer
        )
    assert not buffer.any()


def test_what_cannot_be_honoured_is_refused_by_name():
    case = paged("cpu")
    for options in [{"usable_SM_count": 8}, {"qo_offset": 1000}, {"stream": object()}]:
        with pytest.raises(ValueError, match=next(iter(options))):
            plan_for(case, **options)
    with pytest.raises(ValueError, match="return_temperature_lse"):
        msa.sparse_atten_func(
            case.q, *packed(case), None, None, 16, max_seqlen_k=700, return_temperature_lse=True
        )
