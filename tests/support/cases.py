"""Attention problems for tests: shuffled pages, and NaN wherever a request has no business."""

import contextlib
import itertools
import math
import random
from dataclasses import dataclass

import torch

import latens
from support.decoders import PLAIN, held
from support.reference import Expected, held_positions

INT_MAX = 2**31 - 1
BF16, FP16 = torch.bfloat16, torch.float16
MLA_FORMATS = ["bf16", "fp16", "fp8", "fp8_block", "nvfp4"]
KV_FORMATS = ["bf16", "fp16", "fp8", "nvfp4"]
# The formats of the shapes that sm100 lacks, by (is MLA, key_dim, value_dim).
SM90_ALONE = {
    (True, 512, 512): ["bf16", "fp8", "nvfp4"],
    (True, 320, 256): ["bf16", "fp8", "nvfp4"],
    (False, 192, 192): ["bf16", "fp8", "nvfp4"],
    (False, 512, 512): ["fp8", "nvfp4"],
}


@dataclass(frozen=True)
class Backend:
    name: str
    device: str

    @property
    def tuned(self):
        """Whether it is for one architecture, and so takes fewer shapes."""
        return self.name in {"sm90", "sm100"}

    @property
    def may_be_tuned(self):
        return self.tuned or self.name == "auto"


@dataclass(frozen=True)
class Shape:
    mla: bool
    format: str
    heads: int
    kv_heads: int
    key_dim: int
    value_dim: int
    page: int
    dtype: torch.dtype

    def __str__(self):
        kind = f"mla{self.value_dim}+{self.key_dim - self.value_dim}"
        if not self.mla:
            kind = f"kv{self.kv_heads}x{self.key_dim}" + f"v{self.value_dim}" * (
                self.key_dim != self.value_dim
            )
        return f"{kind}-{self.format}-{str(self.dtype)[6:]}-h{self.heads}-p{self.page}"

    def is_tuned_on(self, backend):
        dims = self.key_dim, self.value_dim
        if dims in ([(576, 512)] if self.mla else [(64, 64), (128, 128), (256, 256), (192, 128)]):
            return True
        return backend.name == "sm90" and self.format in SM90_ALONE.get((self.mla, *dims), ())

    def cache(self, pages, device, k_scale=1.0, v_scale=1.0):
        common = {"format": self.format, "device": device}
        if self.mla:
            dims = {"latent_dim": self.value_dim, "rope_dim": self.key_dim - self.value_dim}
            return latens.MLACache(pages, self.page, **dims, scale=k_scale, **common)
        dims = {"kv_heads": self.kv_heads, "head_dim": self.key_dim, "v_dim": self.value_dim}
        return latens.KVCache(pages, self.page, **dims, k_scale=k_scale, v_scale=v_scale, **common)


def mla(format="bf16", heads=16, *, page=64, dtype=None, latent=512, rope=64):
    return Shape(True, format, heads, 1, latent + rope, latent, page, dtype or PLAIN.get(format, BF16))


def gqa(format="bf16", heads=8, kv_heads=2, dim=128, *, page=16, dtype=None, v_dim=None):
    return Shape(False, format, heads, kv_heads, dim, v_dim or dim, page, dtype or PLAIN.get(format, BF16))


def query_dtypes(format):
    if format == "mxfp4":
        return [BF16]
    return [PLAIN[format]] if format in PLAIN else [BF16, FP16]


EVERY_FORMAT = [mla(format) for format in MLA_FORMATS] + [gqa(format) for format in KV_FORMATS]
# One shape for each kind of kernel, for tests of what does not depend on the format.
TYPICAL = [mla("nvfp4"), mla("bf16", 128), gqa("bf16"), gqa("fp8", 6, 2, 64)]


def interleave_v_scales(cache):
    quads = cache.v_block_scales.view(torch.uint8).unflatten(1, (-1, 4)).movedim(2, -1)
    mixed = quads.flatten(3).unflatten(3, (4, -1)).movedim(3, 2).flatten(1, 2)
    cache.v_block_scales, cache.interleaved_v_scales = mixed.contiguous(), True


