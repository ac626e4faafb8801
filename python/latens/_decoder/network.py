"""A model's weights on a device, fused as the C++ decoder takes them."""

import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from latens import _core
from latens._attention import plan
from latens._cache import KVCache
from latens._decoder.calibration import measure
from latens._decoder.checkpoint import EMBEDDING, HEAD, require_finite
from latens._decoder.config import Config
from latens._decoder.memory import require_memory
from latens._formats import FORMATS
from latens._statistics.layer import can_transform
from latens._statistics.model import Setting, obtain
from latens._weights import QuantizedTensor, quantize

Matrix = Tensor | QuantizedTensor

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
# The bytes that a value takes, with its share of the block scales.
_WEIGHT_BYTES = {"bf16": 2, "fp16": 2, "fp32": 4, "fp8": 1, "nvfp4": 9 / 16, "mxfp4": 17 / 32}
_CACHE_FORMATS = [name for name, traits in FORMATS.items() if not traits.keys_only]
_PAGE = 64
_RECENT = 16  # the tokens that a layer with a transform keeps exact
CHUNK = 512  # the tokens of a prompt that one step takes
_CPU_TILE = 96  # the tokens for which the CPU's GEMM dequantizes a weight once
_CPU_STEP_FLOPS = 10**10  # for each thread: a fraction of a second


class Source(Protocol):
    """Where weights come from, by the names that checkpoints give them."""

    config: Config

    def has(self, module: str) -> bool: ...
    def tensor(self, name: str, *shape: int) -> Tensor: ...
    def matrix(self, module: str, rows: int, columns: int) -> Matrix: ...
    def cache_scale(self, layer: int, side: str) -> Tensor | None: ...


@dataclass(frozen=True)
class Formats:
    weights: str
    cache: str
    activations: str  # also of the embedding and the output head
    as_stored: bool  # a quantized checkpoint may leave some projections in 16 bits
    method: str = "search"


def choose_formats(
    weights: str | None, cache: str | None, stored: str, plain: str, device: torch.device
) -> Formats:
    """`stored` is the format of a checkpoint's projections, and `plain` that of its other tensors."""
    for name, given, known in (("weights", weights, list(_WEIGHT_BYTES)), ("cache", cache, _CACHE_FORMATS)):
        allowed = [format for format in known if format != "fp32" or device.type == "cpu"]
        if given is not None and given not in allowed:
            raise ValueError(f"{name} must be one of {', '.join(allowed)} on {device}, got {given!r}")
    named = {format for format in (weights, cache) if format in _DTYPES}
    if len(named) > 1:
        raise ValueError(f"weights and cache must be of one type unless quantized, got {weights} and {cache}")
    plain = named.pop() if named else plain
    weights = weights or (plain if stored in _DTYPES else stored)
    return Formats(weights, cache or plain, plain, weights == stored)


class Group(NamedTuple):
    """A checkpoint's projections that share an input, and run as one."""

    rows: dict[str, int]  # of each module
    columns: int


def groups_of(config: Config, layer: int) -> dict[str, Group]:
    attention, mlp = f"model.layers.{layer}.self_attn", f"model.layers.{layer}.mlp"
    queries, keys = config.heads * config.head_dim, config.kv_heads * config.head_dim
    qkv = {f"{attention}.q_proj": queries, f"{attention}.k_proj": keys, f"{attention}.v_proj": keys}
    return {
        "qkv": Group(qkv, config.width),
        "output": Group({f"{attention}.o_proj": config.width}, queries),
        "gate_up": Group(
            dict.fromkeys([f"{mlp}.gate_proj", f"{mlp}.up_proj"], config.mlp_width), config.width
        ),
        "down": Group({f"{mlp}.down_proj": config.width}, config.mlp_width),
    }


def gains_of(config: Config, layer: int) -> dict[str, tuple[str, int]]:
    """The name and size of each norm's weight."""
    modules = {
        "attention": ("input_layernorm", config.width),
        "mlp": ("post_attention_layernorm", config.width),
    }
    if config.head_norms:
        modules |= {
            "query": ("self_attn.q_norm", config.head_dim),
            "key": ("self_attn.k_norm", config.head_dim),
        }
    return {role: (f"model.layers.{layer}.{module}.weight", size) for role, (module, size) in modules.items()}


def quantize_group(group: Group, values: Tensor, format: str, method: str = "search") -> QuantizedTensor:
    try:
        return quantize(values, format, method=method)
    except ValueError as error:
        raise ValueError(f"{next(iter(group.rows))} cannot be held in {format}: {error}") from None


def _layer_parameters(config: Config) -> int:
    """Of all layers."""
    in_layer = sum(sum(rows.values()) * columns for rows, columns in groups_of(config, 0).values())
    return len(config.windows) * in_layer


