"""In place of `flash_attn`, forward only.

Positional arguments are FlashAttention-2's. Keywords also take the names that FlashAttention-3, vLLM and
SGLang use.
"""

import math
from collections.abc import Sequence
from operator import index
from typing import Any, TypeAlias

import torch
from torch import Tensor
from torch.compiler import is_compiling

from latens import _ops
from latens._cache import KVCache
from latens._options import call_options, dialect_options, plan_options
from latens.compat._common import Heads, Records, check, format_of, joinable, progression, refuse, results

__all__ = ["flash_attn_func", "flash_attn_varlen_func", "flash_attn_with_kvcache"]

_Window: TypeAlias = Sequence[int | None] | Tensor | None
# These tune the original's kernels, and change no result.
_HINTS = {"scheduler_metadata", "pack_gqa", "sm_margin", "max_seqlen_k"}


def _refuse_others(operation: str, others: dict[str, object]) -> None:
    for name, value in others.items():
        if value is not None and name not in _HINTS:
            refuse(operation, **{name: value})


def _sides(operation: str, size: _Window) -> tuple[int, int]:
    """How far a window reaches to the left and to the right, or -1 for no limit."""
    sides = size.tolist() if isinstance(size, Tensor) else (-1, -1) if size is None else size
    try:
        left, right = sides
        return -1 if left is None else index(left), -1 if right is None else index(right)
    except (TypeError, ValueError):
        raise ValueError(f"{operation}: window_size must be two integers, got {size!r}") from None


