"""DeepSeek-V4's records, encoded and decoded without Latens."""

import math

import ml_dtypes
import torch

import latens
from support import decoders, encoders, reference
from support.cases import int32

LAYOUTS = [(584, "page"), (528, "entry"), (528, "page"), (288, "entry"), (288, "page")]
SCALE_BYTES = {584: 8, 528: 16, 288: 32}
SCALE = 512**-0.5


def entries(count, device, seed=0):
    """Blocks of very different sizes, so that a scale in the wrong place shows."""
    generator = torch.Generator().manual_seed(seed)
    sizes = torch.randint(-4, 2, (count, 32, 1), generator=generator).float().exp2()
    return (torch.randn(count, 32, 16, generator=generator) * sizes).flatten(1).to(device, torch.bfloat16)


def rows_and_scales(data, scales_after):
    """Each slot's bytes, in two parts."""
    _, page, size = data.shape
    row = size - SCALE_BYTES[size]
    if scales_after == "entry":
        return data.flatten(0, 1).tensor_split([row], 1)
    rows, scales = data.flatten(1).tensor_split([page * row], 1)
    return rows.reshape(-1, row), scales.reshape(-1, size - row)


def encode(x, size):
    """As `rows_and_scales` gives them, without the spare byte of 584."""
    coded, rest = x.cpu().float().tensor_split([448 if size == 584 else 512], 1)
    blocks = coded.unflatten(1, (-1, {584: 64, 528: 32, 288: 16}[size]))
    largest = blocks.abs().amax(2)
    if size == 288:
        scales = encoders.encoded(largest / 6, ml_dtypes.float8_e4m3fn, 448).clamp(min=1)
        return encoders.nibbles(blocks / decoders.e4m3(scales).float()[..., None]), scales
    exponents = (largest.double().clamp(min=1e-4) / 448).log2().ceil()
    codes = encoders.encoded(blocks / exponents.exp2().float()[..., None], ml_dtypes.float8_e4m3fn, 448)
    tail = rest.bfloat16().view(torch.uint8) if size == 584 else codes.new_empty(len(x), 0)
    return torch.cat([codes.flatten(1), tail], 1), (exponents + 127).byte()


def decode(data, scales_after):
    rows, scales = rows_and_scales(data, scales_after)
    if data.shape[2] == 288:
        return decoders.e2m1(rows) * decoders.e4m3(scales).repeat_interleave(16, 1)
    factors = (scales.double() - 127).exp2()
    if data.shape[2] == 528:
        return decoders.e4m3(rows) * factors.repeat_interleave(32, 1)
    tail = rows[:, 448:].contiguous().view(torch.bfloat16)
    return torch.cat([decoders.e4m3(rows[:, :448]) * factors[:, :7].repeat_interleave(64, 1), tail], 1)


def filled(layout, pages, page, device, seed=0):
    """A cache whose pages are padded, as vLLM's are, and the values that its slots hold."""
    size, scales_after = layout
    memory = torch.full((pages, page * size + 48), 0xFF, dtype=torch.uint8, device=device)
    cache = latens.EntryCache.wrap(memory[:, :-48].unflatten(1, (page, size)), scales_after=scales_after)
    cache.append(entries(pages * page, device, seed), None, torch.arange(pages * page, device=device))
    assert (memory[:, -48:] == 0xFF).all()
    return cache, decode(cache.data, scales_after)


def selection(tokens, k, slots, device, seed=0):
    """Distinct slots, with holes. The first row is empty."""
    generator = torch.Generator().manual_seed(seed)
    chosen = torch.rand(tokens, slots, generator=generator).argsort(1)[:, :k].int()
    chosen[torch.rand(tokens, k, generator=generator) < 0.2] = chosen[0] = -1
    return chosen.to(device)


def expected(q, parts, sinks=None, **options):
    """`parts` has the values and the selected slots of each cache."""
    held, offsets = torch.cat([values for values, _ in parts])[:, None], [0, len(parts[0][0])]
    tokens = torch.cat(
        [slots.where(slots < 0, slots + at) for (_, slots), at in zip(parts, offsets, strict=False)], 1
    )
    return reference.Expected(
        q, held, held, [len(held)], [len(q)], SCALE, False, tokens=tokens, sinks=sinks, **options
    )


class Case:
    """A call of `entry_attention`. `parts` has each cache's layout, page size and k. Slot 0 holds NaN."""

    def __init__(self, backend, tokens, heads, parts, sinks=True, size=1.0):
        self.backend, device = backend.name, backend.device
        self.q = size * torch.randn(tokens, heads, 512, generator=torch.Generator().manual_seed(1))
        self.q = self.q.to(device, torch.bfloat16)
        self.sinks = torch.linspace(-1, 5, heads, device=device) if sinks else None
        self.caches, self.held, self.slots = [], [], []
        for seed, (layout, page, k) in enumerate(parts):
            cache, held = filled(layout, (k + 40) // page + 2, page, device, seed)
            cache.append(held[:1].float() * math.nan, None, int32([0], device))
            slots = selection(tokens + 1, k, len(held) - 1, device, seed)[1:]
            self.caches.append(cache)
            self.held.append(held)
            self.slots.append(slots + (slots >= 0))

    def run(self, **options):
        options = {"scale": SCALE, "sinks": self.sinks, "backend": self.backend} | options
        return latens.entry_attention(self.q, self.caches, self.slots, **options)

    def expected(self):
        return expected(self.q, list(zip(self.held, self.slots, strict=True)), self.sinks)

    def check(self):
        self.expected().check(*self.run(out=torch.full_like(self.q, math.nan)))
