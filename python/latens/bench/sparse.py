"""The `sparse` suite: MiniMax's block selection with its attention, and DeepSeek's attention to tokens."""

import math
import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

import latens
from latens.bench import timing
from latens.bench.peers import Peer, attention, time_peers, usable
from latens.bench.prepared import FP8_TOLERANCE, TOLERANCE, Prepared
from latens.bench.suite import DENSE, Row, WrongResultError
from latens.bench.workload import (
    CACHE,
    FORMAT,
    LATENT_DIM,
    NUMBER,
    ROPE_DIM,
    SIZES,
    Inputs,
    Workload,
    is_fitted,
)

_NAME = re.compile(
    f"(?P<scheme>msa|dsa)-(?P<kind>prefill|chunk|decode)(-{FORMAT})?{CACHE}{SIZES}(-k(?P<k>{NUMBER}))?"
    f"-((?P<count>{NUMBER})(?P<joint>x|-at-|-of-))?(?P<length>{NUMBER})"
)
_BLOCK = 128
_SWEEP = [2**power for power in range(13, 21)]
_CPU_ROWS = ["msa-decode-1x32768", "dsa-decode-fp8_block-h16-4x8192"]
_GPU_ROWS = [
    "msa-prefill-32768",
    *[f"msa-chunk-8192-at-{length}" for length in _SWEEP],
    *[f"msa-decode-4x{length}" for length in _SWEEP],
    "msa-decode-nvfp4-4x1048576",
    "dsa-decode-fp8_block-h128-q2-128x32768",
    "dsa-decode-nvfp4-h16-128x32768",
    "dsa-decode-nvfp4-h64-q2-128x32768",
    "dsa-prefill-h128-4096-of-8192",
]


@dataclass(frozen=True)
class SparseWorkload(Workload):
    k: int = 0

    @property
    def block(self) -> int:
        return 1 if self.mla else _BLOCK

    @property
    def index(self) -> Workload:
        """One index head for each KV head, on one key."""
        return replace(self, heads=self.kv_heads, kv_heads=1, value_dim=0, fitted=False)


def rows(device: torch.device) -> list[str]:
    return _GPU_ROWS if device.type == "cuda" else _CPU_ROWS


def parse(name: str) -> SparseWorkload | None:
    """Reads `msa|dsa-KIND[-FORMAT][-plain|-fitted][-hH][-kvH][-dD][-qQ][-pP][-kK]-SIZE`.

    SIZE is a prompt's LENGTH, QUERIES-at-LENGTH or QUERIES-of-LENGTH for its last tokens, or BATCHxLENGTH.
    """
    match = _NAME.fullmatch(name)
    if match is None or (match["kind"] == "decode") != (match["joint"] == "x"):
        return None
    mla, length, dim = match["scheme"] == "dsa", int(match["length"]), int(match["d"] or 128)
    count = int(match["count"] or length)
    batch, queries = (count, int(match["q"] or 1)) if match["kind"] == "decode" else (1, count)
    if mla and (match["kv"] or match["d"]):
        raise ValueError(f"a dsa row takes neither -kv nor -d; got {name!r}")
    if queries > length or (match["q"] and match["kind"] != "decode"):
        raise ValueError(f"a row needs one count of queries, and at least as many keys; got {name!r}")
    return SparseWorkload(
        mla=mla,
        format=match["format"] or "bf16",
        heads=int(match["h"] or (128 if mla else 64)),
        kv_heads=int(match["kv"] or (1 if mla else 4)),
        key_dim=LATENT_DIM + ROPE_DIM if mla else dim,
        value_dim=LATENT_DIM if mla else dim,
        page_size=int(match["p"] or (64 if mla else _BLOCK)),
        query_lens=(queries,) * batch,
        lengths=(length,) * batch,
        fitted=is_fitted(match, by_default=mla),
        residuals=False,
        k=int(match["k"] or (2048 if mla else 16)),
    )


