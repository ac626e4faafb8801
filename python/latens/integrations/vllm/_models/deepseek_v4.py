"""DeepSeek-V4, whose entries take 584 bytes."""

from typing import Any

from torch import Tensor
from vllm.models.deepseek_v4.common.ops import compute_global_topk_indices_and_lens
from vllm.models.deepseek_v4.nvidia.flashmla import DeepseekV4FlashMLAAttention

from latens.integrations.vllm._models.entries import Entries, Named


class _Backend(Named, DeepseekV4FlashMLAAttention.backend_cls):
    pass


class _Attention(Entries, DeepseekV4FlashMLAAttention):
    backend_cls = _Backend

    def compressed_pages(self) -> Tensor | None:
        return self.kv_cache if self.compress_ratio > 1 else None

    def selected_slots(self, metadata: dict[str, Any], rows: slice) -> Tensor:
        own, window = metadata[self.prefix], metadata[self.swa_cache_layer.prefix]
        decodes = window.num_decode_tokens
        place = window.token_to_req_indices[rows], own.block_table, self.kv_cache.shape[1]
        slots: Tensor
        if self.indexer is not None:
            entries = self.topk_indices_buffer[rows]
            slots, _ = compute_global_topk_indices_and_lens(entries, *place, window.is_valid_token[rows])
        elif rows.start >= decodes:  # with no indexer, vLLM lists every entry that a token sees
            entries = own.c128a_prefill_topk_indices[rows.start - decodes : rows.stop - decodes]
            slots, _ = compute_global_topk_indices_and_lens(entries, *place, window.is_valid_token[rows])
        else:
            slots = own.c128a_global_decode_topk_indices[rows, 0]
        return slots


REPLACEMENTS = {"_select_dsv4_attn_cls": lambda config: _Attention}
