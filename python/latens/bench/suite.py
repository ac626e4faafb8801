"""What a suite of benchmarks provides. A suite is a module, listed in `SUITES`."""

from dataclasses import dataclass, field
from typing import Protocol, TypedDict

import torch

DENSE = "dense"  # as a peer: Latens's own attention to every key


class WrongResultError(RuntimeError):
    """A result differs from the reference, so its time would mean nothing."""


@dataclass
class Row:
    """One row of the table and of the JSON. Times are µs per call."""

    us: float
    gb_s: float
    tflop_s: float
    error: float | None  # relative L2, against float64; an engine has none
    kernels: list[str]
    share: float = 0.0  # of the device's bandwidth or arithmetic rate, whichever is nearer
    scratch_bytes: int | None = None
    peers: dict[str, float] = field(default_factory=dict)
    refusals: dict[str, str] = field(default_factory=dict)  # why an installed peer has no time
    fp8_products: bool = False  # both operands have 8 bits, so the FP8 rate is its limit


class Served(TypedDict):
    """One contender's figures on a `serve` row."""

    step_us: float
    step_spread: float  # the range of the middle half of its turns, over their median
    batch: int
    output_tokens_per_s: float
    prefill_tokens_per_s: float
    cache_tokens: int


class Suite(Protocol):
    def rows(self, device: torch.device) -> list[str]:
        """The names of the standard rows."""

    def parse(self, name: str) -> object | None:
        """The workload that a name describes, or None if the name is not of this suite."""

    def measure(self, name: str, device: torch.device, *, peers: bool) -> Row:
        """Checks a row's result, then times it."""
