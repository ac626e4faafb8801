"""The `entries` suite: a DeepSeek-V4.1 layer's attention to its window and to selected compressed entries."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor
from torch.nn.functional import pad

import latens
from latens.bench import timing
from latens.bench.peers import Peer, attention, time_peers, usable
from latens.bench.prepared import TOLERANCE
from latens.bench.suite import Row, WrongResultError
from latens.bench.workload import NUMBER

_NAME = re.compile(
    f"v41-(?P<kind>decode|prefill)(-h(?P<h>{NUMBER}))?(-q(?P<q>{NUMBER}))?(-k(?P<k>{NUMBER}))?"
    f"-(?P<count>{NUMBER})(?P<joint>x|-of-)(?P<length>{NUMBER})"
)
_DIM, _WINDOW, _PAGE = 512, 128, 64
_SCALE = _DIM**-0.5
_WINDOW_RECORD = 584  # vLLM's on Hopper, with either backend
_PAGE_ALIGNMENT = 576  # as in vLLM, for FlashMLA's TMA
_SAMPLED_TOKENS = 48
_CPU_ROWS = ["v41-decode-h16-4x4096"]
_GPU_ROWS = [
    "v41-decode-h64-q2-128x16384",
    "v41-decode-h16-q2-128x16384",
    "v41-decode-h64-4x16384",
    "v41-prefill-h64-4096-of-16384",
]

_Calls = Sequence[Callable[[], Tensor]]


@dataclass(frozen=True)
class Workload:
    heads: int
    batch: int
    queries: int
    length: int  # of entries, which is that of tokens
    k: int


def rows(device: torch.device) -> list[str]:
    return _GPU_ROWS if device.type == "cuda" else _CPU_ROWS


def parse(name: str) -> Workload | None:
    """`v41-decode[-hHEADS][-qQUERIES][-kK]-BATCHxLENGTH` or `v41-prefill[-hHEADS][-kK]-QUERIES-of-LENGTH`."""
    match = _NAME.fullmatch(name)
    if match is None or (decode := match["kind"] == "decode") != (match["joint"] == "x"):
        return None
    count, length = int(match["count"]), int(match["length"])
    batch, queries = (count, int(match["q"] or 1)) if decode else (1, count)
    if queries > length or (match["q"] and not decode):
        raise ValueError(f"a row needs one count of queries, and at least as many keys; got {name!r}")
    return Workload(int(match["h"] or 64), batch, queries, length, int(match["k"] or 512))


class _Part:
    """One of the two caches, with Gaussian entries on shuffled pages."""

    def __init__(self, batch: int, length: int, record: int, device: torch.device) -> None:
        generator, pages = torch.Generator(device).manual_seed(length), batch * math.ceil(length / _PAGE)
        self.table = torch.randperm(pages, generator=generator, device=device).int().view(batch, -1)
        self.slots = (self.table[..., None] * _PAGE + torch.arange(_PAGE, device=device)).flatten(1)[
            :, :length
        ]
        size = math.ceil(_PAGE * record / _PAGE_ALIGNMENT) * _PAGE_ALIGNMENT
        self._memory, self._record = torch.zeros(pages, size, dtype=torch.uint8, device=device), record
        self.cache = self._wrapped(self._memory)
        for slots in self.slots:
            self.cache.append(torch.randn(length, _DIM, generator=generator, device=device), None, slots)

    def _wrapped(self, memory: Tensor) -> latens.EntryCache:
        pages = memory[:, : _PAGE * self._record].view(len(memory), _PAGE, -1)
        return latens.EntryCache.wrap(pages, scales_after="page" if self._record == 584 else "entry")

    def copies(self, most: int) -> list[latens.EntryCache]:
        count = min(most, timing.copies_for(self._memory.nbytes))
        return [self.cache, *(self._wrapped(self._memory.clone()) for _ in range(1, count))]

    def slots_of(self, positions: Tensor) -> Tensor:
        """`positions` is [tokens, k], with each request's tokens together and -1 for none."""
        slots = self.slots.gather(1, positions.clamp(min=0).long().view(len(self.slots), -1))
        return slots.view_as(positions).int().where(positions >= 0, -1)


