"""DeepSeek-V3.2 and GLM-5, whose fused norm and RoPE would write the cache in vLLM's way."""

from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.models.deepseek_v32.attention import DeepseekV32Attention

from latens.integrations.vllm._layers import Adapted


class _Attention(Adapted, DeepseekV32Attention):
    kv_cache: Tensor | None
    kv_cache_dtype: str

    def forward(self, positions: Tensor, hidden_states: Tensor) -> Any:
        # Without pages, the fused kernel writes only the index keys. For NVFP4 it compiles only on Blackwell.
        self._hidden = self.kv_cache, self.kv_cache_dtype
        self.kv_cache, self.kv_cache_dtype = None, "auto"
        return super().forward(positions, hidden_states)

    def _sparse_indexer_and_attn(self, *operands: Any) -> None:
        _, _, q_nope, _, _, _, _, latent, rope, _, q_rope, output, *_ = operands
        self.kv_cache, self.kv_cache_dtype = self._hidden
        del self._hidden  # vLLM frees the pages with which it measures its graphs
        if self.observe is not None:
            output.copy_(self.observe(torch.cat([q_nope, q_rope], 2), latent, rope[:, None]))
            return
        context = get_forward_context()
        if context.attn_metadata is not None and self.layer_name in context.slot_mapping:
            place = self.kv_cache, context.slot_mapping[self.layer_name]
            self.impl.do_kv_cache_update(latent, rope[:, None], *place, self.kv_cache_dtype, self._k_scale)
        super()._sparse_indexer_and_attn(*operands)


REPLACEMENTS = {"DeepseekV32Attention": _Attention}
