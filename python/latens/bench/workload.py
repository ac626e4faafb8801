"""An attention workload: its name, its data, and the check of a result."""

import copy
import itertools
import math
import re
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

import latens
from latens._formats import FORMATS
from latens.bench import timing
from latens.bench.suite import WrongResultError
from latens.integrations._serving import Plans
from latens.integrations.vllm._layers import nvfp4_record_bytes, wrap_heads

LATENT_DIM = 512
ROPE_DIM = 64

_SAMPLED_TOKENS = 48  # of a request, for the check
_MOST_SCORES = 2**28  # that the check holds at once

# Parts of a row's name, for every suite.
NUMBER = r"[1-9]\d{0,6}"
FORMAT = f"(?P<format>{'|'.join(FORMATS)})"
CACHE = "(-(?P<cache>plain|fitted))?"
SIZES = "".join(f"(-{size}(?P<{size}>{NUMBER}))?" for size in ("h", "kv", "d", "q", "p"))
BATCH = f"(?P<batch>{NUMBER})x(?P<length>{NUMBER})"
_LATENT = f"(-l(?P<latent>{NUMBER}))?(-r(?P<rope>0|{NUMBER}))?"
_NAME = re.compile(f"(?P<kind>mla|gqa)-{FORMAT}{CACHE}{SIZES}{_LATENT}-({BATCH}|ragged)")


def is_fitted(name: re.Match[str], by_default: bool = True) -> bool:
    return name["cache"] == "fitted" if name["cache"] else by_default and name["format"] in {"fp8", "nvfp4"}


@dataclass(frozen=True)
class Workload:
    mla: bool
    format: str
    heads: int
    kv_heads: int
    key_dim: int
    value_dim: int
    page_size: int
    query_lens: tuple[int, ...]
    lengths: tuple[int, ...]
    causal: bool = True
    paged: bool = True
    shared_pages: int = 0  # with which every page table begins
    fp8_queries: bool = False
    fitted: bool = False  # with a key transform, and laid out, as in vLLM
    residuals: bool = True  # of a fitted cache

    @staticmethod
    def parse(name: str) -> "Workload | None":
        """`KIND-FORMAT[-plain|-fitted][-hH][-kvH][-dD][-qQ][-pP][-lL][-rR]-BATCHxLENGTH|ragged`."""
        match = _NAME.fullmatch(name)
        if match is None:
            return None
        mla = match["kind"] == "mla"
        if mla and (match["kv"] or match["d"]):
            raise ValueError(f"an mla row takes neither -kv nor -d; got {name!r}")
        if not mla and (match["latent"] or match["rope"]):
            raise ValueError(f"a gqa row takes neither -l nor -r; got {name!r}")
        latent, rope = int(match["latent"] or LATENT_DIM), int(match["rope"] or ROPE_DIM)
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
            key_dim=latent + rope if mla else dim,
            value_dim=latent if mla else dim,
            page_size=int(match["p"] or (64 if mla else 16)),
            query_lens=(queries,) * len(lengths),
            lengths=tuple(lengths),
            fitted=is_fitted(match),
        )

    @property
    def queries(self) -> int:
        """The most that a request has."""
        return max(self.query_lens)

    @property
    def quantized(self) -> bool:
        return self.format not in {"bf16", "fp16", "fp32"}

    @property
    def scale(self) -> float:
        return 1 / math.sqrt(192 if self.mla else self.key_dim)  # DeepSeek's heads have 192

    @property
    def flops(self) -> int:
        requests = zip(self.query_lens, self.lengths, strict=True)
        pairs = sum(n * length - self.causal * math.comb(n, 2) for n, length in requests)
        return 2 * pairs * self.heads * (self.key_dim + self.value_dim)


