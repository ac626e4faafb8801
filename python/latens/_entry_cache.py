"""DeepSeek-V4's paged caches. docs/deepseek-v4.md is the manual."""

from __future__ import annotations

import torch
from torch import Tensor

from latens import _ops
from latens._cache import Cache
from latens._checks import require_sizes, usable_device

ENTRY_DIM = 512
_V4_BYTES = 584


class EntryCache(Cache):
    """One entry of 512 channels for each slot, which is both key and value."""

    _kind = "EntryCache"

    def __init__(
        self, num_pages: int, page_size: int, *, record_bytes: int, device: str | torch.device = "cpu"
    ) -> None:
        require_sizes("EntryCache", 1, num_pages=num_pages, page_size=page_size, record_bytes=record_bytes)
        device = usable_device("EntryCache", device)
        self.scales_after: str | None = "page" if record_bytes == _V4_BYTES else "entry"
        # No entry is larger than in BF16, so a mistaken size is refused before its memory is taken.
        if record_bytes > 2 * ENTRY_DIM:
            raise ValueError(f"EntryCache: record_bytes must be 584, 528 or 288, got {record_bytes}")
        self.data = torch.zeros(num_pages, page_size, record_bytes, dtype=torch.uint8, device=device)
        _ops.check_cache(self._kind, self)

    @classmethod
    def wrap(cls, data: Tensor, *, scales_after: str | None = None) -> EntryCache:
        """A cache in the memory of `data`, [pages, page_size, record]. Nothing is copied.

        `scales_after` is "entry" or "page". Only records of 584 bytes, which have one layout, can omit it.
        """
        cache = cls.__new__(cls)
        cache.data, cache.scales_after = data, scales_after
        _ops.check_cache(cls._kind, cache)
        return cache

    @property
    def v_dim(self) -> int:
        return ENTRY_DIM

    def append(self, a: Tensor, b: Tensor | None, slots: Tensor, *, method: str = "nearest") -> None:
        """Quantizes the entries `a`, with `b` None. By default it rounds as V4.1 was trained to."""
        super().append(a, b, slots, method=method)

    def _tensors(self) -> list[Tensor]:
        return [self.data]

    def _row_shapes(self) -> tuple[tuple[int, ...], tuple[int, ...]]:
        return (ENTRY_DIM,), (0,)

    def _contents(self) -> str:
        return f"record_bytes={self.bytes_per_token}, scales_after={self.scales_after!r}"
