"""What DeepSeek-V4 and V4.1 share: one softmax over a window, selected compressed entries and the sinks.

vLLM writes the window, compresses and selects. Attention reads both caches in place, in prefill too.
"""

from typing import Any

import torch
from torch import Tensor
from vllm.forward_context import get_forward_context

import latens
from latens._entry_call import SLICE_ROWS
from latens.integrations.vllm._layers import Adapted, Wrapped

# Where the caches are attended to in turn.
_PARTIAL_BYTES = 2 * 4 * 512
_SELECTION_BYTES = 2**28  # docs/sparse.md
_SLOT_LIST_BYTES = 4 * 8192  # of a token, at the most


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
            partials = min(len(q) * heads, SLICE_ROWS) * _PARTIAL_BYTES
            q.new_empty(partials + _SELECTION_BYTES + len(q) * _SLOT_LIST_BYTES, dtype=torch.uint8)
            output.zero_()
            return
        window = metadata[self.swa_cache_layer.prefix]
        # vLLM's lists of slots say what a mask cannot: images, replayed windows and a DSpark draft's block.
        parts = (0, window.decode_swa_indices), (window.num_decode_tokens, window.prefill_swa_indices)
        for first, listed in parts:
            if listed is None or len(listed) == 0:
                continue
            rows = slice(first, first + len(listed))
            caches, slots = [self.swa_cache_layer.kv_cache], [listed[:, 0]]
            if (pages := self.compressed_pages()) is not None:
                caches.append(pages)
                slots.append(self.selected_slots(metadata, rows))
            latens.entry_attention(
                q[rows, :heads],
                [self.caches.of(pages, as_entries) for pages in caches],
                slots,
                scale=self.scale,
                sinks=self.attn_sink[:heads],
                out=output[rows, :heads],
            )
