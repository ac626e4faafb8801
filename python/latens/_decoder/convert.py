"""`latens quantize`: writes an NVFP4 checkpoint for compressed-tensors, a few tensors at a time."""

import contextlib
import fcntl
import json
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor

from latens._decoder.checkpoint import EMBEDDING, HEAD, INDEX, Checkpoint
from latens._decoder.files import copy_text_files, read_json
from latens._decoder.network import Group, gains_of, groups_of, quantize_group

_SHARD_BYTES = 500_000_000
_SCHEME = {
    "quant_method": "compressed-tensors",
    "format": "nvfp4-pack-quantized",
    "quantization_status": "compressed",
    "ignore": [HEAD],
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "format": "nvfp4-pack-quantized",
            "input_activations": None,
            "weights": {
                "type": "float",
                "num_bits": 4,
                "strategy": "tensor_group",
                "group_size": 16,
                "symmetric": True,
                "dynamic": False,
                "scale_dtype": "torch.float8_e4m3fn",
            },
        }
    },
}

Named = Iterator[tuple[str, Tensor]]


@contextlib.contextmanager
def _opened(folder: Path) -> Iterator[int]:
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        yield descriptor
    finally:
        os.close(descriptor)


def remove_leftovers(folder: Path) -> None:
    """Removes the drafts of runs that were killed. A live run holds a lock on its own."""
    folder = folder.resolve()
    for hidden in [*folder.glob(".*.partial"), *folder.parent.glob(".*.partial")]:
        if hidden.name.startswith(f".{folder.name}."):
            with contextlib.suppress(OSError), _opened(hidden) as descriptor:
                if os.listdir(hidden) == ["draft"]:
                    fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
                    shutil.rmtree(hidden)


def require_vacant(folder: Path, *allowed: Path) -> None:
    held = set(folder.iterdir()) - set(allowed) if folder.is_dir() else {folder} if folder.exists() else set()
    if held:
        raise ValueError(f"OUT_DIR must be new or empty, as nothing is overwritten; found {str(min(held))!r}")


def write_nvfp4(checkpoint: Checkpoint, folder: Path, advance: Callable[[int], object]) -> int:
    """Calls `advance` after each layer, and returns the bytes of the weights."""
    if checkpoint.quantized:
        raise ValueError(f"the model must be 16-bit, and {checkpoint.folder} is quantized already")
    folder = folder.resolve()
    # A folder that exists is filled and not replaced: it may be a mount, or the user's working directory.
    place = folder if folder.exists() else folder.parent
    place.mkdir(parents=True, exist_ok=True)
    with (
        tempfile.TemporaryDirectory(prefix=f".{folder.name}.", suffix=".partial", dir=place) as hidden,
        _opened(Path(hidden)) as descriptor,
    ):
        with contextlib.suppress(OSError):  # where there are no locks, no run removes another's draft
            fcntl.flock(descriptor, fcntl.LOCK_SH)
        draft = Path(hidden, "draft")
        draft.mkdir()  # which, unlike `hidden`, has the permissions that the user's umask allows
        size = _write_shards(_tensors(checkpoint, advance), draft)
        checkpoint.finish()
        copy_text_files(checkpoint.folder, draft)
        config = read_json(checkpoint.folder / "config.json") | {"quantization_config": _SCHEME}
        (draft / "config.json").write_text(json.dumps(config, indent=2) + "\n")
        require_vacant(folder, Path(hidden))
        folder.mkdir(exist_ok=True)
        # Without config.json, which comes last, nothing takes the folder for a model.
        for file in sorted(draft.iterdir(), key=lambda file: file.name == "config.json"):
            file.rename(folder / file.name)
    return size


def _tensors(checkpoint: Checkpoint, advance: Callable[[int], object]) -> Named:
    config = checkpoint.config

    def copy(name: str, *shape: int) -> tuple[str, Tensor]:
        return name, checkpoint.tensor(name, *shape)

    yield copy(f"{EMBEDDING}.weight", config.vocabulary, config.width)
    if checkpoint.has(HEAD) or not config.tied:
        yield copy(f"{HEAD}.weight", config.vocabulary, config.width)
    yield copy("model.norm.weight", config.width)
    for layer in range(len(config.windows)):
        yield from (copy(*gain) for gain in gains_of(config, layer).values())
        for side in "kv":
            if (scale := checkpoint.cache_scale(layer, side)) is not None:
                yield f"model.layers.{layer}.self_attn.{side}_scale", scale
        for role, group in groups_of(config, layer).items():
            yield from _quantized(checkpoint, group)
            if role in config.biased:
                yield from (copy(f"{module}.bias", rows) for module, rows in group.rows.items())
        advance(1)


def _quantized(checkpoint: Checkpoint, group: Group) -> Named:
    """Engines fuse a group and keep one global scale, so its modules share one."""
    values = torch.cat(
        [checkpoint.tensor(f"{name}.weight", n, group.columns) for name, n in group.rows.items()]
    )
    fused = quantize_group(group, values, "nvfp4")
    assert fused.global_scale is not None
    sizes = list(group.rows.values())
    parts = torch.split(fused.codes, sizes), torch.split(fused.scales, sizes)
    for module, codes, scales in zip(group.rows, *parts, strict=True):
        yield f"{module}.weight_packed", codes.clone()
        yield f"{module}.weight_scale", scales.clone()
        yield f"{module}.weight_global_scale", 1 / fused.global_scale


def _write_shards(tensors: Named, folder: Path) -> int:
    shards: list[list[str]] = []
    held: dict[str, Tensor] = {}
    total = 0

    def flush() -> None:
        try:
            save_file(held, folder / str(len(shards)), {"format": "pt"})
        except SafetensorError as error:
            raise OSError(f"cannot write the weights: {error}") from None
        shards.append(list(held))
        held.clear()

    for name, tensor in tensors:
        held[name] = tensor
        total += tensor.nbytes
        del tensor  # or an embedding of a gigabyte would stay while the head is read
        if sum(tensor.nbytes for tensor in held.values()) >= _SHARD_BYTES:
            flush()
    if held:
        flush()
    files: dict[str, str] = {}
    for number, names in enumerate(shards):
        file = f"model-{number + 1:05}-of-{len(shards):05}.safetensors" if shards[1:] else "model.safetensors"
        # The library makes its files private.
        (folder / str(number)).rename(folder / file).chmod(folder.stat().st_mode & 0o666)
        files |= dict.fromkeys(names, file)
    if shards[1:]:
        index = {"metadata": {"total_size": total}, "weight_map": files}
        (folder / INDEX).write_text(json.dumps(index, indent=2) + "\n")
    return total
