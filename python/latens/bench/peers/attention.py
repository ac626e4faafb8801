"""Attention's peers: FlashAttention, FlashMLA and Triton's from vLLM's wheel, FlashInfer, and PyTorch."""

import importlib
import itertools
from collections.abc import Iterator
from dataclasses import replace
from functools import cache, partial

import torch
from torch import Tensor
from torch.nn.functional import pad

import latens
from latens.bench.peers import Results, pytorch, time_peers, usable
from latens.bench.peers.pytorch import Calls, Form
from latens.bench.workload import LATENT_DIM, ROPE_DIM, Inputs, Workload

# Against what the peer's own cache holds. It may round scores to BF16, and probabilities to FP8.
TOLERANCES = {"bf16": 3e-2, "fp8": 1e-1, "fp8_block": 3e-2, "nvfp4": 3e-2}

_FLASHMLA_PAGE = 64
FLASHMLA_SPARSE_HEADS = 64  # it takes multiples of this, so vLLM pads
_FA3_MOST_DIM = 256
_FA4_WIDE_DIM, _FA4_WIDE_PAGE = 512, 64
_TRITON_SEGMENTS = 16
_FLASHINFER_WORKSPACE = 400 * 2**20


def measure(w: Workload, device: torch.device) -> Results:
    """A quantized row meets every format, and an exact one the peers that are exact too."""
    times: dict[str, float] = {}
    refusals: dict[str, str] = {}
    shapes = [w]
    if w.mla and w.value_dim <= LATENT_DIM and w.key_dim - w.value_dim <= ROPE_DIM:
        shapes.append(replace(w, key_dim=LATENT_DIM + ROPE_DIM, value_dim=LATENT_DIM))  # a peer may pad to it
    if not w.mla and w.key_dim == _FA4_WIDE_DIM:
        shapes.append(replace(w, page_size=_FA4_WIDE_PAGE))  # as vLLM then chooses
    for shape, format in itertools.product(shapes, ("bf16", "fp8", "nvfp4") if w.quantized else ("bf16",)):
        own = replace(shape, format=format, fp8_queries=format == "fp8", fitted=False)
        found, refused = _measure_format(own, device)
        times |= {name: min(us, times.get(name, us)) for name, us in found.items()}
        refusals |= refused
    return times, {name: why for name, why in refusals.items() if name not in times}


@cache  # rows that differ only in format have the same peers
def _measure_format(w: Workload, device: torch.device) -> Results:
    forms = list(_forms(w, device))
    if not forms:
        return {}, {}
    x = Inputs(w, device)
    return time_peers([(name, partial(_checked, form, x)) for name, form in forms], device)


def _checked(form: Form, x: Inputs) -> Calls:
    calls = form(x)
    x.check(calls[0](), TOLERANCES[x.workload.format])
    return calls


def _forms(w: Workload, device: torch.device) -> Iterator[tuple[str, Form]]:
    label = w.format.upper()
    if w.format == "bf16":
        yield from pytorch.forms(w, device)
    if w.format == "nvfp4":
        # It misreads heads of 64, and would compile for minutes to show that.
        if usable("flashinfer", device) and not w.mla and w.key_dim in {128, 256}:
            yield "FlashInfer NVFP4", _flashinfer
    elif usable("vllm", device):
        if w.mla and w.page_size == _FLASHMLA_PAGE and w.key_dim == LATENT_DIM + ROPE_DIM:
            yield f"FlashMLA {label}", _flash_mla
        if not w.mla and w.key_dim > _FA3_MOST_DIM:
            yield f"Triton {label}", _triton
        elif not w.mla or (w.format == "bf16" and w.key_dim - w.value_dim == ROPE_DIM):
            yield f"FA3 {label}", _flash_attention
        if not w.mla and w.paged and w.format == "fp8":
            yield "FA4 FP8", _flash_attention_4
        if w.shared_pages:
            yield f"FA3 {label}", _cascade


def _kv_caches(x: Inputs) -> list[latens.KVCache]:
    return [copy for copy in x.caches if isinstance(copy, latens.KVCache)]


def _records(x: Inputs) -> list[Tensor]:
    """Each MLA cache's memory, with an axis for its one head."""
    return [copy.data[:, :, None] for copy in x.caches if isinstance(copy, latens.MLACache)]


