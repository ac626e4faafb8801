"""One forward pass's padding, as a Latens batch. It travels through the model in place of a mask."""

import inspect
from typing import Any, NoReturn

import torch
from torch import Tensor
from transformers.masking_utils import causal_mask_function, sliding_window_overlay

import latens

PAGE = 64


class Opaque:
    """Stands in for a tensor that only Latens's attention function can use. Any other use raises."""

    @classmethod
    def __torch_function__(cls, *args: object, **kwargs: object) -> NoReturn:
        raise ValueError(
            'LatensCache needs attn_implementation="latens", which needs a model that hands its cached keys, '
            "values and mask straight to attention. For a model with MLA or an indexer, call convert(model)"
        )

    __getattr__ = __getitem__ = __torch_function__


class Unsupported:
    """A mask that raises on use, since models also make masks that no layer reads."""

    def __init__(self, what: str) -> None:
        self._what = what

    def refuse(self, *index: object) -> NoReturn:
        raise ValueError(f"latens: {self._what} is not supported")

    __getitem__ = refuse


class Step:
    """One forward pass, which the model hands to every layer as its mask. The layers share its plan."""

    def __init__(self, mask: Tensor, queries: int, window: int | None) -> None:
        self.mask = mask  # on the CPU: [B, positions], False at padding
        self.window = window
        self._queries = queries
        self._kv_lens = mask.sum(1, dtype=torch.int32)
        batch, pages = len(mask), -(-mask.shape[1] // PAGE)
        self.num_pages = pages * batch
        self._page_table = torch.arange(self.num_pages, dtype=torch.int32).view(pages, batch).T.contiguous()
        new = mask[:, -queries:]
        self._query_starts = torch.nn.functional.pad(new.sum(1).cumsum(0), (1, 0)).int()
        self._rows = None if new.all() else new.flatten().nonzero().flatten()
        self._slots: dict[tuple[int, torch.device], Tensor] = {}
        self._batches: dict[torch.device, tuple[Tensor, Tensor, Tensor]] = {}
        self._plans: dict[object, latens.Plan] = {}

    def slots(self, count: int, device: torch.device) -> Tensor:
        """Where the last `count` positions go; -1 for padding."""
        if (count, device) not in self._slots:
            offsets = (self.mask.cumsum(1)[:, -count:] - 1).clamp(min=0)
            slots = self._page_table.gather(1, offsets // PAGE).long() * PAGE + offsets % PAGE
            self._slots[count, device] = slots.masked_fill(~self.mask[:, -count:], -1).flatten().to(device)
        return self._slots[count, device]

    def batch(self, device: torch.device) -> tuple[Tensor, Tensor, Tensor]:
        """`page_table`, `kv_lens` and `query_starts`."""
        if device not in self._batches:
            parts = self._page_table, self._kv_lens, self._query_starts
            self._batches[device] = parts[0].to(device), parts[1].to(device), parts[2].to(device)
        return self._batches[device]

    def plan(self, q: Tensor, pages: latens.KVCache, **selection: Any) -> latens.Plan:
        kind = q.device, q.dtype, q.shape, pages.format, pages.k.shape[2:], pages.v_dim, bool(selection)
        if kind not in self._plans:
            options = {"window": self.window, "max_query_len": self._queries, **selection}
            self._plans[kind] = latens.plan(q, pages, *self.batch(q.device), **options)
        return self._plans[kind]

    def pack(self, rows: Tensor) -> Tensor:
        """Leaves the padding out of [B * S, ...]."""
        if self._rows is None:
            return rows
        self._rows = self._rows.to(rows.device)
        return rows[self._rows]

    def unpack(self, rows: Tensor) -> Tensor:
        """[B, S, ...], with 0 at padding."""
        shape = len(self.mask), self._queries
        if self._rows is not None:
            rows = rows.new_zeros(shape[0] * shape[1], *rows.shape[1:]).index_copy(0, self._rows, rows)
        return torch.unflatten(rows, 0, shape)

    def __getitem__(self, index: object) -> Opaque:
        """A DeepSeek-V3.2 that has not been converted hands a slice of the mask to its indexer."""
        return Opaque()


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


def _is_causal_window(mask_function: Any, window: int) -> bool:
    """Chunked masks come with a size too, so only the function's parts tell the two apart."""
    parts = inspect.getclosurevars(mask_function).nonlocals.get("mask_functions", ())
    expected = sliding_window_overlay(window), causal_mask_function
    return [getattr(part, "__code__", None) for part in parts] == [part.__code__ for part in expected]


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
    if local_size is None and mask_function is not causal_mask_function:
        return Unsupported("a mask other than the causal one with padding")
    if local_size is not None and not _is_causal_window(mask_function, local_size):
        return Unsupported("chunked attention, or a local mask other than a causal sliding window,")
    positions = q_offset + q_length
    if kv_offset + kv_length != positions:
        raise ValueError(
            f"latens: expected {positions - kv_offset} keys, got {kv_length}: pass a LatensCache in place "
            "of a static cache, and an attention_mask with a column for every token"
        )
    if attention_mask is None:
        attention_mask = torch.ones(batch_size, positions, dtype=torch.bool)
    if attention_mask.shape != (batch_size, positions):
        raise ValueError(
            f"latens: attention_mask must have shape {[batch_size, positions]}, "
            f"got {list(attention_mask.shape)}"
        )
    kept = attention_mask[:, kv_offset:].to("cpu", copy=True)  # a sliding cache has dropped the rest
    if local_size is not None and kv_length > local_size and _has_gaps(kept):
        # transformers counts such padding, and pages omit it.
        return Unsupported("a sliding window over padding between tokens")
    return Step(kept, q_length, local_size)
