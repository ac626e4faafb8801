"""Finds a checkpoint, and reads its tensors one at a time. It is 16-bit, FP8 or NVFP4."""

import difflib
import os
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from torch import Tensor

from latens._decoder.config import MODELOPT_FILE, read_config
from latens._decoder.files import TEXT_FILES, read_json
from latens._weights import QuantizedTensor

EMBEDDING = "model.embed_tokens"
HEAD = "lm_head"
INDEX = "model.safetensors.index.json"
_SINGLE = "model.safetensors"
_FLOATS = ("BF16", "F16", "F32")
# Where ModelOpt, compressed-tensors and their older releases keep the scale of a layer's keys or values.
_CACHE_SCALES = ("{0}_proj.{0}_scale", "{0}_scale", "{0}_proj.output_scale", "kv_scale")
# What only quantized activations and caches would need, and a table that the config implies.
_UNNEEDED = (
    *(f".{of}_{part}" for of in ("input", "output", "q", "k", "v") for part in ("scale", "zero_point")),
    *(f".{of}_scale" for of in ("input_global", "kv", "prob")),
    ".k_bias",
    ".v_bias",
    ".rotary_emb.inv_freq",
)


def locate(model: str | os.PathLike[str]) -> Path:
    """The folder of that name, or else the hub's model, which is downloaded."""
    folder = locate_text(model)
    if hub_id(model):
        read_config(folder)  # before gigabytes of a model that cannot run
    return with_weights(model, folder)


def hub_id(model: str | os.PathLike[str]) -> str | None:
    """None for a folder."""
    folder = Path(model).expanduser()
    if folder.is_dir():
        return None
    if (
        folder.exists()
        or not isinstance(model, str)
        or model.count("/") > 1
        or model.startswith(tuple("./~"))
    ):
        raise ValueError(_no_folder(model))
    return model


def locate_text(model: str | os.PathLike[str]) -> Path:
    """A folder with all of the checkpoint but, if it is the hub's, its weights."""
    name = hub_id(model)
    return (
        _download(name, ["config.json", MODELOPT_FILE, INDEX, *TEXT_FILES])
        if name
        else Path(model).expanduser()
    )


def with_weights(model: str | os.PathLike[str], folder: Path) -> Path:
    name = hub_id(model)
    return _download(name, sorted(set(_index_of(folder).values()))) if name else folder


def with_any_weights(model: str | os.PathLike[str], folder: Path) -> Path:
    """For transformers, which also reads PyTorch's own files."""
    folder, name = with_weights(model, folder), hub_id(model)
    return (
        _download(name, ["pytorch_model*.bin*"]) if name and not any(folder.glob("*.safetensors")) else folder
    )


def _no_folder(model: str | os.PathLike[str], also: str = "") -> str:
    folder = Path(model).expanduser()
    neighbours = [path.parent.name for path in folder.parent.glob("*/config.json")]
    close = difflib.get_close_matches(folder.name, neighbours, 1)
    hint = f"; did you mean {str(folder.parent / close[0])!r}?" if close else ""
    return f"there is no folder {str(model)!r}{also}{hint}"


