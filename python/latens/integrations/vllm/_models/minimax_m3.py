"""MiniMax-M3's sparse layers. Latens writes both caches, scores and selects the blocks, and attends."""

from typing import Any

import torch
from torch import Tensor, nn
from vllm import _custom_ops
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention.kv_transfer_utils import maybe_transfer_kv_layer
from vllm.models.minimax_m3.common.indexer import MiniMaxM3IndexerCache
from vllm.models.minimax_m3.nvidia import model

import latens
from latens._formats import FORMAT_OF
from latens.integrations.vllm import _backends
from latens.integrations.vllm._layers import Adapted, Metadata, Wrapped

# The most that a selection's scores and attention's scratch take. docs/selection.md and docs/sparse.md.
_SCRATCH_BYTES = 3 * 2**29


def _index_keys(pages: Tensor) -> latens.KVCache:
    """A page of NVFP4 holds all of its codes and then their scales, as vLLM's do."""
    if pages.dtype != torch.uint8:
        return latens.KVCache.wrap(pages[:, :, None], None, format=FORMAT_OF[pages.dtype])
    _, page_size, record = pages.shape
    parts = pages.flatten(1).tensor_split((page_size * record * 8 // 9,), 1)
    codes, scales = (part.view(len(pages), page_size, 1, -1) for part in parts)
    return latens.KVCache.wrap(codes, None, format="nvfp4", k_block_scales=scales)


class _Indexer(nn.Module):
    """It takes the arguments of vLLM's `MiniMaxM3Indexer`."""

    def __init__(self, *, prefix: str, index_head_dim: int, **options: Any) -> None:
        super().__init__()
        self.index_cache = MiniMaxM3IndexerCache(
            index_head_dim,
            f"{prefix}.index_cache",
            options["cache_config"],
            options["indexer_kv_dtype"],
            _backends.LatensBackend,
        )
        self._caches: Wrapped[latens.KVCache] = Wrapped()
        self.block_size = options["sparse_block_size"]
        self._choice = {
            "k": options["topk_blocks"],
            "keep_first": options.get("init_blocks", 0),
            "keep_last": options["local_blocks"],
        }

    def forward(self, q: Tensor, k: Tensor, metadata: Metadata) -> Tensor:
        cache, slots = self._caches.of(self.index_cache.kv_cache, _index_keys), metadata.slot_mapping
        cache.append(k[: len(slots)], None, slots)
        q = q[: metadata.num_actual_tokens].to(torch.bfloat16)
        return latens.select_blocks(
            q, cache, *metadata.step.batch, block_size=self.block_size, **self._choice
        )


class _Impl(_backends.PerHeadImpl):
    supports_dcp = can_return_lse_for_decode = False

    def __init__(self, *sizes: Any, kv_cache_dtype: str, **_: object) -> None:
        super().__init__(*sizes, kv_cache_dtype=kv_cache_dtype)  # type: ignore[misc]
        if self.shards is not None:
            raise ValueError("LATENS: MiniMax-M3 is not supported with decode context parallelism")


class _Attention(Adapted, model.MiniMaxM3SparseAttention):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.head_size_v = self.head_dim

    def forward(self, positions: Tensor, hidden_states: Any) -> Any:
        qkv, _ = self.qkv_proj(hidden_states)
        # Given no cache, it normalizes and rotates in place.
        _custom_ops.fused_minimax_m3_qknorm_rope_kv_insert(
            qkv,
            self.q_norm.weight,
            self.k_norm.weight,
            self.rotary_emb.cos_sin_cache,
            positions,
            self.num_heads,
            self.num_kv_heads,
            self.rotary_emb.rotary_dim,
            self.q_norm.variance_epsilon,
            self.index_q_norm.weight,
            self.index_k_norm.weight,
            self.num_idx_heads,
        )
        heads = self.num_heads, self.num_kv_heads, self.num_kv_heads, self.num_idx_heads, 1
        q, k, v, index_q, index_k = qkv.unflatten(1, (-1, self.head_dim)).split_with_sizes(heads, 1)
        if self.observe is not None:
            out = self.observe(q, k, v)
        else:
            out = q.new_empty(len(q), self.q_size)
            self._attend(q, k, v, index_q, index_k, out.view(q.shape), self.layer_name)
        if self.use_sequence_parallel:
            return model._row_parallel_reduce_scatter(out, self.o_proj, self.gemm_rs)
        return self.o_proj(out)[0]

    @eager_break_during_capture
    @maybe_transfer_kv_layer
    def _attend(
        self, q: Tensor, k: Tensor, v: Tensor, index_q: Tensor, index_k: Tensor, out: Tensor, layer_name: str
    ) -> None:
        if (metadata := get_forward_context().attn_metadata) is None:  # vLLM is measuring its memory
            if q.is_cuda and not torch.cuda.is_current_stream_capturing():
                q.new_empty(_SCRATCH_BYTES, dtype=torch.uint8)
            out.zero_()
            return
        own, indexer = metadata[layer_name], self.indexer
        blocks = indexer(index_q, index_k, metadata[indexer.index_cache.prefix])
        self.impl.do_kv_cache_update(self, k, v, self.kv_cache, own.slot_mapping)
        own.step.attend_selected(
            q[: len(blocks)],
            self.impl.cache(self, self.kv_cache),
            blocks=blocks,
            block_size=indexer.block_size,
            scale=self.impl.scale,
            out=out[: len(blocks)],
        )


def _backend_and_impl(*, kv_cache_dtype: str, **_: object) -> tuple[type, type]:
    if not _backends.LatensBackend.supports_kv_cache_dtype(kv_cache_dtype):
        raise ValueError(f"LATENS: --kv-cache-dtype {kv_cache_dtype} is not supported")
    return _backends.LatensBackend, _Impl


REPLACEMENTS = {
    "MiniMaxM3SparseAttention": _Attention,
    "MiniMaxM3Indexer": _Indexer,
    "select_main_backend_and_impl_cls": _backend_and_impl,
}