def require_runnable(config: Config, formats: Formats, device: torch.device) -> None:
    tables = (1 if config.tied else 2) * config.vocabulary * config.width
    needed = _layer_parameters(config) * _WEIGHT_BYTES[formats.weights]
    needed += tables * _WEIGHT_BYTES[formats.activations]
    require_memory(f"the weights in {formats.weights}", needed, device)
    _require_kernel(config, formats, device)


def _require_kernel(config: Config, formats: Formats, device: torch.device) -> None:
    """Plans an empty batch, so that heads which nothing takes are refused before any weight is read."""
    q = torch.empty(0, config.heads, config.head_dim, dtype=_DTYPES[formats.activations], device=device)
    page_table = torch.empty(0, 1, dtype=torch.int32, device=device)
    try:
        cache = KVCache(1, 1, config.kv_heads, config.head_dim, format=formats.cache, device=device)
        plan(q, cache, page_table, page_table[:, 0])
    except ValueError as error:
        raise ValueError(f"a model of head_dim {config.head_dim} cannot run on {device}: {error}") from None


def _with_aligned_scales(matrix: Matrix) -> Matrix:
    """TMA, and so the megakernel, needs rows that begin at multiples of 16 bytes."""
    if isinstance(matrix, QuantizedTensor) and matrix.format != "fp8":
        scales, count = matrix.scales, matrix.scales.shape[1]
        if count % 16:
            matrix.scales = scales.new_empty(len(scales), count + -count % 16)[:, :count].copy_(scales)
    return matrix


def _tensors_of(matrix: Matrix | None) -> list[Tensor]:
    parts = (
        [matrix.codes, matrix.scales, matrix.global_scale]
        if isinstance(matrix, QuantizedTensor)
        else [matrix]
    )
    return [part for part in parts if part is not None]


class _Projection(NamedTuple):
    weight: Matrix
    bias: Tensor | None


class _Layer(NamedTuple):
    attention_gain: Tensor
    mlp_gain: Tensor
    qkv: _Projection
    output: _Projection
    gate_up: _Projection
    down: _Projection
    window: int | None
    query_gain: Tensor | None = None
    key_gain: Tensor | None = None


