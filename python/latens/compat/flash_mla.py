"""In place of `flash_mla`, with the dense FP8 decode that vLLM adds to it."""

import math
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from latens import _core, _ops
from latens._attention import merge, varlen_attention
from latens._options import call_options, dialect_options, plan_options
from latens.compat._common import (
    Entries,
    Heads,
    Records,
    check,
    format_of,
    joinable,
    kept_by,
    progression,
    refuse,
    results,
)

__all__ = [
    "FlashMLASchedMeta",
    "flash_attn_varlen_func",
    "flash_attn_varlen_kvpacked_func",
    "flash_attn_varlen_qkvpacked_func",
    "flash_mla_sparse_fwd",
    "flash_mla_with_kvcache",
    "flash_mla_with_kvcache_fp8",
    "get_mla_metadata",
    "get_mla_metadata_dense_fp8",
]

_SHARPENING = 2**20  # of scores, after which their lse is their maximum
_RECORDS = {656: "fp8_block", 352: "nvfp4"}  # by their bytes, for 512 + 64
_ENTRIES = {584: "page", 528: "entry", 288: "entry"}  # what their scales follow, in FlashMLA since 2026-09-30
_UNMASKED = plan_options(causal=False)


@dataclass
class FlashMLASchedMeta:
    """The decode calls that share one plan again only when their lengths change."""

    tile_scheduler_metadata: Tensor | None = None
    num_splits: Tensor | None = None


def get_mla_metadata(*args: object, **kwargs: object) -> tuple[FlashMLASchedMeta, None]:
    return FlashMLASchedMeta(), None


def get_mla_metadata_dense_fp8(
    cache_seqlens: Tensor, num_q_tokens_per_head_k: int, num_heads_k: int
) -> tuple[Tensor, Tensor]:
    """Tensors of the original's shapes, as vLLM copies them into buffers. No call reads their values."""
    check("get_mla_metadata_dense_fp8", "cache_seqlens", cache_seqlens, 1)
    shapes = (1, 8), (len(cache_seqlens) + 1,)
    schedule, splits = (cache_seqlens.new_zeros(shape, dtype=torch.int32) for shape in shapes)
    return schedule, splits


def _cache(
    operation: str, k_cache: Tensor, format: str, key_dim: int, v_dim: int, scale: float | Tensor = 1.0
) -> Records | Heads:
    if not 0 < v_dim <= key_dim:
        raise ValueError(f"{operation}: the values' dimension must be from 1 to q's {key_dim}, got {v_dim}")
    if k_cache.shape[2] != 1:
        return Heads(k_cache, k_cache[..., :v_dim], format, scale, scale)
    return Records(k_cache, format, v_dim, key_dim - v_dim, scale)


def _decode_cache(
    operation: str, name: str, k_cache: Tensor, is_quantized: bool, dim: int, v_dim: int
) -> Records | Heads | Entries:
    check(operation, name, k_cache, 4)
    if not is_quantized:
        return _cache(operation, k_cache, format_of(operation, name, k_cache), dim, v_dim)
    if k_cache.dtype is not torch.uint8 and k_cache.dtype.itemsize == 1:
        k_cache = k_cache.view(torch.uint8)
    _, _, heads, size = k_cache.shape
    if (dim, heads) == (576, 1) and size in _RECORDS:
        return _cache(operation, k_cache, _RECORDS[size], dim, v_dim)
    if (dim, v_dim, heads) == (512, 512, 1) and size in _ENTRIES:
        return Entries(k_cache, _ENTRIES[size])
    raise ValueError(
        f"{operation}: is_fp8_kvcache needs {name} to be [pages, page, 1, bytes], with 656 or 352 bytes "
        "for a q of 576, or 584, 528 or 288 for a q and values of 512; "
        f"got {list(k_cache.shape)}, {dim} and {v_dim}"
    )


