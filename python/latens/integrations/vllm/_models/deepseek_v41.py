"""DeepSeek-V4.1. Its compressed entries take 288 bytes by default, in the NVFP4 that it was trained with."""

from typing import Any, ClassVar
from unittest.mock import patch

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context
from vllm.models.deepseek_v41 import compressor
from vllm.models.deepseek_v41.common.ops import compute_global_topk_indices_and_lens
from vllm.models.deepseek_v41.nvidia.flashmla import DeepseekV4FlashMLAAttention
from vllm.models.deepseek_v41.nvidia.model import _select_dsv4_attn_cls
from vllm.models.deepseek_v41.nvidia.specialized_decode.hopper import is_hopper

from latens.integrations.vllm._models.entries import Entries, Named, as_entries

_NVFP4, _NVFP4_BYTES = "nvfp4_ds_mla", 288


class _Backend(Named, DeepseekV4FlashMLAAttention.backend_cls):
    supported_kv_cache_dtypes: ClassVar = ["auto", "fp8", "fp8_ds_mla", _NVFP4]


class _Compressor(compressor.DeepseekCompressor):
    def insert_cache(self, latent: Tensor | None, positions: Tensor, rotary_emb: Any) -> None:
        """vLLM's writer of NVFP4 needs Blackwell, so it only rotates. A group's last token has its slot."""
        layer = self._static_forward_context[self.k_cache_prefix]
        if latent is None or layer.kv_cache_dtype != _NVFP4:
            super().insert_cache(latent, positions, rotary_emb)
            return
        slots = get_forward_context().attn_metadata[self.k_cache_prefix].slot_mapping
        rotated, rows = torch.empty_like(latent[: len(slots)]), torch.arange(len(slots), device=latent.device)
        compressor.rope_quant_insert(
            latent, positions, rotary_emb.cos_sin_cache, rotated[:, None], rows, self.compress_ratio
        )
        layer.caches.of(layer.kv_cache, as_entries).append(rotated, None, slots)


class _Entries(Entries):
    backend_cls = _Backend
    compressor_cls = _Compressor
    compress_ratio: int
    compressed_cache_prefix: str
    topk_indices_buffer: Tensor
    _compressed_kv_cache: Any

    def __init__(self, vllm_config: Any, *args: Any, **kwargs: Any) -> None:
        cache = vllm_config.cache_config
        if cache.cache_dtype not in ("auto", _NVFP4):
            super().__init__(vllm_config, *args, **kwargs)
            return
        # The window keeps vLLM's record for this GPU. On Hopper, vLLM refuses NVFP4 beside that.
        with patch.object(cache, "cache_dtype", "fp8_ds_mla"):
            super().__init__(vllm_config, *args, **kwargs)
        self.kv_cache_dtype = cache.cache_dtype = _NVFP4
        self.compressed_bytes_per_token = _NVFP4_BYTES

    def compressed_pages(self) -> Tensor | None:
        return self._compressed_kv_cache() if self.compress_ratio else None

    def selected_slots(self, metadata: dict[str, Any], rows: slice) -> Tensor:
        own, window = metadata[self.compressed_cache_prefix], metadata[self.swa_cache_layer.prefix]
        place = window.token_to_req_indices[rows], own.block_table, own.block_size // self.compress_ratio
        slots: Tensor = compute_global_topk_indices_and_lens(
            self.topk_indices_buffer[rows], *place, window.is_valid_token[rows]
        )[0]
        return slots


def _attention_class(config: Any) -> type:
    _select_dsv4_attn_cls(config)  # it refuses a GPU on which the model needs vLLM's own attention
    base = DeepseekV4FlashMLAAttention
    if is_hopper():  # for its faster indexer
        from vllm.models.deepseek_v41.nvidia.specialized_decode.hopper import attention

        base = attention.DeepseekV41HopperAttention
    return type("LatensDeepseekV41Attention", (_Entries, base), {})


REPLACEMENTS = {"_select_dsv4_attn_cls": _attention_class}