class Network:
    """The extension reads its attributes, and those of its layers, by name."""

    def __init__(
        self, source: Source, formats: Formats, device: torch.device, statistics: Setting = None
    ) -> None:
        self.config = config = source.config
        self.formats, self.device = formats, device
        table = config.vocabulary, config.width
        require_runnable(config, formats, device)

        self.embedding = self._plain(EMBEDDING, source.tensor(f"{EMBEDDING}.weight", *table))
        self.head: Matrix = self.embedding
        if source.has(HEAD) or not config.tied:
            self.head = self._fuse(source, Group({HEAD: table[0]}, table[1]))
        if config.tied and isinstance(self.head, Tensor) and torch.equal(self.head, self.embedding):
            self.head = self.embedding
        self.final_gain = self._vector(source, "model.norm.weight", config.width)
        self.frequencies = config.frequencies.to(device)
        self.layers = [self._layer(source, index) for index in range(len(config.windows))]
        self._stored_scales = [self._scales_of(source, index) for index in range(len(self.layers))]
        self._choose_cache_options(statistics)

    def _choose_cache_options(self, setting: Setting) -> None:
        """A checkpoint's scales are for FP8, and a layer that has them is stored as its makers meant."""
        format, config = self.formats.cache, self.config
        self._cache_options = [{} if format in _DTYPES else scales for scales in self._stored_scales]
        transformed = [
            index
            for index, (window, scales) in enumerate(zip(config.windows, self._stored_scales, strict=True))
            if can_transform(format, config.head_dim)
            and not (format == "fp8" and scales)
            and (window is None or window > _RECENT)
        ]
        if transformed:
            plain = self.with_cache(self.formats.activations)
            statistics = obtain(setting, partial(measure, plain), config.context)
            for index in transformed if statistics else ():
                self._cache_options[index] = statistics[str(index)].cache_options(0, False, self.device)
        if self.device.type == "cuda":
            torch.cuda.synchronize(self.device)  # a sequence may run on any stream

    def _layer(self, source: Source, index: int) -> _Layer:
        gains = gains_of(self.config, index).items()
        parts: dict[str, object] = {f"{role}_gain": self._vector(source, *gain) for role, gain in gains}
        for role, group in groups_of(self.config, index).items():
            bias = None
            if role in self.config.biased:
                bias = torch.cat([self._vector(source, f"{name}.bias", n) for name, n in group.rows.items()])
            parts[role] = _Projection(_with_aligned_scales(self._fuse(source, group)), bias)
        return _Layer(**parts, window=self.config.windows[index])  # type: ignore[arg-type]

    def _scales_of(self, source: Source, layer: int) -> dict[str, Any]:
        return {
            f"{side}_scale": scale.item() if len(scale) == 1 else scale.to(self.device)
            for side in "kv"
            if (scale := source.cache_scale(layer, side)) is not None
        }

    def _vector(self, source: Source, name: str, size: int) -> Tensor:
        return source.tensor(name, size).to(self.device, torch.float32)

    def _plain(self, module: str, values: Tensor) -> Tensor:
        held = values.to(self.device, _DTYPES[self.formats.activations])
        if held.dtype != values.dtype:
            require_finite(held, f"{module}, once rounded to {self.formats.activations},")
        return held

    def _fuse(self, source: Source, group: Group) -> Matrix:
        formats = self.formats
        parts = [source.matrix(module, rows, group.columns) for module, rows in group.rows.items()]
        coded = [part for part in parts if isinstance(part, QuantizedTensor)]
        if len(coded) == len(parts) and len({part.format for part in coded}) == 1 and formats.as_stored:
            return self._concatenate(coded)
        values = [(part if isinstance(part, Tensor) else part.dequantize()).to(self.device) for part in parts]
        fused = torch.cat(values) if len(values) > 1 else values[0]
        if formats.as_stored or formats.weights in _DTYPES or HEAD in group.rows:
            return self._plain(next(iter(group.rows)), fused)
        return quantize_group(group, fused, formats.weights, formats.method)

    def _concatenate(self, parts: list[QuantizedTensor]) -> QuantizedTensor:
        """NVFP4 parts keep their own global scales, as one for each row where they differ."""
        codes = torch.cat([part.codes.view(torch.uint8).to(self.device) for part in parts])
        if parts[0].format == "fp8":
            by_row = torch.cat([part.scales for part in parts]).to(self.device)
            return QuantizedTensor(codes.view(torch.float8_e4m3fn), by_row, None, "fp8")
        scales = torch.cat([part.scales.view(torch.uint8).to(self.device) for part in parts])
        by_row = torch.cat([_tensors_of(part)[2].expand(len(part.codes)) for part in parts])
        global_scale = by_row[:1].clone() if (by_row == by_row[0]).all() else by_row
        return QuantizedTensor(codes, scales.view(torch.float8_e4m3fn), global_scale.to(self.device), "nvfp4")

    def with_cache(self, format: str) -> "Network":
        """Shares these weights."""
        twin = copy.copy(self)
        twin.formats = replace(self.formats, cache=format)
        twin._choose_cache_options(None)
        return twin

    def with_vocabulary(self, size: int) -> "Network":
        """Shares these weights, and knows only the first `size` tokens, so it cannot draw a later one."""
        if size >= self.config.vocabulary:
            return self
        twin, head = copy.copy(self), self.head
        twin.config = replace(self.config, vocabulary=size)
        twin.embedding = self.embedding[:size]
        if isinstance(head, Tensor):
            twin.head = head[:size]
        else:
            global_scale = None if head.global_scale is None else head.global_scale[:size]
            twin.head = QuantizedTensor(head.codes[:size], head.scales[:size], global_scale, head.format)
        return twin

    def steps(self, ids: list[int]) -> Iterator[list[int]]:
        """A prompt in parts, each soon fed, since Python sees Ctrl-C only between calls.

        The sizes do not depend on a clock, as the last bits of a result depend on them.
        """
        size = CHUNK
        if self.device.type == "cpu":
            size = torch.get_num_threads() * _CPU_STEP_FLOPS // (2 * _layer_parameters(self.config))
            size = min(CHUNK, size // _CPU_TILE * _CPU_TILE or max(size, _CPU_TILE // 4))
        return (ids[first : first + size] for first in range(0, len(ids), size))

    def matrices(self) -> Iterator[Matrix]:
        """Those that every token reads."""
        for layer in self.layers:
            yield from (part.weight for part in layer if isinstance(part, _Projection))
        yield self.head

    @property
    def read_bytes(self) -> int:
        return sum(tensor.nbytes for matrix in self.matrices() for tensor in _tensors_of(matrix))

    @property
    def nbytes(self) -> int:
        return self.read_bytes + (0 if self.head is self.embedding else self.embedding.nbytes)

    @property
    def cache_bytes_per_token(self) -> int:
        values = 2 * len(self.layers) * self.config.kv_heads * self.config.head_dim
        return int(values * _WEIGHT_BYTES[self.formats.cache])

    def decoder(self, capacity: int) -> "_core.Decoder":
        """For a new sequence of up to `capacity` tokens, with caches of its own."""
        config, formats = self.config, self.formats
        require_memory(f"a cache of {capacity} tokens", capacity * self.cache_bytes_per_token, self.device)
        shape = -(-capacity // _PAGE), _PAGE, config.kv_heads, config.head_dim
        caches = tuple(
            KVCache(*shape, format=formats.cache, device=self.device, **own) for own in self._cache_options
        )
        return _core.Decoder(self, caches, formats.method, min(CHUNK, capacity))