def _planned_fa3(
    x: Inputs, query_starts: Tensor, kv_lens: Tensor, page_table: Tensor, causal: bool
) -> partial[Tensor]:
    """With its schedule made beforehand, as vLLM does once a step."""
    from vllm.vllm_flash_attn import flash_attn_varlen_func, get_scheduler_metadata

    w, queries, keys = x.workload, int(query_starts.diff().max()), int(kv_lens.max())
    shape = len(kv_lens), queries, keys, w.heads, w.kv_heads, ROPE_DIM if w.mla else w.key_dim
    schedule = get_scheduler_metadata(
        *shape, kv_lens, x.q.dtype, w.value_dim, query_starts, page_size=w.page_size, causal=causal
    )
    return partial(
        flash_attn_varlen_func,
        max_seqlen_q=queries,
        cu_seqlens_q=query_starts,
        max_seqlen_k=keys,
        seqused_k=kv_lens,
        block_table=page_table,
        scheduler_metadata=schedule,
        softmax_scale=w.scale,
        causal=causal,
        fa_version=3,
    )


def _flash_attention(x: Inputs) -> Calls:
    from vllm.vllm_flash_attn import flash_attn_varlen_func

    w = x.workload
    if not w.paged:
        batch = w.queries, x.query_starts, max(w.lengths), x.kv_starts
        call = partial(flash_attn_varlen_func, softmax_scale=w.scale, causal=w.causal, fa_version=3)
        return [partial(call, x.q, x.k.clone(), x.v.clone(), *batch) for _ in range(x.copies)]
    call = _planned_fa3(x, x.query_starts, x.kv_lens, x.page_table, w.causal)
    if not w.mla:
        return [partial(call, x.q, copy.k, copy.v) for copy in _kv_caches(x)]
    q_latent, q_rope = x.q[..., : w.value_dim], x.q[..., w.value_dim :]
    return [
        partial(call, q_rope, records[..., w.value_dim :], records[..., : w.value_dim], q_v=q_latent)
        for records in _records(x)
    ]


def _flash_attention_4(x: Inputs) -> Calls:
    """vLLM's choice for an FP8 cache since 0.36. It keeps a token's key and value side by side."""
    from vllm.vllm_flash_attn import flash_attn_varlen_func

    w = x.workload
    call = partial(
        flash_attn_varlen_func,
        x.q.to(x.v.dtype) if w.key_dim == _FA4_WIDE_DIM else x.q,
        max_seqlen_q=w.queries,
        cu_seqlens_q=x.query_starts,
        max_seqlen_k=max(w.lengths),
        seqused_k=x.kv_lens,
        block_table=x.page_table,
        softmax_scale=w.scale,
        causal=w.causal,
        num_splits=0,  # its own choice
        out=x.v.new_empty((*x.q.shape[:2], w.value_dim)),
        fa_version=4,
    )
    pages = (torch.cat([copy.k, copy.v], 3) for copy in _kv_caches(x) if copy.v is not None)
    return [partial(call, *both.tensor_split((w.key_dim,), 3)) for both in pages]


def _triton(x: Inputs) -> Calls:
    """vLLM's choice for heads that FlashAttention does not take."""
    from vllm.v1.attention.ops.triton_unified_attention import unified_attention
    from vllm.v1.kv_cache_interface import KVQuantMode

    w, out = x.workload, x.v.new_empty(x.q.shape)
    one = torch.ones(1, device=x.device) if w.quantized else None
    segments = *x.q.shape[:2], _TRITON_SEGMENTS
    attend = partial(
        unified_attention,
        out=out,
        cu_seqlens_q=x.query_starts,
        max_seqlen_q=w.queries,
        seqused_k=x.kv_lens,
        max_seqlen_k=max(w.lengths),
        softmax_scale=w.scale,
        causal=w.causal,
        window_size=(-1, -1),
        block_table=x.page_table,
        softcap=0,
        q_descale=one,
        k_descale=one,
        v_descale=one,
        seq_threshold_3D=len(w.lengths),
        num_par_softmax_segments=_TRITON_SEGMENTS,
        softmax_segm_output=torch.empty(*segments, 1 << (w.key_dim - 1).bit_length(), device=x.device),
        softmax_segm_max=torch.empty(segments, device=x.device),
        softmax_segm_expsum=torch.empty(segments, device=x.device),
        kv_quant_mode=KVQuantMode.FP8_PER_TENSOR if w.quantized else KVQuantMode.NONE,
    )

    def call(copy: latens.KVCache) -> Tensor:
        attend(x.q, copy.k, copy.v)
        return out

    return [partial(call, copy) for copy in _kv_caches(x)]


