"""One layer's statistics, and the transform and scale that follow from them."""

import math
from typing import Any, NamedTuple

import torch
from torch import Tensor

from latens._cache import KeyTransform
from latens._checks import require_sizes, require_tensor

# These leave room both ways in E4M3, which NVFP4's block scales are too.
_KEY_RMS = 4
_LARGEST_VALUE = 28
_DIM_MULTIPLE = 16
_LARGEST_ROTATION = 128


def can_transform(format: str | None, *dims: int) -> bool:
    return format in ("fp8", "nvfp4") and not any(dim % _DIM_MULTIPLE for dim in dims)


def _rotated(rows: Tensor) -> Tensor:
    """As a cache rotates its keys."""
    block = math.gcd(rows.shape[1], _LARGEST_ROTATION)
    for distance in (2**level for level in range(block.bit_length() - 1)):
        low, high = torch.unflatten(rows, 1, (rows.shape[1] // (2 * distance), 2, distance)).unbind(2)
        rows = torch.stack([low + high, low - high], 2).flatten(1)
    return rows / math.sqrt(block)


class LayerStatistics(NamedTuple):
    """Float32, on the CPU. All but the last are [kv_heads, key dim]. An MLA key is a whole record."""

    key_mean: Tensor
    query_mean: Tensor  # of queries times the softmax's scale
    key_variance: Tensor
    query_power: Tensor  # their mean square
    value_max: Tensor  # [kv_heads]

    def variance(self, centred: bool = True) -> Tensor:
        """A channel that never varied is taken to be like the others, or a change in it would swamp them."""
        mean, variance = self.key_mean.double(), self.key_variance.double()
        varies = variance > (mean / 4096).square()
        typical = variance.where(varies, torch.nan).nanmedian(1, keepdim=True).values.nan_to_num(1)
        return variance.where(varies, typical) + (0 if centred else mean.square())

    def transform(self, latent_dim: int, centred: bool, device: torch.device) -> KeyTransform:
        """Rotation gives all channels the same rounding noise. The scales make its cost to the output least.

        That is when a scaled channel's variance is the root of its share in the variance of the scores.
        Latent channels are values too, and have an equal share each in those.
        """
        variance = self.variance(centred)
        shares = self.query_power * variance
        shares = shares + shares.mean(1, keepdim=True) / 1024 + 1e-20
        shares[:, :latent_dim] += 1 / max(latent_dim, 1)
        parts = shares.sqrt().tensor_split([latent_dim], 1)  # each is rotated on its own
        targets = torch.cat([part / part.mean(1, keepdim=True) for part in parts], 1) * _KEY_RMS**2
        scales = (variance / targets).sqrt().clamp(2.0**-100, 2.0**100)
        # The mean query, in units of what an error costs in the average channel.
        queries = (self.query_mean * scales).tensor_split([latent_dim], 1)
        costs = (shares / targets).tensor_split([latent_dim], 1)
        rotated = [
            _rotated(q / cost.mean(1, keepdim=True).sqrt()) for q, cost in zip(queries, costs, strict=True)
        ]
        mean = self.key_mean.to(device).contiguous() if centred else None
        return KeyTransform(
            scales.to(device, torch.float32), mean, torch.cat(rotated, 1).to(device, torch.float32)
        )

    def cache_options(self, latent_dim: int, softcap: bool, device: torch.device) -> dict[str, Any]:
        """For a cache's constructor or `wrap`. The tuned kernels have no softcap for centred keys."""
        with torch.inference_mode(False):
            options: dict[str, Any] = {"transform": self.transform(latent_dim, not softcap, device)}
            if not latent_dim:
                scale = (self.value_max / _LARGEST_VALUE).where(self.value_max > 0, 1)
                options["v_scale"] = scale.clamp(2.0**-50, 2.0**50).to(device)
        return options


class Recorder:
    """Sums over the tokens that a layer is shown."""

    def __init__(self) -> None:
        self._parts: list[tuple[int, LayerStatistics]] = []

    def add(self, q: Tensor, k: Tensor, v: Tensor, scale: float, *, begins: bool = True) -> None:
        """Each is [T, heads, dim]. Where they `begin` a sequence, its first key is a sink and is left out."""
        largest = v.abs().amax((0, 2)).float()
        keys = k[1:] if begins and len(k) > 1 else k
        variance, mean = torch.var_mean(keys.float(), 0, correction=0)
        queries = torch.unflatten(q.float(), 1, (k.shape[1], -1)) * scale
        fields = mean, queries.mean((0, 2)), variance, queries.square().mean((0, 2)), largest
        self._parts.append((len(keys), LayerStatistics(*(field.cpu() for field in fields))))

    def statistics(self) -> LayerStatistics:
        counts, parts = zip(*self._parts, strict=True)
        return pooled(parts, counts)


def pooled(parts: "tuple[LayerStatistics, ...]", counts: tuple[int, ...]) -> LayerStatistics:
    means, queries, variances, powers, maxes = (
        torch.stack(field).double() for field in zip(*parts, strict=True)
    )
    weights = means.new_tensor(counts)[:, None, None] / sum(counts)
    mean = (weights * means).sum(0)
    variance = (weights * (variances + (means - mean).square())).sum(0)
    fields = mean, (weights * queries).sum(0), variance, (weights * powers).sum(0), maxes.amax(0)
    return LayerStatistics(*(field.float() for field in fields))


def fit_transform(
    q: Tensor, k: Tensor, *, scale: float, latent_dim: int = 0, centre: bool = True
) -> KeyTransform:
    """The transform that suits samples of a layer's queries [T, H, D] and keys [S, kv_heads, D].

    For MLA, `q` is absorbed, and `k` has one head: the latent of `latent_dim`, and then the RoPE key.
    """
    for name, x in ("q", q), ("k", k):
        require_tensor("fit_transform", name, x)
        if x.ndim != 3 or not x.numel() or not x.is_floating_point():
            raise ValueError(
                f"fit_transform: {name} must be floats of 3 axes, none empty, got {list(x.shape)}"
            )
    if q.shape[2] != k.shape[2] or q.shape[1] % k.shape[1]:
        shapes = f"{list(q.shape)} and {list(k.shape)}"
        raise ValueError(
            f"fit_transform: q must have k's last axis and a multiple of its heads, got {shapes}"
        )
    require_sizes("fit_transform", 0, latent_dim=latent_dim)
    if latent_dim > k.shape[2]:
        raise ValueError(f"fit_transform: latent_dim must be at most k's {k.shape[2]}, got {latent_dim}")
    recorder = Recorder()
    recorder.add(q.detach(), k.detach(), k.detach(), scale, begins=False)
    if not all(field.isfinite().all() for field in recorder.statistics()):
        raise ValueError("fit_transform: q, k and scale must be finite, got NaN or infinity")
    return recorder.statistics().transform(latent_dim, centre, k.device)
