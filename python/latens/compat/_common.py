"""What the drop-ins share. They are on the path of every eager call, so each step here is cheap."""

from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from latens._checks import is_recording, require_tensor
from latens._formats import FORMAT_OF

_E4M3, _FLOAT32 = torch.float8_e4m3fn, torch.float32
_MOST_CONSTANTS = 1024
_constants: dict[tuple[object, ...], Tensor] = {}


def refuse(operation: str, **arguments: object) -> None:
    """These are supported only where they ask for nothing."""
    for name, value in arguments.items():
        if value is not None and (isinstance(value, Tensor) or value):
            shown = "a tensor" if isinstance(value, Tensor) else repr(value)
            raise ValueError(f"{operation}: {name} is not supported, got {shown}")


def check(operation: str, name: str, tensor: Tensor, *ranks: int) -> None:
    if not isinstance(tensor, Tensor):
        require_tensor(operation, name, tensor)
    if tensor.ndim not in ranks:
        axes = " or ".join(map(str, ranks))
        raise ValueError(f"{operation}: {name} must have {axes} axes, got shape {list(tensor.shape)}")
    if tensor.requires_grad and torch.is_grad_enabled():
        raise ValueError(f"{operation}: {name} needs a gradient, but Latens has no backward pass")


def format_of(operation: str, name: str, tensor: Tensor) -> str:
    if (format := FORMAT_OF.get(tensor.dtype)) is None:
        raise TypeError(f"{operation}: {name} must be {' or '.join(map(str, FORMAT_OF))}, got {tensor.dtype}")
    return format


def progression(
    first: int, step: int, count: int, device: torch.device, new_axis: int | None = None
) -> Tensor:
    """Int32, and not to be changed. A short one is kept, so later calls and graphs need no kernel."""
    key = first, step, count, device, new_axis
    if not is_compiling() and (kept := _constants.get(key)) is not None:
        return kept
    keep = not is_recording(device) and len(_constants) < _MOST_CONSTANTS and count <= 2**16
    # One that is kept comes by a blocking copy, after which any stream may read it.
    values = torch.arange(count, dtype=torch.int32, device="cpu" if keep else device) * step + first
    values = values if new_axis is None else values.unsqueeze(new_axis)
    return _constants.setdefault(key, values.to(device)) if keep else values


def results(q: Tensor, v_dim: int, out: Tensor | None, with_lse: bool = True) -> tuple[Tensor, Any]:
    """For `q` [T, H, D], `lse` is [T, H]. For [B, S, H, D] it is [B, H, S], with the heads side by side."""
    # torch takes separate sizes a microsecond sooner than a tuple of them.
    *rows, _ = q.shape
    if out is None and q.dtype is _E4M3:
        out = q.new_empty(*rows, v_dim, dtype=torch.bfloat16)
    elif out is None:
        out = q.new_empty(*rows, v_dim)
    if not with_lse:
        return out, None
    if len(rows) == 2:
        return out, q.new_empty(*rows, dtype=_FLOAT32)
    batch, queries, heads = rows
    if queries == 1:
        return out, q.new_empty(batch, heads, 1, dtype=_FLOAT32)
    return out, q.new_empty_strided((batch, heads, queries), (queries * heads, 1, heads), dtype=_FLOAT32)


def joinable(x: Tensor) -> Tensor:
    """The extension joins a batch's axis with its tokens', where that takes no copy."""
    return x if x.is_contiguous() else x.flatten(0, 1)


class Records:
    """An `MLACache` that is checked only when it is used. Its data may have an axis for the one head."""

    __slots__ = "data", "format", "latent_dim", "rope_dim", "scale"
    _kind = "MLACache"
    transform = residuals = None

    def __init__(
        self, data: Tensor, format: str, latent_dim: int, rope_dim: int, scale: float | Tensor
    ) -> None:
        self.data, self.format, self.scale = data, format, scale
        self.latent_dim, self.rope_dim = latent_dim, rope_dim


class Heads:
    """The same for a `KVCache` without block scales."""

    __slots__ = "format", "k", "k_scale", "v", "v_scale"
    _kind = "KVCache"
    interleaved_v_scales = False
    k_block_scales = v_block_scales = transform = residuals = None

    def __init__(
        self, k: Tensor, v: Tensor, format: str, k_scale: float | Tensor, v_scale: float | Tensor
    ) -> None:
        self.k, self.v, self.format, self.k_scale, self.v_scale = k, v, format, k_scale, v_scale


class Entries:
    """The same for an `EntryCache`."""

    __slots__ = "data", "scales_after"
    _kind = "EntryCache"
    transform = None

    def __init__(self, data: Tensor, scales_after: str) -> None:
        self.data, self.scales_after = data, scales_after


def kept_by(metadata: object) -> list[object] | None:
    """Where the calls that share an original's metadata keep their work list.

    Each still reads its own page table, and the device plans again if it finds other lengths.
    """
    if is_compiling():
        return None
    kept: list[object] = vars(metadata).setdefault("_latens_kept", [])
    return kept
