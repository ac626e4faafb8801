"""In place of `flash_attn`, forward only.

Positional arguments are FlashAttention-2's. Keywords also take the names that FlashAttention-3, vLLM and
SGLang use.
"""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from latens import _ops
from latens._cache import KVCache
from latens.compat._common import Heads, Records, check, format_of, joinable, progression, refuse, results

__all__ = ["flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache"]

_DIM_MULTIPLE = 16
# These tune the original's kernels, and change no result.
_HINTS = {"scheduler_metadata", "pack_gqa", "sm_margin", "max_seqlen_k"}


def _refuse_others(operation: str, others: dict[str, object]) -> None:
    for name, value in others.items():
        if value is not None and name not in _HINTS:
            refuse(operation, **{name: value})


def _window(
    operation: str, causal: bool, size: Sequence[int] | None, queries: int | None
) -> tuple[bool, Any]:
    """`causal` and `window`. A request's last query has no key to its right."""
    left, right = size or (-1, -1)
    if causal or right == 0 or queries == 1:
        return True, left + 1 if left >= 0 else None
    if left >= 0 or right >= 0:
        raise ValueError(
            f"{operation}: window_size must end at the query, as (left, 0), got {tuple(size or ())}"
        )
    return False, None


def _descale(operation: str, name: str, descale: Tensor | None) -> float | Tensor:
    if descale is None or descale.ndim < 2:
        return 1.0 if descale is None else descale
    if len(descale) > 1 and descale.stride(0) != 0:
        raise ValueError(f"{operation}: {name} must be one row, expanded over the requests, got one for each")
    return descale[0]


def _latent_cache(operation: str, k: Tensor, v: Tensor, format: str, scale: float | Tensor) -> Records:
    """With `qv`, engines pass their MLA records twice: the latents as values, and RoPE as keys."""
    latent_dim, rope_dim = v.shape[3], k.shape[3]
    adjoining = k.data_ptr() == v.data_ptr() + latent_dim * v.element_size()
    if not adjoining or k.stride()[:2] != v.stride()[:2] or k.shape[2] != 1:
        raise ValueError(
            f"{operation}: qv needs v and k to be the two ends of one cache's records, of 1 head"
        )
    records = v.as_strided((*v.shape[:2], latent_dim + rope_dim), (*v.stride()[:2], 1))
    return Records(records, format, latent_dim, rope_dim, scale)


def _attend(
    operation: str,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    batch: tuple[Any, ...],
    queries: int | None,
    softmax_scale: float | None,
    causal: bool,
    window_size: Sequence[int] | None,
    softcap: float | None,
    version: int | None,
    /,
    *,
    qv: Tensor | None = None,
    q_v: Tensor | None = None,
    sinks: Tensor | None = None,
    s_aux: Tensor | None = None,
    q_descale: Tensor | None = None,
    k_descale: Tensor | None = None,
    v_descale: Tensor | None = None,
    num_splits: int = 0,
    out: Tensor | None = None,
    cp_world_size: int = 1,
    **others: object,
) -> tuple[Tensor, Tensor | None]:
    """`batch` is `attention`'s if `k` and `v` are paged, or else `varlen_attention`'s.

    `lse` comes with heads before tokens, and only for a `version`. An empty row has +inf in 2, and then -inf.
    """
    if others:
        _refuse_others(operation, others)
    if cp_world_size != 1:
        refuse(operation, cp_world_size=cp_world_size)
    qv, sinks = q_v if qv is None else qv, s_aux if sinks is None else sinks
    dim, v_dim = q.shape[-1], v.shape[-1]
    causal, window = _window(operation, causal, window_size, queries)
    if softmax_scale is None:
        softmax_scale = (dim if qv is None else dim + v_dim) ** -0.5
    padded = qv is None and (dim % _DIM_MULTIPLE or v_dim % _DIM_MULTIPLE)
    if padded:
        q, k, v = (torch.nn.functional.pad(x, (0, -x.shape[-1] % _DIM_MULTIPLE)) for x in (q, k, v))
    result, lse = results(q, v.shape[-1] if padded else v_dim, None if padded else out, version is not None)
    q = q if q.ndim == 3 else joinable(q)
    is_fp8 = q.dtype is torch.float8_e4m3fn and k.ndim == 4
    # Larger counts of splits are upper bounds, and the plan balances the batch itself.
    plan = causal, window, None, 1 if num_splits == 1 else None, False, "auto"
    call = (
        softmax_scale,
        softcap if softcap is not None and softcap > 0 else None,
        None if sinks is None else sinks.float(),
        None,
        _descale(operation, "q_descale", q_descale) if is_fp8 else None,
        result,
        lse,
        None,
        1,
        None,
        (math.inf if version == 2 else -math.inf, None, False),
    )
    if len(batch) == 2:
        refuse(f"{operation} with no page table", qv=qv)
        _ops.varlen_attention(q, k, v, batch[0], batch[1], plan, call)
    else:
        format = format_of(operation, "k", k)
        k_scale: float | Tensor = 1.0
        v_scale = k_scale
        if format == "fp8":  # as in the original, other types have no scales
            k_scale = _descale(operation, "k_descale", k_descale)
            v_scale = _descale(operation, "v_descale", v_descale)
        table, lengths, starts = batch
        if qv is None:
            _ops.attention(q, Heads(k, v, format, k_scale, v_scale), table, lengths, starts, plan, call)
        else:
            check(operation, "qv", qv, 3, 4)
            if len({x.data_ptr() if isinstance(x, Tensor) else None for x in (k_scale, v_scale)}) > 1:
                raise ValueError(f"{operation}: with qv, k_descale and v_descale must be one tensor, got two")
            records = _latent_cache(operation, k, v, format, k_scale)
            _ops.attention((qv.flatten(0, -3), q.flatten(0, -3)), records, table, lengths, starts, plan, call)
    if padded:
        result = (
            result[..., :v_dim].contiguous() if out is None else out.copy_(result[..., :v_dim].view_as(out))
        )
    return result, None if lse is None else (lse.T if lse.ndim == 2 else lse).contiguous()


