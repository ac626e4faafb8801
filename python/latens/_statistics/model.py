"""A model's statistics: measured, or kept in a file."""

import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TypeAlias

import safetensors
import safetensors.torch
import torch

from latens._files import write_whole
from latens._statistics.layer import LayerStatistics, Recorder, can_transform

Statistics: TypeAlias = dict[str, LayerStatistics]  # by layer
Setting: TypeAlias = "str | os.PathLike[str] | None"  # a file, or "none"
# Runs the model on so many tokens, spread over so many positions.
Measure: TypeAlias = Callable[[int, int], Statistics]

NONE = "none"
_TOKENS = 512
_PROBE_TOKENS = 64
_FORMAT = {"latens_cache_statistics": "1"}
_MISMATCH = 8  # how many times a saved variance may differ from the model's own


def check_setting(operation: str, setting: object, format: str | None) -> None:
    """Refuses now what would otherwise fail after the model has loaded."""
    if setting is None or setting == NONE:
        return
    if not isinstance(setting, (str, os.PathLike)):
        raise TypeError(f'{operation}: statistics must be a path or "none", got {type(setting).__name__}')
    if not can_transform(format):
        raise ValueError(
            f"{operation}: a file of statistics needs an fp8 or nvfp4 cache, got {format or 'none'}"
        )
    if (path := Path(setting)).is_dir() or not path.parent.is_dir():
        raise ValueError(f"{operation}: statistics must name a file in an existing folder, got {str(path)!r}")


def recorded(recorders: Mapping[str, Recorder]) -> Statistics:
    return {layer: recorder.statistics() for layer, recorder in recorders.items()}


def obtain(setting: Setting, measure: Measure, context: int) -> Statistics:
    """A file that exists is read and checked against the model. One that does not is written."""
    if setting == NONE:
        return {}
    path = None if setting is None else Path(setting)
    if path is not None and path.exists():
        saved, tokens = _read(path), min(_PROBE_TOKENS, context)
        _require_fit(path, saved, _finite("the model's", measure(tokens, tokens)))
        return saved
    statistics = _finite("the model's", measure(min(_TOKENS, context), context))
    if path is not None:
        write_whole(path, serialized(statistics))
    return statistics


def serialized(statistics: Statistics) -> bytes:
    tensors = {
        f"{layer}.{field}": tensor.contiguous()
        for layer, own in statistics.items()
        for field, tensor in own._asdict().items()
    }
    return safetensors.torch.save(tensors, _FORMAT)


def _finite(whose: str, statistics: Statistics) -> Statistics:
    for layer, own in statistics.items():
        if not all(field.isfinite().all() for field in own) or any((field < 0).any() for field in own[2:]):
            raise ValueError(f"{whose} cache statistics must be finite sizes, but are not in layer {layer}")
    return statistics


def _read(path: Path) -> Statistics:
    try:
        with safetensors.safe_open(path, "pt") as file:
            if file.metadata() != _FORMAT:
                raise ValueError(f"{path} does not hold cache statistics of this release of Latens")
            layers = dict.fromkeys(name.rpartition(".")[0] for name in file.keys())  # noqa: SIM118
            statistics = {
                layer: LayerStatistics(
                    *(
                        file.get_tensor(f"{layer}.{field}").float().clone()
                        for field in LayerStatistics._fields
                    )
                )
                for layer in layers
            }
    except safetensors.SafetensorError as error:
        raise ValueError(f"{path} does not hold cache statistics: {error}") from None
    return _finite(f"{path}'s", statistics)


def _require_fit(path: Path, saved: Statistics, own: Statistics) -> None:
    """By the activations and not by a name or a hash, which differ between engines and weight formats."""

    def refuse(reason: str) -> None:
        raise ValueError(f"{path} holds another model's cache statistics: {reason}")

    if odd := saved.keys() ^ own.keys():
        refuse(f"only one of the two has a layer {min(odd)}")
    for layer, ours in own.items():
        theirs = saved[layer]
        if [field.shape for field in theirs] != [field.shape for field in ours]:
            shapes = f"{list(theirs.key_mean.shape)}, not {list(ours.key_mean.shape)}"
            refuse(f"its layer {layer} has keys of {shapes}")
        floor = theirs.query_power.mean(1, keepdim=True) / 2**20 + 1e-30
        ratios = {
            "keys": (ours.variance() + (ours.key_mean - theirs.key_mean).square()) / theirs.variance(),
            "queries": (ours.query_power + floor) / (theirs.query_power + floor),
            "values": ((ours.value_max + 1e-30) / (theirs.value_max + 1e-30))[:, None],
        }
        for name, ratio in ratios.items():
            if torch.log(ratio.mean(1)).abs().exp().max() > _MISMATCH:
                refuse(f"the {name} of layer {layer} are unlike this model's")
