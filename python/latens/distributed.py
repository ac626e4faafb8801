"""Context parallelism: each rank holds a shard of every request's keys. See docs/distributed.md."""

import os
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from latens._attention import attention, merge
from latens._cache import KVCache, MLACache
from latens._checks import is_recording, require_dtype, require_sizes, require_tensor

__all__ = ["ContextParallel"]

_TAIL = 4  # floats after a row's output: its lse, and padding that keeps rows aligned to 16 bytes


def _checks_indices(device: torch.device) -> bool:
    """As the extension does: on a GPU only if asked, since it synchronizes."""
    return (device.type == "cpu" or os.environ.get("LATENS_CHECK") == "1") and not is_recording(device)


class ContextParallel:
    """The ranks of `group`, among which position `t` belongs to rank `(t // interleave) % world`."""

    def __init__(self, group: "dist.ProcessGroup | None" = None, *, interleave: int = 1) -> None:
        require_sizes("ContextParallel", 1, interleave=interleave)
        self._group = group
        self.shard = dist.get_rank(group), dist.get_world_size(group), interleave
        if self.shard[0] < 0:
            raise ValueError("ContextParallel: group must include this process, got one that does not")

    def held(self, length: int) -> int:
        """How many of a request's first `length` positions this rank holds."""
        require_sizes("held", 0, length=length)
        rank, world, interleave = self.shard
        rounds, rest = divmod(length, world * interleave)
        return rounds * interleave + min(max(rest - rank * interleave, 0), interleave)

    def slots(
        self, cache: MLACache | KVCache, page_table: Tensor, requests: Tensor, positions: Tensor
    ) -> Tensor:
        """For `cache.append`: where tokens go, given each one's row of `page_table` and its position.

        Another rank's token gets -1, as does a negative position.
        """
        for name, tensor in ("page_table", page_table), ("requests", requests), ("positions", positions):
            require_tensor("slots", name, tensor)
            if tensor.dtype not in (torch.int32, torch.int64):
                raise TypeError(f"slots: {name} must be int32 or int64, got {tensor.dtype}")
        if page_table.ndim != 2:
            raise ValueError(
                f"slots: page_table must have shape [B, max_pages], got {list(page_table.shape)}"
            )
        rank, world, interleave = self.shard
        turns = positions.long() // interleave
        mine = (turns % world == rank) & (positions >= 0)
        places = turns // world * interleave + positions % interleave
        columns = places // cache.page_size
        inside = (requests >= 0) & (requests < len(page_table)) & (columns < page_table.shape[1])
        if _checks_indices(page_table.device) and (outside := mine & ~inside).any():
            request, position = (int(x.expand_as(outside)[outside][0]) for x in (requests, positions))
            raise ValueError(
                f"slots: requests and positions must lie within a page_table of {list(page_table.shape)}, "
                f"got position {position} of request {request}"
            )
        mine = mine & inside
        if page_table.numel() == 0:  # an empty shard needs no pages
            return torch.full_like(mine, -1, dtype=torch.int64)
        pages = page_table[requests * mine, columns * mine].long()
        return torch.where(mine, pages * cache.page_size + places % cache.page_size, -1)

    def attention(
        self,
        q: Tensor,
        cache: MLACache | KVCache,
        page_table: Tensor,
        kv_lens: Tensor,
        query_starts: Tensor | None = None,
        *,
        split_heads: bool = False,
        out_dtype: torch.dtype | None = None,
        **options: Any,
    ) -> tuple[Tensor, Tensor]:
        """`latens.attention` over all ranks' shards. Every rank must call it, with the same global lengths.

        All pass the same `q` and get the same result. With `split_heads`, each passes its equal share of the
        heads, as under tensor parallelism, and gets the result for those.
        """
        require_tensor("attention", "q", q)
        if q.ndim != 3:
            raise ValueError(f"attention: q must have shape [T, H, D], got {list(q.shape)}")
        if not isinstance(cache, (MLACache, KVCache)):
            raise TypeError(f"attention: cache must be an MLACache or a KVCache, got {type(cache).__name__}")
        dtype = torch.bfloat16 if q.dtype is torch.float8_e4m3fn else q.dtype
        if out_dtype is not None:
            require_dtype("attention", out_dtype, dtype, torch.float32)
        world, dim = self.shard[1], cache.v_dim
        tokens, heads, _ = q.shape
        if split_heads:
            q = self._gather(q.transpose(0, 1)).transpose(0, 1)

        # Rows go head by head, so that each rank's share of them is one run.
        rows = tokens * q.shape[1]
        share = -(-rows // world)
        sent = q.new_empty((world * share, dim + _TAIL), dtype=torch.float32)
        sent[rows:] = 0
        partial = sent[:rows].view(q.shape[1], tokens, dim + _TAIL).transpose(0, 1)
        batch = page_table, kv_lens, query_starts
        _, lse = attention(q, cache, *batch, shard=self.shard, out=partial[..., :dim], **options)
        partial[..., dim] = lse

        received = torch.empty_like(sent)
        dist.all_to_all_single(received, sent, group=self._group)
        parts = received.view(world, share, 1, dim + _TAIL)
        out, lse = merge(parts[..., :dim], parts[..., dim], out_dtype=out_dtype or dtype)
        if not split_heads:
            both = self._gather(torch.cat([out[:, 0], lse.view(out.dtype)], 1))[:rows]
            out, lse = both[:, :dim], both[:, dim:].contiguous().view(torch.float32)
        out, lse = out.view(heads, tokens, dim), lse.view(heads, tokens)
        return out.transpose(0, 1).contiguous(), lse.T.contiguous()

    def _gather(self, share: Tensor) -> Tensor:
        """Joins all ranks' tensors along axis 0. They travel as bytes, since gloo has no 8-bit float."""
        whole = share.new_empty((self.shard[1] * len(share), *share.shape[1:]))
        sent = share.contiguous().view(torch.uint8)
        dist.all_gather_into_tensor(whole.view(torch.uint8), sent, group=self._group)
        return whole