def join_records(cache, by_head):
    """Moves a per-head NVFP4 cache's four parts side by side, and `by_head`, each head's tokens together."""
    parts = {name: part.view(torch.uint8) for name, part in memory_of(cache).items()}
    widths = [part.shape[3] for part in parts.values()]
    records = torch.nn.functional.pad(torch.cat([*parts.values()], 3), (0, -sum(widths) % 16), value=0xFF)
    if by_head:
        records = records.transpose(1, 2).contiguous().transpose(1, 2)
    for name, part in zip(parts, records[..., : sum(widths)].split(widths, 3), strict=True):
        setattr(cache, name, part)


def memory_of(cache):
    """A cache's tensors, by the names that `wrap` takes."""
    names = ["data", "k", "v", "k_block_scales", "v_block_scales"]
    return {name: getattr(cache, name) for name in names if getattr(cache, name, None) is not None}


def fill(cache, byte=0xFF):
    """0xFF is NaN in every format."""
    for tensor in memory_of(cache).values():
        tensor.view(torch.uint8).fill_(byte)
    return cache


@contextlib.contextmanager
def poisoned_allocations():
    """In deterministic mode torch.empty gives NaN or 0xFF, so outputs and workspaces start that way."""
    torch.use_deterministic_algorithms(True, warn_only=True)
    try:
        yield
    finally:
        torch.use_deterministic_algorithms(False)


def int32(values, device):
    return torch.tensor(values, dtype=torch.int32, device=device)


def assert_same_bits(results, others):
    for result, other in zip(results, others, strict=True):
        assert (result.shape, result.dtype) == (other.shape, other.dtype)
        differing = int((result.contiguous().view(torch.uint8) != other.contiguous().view(torch.uint8)).sum())
        assert differing == 0, f"{differing} bytes differ"