def _download(model: str, files: list[str]) -> Path:
    import huggingface_hub
    from huggingface_hub import errors
    from huggingface_hub.utils import httpx  # type: ignore[attr-defined, unused-ignore]

    try:
        return Path(huggingface_hub.snapshot_download(model, allow_patterns=files))
    except errors.GatedRepoError:
        raise OSError(f"{model!r} is gated: accept its terms on the hub, and run `hf auth login`") from None
    except (errors.RepositoryNotFoundError, errors.HFValidationError):
        raise OSError(_no_folder(model, ", nor a model of that name that the hub shows you")) from None
    except errors.LocalEntryNotFoundError:
        raise OSError(_no_folder(model, ", and the hub does not give it or cannot be reached")) from None
    except (OSError, ValueError, httpx.HTTPError) as error:
        cause = str(error).strip().partition("\n")[0]
        raise OSError(_no_folder(model, f", and its download failed: {cause}")) from None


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
        self.config = read_config(folder)
        self._places = {name: folder / file for name, file in _index_of(folder).items()}
        self._shards: dict[Path, Any] = {}
        for name, path in self._places.items():
            if path not in self._shards:
                try:
                    self._shards[path] = safe_open(path, "pt", backend="pread")
                except (SafetensorError, OSError) as error:
                    cause = f"is truncated or damaged ({error})" if path.exists() else "is missing"
                    raise ValueError(f"cannot read {name}: {path} {cause}") from None
        self._names: dict[str, Path] = {}
        for path, shard in self._shards.items():
            for name in shard.keys():  # noqa: SIM118
                if name not in self._names or self._places.get(name) == path:  # the index settles a double
                    self._names[name] = path
        self._places |= self._names
        self._unread = {name for name in self._names if not name.endswith(_UNNEEDED)}
        if self.config.tied and not self.has(EMBEDDING) and self.has(HEAD):
            self._embedding = f"{HEAD}.weight"  # of a tied pair, either may be the one that was saved
        else:
            self._embedding = f"{EMBEDDING}.weight"

    @property
    def quantized(self) -> bool:
        return any(name.endswith((".weight_scale", ".weight_scale_inv")) for name in self._names)

    @property
    def format(self) -> str:
        """What holds its projections as they are. Float32 counts as "bf16", which has its range.

        No kernel takes FP8 whose scales change along a row, so that is held in 16 bits.
        """
        if any(name.endswith((".weight_global_scale", ".weight_scale_2")) for name in self._names):
            return "nvfp4"
        quantization = self.config.quantization
        by_rows = self.quantized and (quantization.format or not quantization.blocks)
        return "fp8" if by_rows else self.plain_format

    @property
    def plain_format(self) -> str:
        name = "model.norm.weight"
        return "fp16" if name in self._names and self._slice(name).get_dtype() == "F16" else "bf16"

    def has(self, module: str) -> bool:
        return f"{module}.weight" in self._names or f"{module}.weight_packed" in self._names

    def tensor(self, name: str, *shape: int) -> Tensor:
        name = self._embedding if name == f"{EMBEDDING}.weight" else name
        tensor = self._read(name, _FLOATS, shape)
        require_finite(tensor, self._describe(name))
        return tensor

    def matrix(self, module: str, rows: int, columns: int) -> Tensor | QuantizedTensor:
        if f"{module}.weight_packed" in self._names or f"{module}.weight_scale_2" in self._names:
            return self._nvfp4(module, rows, columns)
        for scale in f"{module}.weight_scale", f"{module}.weight_scale_inv":  # both multiply
            if scale in self._names:
                return self._fp8(module, scale, rows, columns)
        return self.tensor(f"{module}.weight", rows, columns)

    def cache_scale(self, layer: int, side: str) -> Tensor | None:
        """The calibrated scale of a layer's "k" or "v" in FP8: one value, or one for each KV head."""
        names = (f"model.layers.{layer}.self_attn.{form.format(side)}" for form in _CACHE_SCALES)
        name = next((name for name in names if name in self._names), None)
        if name is None or not self.config.quantization.fp8_cache_scales:
            return None
        heads = self.config.kv_heads
        scale = self._read(name, _FLOATS, (1,), (), (heads,), (heads, 1), (heads, 1, 1)).float().flatten()
        # Writers leave 0 or -1 where they calibrated nothing.
        return scale if (scale.isfinite() & (scale >= torch.finfo(scale.dtype).tiny)).all() else None

    def _fp8(self, module: str, name: str, rows: int, columns: int) -> Tensor | QuantizedTensor:
        codes = self._read(f"{module}.weight", ("F8_E4M3",), (rows, columns))
        self._require_no_nan(codes, f"{module}.weight")
        blocks: dict[tuple[int, ...], tuple[int, int]] = {}  # what a scale covers, by the scales' shape
        for height, width in self.config.quantization.blocks:
            down, across = -(-rows // height), -(-columns // width)
            blocks[down, across] = blocks[down, 1, across, 1] = min(height, rows), min(width, columns)
        scales = self._read(name, _FLOATS, *blocks, (rows, 1), (rows,), (1,), ()).float()
        require_finite(scales, self._describe(name))
        if (block := blocks.get(tuple(scales.shape))) is None:
            return QuantizedTensor(codes, scales.flatten().expand(rows).contiguous(), None, "fp8")
        by_row = scales.flatten(1).repeat_interleave(block[0], 0)[:rows]
        return codes.float().mul_(by_row.repeat_interleave(block[1], 1)[:, :columns])

    def _require_no_nan(self, e4m3: Tensor, name: str) -> None:
        if (e4m3.view(torch.uint8) & 0x7F).max() == 0x7F:
            raise ValueError(f"{self._describe(name)} holds NaN")

    def _nvfp4(self, module: str, rows: int, columns: int) -> QuantizedTensor:
        packed = f"{module}.weight_packed" in self._names  # as compressed-tensors writes, and not ModelOpt
        codes = self._read(f"{module}.weight{'_packed' * packed}", ("U8",), (rows, columns // 2))
        scales = self._read(f"{module}.weight_scale", ("F8_E4M3",), (rows, -(-columns // 16)))
        self._require_no_nan(scales, f"{module}.weight_scale")
        name = f"{module}.weight_global_scale" if packed else f"{module}.weight_scale_2"
        stored = self._read(name, _FLOATS, (1,), ()).float().view(1)
        global_scale = 1 / stored if packed else stored
        if not (0 <= global_scale < torch.inf and stored.isfinite()):
            raise ValueError(f"{self._describe(name)} must be positive and finite, got {stored.item()}")
        return QuantizedTensor(codes, scales, global_scale, "nvfp4")

    def finish(self) -> None:
        """A tensor that nothing used would have changed the results."""
        for name in sorted(self._unread):
            if (
                not name.endswith(".weight_zero_point")
                or self._shards[self._names[name]].get_tensor(name).float().any()
            ):
                raise ValueError(
                    f"{self._describe(name)} has no place in the model that config.json describes"
                )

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
