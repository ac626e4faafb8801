"""Finds a checkpoint, and reads its tensors one at a time. It is 16-bit, or NVFP4 in either dialect."""

import os
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from latens._config import read_config, read_json
from latens._weights import QuantizedTensor

EMBEDDING = "model.embed_tokens"
HEAD = "lm_head"
INDEX = "model.safetensors.index.json"
# What a checkpoint has beside config.json and its weights.
TEXT_FILES = [
    "added_tokens.json",
    "chat_template.jinja",
    "generation_config.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer.json",
    "tokenizer.model",
    "tokenizer_config.json",
    "vocab.json",
]
_SINGLE = "model.safetensors"
_FLOATS = ("BF16", "F16", "F32")
# Scales for quantized activations and caches, and a table that the config implies.
_UNNEEDED = (".input_scale", ".input_global_scale", ".k_scale", ".v_scale", ".rotary_emb.inv_freq")


def locate(model: str | os.PathLike[str]) -> Path:
    """The folder of that name, or else the hub's model, which is downloaded."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        return folder
    if (
        folder.exists()
        or not isinstance(model, str)
        or model.count("/") > 1
        or model.startswith(tuple("./~"))
    ):
        raise ValueError(f"the model must be a folder or a hub id, and there is no folder {str(model)!r}")
    folder = _download(model, ["config.json", INDEX, *TEXT_FILES])
    read_config(folder / "config.json")  # before gigabytes of a model that cannot run
    return _download(model, sorted(set(_index_of(folder).values())))


def _download(model: str, files: list[str]) -> Path:
    import huggingface_hub
    from huggingface_hub.utils import httpx  # type: ignore[attr-defined, unused-ignore]

    try:
        return Path(huggingface_hub.snapshot_download(model, allow_patterns=files))
    except (OSError, ValueError, httpx.HTTPError) as error:
        raise OSError(f"{model!r} is not a folder, and cannot be had from the hub: {error}") from None


def _index_of(folder: Path) -> dict[str, str]:
    """Which file holds each tensor. Without an index, only one tensor can be named in advance."""
    if (folder / _SINGLE).exists() or not (folder / INDEX).exists():
        return {f"{EMBEDDING}.weight": _SINGLE}
    files = read_json(folder / INDEX).get("weight_map")
    if not isinstance(files, dict) or any(Path(str(file)).name != file for file in files.values()):
        raise ValueError(f"{folder / INDEX} must have a weight_map from tensors to files in its folder")
    return files


def require_finite(tensor: Tensor, what: str) -> None:
    if not all(end.isfinite() for end in tensor.aminmax()):
        raise ValueError(f"{what} holds NaN or infinity")


class Checkpoint:
    """Tensors are read and not mapped, so those that the caller has dropped take no memory."""

    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.config = read_config(folder / "config.json")
        self._places = {name: folder / file for name, file in _index_of(folder).items()}
        self._shards: dict[Path, Any] = {}
        for name, path in self._places.items():
            if path not in self._shards:
                try:
                    self._shards[path] = safe_open(path, "pt", backend="pread")
                except (SafetensorError, OSError) as error:
                    cause = f"is truncated or damaged ({error})" if path.exists() else "is missing"
                    raise ValueError(f"cannot read {name}: {path} {cause}") from None
        self._names = {name: path for path, shard in self._shards.items() for name in shard.keys()}  # noqa: SIM118
        self._places |= self._names
        self._unread = {name for name in self._names if not name.endswith(_UNNEEDED)}

    @property
    def format(self) -> str:
        """How its projections are stored. Float32 counts as "bf16", which has its range."""
        if any(name.endswith((".weight_global_scale", ".weight_scale_2")) for name in self._names):
            return "nvfp4"
        return self.plain_format

    @property
    def plain_format(self) -> str:
        name = "model.norm.weight"
        return "fp16" if name in self._names and self._slice(name).get_dtype() == "F16" else "bf16"

    def has(self, module: str) -> bool:
        return f"{module}.weight" in self._names or f"{module}.weight_packed" in self._names

    def tensor(self, name: str, *shape: int) -> Tensor:
        tensor = self._read(name, _FLOATS, shape)
        require_finite(tensor, self._describe(name))
        return tensor

    def matrix(self, module: str, rows: int, columns: int) -> Tensor | QuantizedTensor:
        packed = f"{module}.weight_packed" in self._names  # as compressed-tensors writes, and not ModelOpt
        if not packed and f"{module}.weight_scale_2" not in self._names:
            return self.tensor(f"{module}.weight", rows, columns)
        codes = self._read(f"{module}.weight{'_packed' * packed}", ("U8",), (rows, columns // 2))
        scales = self._read(f"{module}.weight_scale", ("F8_E4M3",), (rows, -(-columns // 16)))
        if (scales.view(torch.uint8) & 0x7F).max() == 0x7F:
            raise ValueError(f"{self._describe(f'{module}.weight_scale')} holds NaN")
        name = f"{module}.weight_global_scale" if packed else f"{module}.weight_scale_2"
        stored = self._read(name, _FLOATS, (1,), ()).float().view(1)
        global_scale = 1 / stored if packed else stored
        if not (0 <= global_scale < torch.inf and stored.isfinite()):
            raise ValueError(f"{self._describe(name)} must be positive and finite, got {stored.item()}")
        return QuantizedTensor(codes, scales, global_scale, "nvfp4")

    def finish(self) -> None:
        """A tensor that nothing used would have changed the results."""
        if self._unread:
            name = self._describe(min(self._unread))
            raise ValueError(f"{name} has no place in the model that config.json describes")

    def _describe(self, name: str) -> str:
        return f"{name} in {self._places[name]}"

    def _slice(self, name: str) -> Any:
        return self._shards[self._names[name]].get_slice(name)

    def _read(self, name: str, dtypes: tuple[str, ...], *shapes: tuple[int, ...]) -> Tensor:
        if name not in self._names:
            only = next(iter(self._shards)) if len(self._shards) == 1 else self.folder / INDEX
            raise ValueError(f"{name} is missing from {self._places.get(name, only)}")
        dtype, shape = self._slice(name).get_dtype(), self._slice(name).get_shape()
        if dtype not in dtypes:
            raise ValueError(f"{self._describe(name)} must be {' or '.join(dtypes)}, got {dtype}")
        if tuple(shape) not in shapes:
            raise ValueError(f"{self._describe(name)} must have shape {list(shapes[0])}, got {shape}")
        self._unread.discard(name)
        try:
            tensor: Tensor = self._shards[self._names[name]].get_tensor(name)
        except SafetensorError as error:
            raise ValueError(f"cannot read {self._describe(name)}: {error}") from None
        return tensor
