"""One forward pass's padding, as a Latens batch. It travels through the model in place of a mask."""

import inspect
from collections.abc import Callable
from functools import partial
from typing import Any, NoReturn, TypeVar

import torch
from torch import Tensor
from transformers.masking_utils import (
    and_masks,
    blockwise_overlay,
    causal_mask_function,
    or_masks,
    sliding_window_overlay,
)

import latens

PAGE = 64
RECENT = 16  # the tokens that a query reads unquantized, where its layer keeps any
RING_PAGE = 16
_ALL = slice(None)
_Made = TypeVar("_Made")
_Pages = latens.KVCache | latens.MLACache


class Opaque:
    """Stands in for a tensor that only Latens's attention function can use. Any other use raises."""

    @classmethod
    def __torch_function__(cls, *args: object, **kwargs: object) -> NoReturn:
        raise ValueError(
            'LatensCache needs attn_implementation="latens", which needs a model that hands its cached keys, '
            "values and mask straight to attention. With MLA, an indexer or a compressor, call convert(model)"
        )

    __getattr__ = __getitem__ = __torch_function__


class Unsupported:
    """A mask that raises on use, since models also make masks that no layer reads."""

    def __init__(self, what: str) -> None:
        self._what = what

    def refuse(self, *index: object) -> NoReturn:
        raise ValueError(f"latens: {self._what} is not supported")

    __getitem__ = refuse


class FirstOffset(int):
    """An empty cache's query offset. It alone reaches `mask`, the only place that is told the config."""

    tell_config: Callable[[Any], None]