def _version(options: dict[str, Any], with_lse: bool) -> int | None:
    version = int(options.pop("fa_version", None) or options.pop("ver", None) or 2) if options else 2
    return version if with_lse else None


def _dense_last_axis(operation: str, name: str, x: Tensor, *ranks: int) -> Tensor:
    check(operation, name, x, *ranks)
    return x if x.stride(-1) == 1 else x.contiguous()


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] | None = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    **options: Any,
) -> Any:
    """`q`, `k` and `v` are [B, S, heads, D]. With `return_attn_probs`, returns (out, lse [B, H, S], None)."""
    name, version = "flash_attn_func", _version(options, return_attn_probs)
    q, k, v = (_dense_last_axis(name, *named, 4) for named in (("q", q), ("k", k), ("v", v)))
    refuse(name, dropout_p=dropout_p, alibi_slopes=alibi_slopes)
    batch, queries, _, _ = q.shape
    if not k.shape[:2] == v.shape[:2] == (batch, k.shape[1]):
        shapes = f"{list(k.shape)} and {list(v.shape)}"
        raise ValueError(f"{name}: k and v must have q's batch, {batch}, and one length, got {shapes}")
    starts = progression(0, queries, batch + 1, q.device), progression(0, k.shape[1], batch + 1, q.device)
    masks = queries, softmax_scale, causal, window_size, softcap
    out, lse = _attend(name, q, k.flatten(0, 1), v.flatten(0, 1), starts, *masks, version, **options)
    return (out, lse, None) if return_attn_probs else out


def flash_attn_varlen_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor | None = None,
    max_seqlen_q: int | None = None,
    max_seqlen_k: int | None = None,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] | None = (-1, -1),
    softcap: float = 0.0,
    alibi_slopes: Tensor | None = None,
    deterministic: bool = False,
    return_attn_probs: bool = False,
    block_table: Tensor | None = None,
    *,
    page_table: Tensor | None = None,
    seqused_k: Tensor | None = None,
    return_softmax_lse: bool = False,
    **options: Any,
) -> Any:
    """`q` is packed, and `k` and `v` are packed or paged. `lse` is [H, T]."""
    name, version = "flash_attn_varlen_func", _version(options, return_attn_probs or return_softmax_lse)
    table = page_table if block_table is None else block_table
    rank = 3 if table is None else 4
    q, k, v = (_dense_last_axis(name, *named) for named in (("q", q, 3), ("k", k, rank), ("v", v, rank)))
    refuse(name, dropout_p=dropout_p, alibi_slopes=alibi_slopes)
    batch: tuple[Any, ...] = cu_seqlens_q, cu_seqlens_k
    if table is None:
        refuse(f"{name} with no page table", seqused_k=seqused_k)
    elif seqused_k is not None:
        batch = table, seqused_k, cu_seqlens_q
    elif cu_seqlens_k is not None:
        batch = table, cu_seqlens_k.diff(), cu_seqlens_q
    else:
        raise ValueError(f"{name}: seqused_k or cu_seqlens_k must be given, got neither")
    out, lse = _attend(
        name, q, k, v, batch, max_seqlen_q, softmax_scale, causal, window_size, softcap, version, **options
    )
    if return_softmax_lse:
        return out, lse
    return (out, lse, None) if return_attn_probs else out


