"""MSA's keys and values, as Latens caches."""

from typing import Any

import torch
from torch import Tensor

from latens._cache import KVCache
from latens.compat._common import check, format_of, progression

_SLOT_BYTES, _CODE_BYTES = 72, 64  # of an NVFP4 token and head of 128: with its block scales, and without


def token_major(operation: str, name: str, x: Tensor) -> Tensor:
    """From [pages, heads, page, n], or from [tokens, heads, n] as pages of one token."""
    check(operation, name, x, 3, 4)
    return x.transpose(1, 2) if x.ndim == 4 else x.unsqueeze(1)


def plain_cache(operation: str, k: Tensor, v: Tensor | None, **scales: Any) -> KVCache:
    k = token_major(operation, "k", k)
    v = None if v is None else token_major(operation, "v", v)
    return KVCache.wrap(k, v, format=format_of(operation, "k", k), **scales)


def nvfp4_cache(
    operation: str, codes: tuple[Tensor, Tensor], block_scales: Any, scales: Any, interleaved: bool
) -> KVCache:
    k, v, k_blocks, v_blocks = (token_major(operation, "k and v", x) for x in (*codes, *block_scales))
    k_scale, v_scale = (1.0 if scale is None else scale for scale in scales)
    return KVCache.wrap(
        k,
        v,
        format="nvfp4",
        k_block_scales=k_blocks,
        v_block_scales=v_blocks,
        k_scale=k_scale,
        v_scale=v_scale,
        interleaved_v_scales=interleaved,
    )


def split_slots(operation: str, slots: Tensor) -> tuple[Tensor, Tensor]:
    """A head's part of a page holds all its codes, then all its block scales."""
    if slots.ndim != 4 or slots.shape[3] != _SLOT_BYTES or slots.stride()[2:] != (_SLOT_BYTES, 1):
        expected = f"[pages, heads, page, {_SLOT_BYTES}] slots, or come with k_sf and v_sf"
        raise ValueError(f"{operation}: NVFP4 k and v must be {expected}, got shape {list(slots.shape)}")
    page = slots.shape[2]
    codes, scales = slots.flatten(2).tensor_split((page * _CODE_BYTES,), 2)
    return torch.unflatten(codes, 2, (page, -1)), torch.unflatten(scales, 2, (page, -1))


def untile(tiled: Tensor, matrices: int, rows: int, columns: int) -> Tensor:
    """Block scales in tiles of 128 rows by 4 columns, as row-major bytes [matrices, rows, columns]."""
    tiles = tiled.view(torch.uint8).reshape(matrices, -1, -(-columns // 4), 32, 4, 4)
    return tiles.permute(0, 1, 4, 3, 2, 5).flatten(1, 3).flatten(2)[:, :rows, :columns]


def ragged_table(starts: Tensor, columns: int, entries: Tensor | None, count: int) -> Tensor:
    """Row `b` runs on from `entries[starts[b]]`. With no `entries`, each of the `count` is its own number."""
    places = (starts[:-1, None] + progression(0, 1, columns, starts.device)).clamp_(max=max(count - 1, 0))
    return places if entries is None else entries[places]


def as_single_tokens(
    table: Tensor, kv_lens: Tensor, query_starts: Tensor, tokens: int
) -> tuple[Tensor, Tensor]:
    """Makes each query its own request, and thus the last: the causal rule then hides nothing from it."""
    places = progression(0, 1, tokens, table.device)
    requests = torch.searchsorted(query_starts[1:], places, right=True).clamp_(max=len(table) - 1)
    return table[requests], kv_lens[requests]
