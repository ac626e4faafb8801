"""The `decode` suite: attention for a few query tokens of each request, and its planning."""

import torch

from latens.bench import timing
from latens.bench.peers import attention
from latens.bench.prepared import Prepared
from latens.bench.suite import Row
from latens.bench.workload import Workload

_CPU_ROWS = ["mla-bf16-h16-4x4096", "gqa-bf16-4x4096"]
_GPU_ROWS = [
    "mla-nvfp4-h16-32x32768",
    "mla-nvfp4-h16-128x4096",
    "mla-nvfp4-h8-32x32768",
    "mla-nvfp4-h16-1x131072",
    "mla-nvfp4-h16-q2-64x16384",
    "mla-nvfp4-h16-q4-64x16384",
    "mla-nvfp4-h64-64x8192",
    "mla-nvfp4-h128-128x4096",
    "mla-nvfp4-h16-r0-32x32768",
    "mla-nvfp4-h32-l256-32x32768",
    "mla-fp8-h16-32x32768",
    "mla-fp8-h64-64x8192",
    "mla-fp8-h128-128x4096",
    "mla-fp8-h128-q2-128x4096",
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
    "gqa-nvfp4-h64-kv4-q4-32x16384",
    "gqa-nvfp4-h64-kv8-d64-32x16384",
    "gqa-nvfp4-h16-kv2-d512-32x16384",
    "plan-128x4096",
]


def rows(device: torch.device) -> list[str]:
    return _GPU_ROWS if device.type == "cuda" else _CPU_ROWS


def parse(name: str) -> Workload | None:
    """A `plan-` row times `plan.update` for the BF16 MLA row of the same shape."""
    return Workload.parse("mla-bf16" + name[4:] if name.startswith("plan-") else name)


def prepare(name: str, device: torch.device, backend: str = "auto") -> Prepared:
    return Prepared(name, parse(name), device, backend)


def measure(name: str, device: torch.device, *, peers: bool, backend: str = "auto") -> Row:
    ready = prepare(name, device, backend)
    if not name.startswith("plan-"):
        return ready.measure(peers=peers)
    error = ready.check()
    row = Row(timing.microseconds([ready.update], device), 0.0, 0.0, error, ready.kernels)
    row.scratch_bytes = ready.scratch_bytes
    if peers:
        row.peers, row.refusals = attention.measure_planning(ready.inputs.workload, device)
    return row