def _window(operation: str, causal: bool, size: _Window, queries: int | None) -> tuple[bool, Any]:
    """`causal` and `window`. A request's last query has no key to its right."""
    left, right = _sides(operation, size)
    if causal or right == 0 or queries == 1:
        return True, left + 1 if left >= 0 else None
    if left >= 0 or right >= 0:
        raise ValueError(f"{operation}: window_size must end at the query, as (left, 0), got {left, right}")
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
    window_size: _Window,
    softcap: float | None,
    version: int | None,
    checks_only: bool = False,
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

    `lse` comes only for a `version`. An empty row has +inf in 2, and then -inf.
    """
    if others:
        _refuse_others(operation, others)
    if cp_world_size != 1:
        refuse(operation, cp_world_size=cp_world_size)
    dim, v_dim = q.shape[-1], v.shape[-1]
    if softmax_scale is None:  # vLLM's default, with its `q_v`, leaves the latent out
        softmax_scale = (dim if qv is None else dim + v_dim) ** -0.5
    qv, sinks = q_v if qv is None else qv, s_aux if sinks is None else sinks
    causal, window = _window(operation, causal, window_size, queries)
    # As in the originals, a GPU takes rows in multiples of 16 bytes.
    multiple = 16 // k.element_size() if q.is_cuda and qv is None else 1
    padded = dim % multiple or v_dim % multiple
    if padded:
        if out is not None and out.shape != (shape := (*q.shape[:-1], v_dim)):
            raise ValueError(f"{operation}: out must have shape {list(shape)}, got {list(out.shape)}")
        q, k, v = (torch.nn.functional.pad(x, (0, -x.shape[-1] % multiple)) for x in (q, k, v))
    result, lse = results(q, v.shape[-1] if padded else v_dim, None if padded else out, version is not None)
    q = q if q.ndim == 3 else joinable(q)
    is_fp8 = q.dtype is torch.float8_e4m3fn and k.ndim == 4
    # Larger counts of splits are upper bounds, and the plan balances the batch itself.
    plan = plan_options(causal=causal, window=window, splits=1 if num_splits == 1 else None)
    call = call_options(
        scale=softmax_scale,
        out=result,
        lse=lse,
        softcap=softcap if softcap is not None and softcap > 0 else None,
        sinks=None if sinks is None else sinks.float(),
        q_scale=_descale(operation, "q_descale", q_descale) if is_fp8 else None,
        dialect=dialect_options(empty_lse=math.inf if version == 2 else -math.inf, checks_only=checks_only),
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
    if padded and not checks_only:
        result = result[..., :v_dim].contiguous() if out is None else out.copy_(result[..., :v_dim])
    if lse is None:
        return result, None
    if version == 4 and qv is not None:  # whose MLA kernel has tokens before heads
        return result, lse if lse.ndim == 2 else lse.mT
    return result, (lse.T if lse.ndim == 2 else lse).contiguous()


def _version(options: dict[str, Any], with_lse: bool, is_newer: bool = False) -> int | None:
    """A call that names none is of 3, as in SGLang, if it has a keyword that FlashAttention-2 lacks."""
    named = options.pop("fa_version", None) or options.pop("ver", None)
    return int(named or (3 if is_newer or options else 2)) if with_lse else None


def _dense_last_axis(operation: str, name: str, x: Tensor, *ranks: int) -> Tensor:
    check(operation, name, x, *ranks)
    return x if x.stride(-1) == 1 else x.contiguous()


def _check_batch(operation: str, k: Tensor, v: Tensor, batch: int) -> None:
    if not k.shape[:2] == v.shape[:2] == (batch, k.shape[1]):
        shapes = f"{list(k.shape)} and {list(v.shape)}"
        raise ValueError(f"{operation}: k and v must have q's batch, {batch}, and one length, got {shapes}")


def flash_attn_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    dropout_p: float = 0.0,
    softmax_scale: float | None = None,
    causal: bool = False,
    window_size: _Window = (-1, -1),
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
    _check_batch(name, k, v, batch)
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
    window_size: _Window = (-1, -1),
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
    name = "flash_attn_varlen_func"
    if block_table is not None and "ver" not in options:  # SGLang has no such keyword, and vLLM defaults to 2
        options.setdefault("fa_version", 2)
    is_newer = return_softmax_lse or page_table is not None
    version = _version(options, return_attn_probs or return_softmax_lse, is_newer)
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


def _check_counts(operation: str, name: str, counts: Tensor, table: Tensor, most: int) -> None:
    """For counts of keys that are added to before the extension sees them."""
    check(operation, name, counts, 1)
    if counts.dtype is not torch.int32:
        raise TypeError(f"{operation}: {name} must be int32, got {counts.dtype}")
    if len(counts) != len(table) or counts.device != table.device:
        got = f"{len(counts)} on {counts.device}"
        raise ValueError(f"{operation}: {name} must have {len(table)} entries on {table.device}, got {got}")
    for count in counts.tolist() if counts.is_cpu and not is_compiling() else ():
        if not 0 <= count <= most:
            raise ValueError(f"{operation}: {name} must be from 0 to {most}, got {count}")


def _without_left_pad(
    operation: str, k: Tensor, v: Tensor, table: Tensor, pad: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Views of `k` and `v` with pages of one token, and a page table whose rows begin after the padding."""
    pages, page_size = k.shape[:2]
    strides = [(x.stride(0) * (pages > 1), x.stride(1) * (page_size > 1)) for x in (k, v)]
    units = [math.gcd(*pair) or 1 for pair in strides]
    steps = {(page // unit, token // unit) for (page, token), unit in zip(strides, units, strict=True)}
    if len(steps) > 1 or v.shape[:2] != k.shape[:2]:
        got = f"shapes {list(k.shape)} and {list(v.shape)} with strides {k.stride()} and {v.stride()}"
        raise ValueError(f"{operation}: cache_leftpad needs k_cache and v_cache laid out alike, got {got}")
    ((page_step, token_step),) = steps
    count = (pages - 1) * page_step + (page_size - 1) * token_step + 1
    k, v = (
        x.as_strided((count, 1, *x.shape[2:]), (unit, unit, *x.stride()[2:]))
        for x, unit in zip((k, v), units, strict=True)
    )
    offsets = progression(0, token_step, page_size, k.device)
    slots = offsets.add(table.clamp(-1, pages)[:, :, None], alpha=page_step).flatten(1)
    positions = pad[:, None].long() + progression(0, 1, slots.shape[1], k.device)
    return k, v, slots.gather(1, positions.clamp_(0, slots.shape[1] - 1))


def _slots(table: Tensor, positions: Tensor, page_size: int) -> Tensor:
    """Negative outside the table, which only a GPU lets pass."""
    columns = positions.long() // page_size
    held = columns.clamp(0, table.shape[1] - 1)
    return (table.gather(1, held).long() * page_size + positions % page_size).masked_fill_(
        held != columns, -1
    )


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
    window_size: _Window = (-1, -1),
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
    name = "flash_attn_with_kvcache"
    is_newer = not (page_table is cu_seqlens_q is cu_seqlens_k_new is None and max_seqlen_q is None)
    version = _version(options, return_softmax_lse, is_newer)
    check(name, "q", q, 4 if cu_seqlens_q is None else 3)
    check(name, "k_cache", k_cache, 4)
    check(name, "v_cache", v_cache, 4)
    if alibi_slopes is not None:
        refuse(name, alibi_slopes=alibi_slopes)
    shape = q.shape
    batch, queries = (shape[0], shape[1]) if cu_seqlens_q is None else (len(cu_seqlens_q) - 1, max_seqlen_q)
    table = page_table if block_table is None else block_table
    if table is None:  # each row of the cache is then one page
        table = progression(0, 1, batch, q.device, 1) if cache_batch_idx is None else cache_batch_idx[:, None]
    elif cache_batch_idx is not None:
        table = table[cache_batch_idx]
    if table.shape[0] != batch:
        raise ValueError(f"{name}: the page table must have q's {batch} rows, got {len(table)}")
    lengths, capacity = cache_seqlens, table.shape[1] * k_cache.shape[1]
    if not isinstance(lengths, Tensor):
        lengths = torch.full(
            (batch,), capacity if lengths is None else lengths, dtype=torch.int32, device=q.device
        )

    keys, values, pages, seen = k_cache, v_cache, table, lengths
    if k is not None and v is not None and cache_seqlens is not None:
        unsupported = {key: options.get(key) for key in ("qv", "q_v", "q_descale", "k_descale", "v_descale")}
        refuse(
            f"{name} with new k and v",
            cu_seqlens_q=cu_seqlens_q,
            cu_seqlens_k_new=cu_seqlens_k_new,
            **unsupported,
        )
        k, v = _dense_last_axis(name, "k", k, 4), _dense_last_axis(name, "v", v, 4)
        _check_batch(name, k, v, batch)
        _check_counts(name, "cache_seqlens", lengths, table, capacity - k.shape[1])
        seen = lengths + k.shape[1]
    elif k is not None or v is not None or rotary_cos is not None:
        raise ValueError(f"{name}: k, v and rotary_cos each need k, v and cache_seqlens, got some without")
    if cache_leftpad is not None:
        _check_counts(name, "cache_seqlens", seen, table, capacity)
        _check_counts(name, "cache_leftpad", cache_leftpad, table, capacity)
        keys, values, pages = _without_left_pad(name, k_cache, v_cache, table, cache_leftpad)
        seen = (seen - cache_leftpad).clamp_(min=0)

    call = keys, values, (pages, seen, cu_seqlens_q), queries, softmax_scale, causal, window_size, softcap
    if k is not None and v is not None:
        # Only the checks, so that a refusal leaves the cache as it was.
        _attend(name, q, *call, None, True, num_splits=num_splits, **options)
        positions = lengths[:, None] + progression(0, 1, k.shape[1], q.device)
        if rotary_cos is not None or rotary_sin is not None:
            if rotary_cos is None or rotary_sin is None:
                raise ValueError(f"{name}: rotary_cos and rotary_sin go together, got one")
            k = _rotate(k, rotary_cos, rotary_sin, positions, rotary_interleaved)
            masked = causal or _sides(name, window_size) != (-1, -1)
            own = lengths[:, None] + progression(0, int(masked), shape[1], q.device)
            q = _rotate(q, rotary_cos, rotary_sin, own, rotary_interleaved)
        cache = KVCache.wrap(k_cache, v_cache, format=format_of(name, "k_cache", k_cache))
        cache.append(k.flatten(0, 1), v.flatten(0, 1), _slots(table, positions, k_cache.shape[1]).flatten())
    out, lse = _attend(name, q, *call, version, num_splits=num_splits, **options)
    return (out, lse) if return_softmax_lse else out
