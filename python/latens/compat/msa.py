"""In place of MiniMax's `fmha_sm100`, on any GPU and on the CPU."""

import itertools
import math
from typing import Any

import torch
from torch import Tensor

from latens import _ops, _selection
from latens._attention import varlen_attention
from latens._cache import KVCache
from latens._options import call_options, dialect_options, plan_options
from latens._selection import block_scores
from latens._weights import QuantizedTensor
from latens.compat import _msa_caches as caches
from latens.compat._common import check, kept_by, refuse, results
from latens.compat._msa_sparse import (
    build_k2q_csr,
    sparse_atten_func,
    sparse_atten_nvfp4_kv_func,
    sparse_decode_atten_func,
)

__all__ = [
    "build_k2q_csr",
    "fmha_sm100",
    "fmha_sm100_plan",
    "fp4_indexer_block_scores",
    "sparse_atten_func",
    "sparse_atten_nvfp4_kv_func",
    "sparse_decode_atten_func",
    "sparse_topk_select",
]

_TILE = 128  # keys for each score; the count of scores is rounded up to this too
# These choose among the original's kernels, and change no result.
_PLAN_HINTS = {
    "split_prefill_decode",
    "sparse_kernel_mode",
    "use_fp8_kvcache",
    "kv_mode3_worklist",
    "kv_dtype",
}
_PLAN_HINTS |= {"decode_backend", "prefill_backend", "block_scale_shift"}


