"""Runs `entry_attention`: in one kernel where the backend has it, and else cache by cache."""

from typing import Any

import torch
from torch import Tensor

from latens import _core
from latens._options import Options, plan_options

SLICE_ROWS = 2**16  # whose partial results, 2 KB for each cache, are held at once


def run(q: Tensor, caches: tuple[Any, ...], slots: tuple[Tensor, ...], call: Options, backend: str) -> None:
    if not _core.entry_attention(q, caches, slots, call, backend):
        _in_turn(q, caches, slots, call, backend)


def _in_turn(
    q: Tensor, caches: tuple[Any, ...], slots: tuple[Tensor, ...], call: Options, backend: str
) -> None:
    """Each cache is one request, whose positions are therefore slots."""
    plan, batches = plan_options(causal=False, backend=backend), []
    for pages, page_size, _ in (cache.data.shape for cache in caches):
        table = torch.arange(pages, dtype=torch.int32, device=q.device)
        batches.append((table[None], table.new_full((1,), pages * page_size), None))
    most = max(1, SLICE_ROWS // q.shape[1])
    room = q.new_empty(len(caches), *q[:most].shape, dtype=torch.float32)
    for rows in (slice(first, first + most) for first in range(0, len(q), most)):
        outs = room[:, : len(q[rows])]
        lses = outs.new_empty(outs.shape[:3])
        for index, cache in enumerate(caches):
            own = call | {"out": outs[index], "lse": lses[index], "tokens": slots[index][rows]}
            _core.attention(q[rows], cache, *batches[index], plan, own | {"sinks": None} if index else own)
        _core.merge(tuple(outs), tuple(lses), call["out"][rows], call["lse"][rows])
