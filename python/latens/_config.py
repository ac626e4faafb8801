"""A checkpoint's config.json, as the decoder needs it."""

import json
import math
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

# Each architecture, and the values that transformers gives the keys which a config leaves out.
_QWEN = {"max_position_embeddings": 32768, "sliding_window": 4096, "max_window_layers": 28}
_DEFAULTS: dict[str, dict[str, Any]] = {
    "llama": {"max_position_embeddings": 2048},
    "mistral": {"max_position_embeddings": 131072, "sliding_window": 4096, "num_key_value_heads": 8},
    "qwen2": _QWEN,
    "qwen3": _QWEN | {"head_dim": 128},
}
_MAX_LAYERS = 1024
_MAX_HEAD_DIM = 4096
_MAX_HEADS = 2**16 - 1
_MAX_WIDTH = 2**16
_MAX_SIZE = 2**24


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists():
        return {}
    try:
        fields = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    if not isinstance(fields, dict):
        raise ValueError(f"{path} must hold a JSON object, got {type(fields).__name__}")
    return fields


@dataclass(frozen=True)
class Config:
    vocabulary: int
    width: int
    mlp_width: int
    heads: int
    kv_heads: int
    head_dim: int
    context: int
    epsilon: float
    windows: tuple[int | None, ...]  # one for each layer
    biased: frozenset[str]  # of "qkv", "output", "gate_up" and "down"
    head_norms: bool
    tied: bool
    frequencies: Tensor  # RoPE's radians for each position
    amplitude: float  # of its cosines and sines


class _Fields(dict[str, Any]):
    """A null counts as left out."""

    def size(self, key: str, default: int | None = None, most: int = _MAX_SIZE, least: int = 1) -> int:
        value = default if self.get(key) is None else self[key]
        if type(value) is not int or not least <= value <= most:
            raise ValueError(f"{key} must be an integer from {least} to {most}, got {value!r}")
        return value

    def number(self, key: str, default: float | None = None) -> float:
        value = default if self.get(key) is None else self[key]
        if not isinstance(value, (int, float)) or not 0 < value < math.inf:
            raise ValueError(f"{key} must be a positive number, got {value!r}")
        return value

    def require(self, key: str, *allowed: object) -> None:
        if self.get(key) is not None and self[key] not in allowed:
            raise ValueError(f"{key} must be {' or '.join(map(repr, allowed))}, got {self[key]!r}")

    def part(self, key: str) -> "_Fields":
        if not isinstance(self.get(key) or {}, dict):
            raise ValueError(f"{key} must be an object, got {self[key]!r}")
        return _Fields(self.get(key) or {})


def read_config(path: Path) -> Config:
    fields = read_json(path)
    try:
        return parse_config(fields)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def parse_config(given: dict[str, Any]) -> Config:
    kind = given.get("model_type")
    if kind not in list(_DEFAULTS):
        raise ValueError(
            f"the architecture (model_type) must be one of {', '.join(_DEFAULTS)}, "
            f"got {kind!r}{f' of {name}' if (name := given.get('architectures')) else ''}"
        )
    fields = _Fields(_DEFAULTS[kind] | given)
    fields.require("hidden_act", "silu", "swish")
    fields.require("rope_interleaved", False)
    quantization = fields.part("quantization_config")
    quantization.require("quant_method", "compressed-tensors", "modelopt")
    quantization.require("transform_config", {})

    width = fields.size("hidden_size", most=_MAX_WIDTH)
    heads = fields.size("num_attention_heads", most=_MAX_HEADS)
    kv_heads = fields.size("num_key_value_heads", heads)
    head_dim = fields.size("head_dim", width // heads, _MAX_HEAD_DIM)
    if heads % kv_heads:
        raise ValueError(f"num_key_value_heads must divide the {heads} heads, got {kv_heads}")
    if head_dim % 2:
        raise ValueError(f"head_dim must be even, got {head_dim}")
    biased = {"qkv"} if kind == "qwen2" else set()
    if kind in {"llama", "qwen3"} and fields.get("attention_bias"):
        biased |= {"qkv", "output"}
    if kind == "llama" and fields.get("mlp_bias"):
        biased |= {"gate_up", "down"}
    frequencies, amplitude, context = _rope(fields, head_dim)
    return Config(
        vocabulary=fields.size("vocab_size"),
        width=width,
        mlp_width=fields.size("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        context=context,
        epsilon=fields.number("rms_norm_eps", 1e-6),
        windows=_windows(fields, kind),
        biased=frozenset(biased),
        head_norms=kind == "qwen3",
        tied=bool(fields.get("tie_word_embeddings")),
        frequencies=frequencies,
        amplitude=amplitude,
    )


def _windows(fields: _Fields, kind: str) -> tuple[int | None, ...]:
    layers = fields.size("num_hidden_layers", most=_MAX_LAYERS)
    slides = kind == "mistral" or (kind != "llama" and fields.get("use_sliding_window"))
    if not slides or fields["sliding_window"] is None:
        return (None,) * layers
    window = fields.size("sliding_window")
    if (types := fields.get("layer_types")) is None:
        first = 0 if kind == "mistral" else fields.size("max_window_layers", least=0)
        return tuple(window if layer >= first else None for layer in range(layers))
    known = ["full_attention", "sliding_attention"]
    if not isinstance(types, list) or len(types) != layers or any(name not in known for name in types):
        raise ValueError(f"layer_types must list {' or '.join(known)} for {layers} layers, got {types!r}")
    return tuple(window if name == "sliding_attention" else None for name in types)


def _rope(fields: _Fields, head_dim: int) -> tuple[Tensor, float, int]:
    """The frequencies, the amplitude and the context. Older configs spread RoPE's keys about."""
    scaling = fields.part("rope_scaling") or fields.part("rope_parameters")
    kind = scaling.get("rope_type") or scaling.get("type") or "default"
    rope = _Fields(fields | fields.part("rope_parameters") | scaling | {"rope_type": kind})
    rope.require("rope_type", "default", "linear", "llama3", "yarn")
    rope.require("partial_rotary_factor", 1)
    theta, context = rope.number("rope_theta", 1e4), fields.size("max_position_embeddings")
    pairs = torch.arange(head_dim // 2, dtype=torch.float64)
    frequencies = theta ** (-2 * pairs / head_dim)
    if kind == "default":
        return frequencies.float(), 1.0, context

    # Every scaling slows the slow pairs by `factor`, and leaves a share `kept` of a faster pair's speed.
    factor, amplitude = rope.number("factor"), 1.0
    trained = rope.size("original_max_position_embeddings", context)
    kept = torch.zeros_like(pairs)
    if kind == "llama3":
        few, many = rope.number("low_freq_factor"), rope.number("high_freq_factor")
        kept = (trained * frequencies / math.tau - few) / max(many - few, 1e-9)
    if kind == "yarn":
        rope.require("mscale_all_dim", 0)
        rope.require("truncate", True)
        fast, slow = (
            head_dim / 2 * math.log(trained / math.tau / turns) / max(math.log(theta), 1e-9)
            for turns in (rope.number("beta_fast", 32), rope.number("beta_slow", 1))
        )
        first, last = max(math.floor(fast), 0), min(math.ceil(slow), head_dim - 1)
        kept = 1 - (pairs - first) / max(last - first, 1e-3)
        amplitude = rope.number("attention_factor", 1 + 0.1 * math.log(max(factor, 1)))
        context = max(context, min(int(trained * factor), _MAX_SIZE))
    return torch.lerp(frequencies / factor, frequencies, kept.clamp(0, 1)).float(), amplitude, context
