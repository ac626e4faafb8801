"""In place of `flash_mla`, with the dense FP8 decode that vLLM adds to it."""

import math
from typing import Any

import torch
from torch import Tensor

from latens._attention import attention, varlen_attention
from latens._cache import KVCache, MLACache
from latens.compat._common import Schedule, check, empty_as_infinity, format_of, progression, refuse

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


class FlashMLASchedMeta(Schedule):
    """Opaque. The first decode call that gets it plans, and later ones with the same lengths do not."""


def get_mla_metadata(*args: object, **kwargs: object) -> tuple[FlashMLASchedMeta, None]:
    return FlashMLASchedMeta(), None


get_mla_metadata_dense_fp8 = get_mla_metadata


def _cache(
    operation: str, k_cache: Tensor, format: str, key_dim: int, v_dim: int, scale: float | Tensor = 1.0
) -> MLACache | KVCache:
    if not 0 < v_dim <= key_dim:
        raise ValueError(f"{operation}: the values' dimension must be from 1 to q's {key_dim}, got {v_dim}")
    if k_cache.shape[2] != 1:
        return KVCache.wrap(k_cache, k_cache[..., :v_dim], format=format, k_scale=scale, v_scale=scale)
    records = k_cache.squeeze(2)
    return MLACache.wrap(records, format=format, latent_dim=v_dim, rope_dim=key_dim - v_dim, scale=scale)


def _heads_first(lse: Tensor, batch: int, queries: int, heads: int) -> Tensor:
    return empty_as_infinity(
        lse.view(batch, heads, 1) if queries == 1 else lse.view(batch, queries, heads).mT
    )


def _dense(
    operation: str,
    q: Tensor,
    cache: MLACache | KVCache,
    block_table: Tensor,
    cache_seqlens: Tensor,
    metadata: FlashMLASchedMeta,
    scale: float | None,
    causal: bool,
    q_scale: Tensor | None = None,
    out: Tensor | None = None,
    invariant: bool = False,
) -> tuple[Tensor, Tensor]:
    if not isinstance(metadata, FlashMLASchedMeta):
        kind = type(metadata).__name__
        raise TypeError(f"{operation}: tile_scheduler_metadata must come from get_mla_metadata, got {kind}")
    check(operation, "block_table", block_table, 2)
    check(operation, "cache_seqlens", cache_seqlens, 1)
    batch, queries, heads, dim = shape = q.shape
    if block_table.shape[0] != batch:
        raise ValueError(f"{operation}: block_table must have q's {batch} rows, got {len(block_table)}")
    q, scale = q.flatten(0, 1), dim**-0.5 if scale is None else scale
    rows = None if out is None else out.view(batch * queries, heads, cache.v_dim)
    if torch.compiler.is_compiling():
        operands = q, cache, block_table, cache_seqlens
        rows, lse = attention(
            *operands, scale=scale, causal=causal, q_scale=q_scale, invariant=invariant, out=rows
        )
    else:
        plan = metadata.current(block_table, cache_seqlens, (shape, causal, invariant)) or metadata.make(
            q, cache, block_table, cache_seqlens, causal=causal, invariant=invariant
        )
        rows, lse = plan(q, cache, scale=scale, q_scale=q_scale, out=rows)
    out = rows.view(batch, queries, heads, cache.v_dim) if out is None else out
    return out, _heads_first(lse, batch, queries, heads)