def _cascade(x: Inputs) -> Calls:
    """vLLM's way with a shared prefix: all queries meet it in one call, and then each its own keys."""
    from vllm import _custom_ops as ops

    w = x.workload
    shared = x.kv_lens.new_tensor([w.shared_pages * w.page_size])
    own_pages = x.page_table[:, w.shared_pages :]
    parts = [
        _planned_fa3(x, x.query_starts[[0, -1]], shared, x.page_table[:1], causal=False),
        _planned_fa3(x, x.query_starts, x.kv_lens - shared, own_pages, causal=w.causal),
    ]
    out = x.v.new_empty((*x.q.shape[:2], w.value_dim))

    def call(copy: latens.KVCache) -> Tensor:
        prefix, rest = (part(x.q, copy.k, copy.v, return_softmax_lse=True) for part in parts)
        ops.merge_attn_states(out, *prefix, *rest)
        return out

    return [partial(call, copy) for copy in _kv_caches(x)]


def _flash_mla(x: Inputs) -> Calls:
    from vllm.v1.attention.ops import flashmla

    w = x.workload
    q = torch.unflatten(x.q, 0, (-1, w.queries))
    if w.format == "fp8":
        one = torch.ones(1, device=x.device)
        schedule = flashmla.get_mla_metadata_dense_fp8(x.kv_lens, w.queries * w.heads, 1)
        attend = partial(flashmla.flash_mla_with_kvcache_fp8, descale_q=one, descale_k=one)
    else:
        schedule = flashmla.get_mla_metadata()  # the first call fills it
        attend = partial(flashmla.flash_mla_with_kvcache)

    def call(records: Tensor) -> Tensor:
        out: Tensor = attend(q, records, x.page_table, x.kv_lens, LATENT_DIM, *schedule, w.scale, True)[0]
        return out

    return [partial(call, records) for records in _records(x)]


def measure_planning(w: Workload, device: torch.device) -> Results:
    """Only FlashMLA's FP8 kernel has a planner that can be called alone."""
    if not usable("vllm", device) or w.page_size != _FLASHMLA_PAGE:
        return {}, {}
    x = Inputs(replace(w, format="fp8", fp8_queries=True), device)

    def checked_calls() -> Calls:
        from vllm.v1.attention.ops import flashmla

        _checked(_flash_mla, x)
        return [partial(flashmla.get_mla_metadata_dense_fp8, x.kv_lens, w.queries * w.heads, 1)]

    return time_peers([("FlashMLA FP8", checked_calls)], device)


def flash_mla_sparse(x: Inputs, selections: list[Tensor]) -> Calls:
    """Its decode reads 656-byte records, and its prefill BF16. A selection is [tokens, k] slots."""
    from vllm.v1.attention.ops import flashmla

    w, copies = x.workload, _records(x)
    q = pad(x.q, (0, 0, 0, -w.heads % FLASHMLA_SPARSE_HEADS))
    schedule = flashmla.get_mla_metadata()

    def decode(records: Tensor, slots: Tensor) -> Tensor:
        batch, indices = (torch.unflatten(rows, 0, (-1, w.queries)) for rows in (q, slots))
        out: Tensor = flashmla.flash_mla_with_kvcache(
            batch, records, None, None, LATENT_DIM, *schedule, w.scale, is_fp8_kvcache=True, indices=indices
        )[0]
        return out[:, :, : w.heads]

    def prefill(records: Tensor, slots: Tensor) -> Tensor:
        out: Tensor = flashmla.flash_mla_sparse_fwd(q, records.flatten(0, 1), slots[:, None], w.scale)[0]
        return out[:, : w.heads]

    call = prefill if w.format == "bf16" else decode
    return [
        partial(call, copies[i % len(copies)], selections[i % len(selections)])
        for i in range(max(len(copies), len(selections)))
    ]


def _flashinfer(x: Inputs) -> Calls:
    flashinfer, w = importlib.import_module("flashinfer"), x.workload
    workspace = torch.zeros(_FLASHINFER_WORKSPACE, dtype=torch.uint8, device=x.device)
    used = torch.arange(x.page_table.shape[1], device=x.device) < x.page_counts[:, None]
    pages = pad(x.page_counts.cumsum(0), (1, 0)).int(), x.page_table[used], (x.kv_lens - 1) % w.page_size + 1
    shape = w.heads, w.kv_heads, w.key_dim, w.page_size
    options = {"sm_scale": w.scale, "q_data_type": x.q.dtype, "kv_data_type": torch.uint8}
    if w.queries == 1:
        wrapper = flashinfer.BatchDecodeWithPagedKVCacheWrapper(
            workspace, use_tensor_cores=True, backend="fa2"
        )
        wrapper.plan(*pages, *shape, **options)
    else:
        wrapper = flashinfer.BatchPrefillWithPagedKVCacheWrapper(workspace, backend="fa2")
        wrapper.plan(x.query_starts, *pages, *shape, causal=w.causal, **options)
    return [
        partial(wrapper.run, x.q, (copy.k, copy.v), kv_cache_sf=(copy.k_block_scales, copy.v_block_scales))
        for copy in _kv_caches(x)
    ]
