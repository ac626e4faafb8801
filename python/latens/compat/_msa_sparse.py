"""MSA's entry points that take their selections apart from a plan."""

from typing import Any

import torch
from torch import Tensor

from latens._attention import attention
from latens._cache import KVCache
from latens.compat import _msa_caches as caches
from latens.compat._common import check, refuse

# These tune the original's kernels, or give them scratch.
_HINTS = {"schedule", "workspace", "partial_dtype", "qk_dtype", "pv_dtype", "O_partial", "LSE_partial"}
_HINTS |= {"enable_fp16_softmax", "enable_2x_fp8", "max_seqlen_q", "lse_temperature_scale"}


def build_k2q_csr(
    q2k_indices: Tensor,
    cu_seqlens_q: Tensor,
    cu_seqlens_k: Tensor,
    kv_block_size: int,
    *,
    return_schedule: bool = False,
    **sizes: object,
) -> tuple[Any, ...]:
    """Opaque values for the sparse calls here. Latens inverts a selection itself, so this only copies it."""
    check("build_k2q_csr", "q2k_indices", q2k_indices, 3)
    return (q2k_indices.new_empty(0), q2k_indices.clone(), None)[: 3 if return_schedule else 2]


def _attend(
    operation: str,
    q: Tensor,
    cache: KVCache,
    selection: Tensor | None,
    /,
    *,
    max_seqlen_k: int,
    cu_seqlens_q: Tensor | None = None,
    cu_seqlens_k: Tensor | None = None,
    blk_kv: int = 128,
    causal: bool = False,
    softmax_scale: float | None = None,
    return_softmax_lse: bool = False,
    page_table: Tensor | None = None,
    seqused_k: Tensor | None = None,
    output_scale: Tensor | None = None,
    usable_SM_count: int = -1,
    out: Tensor | None = None,
    **others: object,
) -> Any:
    check(operation, "q", q, 3)
    refuse(
        operation, usable_SM_count=max(usable_SM_count, 0), **{k: others[k] for k in others.keys() - _HINTS}
    )
    if selection is not None and selection.ndim != 3:
        raise ValueError(f"{operation}: k2q_q_indices must come from latens.compat.msa.build_k2q_csr")
    if cu_seqlens_k is not None and page_table is None:
        page_table = caches.ragged_table(cu_seqlens_k, max_seqlen_k, None, cache.num_pages)
    if cu_seqlens_k is not None and seqused_k is None:
        seqused_k = cu_seqlens_k.diff()
    if page_table is None or seqused_k is None:
        raise ValueError(f"{operation}: cu_seqlens_k, or page_table and seqused_k, must be given")
    out, lse = attention(
        q.bfloat16() if q.dtype is torch.float8_e4m3fn and cache.format != "fp8" else q,
        cache,
        page_table,
        seqused_k,
        cu_seqlens_q,
        scale=q.shape[2] ** -0.5 if softmax_scale is None else softmax_scale,
        causal=causal,
        blocks=None if selection is None else selection.transpose(0, 1),
        block_size=blk_kv,
        out=out,
    )
    if output_scale is not None:
        out.mul_(output_scale)
    return (out, lse) if return_softmax_lse else out


def sparse_atten_func(
    q: Tensor, k: Tensor, v: Tensor, k2q_row_ptr: Tensor, k2q_q_indices: Tensor, topK: int, **options: Any
) -> Any:
    """Block-sparse prefill, on packed keys or on pages. `lse` is [T, H]."""
    name = "sparse_atten_func"
    return _attend(name, q, caches.plain_cache(name, k, v), k2q_q_indices, **options)


def sparse_atten_nvfp4_kv_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    k_scale_128x4: Tensor,
    v_scale_128x4: Tensor,
    k_global_scale: Tensor | None,
    v_global_scale: Tensor | None,
    k2q_row_ptr: Tensor,
    k2q_q_indices: Tensor,
    topK: int,
    *,
    kv_layout: str = "legacy",
    **options: Any,
) -> Any:
    """`sparse_atten_func` on NVFP4. The legacy layout's block scales are put in row order on each call."""
    name = "sparse_atten_nvfp4_kv_func"
    if kv_layout not in ("legacy", "vllm"):
        raise ValueError(f"{name}: kv_layout must be legacy or vllm, got {kv_layout!r}")
    check(name, "k", k, 3, 4)
    scales = [k_scale_128x4, v_scale_128x4]
    if kv_layout == "legacy":
        rows, columns = k.shape[:-1], k.shape[-1] // 8
        scales = [caches.untile(x, 1, rows.numel(), columns).reshape(*rows, columns) for x in scales]
    cache = caches.nvfp4_cache(name, (k, v), scales, (k_global_scale, v_global_scale), kv_layout == "vllm")
    return _attend(name, q, cache, k2q_q_indices, **options)


def sparse_decode_atten_func(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    q2k_indices: Tensor | None = None,
    *,
    page_table: Tensor,
    seqlen_q: int,
    causal: bool = True,
    **options: Any,
) -> Any:
    """Paged decode of `seqlen_q` tokens a request, on `q2k_indices` [kv_heads, T, k] or on all keys."""
    name = "sparse_decode_atten_func"
    if len(q) != len(page_table) * seqlen_q:
        raise ValueError(
            f"{name}: q must have {len(page_table)} * seqlen_q = {seqlen_q} tokens, got {len(q)}"
        )
    cache = caches.plain_cache(name, k, v)
    return _attend(name, q, cache, q2k_indices, page_table=page_table, causal=causal, **options)
