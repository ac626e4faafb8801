"""The small operations of a serving loop. docs/serving.md is the manual."""

from numbers import Integral, Real

import torch
from torch import Tensor

from latens import _ops
from latens._cache import KVCache, MLACache
from latens._checks import require_tensor


def rms_norm(
    x: Tensor, gain: Tensor, *, eps: float = 1e-6, residual: Tensor | None = None, out: Tensor | None = None
) -> Tensor:
    """`x` [T, D] over its root mean square, times `gain` [D].

    With a `residual`, `x` is first added to that in place, and the sum is what is normalized.
    """
    require_tensor("rms_norm", "x", x)
    if out is None:
        out = x.new_empty(x.shape)
    _ops.rms_norm(x, gain, eps, residual, out)
    return out


def rope_append(
    q: Tensor,
    a: Tensor,
    b: Tensor | None,
    cache: MLACache | KVCache,
    slots: Tensor,
    positions: Tensor,
    frequencies: Tensor,
    *,
    amplitude: float = 1.0,
    interleaved: bool = False,
    q_gain: Tensor | None = None,
    k_gain: Tensor | None = None,
    eps: float = 1e-6,
    method: str = "search",
) -> None:
    """Rotates `q` and the keys in place, and then does as `cache.append(a, b, slots)`.

    For an `MLACache`, `q` is the queries' RoPE part and the keys are `b`.
    """
    rope = {
        "positions": positions,
        "frequencies": frequencies,
        "amplitude": amplitude,
        "interleaved": interleaved,
    }
    _ops.rope_append(cache, q, a, b, slots, method, rope | {"q_gain": q_gain, "k_gain": k_gain, "eps": eps})


def sample(
    logits: Tensor,
    seeds: Tensor,
    positions: Tensor,
    *,
    temperature: float | Tensor = 1.0,
    top_k: int | Tensor = 0,
    top_p: float | Tensor = 1.0,
) -> Tensor:
    """Draws a token from each row of `logits` [B, vocabulary]. Returns int32 [B], with -1 for a broken row.

    A row's noise depends on its seed and position alone. Each setting is one value, or one for each row.
    """
    require_tensor("sample", "logits", logits)
    rows = logits.shape[:1]

    def for_each(name: str, value: float | Tensor, dtype: torch.dtype, least: float, most: float) -> Tensor:
        if isinstance(value, Tensor):
            return value
        kind, noun = (Real, "a float") if dtype.is_floating_point else (Integral, "an int")
        if not isinstance(value, kind) or isinstance(value, bool):
            raise TypeError(f"sample: {name} must be {noun} or a tensor, got {type(value).__name__}")
        if not least <= value <= most:
            raise ValueError(f"sample: {name} must be from {least:g} to {most:g}, got {value}")
        return logits.new_full(rows, value, dtype=dtype)

    settings = (
        for_each("temperature", temperature, torch.float32, 0, 1e30),
        for_each("top_k", top_k, torch.int32, 0, 2**30),
        for_each("top_p", top_p, torch.float32, 1e-30, 1),
    )
    out = logits.new_empty(rows, dtype=torch.int32)
    _ops.sample(logits.float() if logits.is_floating_point() else logits, seeds, positions, *settings, out)
    return out