class Case:
    """Gaussian data whose scores have a standard deviation of 1. A test may change `q`, or change
    `k` and `v` (float32, packed by request; MLA's `v` is a view of `k`) and then `write` them."""

    def __init__(
        self, backend, shape, kv_lens, query_lens=1, *, scales=(1.0, 1.0), seed=0, unused=0xFF, shard=None
    ):
        self.backend, self.shape, self.kv_lens, self.shard = backend, shape, list(kv_lens), shard
        self.device = device = backend.device
        uniform = isinstance(query_lens, int)
        self.query_lens = [query_lens] * len(self.kv_lens) if uniform else list(query_lens)
        self.starts = None if uniform else int32([0, *itertools.accumulate(query_lens)], device)
        self.lens = int32(self.kv_lens, device)
        self.scale = 1 / math.sqrt(shape.key_dim)
        self.generator = torch.Generator(device).manual_seed(seed)

        stored = [len(held_positions(n, shard)) for n in self.kv_lens] if shard else self.kv_lens
        self.stored = int32(stored, device)
        counts = (self.stored + shape.page - 1) // shape.page
        width = -(-max(stored, default=0) // shape.page) + 1
        used = torch.arange(width, device=device) < counts[:, None]
        # The first and last pages stay unused, because a clamped index lands on them.
        pages = torch.randperm(int(counts.sum()), generator=self.generator, device=device).int() + 1
        self.table = torch.full_like(used, INT_MAX, dtype=torch.int32).masked_scatter(used, pages)
        self.find_slots()
        self.cache = fill(shape.cache(len(pages) + 2, device, *scales), unused)

        self.q = self.gaussian(sum(self.query_lens), shape.heads, shape.key_dim).to(shape.dtype)
        self.k = self.gaussian(len(self.slots), shape.kv_heads, shape.key_dim)
        self.v = self.k[..., : shape.value_dim]
        if not shape.mla:
            self.v = self.gaussian(*self.k.shape[:2], shape.value_dim)
        self.write()

    def find_slots(self):
        offsets = torch.arange(self.shape.page, device=self.device)
        slots = (self.table[..., None].long() * self.shape.page + offsets).flatten(1)
        self.slots = slots[torch.arange(slots.shape[1], device=self.device) < self.stored[:, None]]

    def share(self, request, source, pages):
        """Makes a request begin with up to `pages` of another's full pages. Call it after any `write`."""
        pages = min(pages, int(self.stored[[request, source]].min()) // self.shape.page)
        self.table[request, :pages] = self.table[source, :pages]
        self.find_slots()

    def evict(self, window):
        """Spoils the keys that have left the window, and the table entries of whole pages of them."""
        page = self.shape.page
        for request, slots in enumerate(self.slots.split(self.stored.tolist())):
            first = self.kv_lens[request] - self.query_lens[request] - window + 1
            gone = slots[: len(held_positions(max(first, 0), self.shard))]
            for tensor in memory_of(self.cache).values():
                tensor.view(torch.uint8)[gone // page, gone % page] = 0xFF
            self.table[request, : len(gone) // page] = INT_MAX

    def ramp(self, slope):
        """Adds `slope` to the scores with each key, through the last 16 columns. MLA's are RoPE, so
        they stay out of the values."""
        keys = len(self.k)
        self.k[..., -16:] = 4 * torch.linspace(0, 1, keys, device=self.device)[:, None, None]
        self.q[..., -16:] = slope * keys / (64 * self.scale)
        self.write()

    def options(self, *names):
        """For each named option, a value that changes the result."""
        sinks = torch.linspace(5, -2, self.shape.heads, device=self.device)
        values = {"window": 37, "softcap": 2.5, "sinks": sinks}
        return {name: self._tree_mask() if name == "tree_mask" else values[name] for name in names}

    def _tree_mask(self):
        """A random tree for each request: a token sees itself and its ancestors. Spare columns are True."""
        draw, width, rows = random.Random(0), max(self.query_lens), []
        for queries in self.query_lens:
            paths = []
            for token in range(queries):
                paths.append({token} | (draw.choice(paths[-4:]) if paths else set()))
            rows += [[j in path or j >= queries for j in range(width)] for path in paths]
        return torch.tensor(rows, dtype=torch.bool, device=self.device).view(len(rows), width)

    def gaussian(self, *size):
        return torch.randn(size, generator=self.generator, device=self.device)

    def write(self):
        parts = (self.v[:, 0], self.k[:, 0, self.shape.value_dim :]) if self.shape.mla else (self.k, self.v)
        self.cache.append(*parts, self.slots, method="nearest")

    def held(self):
        """Keys and values as the cache holds them, each [tokens, kv_heads, dim]."""
        a, b = held(self.cache, self.slots)
        return (torch.cat([a, b], 1)[:, None], a[:, None]) if self.shape.mla else (a, b)

    @property
    def batch(self):
        return self.table, self.lens, self.starts

    def expected(self, causal=True, **options):
        lens = self.kv_lens, self.query_lens
        return Expected(self.q, *self.held(), *lens, self.scale, causal, self.shard, **options)

    def run(self, **options):
        options = {"scale": self.scale, "backend": self.backend.name, "shard": self.shard} | options
        with poisoned_allocations():
            return latens.attention(self.q, self.cache, *self.batch, **options)

    def plan(self, **options):
        options = {"backend": self.backend.name, "shard": self.shard} | options
        with poisoned_allocations():
            return latens.plan(self.q, self.cache, *self.batch, **options)

    def rounds_to_fp8(self, **options):
        return any("q8" in name for name in self.plan(**options).kernels)

    def outputs(self):
        """`out` and `lse` for a plan's call, full of NaN."""
        out = self.q.new_full((*self.q.shape[:2], self.shape.value_dim), math.nan)
        return {"out": out, "lse": torch.full(self.q.shape[:2], math.nan, device=self.device)}

    def check(self, *, splits=(None,), expected=None, **options):
        """Holds the result to the promised bound, for each choice of splits, and returns the last."""
        expected = expected or self.expected(**{n: options[n] for n in Expected.OPTIONS if n in options})
        for choice in splits:
            result = self.run(splits=choice, **options)
            try:
                expected.check(*result)
            except AssertionError as error:
                raise AssertionError(f"with splits={choice}: {error}") from None
        return result
