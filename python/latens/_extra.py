"""Several caches in one softmax. Each leaves a partial result in float32, and one merge joins them."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import torch
from torch import Tensor

from latens import _ops
from latens._cache import Cache
from latens._options import Options, call_options

MOST_EXTRA = 8
_Result = TypeVar("_Result")


class Extra(NamedTuple):
    """One more cache for the same queries. Its fields mean what `attention`'s arguments of these names do."""

    cache: Cache
    page_table: Tensor
    kv_lens: Tensor
    causal: bool = True
    window: int | None = None
    tokens: Tensor | None = None
    fp8_products: bool = False


def require_entries(operation: str, name: str, entries: object, count: int | None = None) -> None:
    if not isinstance(entries, (list, tuple)) or isinstance(entries, Extra):
        raise TypeError(f"{operation}: {name} must be a list, got {type(entries).__name__}")
    if count is not None and len(entries) != count:
        raise ValueError(f"{operation}: {name} must have {count} entries, as in the plan, got {len(entries)}")


def require_same_batch(operation: str, index: int, own: object, kv_lens: object) -> None:
    if isinstance(own, Tensor) and isinstance(kv_lens, Tensor) and own.shape != kv_lens.shape:
        shapes = f"{list(kv_lens.shape)}, got {list(own.shape)}"
        raise ValueError(f"{operation}: extra[{index}] must have kv_lens of the call's shape, {shapes}")


def require_extra(operation: str, extra: Sequence[Extra], v_dim: int, kv_lens: object) -> None:
    require_entries(operation, "extra", extra)
    if len(extra) > MOST_EXTRA:
        raise ValueError(f"{operation}: extra must have at most {MOST_EXTRA} entries, got {len(extra)}")
    for index, entry in enumerate(extra):
        if not isinstance(entry, Extra):
            raise TypeError(f"{operation}: extra[{index}] must be an Extra, got {type(entry).__name__}")
        if (own := getattr(entry.cache, "v_dim", v_dim)) != v_dim:
            raise ValueError(f"{operation}: extra[{index}] must have the cache's v_dim, {v_dim}, got {own}")
        require_same_batch(operation, index, entry.kv_lens, kv_lens)


def blaming(index: int, function: Callable[..., _Result], *arguments: Any) -> _Result:
    """Says which of the extra caches an error is about."""
    try:
        return function(*arguments)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{error}, in extra[{index}]") from None


class Partials:
    """Room for each cache's result. The first is that of the call's own cache."""

    def __init__(self, q: Tensor, v_dim: int, extra: int) -> None:
        # Separate tensors, as a compiled graph copies all of one whose part is written.
        self.outs = [q.new_empty(*q.shape[:2], v_dim, dtype=torch.float32) for _ in range(1 + extra)]
        self.lses = [q.new_empty(q.shape[:2], dtype=torch.float32) for _ in range(1 + extra)]

    def first_call(self, call: Options) -> Options:
        tokens = len(call["out"])
        return call | {"out": self.outs[0][:tokens], "lse": self.lses[0][:tokens]}

    def extra_call(self, call: Options, index: int, selected: Tensor | None) -> Options:
        """Only the first cache has the sinks, which count once, and the tree mask."""
        tokens = len(call["out"])
        return call_options(
            scale=call["scale"],
            softcap=call["softcap"],
            q_scale=call["q_scale"],
            tokens=selected,
            out=self.outs[1 + index][:tokens],
            lse=self.lses[1 + index][:tokens],
        )

    def merge(self, out: Tensor, lse: Tensor) -> None:
        outs, lses = (tuple(part[: len(out)] for part in parts) for parts in (self.outs, self.lses))
        _ops.merge(outs, lses, out, lse)
