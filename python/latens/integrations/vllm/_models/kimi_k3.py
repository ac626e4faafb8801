"""Kimi's dense MLA, which has no RoPE. Its own layer writes the cache and attends to prompts itself."""

from dataclasses import replace
from typing import Any

import torch
from torch import Tensor
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.forward_context import get_forward_context
from vllm.model_executor.layers.attention.kv_transfer_utils import maybe_transfer_kv_layer
from vllm.models.kimi_k3.nvidia.mla import MultiHeadLatentAttention
from vllm.v1.core.single_type_kv_cache_manager import FullAttentionManager
from vllm.v1.kv_cache_interface import DS_MLA_STATE_CONTENT_BYTES

from latens.integrations.vllm._layers import Adapted


class _Attention(Adapted, MultiHeadLatentAttention):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        if self.rotary_emb is not None or self.dcp_world_size > 1:
            raise ValueError("LATENS_MLA: Kimi's MLA is not supported with RoPE or context parallelism")

    def get_kv_cache_config(self, vllm_config: Any) -> Any:
        """vLLM's own layer knows no NVFP4 record."""
        record = DS_MLA_STATE_CONTENT_BYTES.get(self.kv_cache_dtype)
        spec = super().get_kv_cache_config(vllm_config).spec
        return FullAttentionManager.layer_config(replace(spec, state_content_bytes=record))

    def _attention(self, _: Tensor, q: Tensor, latent: Tensor, rope: Tensor, out: Tensor, *__: str) -> None:
        if self.observe is not None:
            out.copy_(self.observe(q, latent, rope))
        else:
            self._attend(q, latent, rope, out, self.layer_name)

    @eager_break_during_capture
    @maybe_transfer_kv_layer
    def _attend(self, q: Tensor, latent: Tensor, rope: Tensor, out: Tensor, layer_name: str) -> None:
        context, impl, pages = get_forward_context(), self.impl, self.kv_cache
        if context.attn_metadata is None:
            out.zero_()
            return
        metadata, slots = context.attn_metadata[layer_name], context.slot_mapping[layer_name]
        impl.do_kv_cache_update(latent, rope, pages, slots, self.kv_cache_dtype, self._k_scale)
        decodes = metadata.num_decode_tokens
        if decodes < metadata.num_actual_tokens:
            rows = slice(decodes, metadata.num_actual_tokens)
            impl.forward_mha(q[rows], latent[rows], rope[rows], pages, metadata, self._k_scale, out[rows])
        if decodes:
            q_nope, q_rope = q[:decodes].tensor_split((self.qk_nope_head_dim,), 2)
            absorbed = torch.bmm(q_nope.transpose(0, 1), self.W_UK_T).transpose(0, 1)
            self._v_up_proj(impl.forward_mqa((absorbed, q_rope), pages, metadata, self)[0], out[:decodes])


REPLACEMENTS = {"MultiHeadLatentAttention": _Attention}
