"""A workload's calls through the public API, their check and their time."""

from collections.abc import Callable
from functools import partial

import torch

import latens
from latens.bench import timing
from latens.bench.peers import attention
from latens.bench.suite import Row
from latens.bench.workload import Inputs, Workload

TOLERANCE = 1e-2  # BF16's own rounding gives about 3e-3
FP8_TOLERANCE = 1e-1  # the peers' too. Each operand in E4M3 adds about 2.6e-2


class Prepared:
    """A row ready to run, with one call for each copy of its inputs. A profiler can run just one."""

    def __init__(self, name: str, workload: Workload | None, device: torch.device, backend: str) -> None:
        if workload is None:
            raise ValueError(f"expected the name of a row of this suite; got {name!r}")
        self.inputs = x = Inputs(workload, device)
        self.out = x.q.new_empty((*x.q.shape[:2], workload.value_dim), dtype=x.v.dtype)
        self.kernels: list[str] = []  # only a plan names them
        self.scratch_bytes: int | None = None
        self.calls = self._planned(backend) if workload.paged else self._unpaged(backend)

    def _planned(self, backend: str) -> list[Callable[[], object]]:
        x, w = self.inputs, self.inputs.workload
        lse = torch.empty(x.q.shape[:2], device=x.device)
        starts = x.query_starts if len(set(w.query_lens)) > 1 else None
        # Planned empty and then updated, so that a right result vouches for the update too.
        empty = x.page_table, torch.zeros_like(x.kv_lens), starts
        before = torch.cuda.memory_allocated(x.device) if x.q.is_cuda else 0
        self.plan = latens.plan(
            x.q,
            x.caches[0],
            *empty,
            causal=w.causal,
            max_query_len=w.queries,
            share_prefixes=not w.mla,  # as in the engines
            fp8_products=x.fp8_products,
            backend=backend,
        )
        if x.q.is_cuda:
            self.scratch_bytes = torch.cuda.memory_allocated(x.device) - before
        self.kernels = self.plan.kernels
        self.update = partial(self.plan.update, x.page_table, x.kv_lens, starts)
        self.update()
        return [partial(self.plan, x.q, cache, scale=w.scale, out=self.out, lse=lse) for cache in x.caches]

    def _unpaged(self, backend: str) -> list[Callable[[], object]]:
        x, w = self.inputs, self.inputs.workload
        call = partial(latens.varlen_attention, scale=w.scale, causal=w.causal, backend=backend, out=self.out)
        starts = x.query_starts, x.kv_starts
        return [partial(call, x.q, x.k.clone(), x.v.clone(), *starts) for _ in range(x.copies)]

    @property
    def fp8_products(self) -> bool:
        return any("q8" in name for name in self.kernels)

    def check(self) -> float:
        """Runs one call, and gives its relative error or raises WrongResultError."""
        self.out.fill_(torch.nan)
        self.calls[-1]()
        return self.inputs.check(self.out, FP8_TOLERANCE if self.fp8_products else TOLERANCE)

    def measure(self, *, peers: bool) -> Row:
        x, w = self.inputs, self.inputs.workload
        error = self.check()
        us = timing.microseconds(self.calls, x.device)
        moved = x.cache_bytes + x.q.nbytes + self.out.nbytes
        row = Row(us, moved / us / 1e3, w.flops / us / 1e6, error, self.kernels)
        row.scratch_bytes, row.fp8_products = self.scratch_bytes, self.fp8_products
        if peers:
            row.peers, row.refusals = attention.measure(w, x.device)
        return row