class _Sparse(Inputs):
    """A row ready to run. A plan is made beforehand, but a selection is planned within each call."""

    def __init__(self, w: SparseWorkload, device: torch.device, backend: str) -> None:
        super().__init__(w, device)
        self.sparse = w
        self.seen = (
            torch.arange(w.queries, device=device).repeat(len(w.lengths)) + w.lengths[0] - w.queries + 1
        )
        self.pairs = int(self.seen.clamp(max=w.k * w.block).sum())
        self.read_bytes = self.cache_bytes * min(self.pairs, len(self.slots)) // len(self.slots)
        self.out = self.q.new_empty((*self.q.shape[:2], w.value_dim))
        self.index = None if w.mla else Inputs(w.index, device)
        drawn = [self._draw(seed) for seed in range(timing.copies_for(self.read_bytes) if w.mla else 0)]
        self.drawn = drawn
        self.entries = drawn[0] if w.mla else self._select(0)
        options = self._keywords()
        options.update(backend=backend, fp8_products=self.fp8_products)
        self.plan = latens.plan(self.q, self.caches[0], self.page_table, self.kv_lens, **options)
        self.calls = [partial(self._call, copy, drawn) for copy in range(max(self.copies, len(drawn)))]

    def _draw(self, seed: int) -> Tensor:
        w, generator = self.sparse, torch.Generator(self.device).manual_seed(seed)
        scores = torch.rand(len(self.q), w.lengths[0], generator=generator, device=self.device)
        return latens.topk(scores, w.k, self.seen.int())

    def _select(self, copy: int) -> Tensor:
        x = self.index
        assert x is not None
        cache = x.caches[copy % x.copies]
        assert isinstance(cache, latens.KVCache)
        return latens.select_blocks(x.q, cache, x.page_table, x.kv_lens, k=self.sparse.k)

    def _keywords(self) -> dict[str, Any]:
        return {"tokens" if self.sparse.mla else "blocks": self.entries}

    def _call(self, copy: int, drawn: list[Tensor]) -> None:
        self.entries = drawn[copy % len(drawn)] if drawn else self._select(copy)
        self.plan(
            self.q, self.caches[copy % self.copies], scale=self.sparse.scale, out=self.out, **self._keywords()
        )

    def _reference(self, request: int, q: Tensor, positions: Tensor) -> Tensor:
        w, results = self.sparse, []
        for query, position in zip(q.double(), positions.tolist(), strict=True):
            token = (request + 1) * w.queries + position - w.lengths[0]
            lists = self.entries[token].view(w.kv_heads, -1).long()
            for head, (group, entries) in enumerate(zip(query.chunk(w.kv_heads), lists, strict=True)):
                keys = (
                    entries[entries >= 0, None] * w.block + torch.arange(w.block, device=q.device)
                ).flatten()
                k, v = self.held(request, keys[keys <= position])
                results.append((group @ k[:, head].double().T * w.scale).softmax(-1) @ v[:, head].double())
        return torch.cat(results).view(len(q), -1)

    def check_selection(self) -> None:
        """The last token must have its own block, and no other that scores less than one that it left."""
        if self.index is None:
            return
        w, length = self.sparse, self.sparse.lengths[0]
        keys = self.index.held(len(w.lengths) - 1, torch.arange(length, device=self.device))[0][:, 0]
        scores = self.index.q[-1].double() @ keys.double().T
        scores = torch.nn.functional.pad(scores, (0, -length % _BLOCK)).view(w.kv_heads, -1, _BLOCK).amax(2)
        scores[:, -1] = math.inf
        best = scores.topk(min(w.k, scores.shape[1])).values
        chosen = scores.take_along_dim(self.entries[-1, :, : best.shape[1]].long().clamp(min=0), 1)
        if not torch.allclose(chosen.sort(descending=True).values, best, rtol=1e-4):
            raise WrongResultError("the selection is not the best blocks")


def prepare(name: str, device: torch.device, backend: str = "auto") -> _Sparse:
    workload = parse(name)
    if workload is None:
        raise ValueError(f"expected the name of a row of this suite; got {name!r}")
    return _Sparse(workload, device, backend)


def measure(name: str, device: torch.device, *, peers: bool, backend: str = "auto") -> Row:
    x = prepare(name, device, backend)
    w = x.sparse
    x.out.fill_(torch.nan)
    x.calls[-1]()
    x.check_selection()
    in_fp8 = any("q8" in kernel for kernel in x.plan.kernels)
    error = x.check(x.out, FP8_TOLERANCE if in_fp8 else TOLERANCE)
    us = timing.microseconds(x.calls, device)
    moved = x.read_bytes + x.q.nbytes + x.out.nbytes + (x.index.cache_bytes if x.index else 0)
    flops = 2 * x.pairs * w.heads * (w.key_dim + w.value_dim) + (w.index.flops if x.index else 0)
    row = Row(us, moved / us / 1e3, flops / us / 1e6, error, x.plan.kernels, fp8_products=in_fp8)
    if peers:
        row.peers, row.refusals = time_peers(_peers(name, w, device, backend), device)
    return row


def _peers(name: str, w: SparseWorkload, device: torch.device, backend: str) -> Iterator[Peer]:
    def dense() -> Sequence[timing.Call]:
        ready = Prepared(name, replace(w, format="bf16", fitted=False), device, backend)
        ready.check()
        return ready.calls

    def flash_mla(format: str) -> Sequence[timing.Call]:
        x = _Sparse(replace(w, format=format, fitted=False), device, backend)
        requests = torch.arange(len(x.q), device=device)[:, None] // w.queries
        slots = [x.slot_table[requests, tokens].int().where(tokens >= 0, -1) for tokens in x.drawn]
        calls = attention.flash_mla_sparse(x, slots)
        x.check(calls[0](), attention.TOLERANCES[format])
        return calls

    if not w.mla:
        yield DENSE, dense
    elif usable("vllm", device):
        yield "FlashMLA BF16", partial(flash_mla, "bf16")
        if w.quantized:
            yield "FlashMLA FP8", partial(flash_mla, "fp8_block")