def _sparse(
    q: Tensor, cache: MLACache | KVCache, slots: Tensor, scale: float, sink: Tensor | None, out: Tensor | None
) -> tuple[Tensor, Tensor]:
    """The whole cache is one request, whose positions are therefore slots."""
    pages = cache.num_pages
    whole = progression(0, 1, pages, q.device)[None], progression(pages * cache.page_size, 0, 1, q.device)
    if sink is None:
        return attention(q, cache, *whole, scale=scale, causal=False, tokens=slots, out=out)
    # This sink stays out of lse, and may be infinite.
    wide, lse = attention(q, cache, *whole, scale=scale, causal=False, tokens=slots, out_dtype=torch.float32)
    shares = torch.sigmoid(lse - sink).nan_to_num_(0.0)
    return torch.mul(wide, shares[..., None], out=q.new_empty(wide.shape) if out is None else out), lse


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
    tile_scheduler_metadata: FlashMLASchedMeta,
    num_splits: None = None,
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
    check(name, "k_cache", k_cache, 4)
    refuse(
        name,
        num_splits=num_splits,
        extra_k_cache=extra_k_cache,
        extra_indices_in_kvcache=extra_indices_in_kvcache,
        extra_topk_length=extra_topk_length,
    )
    batch, queries, heads, dim = q.shape
    if is_fp8_kvcache and (dim, k_cache.shape[2:]) != (576, (1, 656)):
        shape = list(k_cache.shape)
        raise ValueError(
            f"{name}: is_fp8_kvcache needs a k_cache of [pages, page, 1, 656] bytes, got {shape}"
        )
    format = "fp8_block" if is_fp8_kvcache else format_of(name, "k_cache", k_cache)
    cache = _cache(name, k_cache.view(torch.uint8) if is_fp8_kvcache else k_cache, format, dim, head_dim_v)
    if indices is None:
        if attn_sink is not None or topk_length is not None or block_table is None or cache_seqlens is None:
            raise ValueError(
                f"{name}: without indices, block_table and cache_seqlens must be given, "
                "and attn_sink and topk_length must not"
            )
        call = tile_scheduler_metadata, softmax_scale, causal, None, out, enable_batch_invariant
        return _dense(name, q, cache, block_table, cache_seqlens, *call)

    check(name, "indices", indices, 3)
    refuse(f"{name} with indices", causal=causal, enable_batch_invariant=enable_batch_invariant)
    slots = _within(indices, topk_length).flatten(0, 1)
    scale = dim**-0.5 if softmax_scale is None else softmax_scale
    rows = None if out is None else out.view(batch * queries, heads, head_dim_v)
    rows, lse = _sparse(q.flatten(0, 1), cache, slots, scale, attn_sink, rows)
    return rows.view(batch, queries, heads, head_dim_v), _heads_first(lse, batch, queries, heads)


def flash_mla_with_kvcache_fp8(
    q: Tensor,
    k_cache: Tensor,
    block_table: Tensor,
    cache_seqlens: Tensor,
    head_dim_v: int,
    tile_scheduler_metadata: FlashMLASchedMeta,
    num_splits: None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    descale_q: Tensor | None = None,
    descale_k: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Dense decode with `q` and `k_cache` in E4M3. The output is BF16."""
    name = "flash_mla_with_kvcache_fp8"
    check(name, "q", q, 4)
    check(name, "k_cache", k_cache, 4)
    refuse(name, num_splits=num_splits)
    cache = _cache(name, k_cache, "fp8", q.shape[3], head_dim_v, 1.0 if descale_k is None else descale_k)
    call = tile_scheduler_metadata, softmax_scale, causal, descale_q
    return _dense(name, q, cache, block_table, cache_seqlens, *call)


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

    `max_logits` takes a second pass over the keys. `return_max_logits=False` gives None for it instead.
    """
    name = "flash_mla_sparse_fwd"
    for argument, tensor in ("q", q), ("kv", kv), ("indices", indices):
        check(name, argument, tensor, 3)
    if (kv.shape[1], indices.shape[1]) != (1, 1):
        raise ValueError(f"{name}: kv and indices must have 1 head, got {kv.shape[1]} and {indices.shape[1]}")
    cache = _cache(name, kv[None], format_of(name, "kv", kv), q.shape[2], d_v)
    slots = _within(indices, topk_length)[:, 0].clamp(-1, len(kv))
    slots.masked_fill_(slots == len(kv), -1)
    max_logits = None
    if return_max_logits:
        max_logits = _sparse(q, cache, slots, sm_scale * _SHARPENING, None, None)[1].div_(_SHARPENING)
    out, lse = _sparse(q, cache, slots, sm_scale, attn_sink, out)
    return out, max_logits, empty_as_infinity(lse)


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