def _dense(
    operation: str,
    q: Tensor,
    cache: Records | Heads | Entries,
    v_dim: int,
    table: Tensor,
    lengths: Tensor,
    metadata: FlashMLASchedMeta | Tensor,
    scale: float | None,
    causal: bool,
    q_scale: Tensor | None = None,
    out: Tensor | None = None,
    invariant: bool = False,
) -> tuple[Tensor, Tensor]:
    if not isinstance(metadata, (FlashMLASchedMeta, Tensor)):
        kind = type(metadata).__name__
        raise TypeError(f"{operation}: tile_scheduler_metadata must come from get_mla_metadata, got {kind}")
    check(operation, "block_table", table, 2)
    check(operation, "cache_seqlens", lengths, 1)
    batch, _, _, dim = q.shape
    if table.shape[0] != batch:
        raise ValueError(f"{operation}: block_table must have q's {batch} rows, got {len(table)}")
    out, lse = results(q, v_dim, out)
    scale = dim**-0.5 if scale is None else scale
    dialect = dialect_options(empty_lse=math.inf, kept=kept_by(metadata))
    plan = plan_options(causal=causal, invariant=invariant)
    call = call_options(scale=scale, out=out, lse=lse, q_scale=q_scale, dialect=dialect)
    _ops.attention(joinable(q), cache, table, lengths, None, plan, call)
    return out, lse


def _sparse(
    q: Tensor,
    cache: Records | Heads | Entries,
    v_dim: int,
    slots: Tensor,
    scale: float,
    sink: Tensor | None,
    out: Tensor | None,
    max_logits: Tensor | None = None,
    skips_unheld: bool = False,
) -> tuple[Tensor, Tensor, bool]:
    """The whole cache is one request, whose positions are therefore slots. Says if it set `max_logits`."""
    pages, page_size, _, _ = (cache.k if isinstance(cache, Heads) else cache.data).shape
    device = q.device
    whole = progression(0, 1, pages, device, 0), progression(pages * page_size, 0, 1, device)
    # This sink stays out of lse, and may be infinite.
    wide = None if sink is None else q.new_empty((*q.shape[:-1], v_dim), dtype=torch.float32)
    if wide is not None and out is not None and out.shape != wide.shape:  # torch would resize it
        raise ValueError(f"attention: out must have shape {list(wide.shape)}, got {list(out.shape)}")
    out, lse = results(q, v_dim, out)
    empty_lse = math.inf if sink is None else -math.inf
    dialect = dialect_options(empty_lse=empty_lse, max_logits=max_logits, skips_unheld=skips_unheld)
    call = call_options(
        scale=scale, out=out if wide is None else wide, lse=lse, tokens=slots, dialect=dialect
    )
    found = _ops.attention(q if q.ndim == 3 else joinable(q), cache, *whole, None, _UNMASKED, call)
    if sink is not None and wide is not None:
        _share_with_sink(wide, lse if q.ndim == 3 else lse.mT, sink, out)
    return out, lse, found


def _share_with_sink(wide: Tensor, lse: Tensor, sink: Tensor, out: Tensor) -> None:
    """An empty row's `lse` comes as -inf, and leaves as +inf."""
    torch.mul(wide, torch.sigmoid(lse - sink).nan_to_num_(0.0)[..., None], out=out)
    lse.nan_to_num_(math.nan, math.inf, math.inf)


