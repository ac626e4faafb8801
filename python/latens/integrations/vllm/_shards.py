"""Decode context parallelism, over vLLM's own collectives, which its graphs can capture."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from latens._cache import MLACache
from latens._mla_prefill import Chunk, gather


@dataclass(frozen=True)
class ShardedChunk(Chunk):
    """Its `first_positions` count in a rank's shard, and its `kv_starts` over all ranks."""

    requests: Tensor  # of each key
    local_starts: Tensor  # [B + 1]: `kv_starts` of a rank's share, padded to be the same on every rank
    local_keys: int


@dataclass(frozen=True)
class Shards:
    """The ranks among which each request's keys are dealt out."""

    group: Any  # vLLM's GroupCoordinator
    interleave: int
    combine: Callable[[Tensor, Tensor, Any], Tensor]  # merges all ranks' results, and keeps this one's heads

    @property
    def shard(self) -> tuple[int, int, int]:
        return self.group.rank_in_group, self.group.world_size, self.interleave

    def all_heads(self, own: Tensor, axis: int) -> Tensor:
        whole: Tensor = self.group.all_gather(own.contiguous(), dim=axis)
        return whole

    def gather(self, cache: MLACache, chunk: ShardedChunk, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
        """Every rank's latents and RoPE keys, in order. vLLM begins a chunk at rank 0's turn."""
        local = Chunk(
            chunk.rows,
            chunk.query_starts,
            chunk.page_table,
            chunk.first_positions,
            chunk.local_starts,
            chunk.local_keys,
        )
        records = self.group.all_gather(torch.cat(gather(cache, local, dtype), 1), dim=0)
        _, world, interleave = self.shard
        positions = torch.arange(chunk.keys, device=records.device) - chunk.kv_starts[chunk.requests]
        turns = positions // interleave
        places = chunk.local_starts[chunk.requests] + turns // world * interleave + positions % interleave
        rows = turns % world * chunk.local_keys + places
        return records[rows, : cache.latent_dim], records[rows, cache.latent_dim :]
