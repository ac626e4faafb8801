"""Pages that keep only the positions which a batch's rows still need."""

import torch
from torch import Tensor

from latens.integrations.transformers._step import PAGE


class Ring:
    """Page `p` of a row is its page `p % size`. Whole pages move, since a page may end with its scales."""

    def __init__(self, data: Tensor) -> None:
        self.data = data  # [B, size, PAGE, ...]

    @property
    def size(self) -> int:
        return self.data.shape[1]

    @property
    def pages(self) -> Tensor:
        return self.data.flatten(0, 1)

    def hold(self, first: Tensor, end: Tensor) -> None:
        """Fits each row's positions from `first` to before `end`, and keeps those of them that it has."""
        first = first.clamp(min=0) // PAGE
        needed = max(int((-(-end // PAGE) - first).max()), 1)
        if needed <= self.size <= 4 * needed:
            return
        size = max(needed, 2 * self.size) if needed > self.size else needed  # doubling keeps copying linear
        batch, device = len(self.data), self.data.device
        rows = torch.arange(batch, device=device)[:, None]
        kept = first.to(device)[:, None] + torch.arange(min(size, self.size), device=device)
        data = self.data.new_empty(batch, size, *self.data.shape[2:])
        data[rows, kept % size] = self.data[rows, kept % self.size]
        self.data = data

    def slots(self, rows: Tensor, positions: Tensor) -> Tensor:
        return rows * (self.size * PAGE) + positions % (self.size * PAGE)

    def table(self, rows: Tensor, positions: int) -> Tensor:
        """The page table of requests that read these rows."""
        pages = torch.arange(positions // PAGE + 1, device=rows.device)
        return (rows[:, None] * self.size + pages % self.size).int()