class Step:
    """One forward pass, which the model hands to every layer as its mask. The layers share its plan."""

    def __init__(self, mask: Tensor, queries: int, window: int | None) -> None:
        self.mask = mask  # on the CPU: [B, positions], False at padding
        self.window = window
        self.queries = queries
        self._kv_lens = mask.sum(1, dtype=torch.int32)
        batch, pages = len(mask), -(-mask.shape[1] // PAGE)
        self.num_pages = pages * batch
        numbers = torch.arange(self.num_pages, dtype=torch.int32, device="cpu")
        self._page_table = numbers.view(pages, batch).T.contiguous()
        new = mask[:, -queries:]
        self._query_starts = torch.nn.functional.pad(new.sum(1).cumsum(0), (1, 0)).int()
        self._rows = None if new.all() else new.flatten().nonzero().flatten()
        self._made: dict[object, Any] = {}  # what the layers share

    def once(self, key: object, make: Callable[[], _Made]) -> _Made:
        if key not in self._made:
            self._made[key] = make()
        made: _Made = self._made[key]
        return made

    def _slots(self, count: int, table: Tensor, page: int, device: torch.device) -> Tensor:
        offsets = (self.mask.cumsum(1)[:, -count:] - 1).clamp(min=0)
        slots = table.gather(1, offsets // page).long() * page + offsets % page
        return slots.masked_fill(~self.mask[:, -count:], -1).flatten().to(device)

    def slots(self, count: int, device: torch.device) -> Tensor:
        """Where the last `count` positions go; -1 for padding."""
        return self.once((count, device), lambda: self._slots(count, self._page_table, PAGE, device))

    def _ring_table(self, size: int) -> Tensor:
        pages, arange = size // RING_PAGE, partial(torch.arange, dtype=torch.int32, device="cpu")
        return arange(len(self.mask))[:, None] * pages + arange(-(-self.mask.shape[1] // RING_PAGE)) % pages

    def ring_slots(self, count: int, size: int, device: torch.device) -> Tensor:
        """The same, in a ring of `size` tokens for each row."""
        key = count, size, device
        return self.once(key, lambda: self._slots(count, self._ring_table(size), RING_PAGE, device))

    def batch(self, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        """`page_table`, `kv_lens` and `query_starts`."""
        parts = self._page_table, self._kv_lens, self._query_starts
        table, lens, starts = self.once(device, lambda: tuple(part.to(device) for part in parts))
        return table, lens, starts

    def parts(self, pages: _Pages, rings: _Pages | None) -> list[latens.Extra]:
        """What a query reads of a layer's pages, and of the rings of its recent tokens."""
        table, lens, _ = self.batch(pages.device)
        if rings is None:
            return [latens.Extra(pages, table, lens, window=self.window)]
        size = rings.num_pages * RING_PAGE // len(self.mask)
        ring_table = self.once(("table", size, pages.device), lambda: self._ring_table(size).to(pages.device))
        recent = latens.Extra(rings, ring_table, lens, window=min(self.window or RECENT, RECENT))
        if self.window is not None and self.window <= RECENT:
            return [recent]
        older = self.once(("older", pages.device), lambda: (lens - RECENT).clamp(min=0))
        return [latens.Extra(pages, table, older, window=self.window and self.window - RECENT), recent]

    def plan(self, q: Tensor, parts: list[latens.Extra], **selection: Any) -> latens.Plan:
        def make() -> latens.Plan:
            (first, *extra), starts = parts, self.batch(q.device)[2]
            options = {"window": first.window, "max_query_len": self.queries, **selection}
            return latens.plan(q, *first[:3], starts, extra=extra, **options)

        caches: list[Any] = [part.cache for part in parts]
        layouts = [(each.format, each.k.shape, each.v_dim, each.transform is None) for each in caches]
        return self.once((q.device, q.dtype, q.shape, bool(selection), *layouts), make)

    def pack(self, rows: Tensor) -> Tensor:
        """Leaves the padding out of [B * S, ...]."""
        if self._rows is None:
            return rows
        self._rows = self._rows.to(rows.device)
        return rows[self._rows]

    def unpack(self, rows: Tensor) -> Tensor:
        """[B, S, ...], with 0 at padding."""
        shape = len(self.mask), self.queries
        if self._rows is not None:
            rows = rows.new_zeros(shape[0] * shape[1], *rows.shape[1:]).index_copy(0, self._rows, rows)
        return torch.unflatten(rows, 0, shape)

    dtype = property(Opaque.__torch_function__)  # a DeepSeek-V4 that has not been converted extends its mask

    def __getitem__(self, index: object) -> "Step | Opaque":
        match index:
            case (rows, heads, slice(stop=None, step=None) as last, keys) if rows == heads == keys == _ALL:
                # Gemma 4 runs its shared layers only on the queries whose logits are wanted.
                queries = len(range(self.queries)[last])
                return self if queries == self.queries else Step(self.mask, queries, self.window)
        return Opaque()  # a DeepSeek-V3.2 that has not been converted hands another slice to its indexer


def step_of_counts(counts: Tensor, queries: int) -> Step:
    """Newer releases give an indexed layer no mask, but the count of tokens before each position."""
    if not hasattr(counts, "latens_step"):  # the layers share the tensor, and so its step
        on_host = counts.cpu()
        if on_host[:, 0].any():
            raise ValueError("latens: a static cache is not supported; pass a LatensCache")
        vars(counts)["latens_step"] = Step(on_host.diff() > 0, queries, None)
    step: Step = vars(counts)["latens_step"]
    return step


def token_major(states: Tensor) -> Tensor:
    """[B, H, S, D] as [B * S, H, D]."""
    states = states.transpose(1, 2).flatten(0, 1)
    return states if states.stride(2) == 1 else states.contiguous()


def _bound(function: Any, maker: Callable[..., Any], *example: Any) -> Any:
    """What `maker` was given when it made `function`, or None if it did not make it."""
    if getattr(function, "__code__", None) is not maker(*example).__code__:
        return None
    (argument,) = inspect.getclosurevars(function).nonlocals.values()
    return argument


def _conditions(function: Any) -> list[Any]:
    """The mask functions that must all hold for a query to see a key."""
    if parts := _bound(function, and_masks):
        return [condition for part in parts for condition in _conditions(part)]
    # Gemma lets an image's tokens see each other, and adds that rule to text with no image too.
    parts = [part for part in _bound(function, or_masks) or () if not _is_without_blocks(part)]
    return _conditions(parts[0]) if len(parts) == 1 else [function]


def _is_without_blocks(function: Any) -> bool:
    block_ids = _bound(function, blockwise_overlay, None)
    return block_ids is not None and bool((block_ids < 0).all())


def _has_gaps(mask: Tensor) -> bool:
    """Whether any row has padding between two of its tokens."""
    runs = mask[:, 0] + (mask[:, 1:] & ~mask[:, :-1]).sum(1)
    return bool((runs > 1).any())


def mask(
    batch_size: int,
    q_length: int,
    kv_length: int,
    q_offset: int = 0,
    kv_offset: int = 0,
    mask_function: object = causal_mask_function,
    attention_mask: Tensor | None = None,
    local_size: int | None = None,
    **kwargs: Any,
) -> Step | Unsupported:
    if isinstance(q_offset, FirstOffset):
        q_offset.tell_config(kwargs.get("config"))
    conditions = _conditions(mask_function)
    windows = [_bound(part, sliding_window_overlay, 1) for part in conditions]
    others = {part for part, size in zip(conditions, windows, strict=True) if size is None}
    if others != {causal_mask_function}:
        if local_size is not None:
            return Unsupported("chunked attention, or a local mask other than a causal sliding window,")
        return Unsupported("a mask other than the causal one with padding, such as an image's two-way block,")
    window = min((size for size in windows if size is not None), default=None)
    positions = q_offset + q_length
    if kv_offset + kv_length != positions:
        raise ValueError(
            f"latens: expected {positions - kv_offset} keys, got {kv_length}: pass a LatensCache in place "
            "of a static cache, and an attention_mask with a column for every token"
        )
    if attention_mask is None:
        attention_mask = torch.ones(batch_size, positions, dtype=torch.bool, device="cpu")
    if attention_mask.shape != (batch_size, positions):
        raise ValueError(
            f"latens: attention_mask must have shape {[batch_size, positions]}, "
            f"got {list(attention_mask.shape)}"
        )
    kept = attention_mask[:, kv_offset:].to("cpu", copy=True)  # a sliding cache has dropped the rest
    if window is not None and kv_length > window and _has_gaps(kept):
        # transformers counts such padding, and pages omit it.
        return Unsupported("a sliding window over padding between tokens")
    return Step(kept, q_length, window)