class _Layer:
    """Each call has its own selection, and its own copy of a cache that is small enough to stay in L2."""

    def __init__(self, w: Workload, record: int, device: torch.device) -> None:
        self.workload, generator = w, torch.Generator(device).manual_seed(0)
        self.q = torch.randn(
            w.batch * w.queries, w.heads, _DIM, generator=generator, device=device
        ).bfloat16()
        self.sinks = torch.linspace(0, 5, w.heads, device=device)
        span = min(w.queries + _WINDOW - 1, w.length)
        self.window = _Part(w.batch, span, _WINDOW_RECORD, device)
        self.compressed = _Part(w.batch, w.length, record, device)
        from_end = torch.arange(-w.queries, 0, device=device).repeat(w.batch)
        self.recent = (span + from_end[:, None] - torch.arange(_WINDOW, device=device)).clamp(min=-1)
        seen = (w.length + 1 + from_end).int()
        self.pairs = int((self.recent >= 0).sum() + seen.clamp(max=w.k).sum())
        self.read_bytes = w.batch * (span * _WINDOW_RECORD + min(w.queries * w.k, w.length) * record)
        count = timing.copies_for(self.read_bytes + self.q.nbytes)
        scores = (torch.rand(len(seen), w.length, generator=generator, device=device) for _ in range(count))
        self.selections = [latens.topk(each, w.k, seen) for each in scores]
        self.window_slots = self.window.slots_of(self.recent)
        windows, others = self.window.copies(count), self.compressed.copies(count)
        self.copies = [
            (windows[i % len(windows)], others[i % len(others)], self.compressed.slots_of(selection))
            for i, selection in enumerate(self.selections)
        ]

    def check(self, calls: _Calls, tolerance: float) -> float:
        """The first call's worst relative error against float64, on a sample of tokens."""
        out, errors = calls[0](), []
        parts = (self.window.cache, self.window_slots), self.copies[0][1:]
        for token in range(len(out) - 1, -1, -math.ceil(len(out) / _SAMPLED_TOKENS)):
            held = torch.cat(
                [cache.read(slots[token][slots[token] >= 0])[0] for cache, slots in parts]
            ).double()
            scores = torch.cat([self.q[token].double() @ held.T * _SCALE, self.sinks[:, None]], 1)
            expected = scores.softmax(1)[:, :-1] @ held
            errors.append((out[token] - expected).norm() / expected.norm())
        worst = float(torch.stack(errors).max())
        if not worst <= tolerance:
            raise WrongResultError(f"the relative error is {worst:.1e}, over {tolerance:.0e}")
        return worst


def _calls(x: _Layer) -> _Calls:
    out = torch.full_like(x.q, math.nan)

    def call(window: latens.EntryCache, compressed: latens.EntryCache, slots: Tensor) -> Tensor:
        lists = [window, compressed], [x.window_slots, slots]
        return latens.entry_attention(x.q, *lists, scale=_SCALE, sinks=x.sinks, out=out)[0]

    return [partial(call, *copy) for copy in x.copies]


def measure(name: str, device: torch.device, *, peers: bool) -> Row:
    w = parse(name)
    assert w is not None
    x = _Layer(w, 288, device)
    calls = _calls(x)
    error = x.check(calls, TOLERANCE)
    us = timing.microseconds(calls, device)
    moved, flops = x.read_bytes + 2 * x.q.nbytes, 4 * x.pairs * w.heads * _DIM
    row = Row(us, moved / us / 1e3, flops / us / 1e6, error, ["entry_attention"])
    if peers and usable("vllm", device):
        row.peers, row.refusals = time_peers(_peers(_Layer(w, 584, device)), device)
    return row


def _peers(x: _Layer) -> list[Peer]:
    """On Hopper, vLLM's own backend keeps the compressed entries in 584 bytes too."""

    def checked(form: Callable[[_Layer], _Calls]) -> _Calls:
        calls = form(x)
        x.check(calls, attention.TOLERANCES["fp8_block"])
        return calls

    forms = {"FlashMLA FP8": _flash_mla_decode}
    if x.workload.batch == 1:
        forms["FlashMLA BF16"] = _flash_mla_prefill
    return [(name, partial(checked, form)) for name, form in forms.items()]


def _padded(x: _Layer) -> tuple[Tensor, Tensor]:
    more = -x.workload.heads % attention.FLASHMLA_SPARSE_HEADS
    return pad(x.q, (0, 0, 0, more)), pad(x.sinks, (0, more))


def _flash_mla_decode(x: _Layer) -> _Calls:
    from vllm.v1.attention.ops import flashmla

    (q, sinks), schedule = _padded(x), flashmla.get_mla_metadata()[0]

    def call(window: latens.EntryCache, compressed: latens.EntryCache, slots: Tensor) -> Tensor:
        out: Tensor = flashmla.flash_mla_with_kvcache(
            q[:, None],
            window.data[:, :, None],
            None,
            None,
            _DIM,
            schedule,
            softmax_scale=_SCALE,
            is_fp8_kvcache=True,
            indices=x.window_slots[:, None],
            attn_sink=sinks,
            extra_k_cache=compressed.data[:, :, None],
            extra_indices_in_kvcache=slots[:, None],
        )[0]
        return out[:, 0, : x.workload.heads]

    return [partial(call, *copy) for copy in x.copies]


def _flash_mla_prefill(x: _Layer) -> _Calls:
    """vLLM first dequantizes both caches into one buffer."""
    from vllm.models.deepseek_v41.common.ops.cache_utils import dequantize_and_gather_k_cache as gather
    from vllm.v1.attention.ops import flashmla

    (q, sinks), length, span = _padded(x), x.workload.length, x.window.slots.shape[1]
    keys, lens = q.new_empty(1, length + span, _DIM), x.window.table.new_tensor([[length], [span]])
    recent = (x.recent + length).int().where(x.recent >= 0, -1)

    def call(window: latens.EntryCache, compressed: latens.EntryCache, indices: Tensor) -> Tensor:
        gather(keys, compressed.data, lens[0], None, x.compressed.table, _PAGE, 0)
        gather(keys, window.data, lens[1], None, x.window.table, _PAGE, length)
        out: Tensor = flashmla.flash_mla_sparse_fwd(q, keys[0, :, None], indices, _SCALE, attn_sink=sinks)[0]
        return out[:, : x.workload.heads]

    lists = [torch.cat([selection, recent], 1)[:, None] for selection in x.selections]
    return [partial(call, *copy[:2], indices) for copy, indices in zip(x.copies, lists, strict=True)]
