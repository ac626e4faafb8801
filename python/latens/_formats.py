"""The extension's table of cache formats, in torch's types. src/formats/traits.h explains the fields."""

from typing import NamedTuple

import torch

from latens import _core


class Traits(NamedTuple):
    dtype: torch.dtype
    bits: int
    block: int
    scale_dtype: torch.dtype
    keys_only: bool
    index_only: bool

    @property
    def packing(self) -> int:
        """The codes in one element of a tensor."""
        return 8 * self.dtype.itemsize // self.bits

    def block_scales(self, dim: int) -> int:
        """How many a per-head row has."""
        return 1 if self.block < 0 else self.block and dim // self.block


FORMATS = {
    row.name: Traits(
        getattr(torch, row.dtype),
        row.bits,
        row.block,
        getattr(torch, row.scale_dtype),
        row.keys_only,
        row.index_only,
    )
    for row in _core.formats
}
CACHE_FORMATS = [name for name, traits in FORMATS.items() if not traits.index_only]
# What a tensor of another library holds, where its type alone tells.
FORMAT_OF = {
    row.dtype: name for name, row in FORMATS.items() if row.dtype.is_floating_point and not row.block
}
