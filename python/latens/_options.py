"""Attention's options on their way to the extension, which reads them by these names and checks them.

They are dicts because every eager call makes them, and a class that takes keywords costs twice as much.
"""

from collections.abc import Sequence
from typing import Any, TypeAlias

from torch import Tensor

Options: TypeAlias = dict[str, Any]


def plan_options(
    *,
    causal: bool = True,
    window: int | None = None,
    shard: tuple[int, int, int] | None = None,
    splits: int | Sequence[int] | None = None,
    invariant: bool = False,
    fp8_products: bool = False,
    backend: str = "auto",
) -> Options:
    """What a plan fixes for all of its calls."""
    return {
        "causal": causal,
        "window": window,
        "shard": shard,
        "splits": splits,
        "invariant": invariant,
        "fp8_products": fp8_products,
        "backend": backend,
    }


def call_options(
    *,
    scale: float,
    out: Tensor,
    lse: Tensor | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    tree_mask: Tensor | None = None,
    q_scale: float | Tensor | None = None,
    blocks: Tensor | None = None,
    block_size: int = 1,
    tokens: Tensor | None = None,
    dialect: Options | None = None,
) -> Options:
    """What may differ from layer to layer. Only a drop-in has a `dialect`."""
    return {
        "scale": scale,
        "out": out,
        "lse": lse,
        "softcap": softcap,
        "sinks": sinks,
        "tree_mask": tree_mask,
        "q_scale": q_scale,
        "blocks": blocks,
        "block_size": block_size,
        "tokens": tokens,
        "dialect": dialect,
    }


def dialect_options(
    *,
    empty_lse: float,
    max_logits: Tensor | None = None,
    skips_unheld: bool = False,
    checks_only: bool = False,
    kept: list[object] | None = None,
) -> Options:
    """Where a drop-in's original differs from Latens: `Dialect` in src/ops/attention/schedule.h.

    `kept` is the list in which a call leaves its work list to the next.
    """
    return {
        "empty_lse": empty_lse,
        "max_logits": max_logits,
        "skips_unheld": skips_unheld,
        "checks_only": checks_only,
        "kept": kept,
    }