def _rotate(x: Tensor, cos: Tensor, sin: Tensor, positions: Tensor, interleaved: bool) -> Tensor:
    half = cos.shape[1]
    cos, sin = cos[positions].unsqueeze(2).float(), sin[positions].unsqueeze(2).float()
    a, b = (
        (slice(0, 2 * half, 2), slice(1, 2 * half, 2))
        if interleaved
        else (slice(half), slice(half, 2 * half))
    )
    rotated = x.clone()
    rotated[..., a], rotated[..., b] = x[..., a] * cos - x[..., b] * sin, x[..., a] * sin + x[..., b] * cos
    return rotated


def flash_attn_with_kvcache(
    q: Tensor,
    k_cache: Tensor,
    v_cache: Tensor,
    k: Tensor | None = None,
    v: Tensor | None = None,
    rotary_cos: Tensor | None = None,
    rotary_sin: Tensor | None = None,
    cache_seqlens: int | Tensor | None = None,
    cache_batch_idx: Tensor | None = None,
    cache_leftpad: Tensor | None = None,
    block_table: Tensor | None = None,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: Sequence[int] | None = (-1, -1),
    softcap: float = 0.0,
    rotary_interleaved: bool = True,
    alibi_slopes: Tensor | None = None,
    num_splits: int = 0,
    return_softmax_lse: bool = False,
    *,
    page_table: Tensor | None = None,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k_new: Tensor | None = None,
    max_seqlen_q: int | None = None,
    **options: Any,
) -> Any:
    """Appends `k` and `v`, if given, and attends. `q` is [B, S, H, D], or packed with `cu_seqlens_q`."""
    name, version = "flash_attn_with_kvcache", _version(options, return_softmax_lse)
    check(name, "q", q, 4 if cu_seqlens_q is None else 3)
    check(name, "k_cache", k_cache, 4)
    check(name, "v_cache", v_cache, 4)
    if cache_leftpad is not None or alibi_slopes is not None:
        refuse(name, cache_leftpad=cache_leftpad, alibi_slopes=alibi_slopes)
    shape = q.shape
    batch, queries = (shape[0], shape[1]) if cu_seqlens_q is None else (len(cu_seqlens_q) - 1, max_seqlen_q)
    table = page_table if block_table is None else block_table
    if table is None:  # each row of the cache is then one page
        table = progression(0, 1, batch, q.device, 1) if cache_batch_idx is None else cache_batch_idx[:, None]
    elif cache_batch_idx is not None:
        table = table[cache_batch_idx]
    if table.shape[0] != batch:
        raise ValueError(f"{name}: the page table must have q's {batch} rows, got {len(table)}")
    lengths = cache_seqlens
    if not isinstance(lengths, Tensor):
        length = table.shape[1] * k_cache.shape[1] if lengths is None else lengths
        lengths = torch.full((batch,), length, dtype=torch.int32, device=q.device)

    if k is not None and v is not None and cache_seqlens is not None:
        refuse(f"{name} with new k and v", cu_seqlens_q=cu_seqlens_q, cu_seqlens_k_new=cu_seqlens_k_new)
        k, v = _dense_last_axis(name, "k", k, 4), _dense_last_axis(name, "v", v, 4)
        # These are refused now, so that the cache stays as it was.
        _window(name, causal, window_size, queries)
        _refuse_others(f"{name} with new k and v", {**options, "sinks": None, "out": None})
        positions = lengths[:, None] + progression(0, 1, k.shape[1], q.device)
        if rotary_cos is not None or rotary_sin is not None:
            if rotary_cos is None or rotary_sin is None:
                raise ValueError(f"{name}: rotary_cos and rotary_sin go together, got one")
            k = _rotate(k, rotary_cos, rotary_sin, positions, rotary_interleaved)
            masked = causal or tuple(window_size or (-1, -1)) != (-1, -1)
            own = lengths[:, None] + progression(0, int(masked), shape[1], q.device)
            q = _rotate(q, rotary_cos, rotary_sin, own, rotary_interleaved)
        page_size = k_cache.shape[1]
        columns = positions.long() // page_size
        slots = (
            table.gather(1, columns.clamp(0, table.shape[1] - 1)).long() * page_size + positions % page_size
        )
        slots.masked_fill_(columns >= table.shape[1], -1)  # attention reports a cache that is too short
        cache = KVCache.wrap(k_cache, v_cache, format=format_of(name, "k_cache", k_cache))
        cache.append(k.flatten(0, 1), v.flatten(0, 1), slots.flatten())
        lengths = lengths + k.shape[1]
    elif k is not None or v is not None or rotary_cos is not None:
        raise ValueError(f"{name}: k, v and rotary_cos each need k, v and cache_seqlens, got some without")

    masks = queries, softmax_scale, causal, window_size, softcap
    pages = table, lengths, cu_seqlens_q
    out, lse = _attend(name, q, k_cache, v_cache, pages, *masks, version, num_splits=num_splits, **options)
    return (out, lse) if return_softmax_lse else out