def _sparse_on_both(
    q: Tensor,
    parts: list[tuple[Records | Heads | Entries, Tensor]],
    v_dim: int,
    scale: float,
    sink: Tensor | None,
    out: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """One softmax over each cache's slots."""
    shape = *q.shape[:-1], v_dim
    if out is not None and (out.shape, out.dtype, out.device) != (shape, q.dtype, q.device):
        raise ValueError(
            f"attention: out must be {q.dtype} {list(shape)} on {q.device}, "
            f"got {out.dtype} {list(out.shape)} on {out.device}"
        )
    rows, outs, lses = q.flatten(0, 1), [], []
    for cache, slots in parts:
        outs.append(rows.new_empty((*rows.shape[:2], v_dim), dtype=torch.float32))
        lses.append(_sparse(rows, cache, v_dim, slots.flatten(0, 1), scale, None, outs[-1])[1])
    wide, lse = (torch.unflatten(result, 0, q.shape[:2]) for result in merge(outs, lses))
    out = q.new_empty(shape) if out is None else out
    _share_with_sink(wide, lse, lse.new_full((), -math.inf) if sink is None else sink, out)
    return out, lse.mT


def _in_one_kernel(
    q: Tensor,
    parts: list[tuple[Records | Heads | Entries, Tensor]],
    scale: float,
    sink: Tensor | None,
    out: Tensor | None,
) -> tuple[Tensor, Tensor] | None:
    """Where a kernel takes the caches and the sink together."""
    caches, lists = zip(*parts, strict=True)
    if (
        is_compiling()
        or q.dtype is not torch.bfloat16
        or not all(isinstance(cache, Entries) for cache in caches)
    ):
        return None
    if sink is not None and (sink.shape, sink.dtype, sink.is_contiguous()) != (
        q.shape[2:3],
        torch.float32,
        True,
    ):
        return None
    if out is not None and (out.shape, out.dtype, out.is_contiguous()) != (q.shape, q.dtype, True):
        return None
    rows, slots = q.flatten(0, 1), tuple(listed.flatten(0, 1) for listed in lists)
    out, lse = results(q, q.shape[3], out)
    dialect = dialect_options(empty_lse=math.inf)
    call = call_options(
        scale=scale, out=out.flatten(0, 1), lse=lse.mT.flatten(0, 1), sinks=sink, dialect=dialect
    )
    return (out, lse) if _core.entry_attention(rows, caches, slots, call, "auto") else None


def _within(indices: Tensor, lengths: Tensor | None) -> Tensor:
    if lengths is None:
        return indices
    places = progression(0, 1, indices.shape[2], indices.device)
    return torch.where(places < lengths[:, None, None], indices, -1)


def flash_mla_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor | None,
    cache_seqlens: Tensor | None,
    head_dim_v: int,
    tile_scheduler_metadata: FlashMLASchedMeta | Tensor,
    num_splits: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    is_fp8_kvcache: bool = False,
    indices: Tensor | None = None,
    attn_sink: Tensor | None = None,
    extra_k_cache: Tensor | None = None,
    extra_indices_in_kvcache: Tensor | None = None,
    topk_length: Tensor | None = None,
    extra_topk_length: Tensor | None = None,
    out: Tensor | None = None,
    enable_batch_invariant: bool = False,
) -> tuple[Tensor, Tensor]:
    """Decode for `q` [B, Sq, H, D], dense or on the slots `indices`. Returns (out, lse [B, H, Sq])."""
    name = "flash_mla_with_kvcache"
    check(name, "q", q, 4)
    dim = q.shape[3]
    cache = _decode_cache(name, "k_cache", k_cache, is_fp8_kvcache, dim, head_dim_v)
    if (extra_k_cache is None) != (extra_indices_in_kvcache is None) or (
        indices is None if extra_k_cache is not None else extra_topk_length is not None
    ):
        raise ValueError(
            f"{name}: extra_k_cache and extra_indices_in_kvcache need each other and indices, "
            "and extra_topk_length needs them"
        )
    if indices is None:
        if attn_sink is not None or topk_length is not None or block_table is None or cache_seqlens is None:
            raise ValueError(
                f"{name}: without indices, block_table and cache_seqlens must be given, "
                "and attn_sink and topk_length must not"
            )
        # vLLM asks for batch invariance by putting a schedule of its own into the metadata.
        own = getattr(tile_scheduler_metadata, "tile_scheduler_metadata", None) is not None
        call = tile_scheduler_metadata, softmax_scale, causal, None, out, enable_batch_invariant or own
        return _dense(name, q, cache, head_dim_v, block_table, cache_seqlens, *call)

    check(name, "indices", indices, 3)
    if causal or enable_batch_invariant:
        refuse(f"{name} with indices", causal=causal, enable_batch_invariant=enable_batch_invariant)
    parts = [(cache, _within(indices, topk_length))]
    scale = dim**-0.5 if softmax_scale is None else softmax_scale
    if extra_k_cache is not None and extra_indices_in_kvcache is not None:
        check(name, "extra_indices_in_kvcache", extra_indices_in_kvcache, 3)
        extra = _decode_cache(name, "extra_k_cache", extra_k_cache, is_fp8_kvcache, dim, head_dim_v)
        parts.append((extra, _within(extra_indices_in_kvcache, extra_topk_length)))
    if fused := _in_one_kernel(q, parts, scale, attn_sink, out):
        return fused
    if len(parts) == 1:
        return _sparse(q, cache, head_dim_v, joinable(parts[0][1]), scale, attn_sink, out)[:2]
    return _sparse_on_both(q, parts, head_dim_v, scale, attn_sink, out)


