"""What the serving engines' plugins share. It imports no engine."""

import functools
import importlib
import logging
import operator
import os
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib.metadata import version
from typing import Any

from torch import Tensor

import latens
from latens._checks import is_recording

_TESTED = {"vllm": ("0.35", "0.36"), "sglang": ("1.0",)}  # oldest first
_LARGEST_DIM = 576
_DIM_MULTIPLE = 16


def _minor(release: str) -> list[int]:
    return [int(number) for number in release.split(".")[:2] if number.isdigit()]


def _releases(engine: str) -> str:
    return f"Latens {latens.__version__} was tested with {engine} {' and '.join(_TESTED[engine])}"


@functools.cache
def check_release(engine: str) -> None:
    """Says so, once, if the installed release is newer than those tested."""
    if _minor(installed := version(engine)) > _minor(_TESTED[engine][-1]):
        logging.getLogger(__name__).warning("%s, and %s is newer", _releases(engine), installed)


def _missing(interface: Mapping[str, Sequence[str]]) -> Iterator[str]:
    for path, names in interface.items():
        try:
            module = importlib.import_module(path)
        except ModuleNotFoundError as error:
            if not f"{path}.".startswith(f"{error.name}."):
                raise  # something that the engine itself needs
            yield path
            continue
        for name in names:
            try:
                operator.attrgetter(name)(module)
            except AttributeError:
                yield f"{path}.{name}"


def require_interface(engine: str, interface: Mapping[str, Sequence[str]]) -> None:
    """`interface` maps the engine's modules to the dotted names that a plugin needs of each."""
    if missing := list(_missing(interface)):
        raise ImportError(f"{engine} {version(engine)} lacks {', '.join(missing)}. {_releases(engine)}")


def wants_fp8_products(default: bool) -> bool:
    """On a fitted cache."""
    setting = os.environ.get("LATENS_FP8_PRODUCTS", "")
    if setting not in {"", "0", "1"}:
        raise ValueError(f"LATENS_FP8_PRODUCTS must be 0 or 1, got {setting!r}")
    return setting == "1" if setting else default


def takes_dim(dim: int) -> bool:
    return dim <= _LARGEST_DIM and dim % _DIM_MULTIPLE == 0


@dataclass
class _Kept:
    plan: latens.Plan
    shape: object  # of the steps that it was made for
    holder: object  # the pass whose lengths it holds


class Plans:
    """The latest plan for each kind of layer. A step of the same shape updates it, and allocates nothing."""

    def __init__(self, share_prefixes: bool = True) -> None:
        self.share_prefixes = share_prefixes
        self._rounds = {default: wants_fp8_products(default) for default in (False, True)}
        self.kept: dict[object, _Kept] = {}

    def rounds(self, cache: latens.MLACache | latens.KVCache) -> bool:
        """Whether calls ask for FP8 products. Without residuals, they cost an FP8 cache too much accuracy."""
        is_accurate = cache.format == "nvfp4" or cache.residuals is not None
        return cache.transform is not None and self._rounds[is_accurate]


class Step:
    """One batch's lengths and pages. The first layer of each kind plans, and the others reuse its plan.

    Planning thus happens inside a captured forward pass, so a replay follows the engine's own buffers.
    """

    def __init__(
        self,
        page_table: Tensor,
        kv_lens: Tensor,
        query_starts: Tensor | None,
        max_query_len: int,
        plans: Plans | None = None,
    ) -> None:
        self.batch = page_table, kv_lens, query_starts
        self._max_query_len = max(max_query_len, 1)
        self._plans = plans or Plans()
        self._passes: dict[object, tuple[object, _Kept, object]] = {}

    def attend(
        self,
        layer: object,
        q: Tensor | tuple[Tensor, Tensor],
        cache: latens.MLACache | latens.KVCache,
        window: int | None = None,
        shard: tuple[int, int, int] | None = None,
        **options: Any,
    ) -> tuple[Tensor, Tensor]:
        first = q[0] if isinstance(q, tuple) else q
        heads = getattr(cache, "kv_heads", None)
        layout = cache.format, cache.page_size, cache.v_dim, heads, cache.transform is None
        kind = window, shard, first.shape[1:], first.dtype, layout
        planner, kept, holder = self._passes.get(kind, (layer, None, None))
        # A layer that comes round again has begun another pass: a capture after its warm-up, or a draft.
        if kept is None or planner is layer or kept.holder is not holder:
            kept = self._plan(kind, q, first, cache, window=window, shard=shard)
            self._passes[kind] = layer, kept, kept.holder
        return kept.plan(q, cache, **options)

    def attend_selected(
        self, q: Tensor | tuple[Tensor, Tensor], cache: latens.MLACache | latens.KVCache, **options: Any
    ) -> tuple[Tensor, Tensor]:
        """A selection differs from layer to layer, so they have no plan to share."""
        return latens.attention(q, cache, *self.batch, fp8_products=self._plans.rounds(cache), **options)

    def _plan(
        self,
        kind: object,
        q: Tensor | tuple[Tensor, Tensor],
        first: Tensor,
        cache: latens.MLACache | latens.KVCache,
        **mask: Any,
    ) -> _Kept:
        shape = len(first), self.batch[0].shape, self.batch[2] is None, self._max_query_len
        # A graph's plan lies in the engine's pool for graphs, which all of them share. So it is not kept.
        kept_plans = {} if is_recording(first.device) else self._plans.kept
        if (kept := kept_plans.get(kind)) is not None and kept.shape == shape:
            kept.plan.update(*self.batch)
            kept.holder = object()
        else:
            plan = latens.plan(
                q,
                cache,
                *self.batch,
                max_query_len=self._max_query_len,
                share_prefixes=self._plans.share_prefixes,
                fp8_products=self._plans.rounds(cache),
                **mask,
            )
            kept = kept_plans[kind] = _Kept(plan, shape, object())
        return kept