class _Plan:
    """The lengths, on the device. A call adds the pages."""

    def __init__(
        self, queries: list[int], keys: list[int], seen: list[int], page: int, device: torch.device
    ) -> None:
        self.causal, self.scores = True, False
        self.page, self.longest, self.is_shortened = page, max(keys, default=0), seen != keys
        pages = [-(-length // page) if page > 0 else 0 for length in keys]
        self.columns, self.pages = max(pages, default=0), sum(pages)
        sums = ([0, *itertools.accumulate(counts)] for counts in (queries, keys, pages))
        self.kv_lens, self.query_starts, self.kv_starts, page_starts = (
            torch.tensor(values, dtype=torch.int32, device=device) for values in (seen, *sums)
        )
        self.places = None  # of a page table's entries in `kv_indices`, unless that is a table as it lies
        if len(set(pages)) > 1:
            self.places = caches.ragged_table(page_starts, self.columns, None, self.pages)

    def table(self, kv_indices: Tensor | None) -> Tensor:
        if kv_indices is None:
            return caches.ragged_table(self.kv_starts, self.longest, None, 2**31)
        if len(kv_indices) < self.pages:
            raise ValueError(f"fmha_sm100: kv_indices must have {self.pages} entries, got {len(kv_indices)}")
        if self.places is not None:
            return kv_indices[self.places]
        return kv_indices[: self.pages].view(len(self.kv_lens), self.columns)


def fmha_sm100_plan(
    qo_segment_lens: Tensor,
    kv_segment_lens: Tensor,
    num_qo_heads: int,
    num_kv_heads: int = -1,
    *,
    qo_offset: int | Tensor | None = None,
    num_kv_splits: int = -1,
    page_size: int = -1,
    output_maxscore: bool = False,
    kv_block_num: int = -1,
    usable_SM_count: int = -1,
    causal: bool = True,
    device: str | torch.device | None = None,
    **others: object,
) -> Any:
    """An opaque plan for `fmha_sm100`. Like the original, it reads the lengths on the host."""
    name = "fmha_sm100_plan"
    refuse(
        name, usable_SM_count=max(usable_SM_count, 0), **{k: others[k] for k in others.keys() - _PLAN_HINTS}
    )
    check(name, "qo_segment_lens", qo_segment_lens, 1)
    check(name, "kv_segment_lens", kv_segment_lens, 1)
    queries, keys = qo_segment_lens.tolist(), kv_segment_lens.tolist()
    seen = keys
    if causal and qo_offset is not None:
        seen = (torch.as_tensor(qo_offset).cpu() + qo_segment_lens.cpu()).clamp(min=0).tolist()
        if any(last > length for last, length in zip(seen, keys, strict=True)):
            raise ValueError(f"{name}: qo_offset must leave each request's queries within its keys")
    device = torch.device(device or ("cuda" if torch.cuda.is_available() else "cpu"))
    plan = _Plan(queries, keys, seen, page_size, device)
    plan.causal, plan.scores = causal, output_maxscore
    return plan


def _scores(q: Tensor, keys: KVCache, table: Tensor, kv_lens: Tensor, starts: Tensor, causal: bool) -> Tensor:
    if causal:
        return block_scores(q, keys, table, kv_lens, starts, block_size=_TILE)
    return block_scores(q, keys, *caches.as_single_tokens(table, kv_lens, starts, len(q)), block_size=_TILE)


def fmha_sm100(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    plan_info: Any,
    kv_indices: Tensor | None = None,
    kv_block_indexes: Tensor | None = None,
    q_offset_override: int | Tensor | None = None,
    out: Tensor | None = None,
    max_score: Tensor | None = None,
    *,
    sm_scale: float | None = None,
    q_scale: float | None = None,
    k_scale: float | Tensor | None = None,
    v_scale: float | Tensor | None = None,
    o_scale: float | None = None,
    output_maxscore: bool = True,
    output_o: bool = True,
    check_input_valid: bool = False,
    k_sf: Tensor | None = None,
    v_sf: Tensor | None = None,
) -> tuple[Tensor | None, Tensor | None]:
    """Dense, paged or block-sparse attention. Returns (out, max_score [H, tiles, T]); either may be None."""
    name, plan = "fmha_sm100", plan_info
    if not isinstance(plan, _Plan):
        raise TypeError(f"{name}: plan_info must come from fmha_sm100_plan, got {type(plan).__name__}")
    check(name, "q", q, 3)
    check(name, "k", k, 3 if kv_indices is None else 4)
    check(name, "v", v, k.ndim)
    if kv_indices is not None and k.shape[2] != plan.page:
        raise ValueError(f"{name}: k must have the plan's page_size, {plan.page}, got {k.shape[2]}")
    kv_lens = plan.kv_lens
    if q_offset_override is not None and plan.causal:
        kv_lens = (plan.query_starts.diff() + q_offset_override).int()
    if q.dtype is torch.float8_e4m3fn and k.dtype is not torch.float8_e4m3fn:
        q = q.bfloat16()

    scores = None
    if plan.scores and output_maxscore and kv_block_indexes is None:
        wide = q.bfloat16() if q.dtype is torch.float8_e4m3fn else q
        batch = plan.table(kv_indices), kv_lens, plan.query_starts
        scores = _laid_out(_scores(wide, caches.plain_cache(name, k, None), *batch, plan.causal), max_score)
        if not output_o:
            return None, scores if max_score is None else max_score.copy_(scores)

    scale = (q.shape[2] ** -0.5 if sm_scale is None else sm_scale) * (1.0 if q_scale is None else q_scale)
    factor: float | Tensor = 1.0 if o_scale is None else o_scale
    if k.dtype is torch.uint8:
        if k_sf is None or v_sf is None:
            (k, k_sf), (v, v_sf) = caches.split_slots(name, k), caches.split_slots(name, v)
        cache = caches.nvfp4_cache(name, (k, v), (k_sf, v_sf), (k_scale, v_scale), interleaved=True)
    elif k.dtype is torch.float8_e4m3fn:
        scales = {key: x for key, x in (("k_scale", k_scale), ("v_scale", v_scale)) if x is not None}
        cache = caches.plain_cache(name, k, v, **scales)
    else:
        cache = caches.plain_cache(name, k, v)
        scale *= 1.0 if k_scale is None else float(k_scale)
        factor = factor * (1.0 if v_scale is None else v_scale)

    is_whole = kv_lens is plan.kv_lens and kv_block_indexes is None and not plan.is_shortened
    if kv_indices is None and is_whole and k.element_size() > 1:
        starts = plan.query_starts, plan.kv_starts
        out, _ = varlen_attention(q, k, v, *starts, scale=scale, causal=plan.causal, out=out)
    else:
        out, _ = results(q, cache.v_dim, out, with_lse=False)
        call = call_options(
            scale=scale,
            out=out,
            blocks=kv_block_indexes,
            block_size=_TILE if kv_indices is None else plan.page,
            dialect=dialect_options(empty_lse=-math.inf, kept=kept_by(plan)),
        )
        options = plan_options(causal=plan.causal)
        _ops.attention(q, cache, plan.table(kv_indices), kv_lens, plan.query_starts, options, call)
    if scores is not None and max_score is not None:  # only now that every check has passed
        scores = max_score.copy_(scores)
    return out.mul_(factor) if isinstance(factor, Tensor) or factor != 1 else out, scores


def _laid_out(scores: Tensor, buffer: Tensor | None) -> Tensor:
    """[T, H, blocks], padded with -inf: as a view [H, tiles, T], or in the order that a buffer has."""
    tokens, heads, blocks = scores.shape
    tiles = blocks + -blocks % _TILE
    padded = torch.nn.functional.pad(scores, (0, tiles - blocks), value=float("-inf"))
    if buffer is not None and buffer.shape not in ((heads, tiles, tokens), padded.shape):
        expected = f"{[heads, tiles, tokens]} or {list(padded.shape)}"
        raise ValueError(f"fmha_sm100: max_score must have shape {expected}, got {list(buffer.shape)}")
    return padded if buffer is not None and buffer.shape == padded.shape else padded.permute(1, 2, 0)


def sparse_topk_select(
    max_score: Tensor,
    topk: int,
    num_valid_pages: int | Tensor | None = None,
    output: Tensor | None = None,
    force_begin_blocks: int = 0,
    force_end_blocks: int = 0,
    max_score_layout: str = "HKT",
    block_table: Tensor | None = None,
) -> Tensor:
    """Int32 [T, H, topk]: each row's best tiles, ascending and padded with -1."""
    name = "sparse_topk_select"
    check(name, "max_score", max_score, 3)
    if max_score_layout not in ("HKT", "THK"):
        raise ValueError(f"{name}: max_score_layout must be HKT or THK, got {max_score_layout!r}")
    scores = max_score if max_score_layout == "THK" else max_score.permute(2, 0, 1)
    lengths = num_valid_pages.int() if isinstance(num_valid_pages, Tensor) else None
    if isinstance(num_valid_pages, int):
        scores = scores[..., :num_valid_pages]
    scores = scores if scores.stride(2) == 1 else scores.contiguous()
    chosen = _selection.topk(scores, topk, lengths, keep_first=force_begin_blocks, keep_last=force_end_blocks)
    if block_table is not None:
        chosen = torch.where(chosen >= 0, block_table.gather(2, chosen.clamp(min=0).long()), -1)
    return chosen if output is None else output.copy_(chosen)


def fp4_indexer_block_scores(
    q_fp4: Tensor,
    k_fp4: Tensor,
    q_scale: Tensor,
    k_scale: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    cu_page_offsets: Tensor,
    *,
    max_seqlen_q: int,
    max_seqlen_k: int,
    kv_indices: Tensor,
    fp4_format: str,
    causal: bool = False,
    qo_offset: Tensor | None = None,
    scale_layout: str = "preordered_mma",
) -> Tensor:
    """Float32 [H, ceil(max_seqlen_k / 128), T], from NVFP4 queries and pages of NVFP4 keys."""
    name = "fp4_indexer_block_scores"
    if fp4_format != "nvfp4":
        raise ValueError(
            f"{name}: fp4_format must be nvfp4, as Latens has no MXFP4 cache, got {fp4_format!r}"
        )
    if scale_layout not in ("public", "preordered_mma"):
        raise ValueError(f"{name}: scale_layout must be public or preordered_mma, got {scale_layout!r}")
    if not causal:
        refuse(f"{name} without causal", qo_offset=qo_offset)
    check(name, "q_fp4", q_fp4, 3)
    check(name, "k_fp4", k_fp4, 4)
    (tokens, heads, width), (pages, kv_heads, page, _) = q_fp4.shape, k_fp4.shape
    if scale_layout != "public":
        q_scale = caches.untile(q_scale, heads, tokens, width // 8).transpose(0, 1)
        k_scale = caches.untile(k_scale, pages * kv_heads, page, width // 8).view(pages, kv_heads, page, -1)
    codes, scales = (x.view(torch.uint8).reshape(tokens * heads, -1) for x in (q_fp4, q_scale))
    q = QuantizedTensor(codes, scales, 1.0, "nvfp4").dequantize().bfloat16()  # which is exact
    codes, scales = (x.view(torch.uint8).transpose(1, 2) for x in (k_fp4, k_scale))
    keys = KVCache.wrap(codes, None, format="nvfp4", k_block_scales=scales)
    table = caches.ragged_table(cu_page_offsets, -(-max_seqlen_k // page), kv_indices, len(kv_indices))
    q, kv_lens = q.view(tokens, heads, -1), cu_seqlens_k.diff()
    if qo_offset is None:
        return _scores(q, keys, table, kv_lens, cu_seqlens_q, causal).permute(1, 2, 0)
    # An offset may put queries past the last key, so each gets its own length.
    table, own_lens = caches.as_single_tokens(table, kv_lens, cu_seqlens_q, tokens)
    _, shifts = caches.as_single_tokens(kv_lens, qo_offset - cu_seqlens_q[:-1], cu_seqlens_q, tokens)
    seen = shifts + torch.arange(1, tokens + 1, dtype=torch.int32, device=q.device)
    return block_scores(q, keys, table, own_lens.minimum(seen).clamp_(min=0), block_size=_TILE).permute(
        1, 2, 0
    )
