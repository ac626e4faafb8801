"""What DeepSeek-V4 and V4.1 share: one softmax over a window, selected compressed entries and the sinks.

vLLM writes the window, compresses and selects. Attention reads both caches in place, in prefill too.
"""

from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context

import latens
from latens.compat._common import progression
from latens.integrations._serving import wants_fp8_products
from latens.integrations.vllm._layers import Adapted, Wrapped

# Each row has two partial results in float32, so a slice of a prompt takes 256 MiB.
_SLICE_ROWS = 2**16
_PARTIAL_BYTES = 2 * 4 * 512
_SELECTION_BYTES = 2**28  # docs/sparse.md


def as_entries(pages: Tensor) -> latens.EntryCache:
    return latens.EntryCache.wrap(pages, scales_after="page" if pages.shape[2] == 584 else "entry")


class Named:
    """For a subclass of vLLM's own backend, whose metadata and page sizes stay."""

    @staticmethod
    def get_name() -> str:
        return "LATENS_MLA"

    @classmethod
    def supports_pcp(cls) -> bool:
        return False


class Entries(Adapted):
    """Goes before a subclass of vLLM's `DeepseekV4Attention`."""

    is_fitted = False  # these records are part of the model
    n_local_heads: int
    scale: float
    attn_sink: Tensor
    swa_cache_layer: Any

    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **kwargs)
        self.caches: Wrapped[latens.EntryCache] = Wrapped()
        self.fp8_products = wants_fp8_products(default=False)  # their cost to this model is unknown

    @classmethod
    def get_padded_num_q_heads(cls, num_heads: int) -> int:
        """vLLM's kernel that prepares the queries takes powers of two from 8."""
        return max(8, 1 << (num_heads - 1).bit_length())

    def compressed_pages(self) -> Tensor | None:
        raise NotImplementedError

    def selected_slots(self, metadata: dict[str, Any], rows: slice) -> Tensor:
        """Of the compressed cache. The rows are all of decodes, or all of prompts."""
        raise NotImplementedError

    def forward_mqa(self, q: Tensor, kv: Tensor, positions: Tensor, output: Tensor) -> None:
        heads = self.n_local_heads
        if (metadata := get_forward_context().attn_metadata) is None:  # vLLM is measuring its memory
            partials = min(len(q) * heads, _SLICE_ROWS) * _PARTIAL_BYTES
            q.new_empty(partials + _SELECTION_BYTES, dtype=torch.uint8)
            output.zero_()
            return
        window, most = metadata[self.swa_cache_layer.prefix], _SLICE_ROWS // heads
        # vLLM's lists of slots say what a mask cannot: images, replayed windows and a DSpark draft's block.
        parts = (0, window.decode_swa_indices), (window.num_decode_tokens, window.prefill_swa_indices)
        for first, listed in parts:
            for start in range(0, 0 if listed is None else len(listed), most):
                slots = listed[start : start + most, 0]
                rows = slice(first + start, first + start + len(slots))
                self._attend(q[rows, :heads], slots, metadata, rows, output[rows, :heads])

    def _attend(self, q: Tensor, slots: Tensor, metadata: dict[str, Any], rows: slice, out: Tensor) -> None:
        extra = None
        if (pages := self.compressed_pages()) is not None:
            selected = self.selected_slots(metadata, rows)
            in_fp8 = self.fp8_products and pages.shape[2] == 288
            extra = [latens.Extra(*self._whole(pages), causal=False, tokens=selected, fp8_products=in_fp8)]
        latens.attention(
            q,
            *self._whole(self.swa_cache_layer.kv_cache),
            scale=self.scale,
            causal=False,
            sinks=self.attn_sink[: q.shape[1]],
            tokens=slots,
            extra=extra,
            out=out,
        )

    def _whole(self, pages: Tensor) -> tuple[latens.EntryCache, Tensor, Tensor]:
        """The cache as one request, whose positions are therefore slots."""
        cache, device = self.caches.of(pages, as_entries), pages.device
        slots = cache.num_pages * cache.page_size
        return (
            cache,
            progression(0, 1, cache.num_pages, device, 0, lasting=True),
            progression(slots, 0, 1, device),
        )
