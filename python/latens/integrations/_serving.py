"""What the serving engines' plugins share. It imports no engine."""

from importlib.metadata import version
from typing import Any

from torch import Tensor

import latens

_RELEASES = {"vllm": "0.35", "sglang": "1.0"}  # their backend interfaces change with every minor release
_LARGEST_DIM = 576
_DIM_MULTIPLE = 16


def release_fault(engine: str) -> str | None:
    """Why the installed release is not supported, if it is not."""
    installed, supported = version(engine), _RELEASES[engine]
    if installed.split(".")[:2] == supported.split("."):
        return None
    return f"Latens {latens.__version__} supports {engine} {supported}.x, but {installed} is installed"


def takes_dim(dim: int) -> bool:
    return dim <= _LARGEST_DIM and dim % _DIM_MULTIPLE == 0


class Step:
    """One batch's lengths and pages. The first layer of each kind plans, and the others reuse its plan.

    Planning thus happens inside a captured forward pass, so a replay follows the engine's own buffers.
    """

    def __init__(
        self, page_table: Tensor, kv_lens: Tensor, query_starts: Tensor | None, max_query_len: int
    ) -> None:
        self.batch = page_table, kv_lens, query_starts
        self._max_query_len = max(max_query_len, 1)
        self._plans: dict[object, tuple[object, latens.Plan]] = {}

    def attend(
        self,
        layer: object,
        q: Tensor | tuple[Tensor, Tensor],
        cache: latens.MLACache | latens.KVCache,
        window: int | None = None,
        **options: Any,
    ) -> tuple[Tensor, Tensor]:
        first = q[0] if isinstance(q, tuple) else q
        kind = window, first.shape, first.dtype, cache.format, cache.v_dim, getattr(cache, "kv_heads", None)
        planner, plan = self._plans.get(kind, (layer, None))
        # A layer that comes round again has begun another pass: a capture after its warm-up, or a draft.
        if plan is None or planner is layer:
            plan = latens.plan(q, cache, *self.batch, window=window, max_query_len=self._max_query_len)
            self._plans[kind] = layer, plan
        return plan(q, cache, **options)
