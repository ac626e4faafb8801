"""The `decode` suite: attention for a few query tokens of each request, and its planning."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import torch

import latens
from latens.bench import recorded, timing
from latens.bench.peers import time_peers
from latens.bench.suite import Row
from latens.bench.workload import Inputs, Workload

_TOLERANCE = 1e-2  # BF16's own rounding gives about 3e-3

_CPU_ROWS = ["mla-bf16-h16-4x4096", "gqa-bf16-4x4096"]
_GPU_ROWS = [
    "mla-nvfp4-h16-32x32768",
    "mla-nvfp4-h16-128x4096",
    "mla-nvfp4-h8-32x32768",
    "mla-nvfp4-h16-1x131072",
    "mla-nvfp4-h64-64x8192",
    "mla-nvfp4-h128-128x4096",
    "mla-fp8-h16-32x32768",
    "mla-fp8_block-h16-32x32768",
    "mla-bf16-h16-32x32768",
    "mla-bf16-h16-128x4096",
    "mla-bf16-h16-ragged",
    "mla-bf16-h16-1x131072",
    "mla-bf16-h16-1x4096",
    "mla-bf16-h64-64x8192",
    "mla-bf16-h128-128x4096",
    "mla-bf16-h128-q2-128x4096",
    "gqa-bf16-1x32768",
    "gqa-bf16-64x4096",
    "gqa-bf16-256x1024",
    "gqa-fp8-64x4096",
    "gqa-nvfp4-64x4096",
    "plan-128x4096",
]


def rows(device: torch.device) -> list[str]:
    return _GPU_ROWS if device.type == "cuda" else _CPU_ROWS


def parse(name: str) -> Workload | None:
    """A `plan-` row times `plan.update` for the BF16 MLA row of the same shape."""
    return Workload.parse("mla-bf16" + name[4:] if name.startswith("plan-") else name)


class Prepared:
    """A row ready to run, with one call for each copy of the cache. A profiler can run just one."""

    def __init__(self, name: str, device: torch.device, backend: str = "auto") -> None:
        workload = parse(name)
        if workload is None:
            raise ValueError(f"expected the name of a decode row; got {name!r}")
        self.inputs = x = Inputs(workload, device)
        self.out = x.q.new_full((*x.q.shape[:2], workload.value_dim), torch.nan)
        lse = torch.empty(x.q.shape[:2], device=device)
        # Planned empty and then updated, so that a right result vouches for the update too.
        no_keys = torch.zeros_like(x.kv_lens)
        before = _allocated(device)
        self.plan = latens.plan(
            x.q, x.caches[0], x.page_table, no_keys, max_query_len=workload.queries, backend=backend
        )
        self.scratch_bytes = _allocated(device) - before if device.type == "cuda" else None
        self.update = partial(self.plan.update, x.page_table, x.kv_lens)
        self.update()
        self.calls: list[Callable[[], object]] = [
            partial(self.plan, x.q, cache, scale=workload.scale, out=self.out, lse=lse) for cache in x.caches
        ]


def measure(name: str, device: torch.device, *, peers: bool, backend: str = "auto") -> Row:
    ready = Prepared(name, device, backend)
    inputs, planning = ready.inputs, name.startswith("plan-")
    ready.calls[-1]()
    error = inputs.check(ready.out, _TOLERANCE)
    us = timing.microseconds([ready.update] if planning else ready.calls, device)
    row = Row(us, 0.0, 0.0, error, list(ready.plan.kernels), scratch_bytes=ready.scratch_bytes)
    if planning:
        row.recorded_peers = recorded.times(name)
        return row
    row.gb_s = (inputs.cache_bytes + inputs.q.nbytes + ready.out.nbytes) / us / 1e3
    row.tflop_s = inputs.workload.flops / us / 1e6
    row.recorded_peers = recorded.times(name.replace(inputs.workload.format, "bf16"))
    if peers:
        row.peers, row.refusals = time_peers(replace(inputs.workload, format="bf16"), device)
    return row


def _allocated(device: torch.device) -> int:
    return torch.cuda.memory_allocated(device) if device.type == "cuda" else 0