def flash_mla_with_kvcache_fp8(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor,
    cache_seqlens: Tensor,
    head_dim_v: int,
    tile_scheduler_metadata: FlashMLASchedMeta | Tensor,
    num_splits: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    descale_q: Tensor | None = None,
    descale_k: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Dense decode with `q` and `k_cache` in E4M3. The output is BF16."""
    name = "flash_mla_with_kvcache_fp8"
    check(name, "q", q, 4)
    check(name, "k_cache", k_cache, 4)
    cache = _cache(name, k_cache, "fp8", q.shape[3], head_dim_v, 1.0 if descale_k is None else descale_k)
    call = tile_scheduler_metadata, softmax_scale, causal, descale_q
    return _dense(name, q, cache, head_dim_v, block_table, cache_seqlens, *call)


def flash_mla_sparse_fwd(
    q: Tensor,
    kv: Tensor,
    indices: Tensor,
    sm_scale: float,
    d_v: int = 512,
    attn_sink: Tensor | None = None,
    topk_length: Tensor | None = None,
    out: Tensor | None = None,
    *,
    return_max_logits: bool = True,
) -> tuple[Tensor, Tensor | None, Tensor]:
    """Prefill on the rows `indices` [Sq, 1, k] of `kv`. Returns (out, max_logits, lse).

    `max_logits` may take a second pass over the keys. `return_max_logits=False` gives None for it instead.
    """
    name = "flash_mla_sparse_fwd"
    for argument, tensor in ("q", q), ("kv", kv), ("indices", indices):
        check(name, argument, tensor, 3)
    if (kv.shape[1], indices.shape[1]) != (1, 1):
        raise ValueError(f"{name}: kv and indices must have 1 head, got {kv.shape[1]} and {indices.shape[1]}")
    cache = _cache(name, kv[None], format_of(name, "kv", kv), q.shape[2], d_v)
    operands = q, cache, d_v, _within(indices, topk_length)
    max_logits = q.new_full(q.shape[:2], -math.inf, dtype=torch.float32) if return_max_logits else None
    out, lse, found = _sparse(*operands, sm_scale, attn_sink, out, max_logits, skips_unheld=True)
    if max_logits is not None and not found:
        sharpened = _sparse(*operands, sm_scale * _SHARPENING, None, None, skips_unheld=True)[1]
        max_logits = (sharpened / _SHARPENING).nan_to_num_(math.nan, -math.inf)
    return out, max_logits, lse


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_qo: Tensor,
    cu_seqlens_kv: Tensor,
    max_seqlen_qo: int,
    max_seqlen_kv: int,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    deterministic: bool = False,
    is_varlen: bool = True,
) -> tuple[Tensor, Tensor]:
    """Dense prefill in the expanded form. Returns (out, lse [T, H])."""
    name = "flash_attn_varlen_func"
    for argument, tensor in ("q", q), ("k", k), ("v", v):
        check(name, argument, tensor, 3)
    refuse(name, dropout_p=dropout_p)
    scale = 1 / math.sqrt(q.shape[2]) if softmax_scale is None else softmax_scale
    return varlen_attention(q, k, v, cu_seqlens_qo, cu_seqlens_kv, scale=scale, causal=causal)


def flash_attn_varlen_kvpacked_func(
    q: Tensor,
    kv: Tensor,
    cu_seqlens_qo: Tensor,
    cu_seqlens_kv: Tensor,
    max_seqlen_qo: int,
    max_seqlen_kv: int,
    head_dim_qk: int,
    *args: Any,
    **kwargs: Any,
) -> tuple[Tensor, Tensor]:
    """`flash_attn_varlen_func`, with each head's key and value side by side."""
    check("flash_attn_varlen_kvpacked_func", "kv", kv, 3)
    k, v = kv.tensor_split((head_dim_qk,), 2)
    batch = cu_seqlens_qo, cu_seqlens_kv, max_seqlen_qo, max_seqlen_kv
    return flash_attn_varlen_func(q, k, v, *batch, *args, **kwargs)


def flash_attn_varlen_qkvpacked_func(
    qkv: Tensor, cu_seqlens: Tensor, max_seqlen: int, head_dim_qk: int, *args: Any, **kwargs: Any
) -> tuple[Tensor, Tensor]:
    """`flash_attn_varlen_func`, with each head's query, key and value side by side."""
    check("flash_attn_varlen_qkvpacked_func", "qkv", qkv, 3)
    q, k, v = qkv.tensor_split((head_dim_qk, 2 * head_dim_qk), 2)
    return flash_attn_varlen_func(q, k, v, cu_seqlens, cu_seqlens, max_seqlen, max_seqlen, *args, **kwargs)
