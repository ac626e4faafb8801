"""An attention workload: its name, its data, and the check of a result."""

import math
import re
from dataclasses import dataclass

import numpy as np
import torch

import latens
from latens.bench import timing
from latens.bench.suite import WrongResultError

LATENT_DIM = 512
ROPE_DIM = 64

_N = r"[1-9]\d{0,6}"
_NAME = re.compile(
    r"(?P<kind>mla|gqa)-(?P<format>bf16|fp16|fp32|fp8|fp8_block|nvfp4)"
    rf"(-h(?P<h>{_N}))?(-kv(?P<kv>{_N}))?(-d(?P<d>{_N}))?(-q(?P<q>{_N}))?(-p(?P<p>{_N}))?"
    rf"-((?P<batch>{_N})x(?P<length>{_N})|ragged)"
)


@dataclass(frozen=True)
class Workload:
    mla: bool
    format: str
    heads: int
    kv_heads: int
    key_dim: int
    value_dim: int
    queries: int  # of each request
    page_size: int
    lengths: tuple[int, ...]

    @staticmethod
    def parse(name: str) -> "Workload | None":
        """Reads `KIND-FORMAT[-hHEADS][-kvHEADS][-dDIM][-qQUERIES][-pPAGE]-BATCHxLENGTH|ragged`."""
        match = _NAME.fullmatch(name)
        if match is None:
            return None
        mla = match["kind"] == "mla"
        if mla and (match["kv"] or match["d"]):
            raise ValueError(f"an mla row takes neither -kv nor -d; got {name!r}")
        if match["batch"]:
            lengths = [int(match["length"])] * int(match["batch"])
        else:
            logs = np.random.default_rng(0).uniform(math.log(128), math.log(65536), 64)
            lengths = np.exp(logs).astype(int).tolist()
        queries, dim = int(match["q"] or 1), int(match["d"] or 128)
        if queries > min(lengths):
            raise ValueError(f"a row needs at least as many keys as queries; got {name!r}")
        return Workload(
            mla=mla,
            format=match["format"],
            heads=int(match["h"] or (16 if mla else 32)),
            kv_heads=int(match["kv"] or (1 if mla else 8)),
            key_dim=LATENT_DIM + ROPE_DIM if mla else dim,
            value_dim=LATENT_DIM if mla else dim,
            queries=queries,
            page_size=int(match["p"] or (64 if mla else 16)),
            lengths=tuple(lengths),
        )

    @property
    def scale(self) -> float:
        return 1 / math.sqrt(192 if self.mla else self.key_dim)  # DeepSeek's heads have 192

    @property
    def flops(self) -> int:
        hidden = len(self.lengths) * math.comb(self.queries, 2)
        pairs = self.queries * sum(self.lengths) - hidden
        return 2 * pairs * self.heads * (self.key_dim + self.value_dim)


class Inputs:
    """Gaussian data on shuffled pages. The caches are copies of each other, to rotate over."""

    def __init__(self, workload: Workload, device: torch.device) -> None:
        self.workload = w = workload
        self.device = device
        generator = torch.Generator(device).manual_seed(0)
        dtype = {"fp16": torch.float16, "fp32": torch.float32}.get(w.format, torch.bfloat16)

        def gaussian(*shape: int) -> torch.Tensor:
            return torch.randn(shape, generator=generator, dtype=dtype, device=device)

        self.kv_lens = torch.tensor(w.lengths, dtype=torch.int32, device=device)
        self.page_counts = (self.kv_lens + w.page_size - 1) // w.page_size
        self.pages = torch.randperm(
            int(self.page_counts.sum()), generator=generator, dtype=torch.int32, device=device
        )
        used = torch.arange(int(self.page_counts.max()), device=device) < self.page_counts[:, None]
        self.page_table = torch.zeros_like(used, dtype=torch.int32).masked_scatter(used, self.pages)
        offsets = torch.arange(w.page_size, device=device)
        slots = (self.page_table[..., None].long() * w.page_size + offsets).flatten(1)
        self.slots = slots[torch.arange(slots.shape[1], device=device) < self.kv_lens[:, None]]

        self.q = gaussian(len(w.lengths) * w.queries, w.heads, w.key_dim)
        self.k = gaussian(len(self.slots), w.kv_heads, w.key_dim)
        self.v = self.k[..., : w.value_dim] if w.mla else gaussian(*self.k.shape)
        self.caches = [self._filled_cache()]
        self.cache_bytes: int = len(self.slots) * self.caches[0].bytes_per_token
        self.caches += [self._filled_cache() for _ in range(1, timing.copies_for(self.cache_bytes))]

    def _filled_cache(self) -> latens.MLACache | latens.KVCache:
        w, pages = self.workload, len(self.pages)
        if w.mla:
            latents = latens.MLACache(pages, w.page_size, format=w.format, device=self.device)
            latents.append(self.v[:, 0], self.k[:, 0, w.value_dim :], self.slots)
            return latents
        cache = latens.KVCache(pages, w.page_size, w.kv_heads, w.key_dim, format=w.format, device=self.device)
        cache.append(self.k, self.v, self.slots)
        return cache

    def check(self, out: torch.Tensor, tolerance: float) -> float:
        """The worst relative error of the first, longest and last requests, against float64."""
        w = self.workload
        if not out.isfinite().all():
            raise WrongResultError("the output is not finite")
        out = out.reshape(len(w.lengths), w.queries, w.kv_heads, -1, w.value_dim)
        worst = 0.0
        for request in {0, w.lengths.index(max(w.lengths)), len(w.lengths) - 1}:
            expected = self._reference(request)
            worst = max(worst, float((out[request] - expected).norm() / expected.norm()))
        if worst > tolerance:
            raise WrongResultError(f"the relative error is {worst:.1e}, over {tolerance:.0e}")
        return worst

    def _reference(self, request: int) -> torch.Tensor:
        w = self.workload
        a, b = self.caches[0].read(torch.split(self.slots, list(w.lengths))[request])
        k, v = (torch.cat([a, b], 1)[:, None], a[:, None]) if w.mla else (a, b)
        q = self.q.view(len(w.lengths), w.queries, w.kv_heads, -1, w.key_dim)[request]
        scores = torch.einsum("thgd,nhd->thgn", q.double(), k.double()) * w.scale
        scores[..., -w.queries :] += self.causal_mask()[:, None, None]
        return torch.einsum("thgn,nhd->thgd", scores.softmax(-1), v.double())

    def causal_mask(self) -> torch.Tensor:
        """What to add to the scores of a request's queries against their own keys."""
        queries = self.workload.queries
        return self.q.new_full((queries, queries), -math.inf).triu(1)