class Inputs:
    """Gaussian data on shuffled pages. The caches are copies of each other, to rotate over.

    `k` and `v` are packed by request, and hold shared pages once.
    """

    def __init__(self, workload: Workload, device: torch.device) -> None:
        self.workload = w = workload
        self.device = device
        generator = torch.Generator(device).manual_seed(0)
        dtype = {"fp16": torch.float16, "fp32": torch.float32}.get(w.format, torch.bfloat16)

        def gaussian(*shape: int) -> torch.Tensor:
            return torch.randn(shape, generator=generator, dtype=dtype, device=device)

        self.kv_lens = torch.tensor(w.lengths, dtype=torch.int32, device=device)
        self.query_starts, self.kv_starts = (
            torch.tensor([0, *itertools.accumulate(lens)], dtype=torch.int32, device=device)
            for lens in (w.query_lens, w.lengths)
        )
        self.page_counts = (self.kv_lens + w.page_size - 1) // w.page_size
        own = torch.arange(int(self.page_counts.max()), device=device) < self.page_counts[:, None]
        own[1:, : w.shared_pages] = False
        self.pages = torch.randperm(int(own.sum()), generator=generator, dtype=torch.int32, device=device)
        self.page_table = torch.zeros_like(own, dtype=torch.int32).masked_scatter(own, self.pages)
        self.page_table[1:, : w.shared_pages] = self.page_table[0, : w.shared_pages]
        offsets = torch.arange(w.page_size, device=device)
        self.slot_table = (self.page_table[..., None].long() * w.page_size + offsets).flatten(1)
        used = torch.arange(self.slot_table.shape[1], device=device) < self.kv_lens[:, None]
        self.slots = self.slot_table[used & own.repeat_interleave(w.page_size, 1)]

        self.q = gaussian(sum(w.query_lens), w.heads, w.key_dim).to(
            torch.float8_e4m3fn if w.fp8_queries else dtype
        )
        self.k = gaussian(len(self.slots), w.kv_heads, w.key_dim)
        self.v = self.k[..., : w.value_dim] if w.mla else gaussian(*self.k.shape[:2], w.value_dim)
        self.caches = [self._filled_cache()] if w.paged else []
        self.cache_bytes: int = (
            len(self.slots) * self.caches[0].bytes_per_token if w.paged else self.k.nbytes + self.v.nbytes
        )
        self.copies = timing.copies_for(self.cache_bytes)
        self.caches += [self._filled_cache() for _ in range(1, self.copies) if w.paged]

    @property
    def fp8_products(self) -> bool:
        """Whether an engine would ask for them."""
        return Plans().rounds(self.caches[0])

    def _filled_cache(self) -> latens.MLACache | latens.KVCache:
        w, pages = self.workload, len(self.pages)
        options: dict[str, Any] = {"format": w.format, "device": self.device}
        if w.fitted:
            scales = torch.full((w.kv_heads, w.key_dim), 0.25, device=self.device)
            options["transform"] = latens.KeyTransform(scales, scales / 16, scales)
            options["residuals"] = w.residuals
        if w.mla:
            options |= {"latent_dim": w.value_dim, "rope_dim": w.key_dim - w.value_dim}
            latents = latens.MLACache(pages, w.page_size, **options)
            latents.append(self.v[:, 0], self.k[:, 0, w.value_dim :], self.slots)
            return latents
        cache = latens.KVCache(pages, w.page_size, w.kv_heads, w.key_dim, v_dim=w.value_dim, **options)
        if w.fitted:
            size = (
                nvfp4_record_bytes(w.key_dim, w.value_dim) if w.format == "nvfp4" else w.key_dim + w.value_dim
            )
            buffer = cache.k.new_zeros(pages, w.kv_heads, w.page_size, size)
            fit = {"transform": cache.transform, "residuals": cache.residuals}
            cache = wrap_heads(buffer, w.format, w.key_dim, w.value_dim, **fit)
        cache.append(self.k, self.v if w.value_dim else None, self.slots)
        return cache

    def check(self, out: torch.Tensor, tolerance: float) -> float:
        """The worst relative error against float64, on samples of the first, longest and last requests."""
        w = self.workload
        if not out.isfinite().all():
            raise WrongResultError("the output is not finite")
        out = out.reshape(-1, w.heads * w.value_dim)
        worst = 0.0
        for request in {0, w.lengths.index(max(w.lengths)), len(w.lengths) - 1}:
            n = w.query_lens[request]
            tokens = torch.linspace(0, n - 1, min(n, _SAMPLED_TOKENS), device=self.device).round().long()
            rows = self.query_starts[request] + tokens
            expected = self._reference(request, self.q[rows], w.lengths[request] - n + tokens).flatten(1)
            worst = max(worst, float(((out[rows] - expected).norm(dim=1) / expected.norm(dim=1)).max()))
        if worst > tolerance:
            raise WrongResultError(f"the relative error is {worst:.1e}, over {tolerance:.0e}")
        return worst

    def held(self, request: int, positions: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
        """Keys and values as the cache holds them, each [positions, kv_heads, dim]."""
        cache, slots = self.caches[0], self.slot_table[request, positions]
        coarse = copy.copy(cache)
        coarse.residuals = None
        (a, b), first = coarse.read(slots), positions == 0  # attention uses no other token's residual
        a[first], b[first] = cache.read(slots[first])
        return (torch.cat([a, b], 1)[:, None], a[:, None]) if self.workload.mla else (a, b)

    def _reference(self, request: int, q: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        w, length = self.workload, self.workload.lengths[request]
        if w.paged:
            k, v = self.held(request, torch.arange(length, device=self.device))
        else:
            k, v = (rows.narrow(0, sum(w.lengths[:request]), length) for rows in (self.k, self.v))
        q, k, v = torch.unflatten(q.double(), 1, (w.kv_heads, -1)), k.double(), v.double()
        parts, results = math.ceil(len(q) * w.heads * length / _MOST_SCORES), []
        for some, at in zip(q.chunk(parts), positions.chunk(parts), strict=True):
            scores = torch.einsum("thgd,nhd->thgn", some, k) * w.scale
            if w.causal:
                later = torch.arange(length, device=self.device) > at[:, None]
                scores.masked_fill_(later[:, None, None], -math.inf)
            results.append(torch.einsum("thgn,nhd->thgd", scores.softmax(-1), v))
        return torch.cat(results)
