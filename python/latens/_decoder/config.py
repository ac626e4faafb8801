"""A checkpoint's config.json, which transformers reads, as the decoder needs it."""

import json
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from latens._decoder.fields import MAX_SIZE, Fields
from latens._decoder.files import read_json
from latens._decoder.quantization import Quantization, parse_quantization

MODELOPT_FILE = "hf_quant_config.json"
_ARCHITECTURES = ["llama", "mistral", "ministral", "qwen2", "qwen3"]
_MAX_LAYERS = 1024
_MAX_HEAD_DIM = 4096
_MAX_HEADS = 2**16 - 1
_MAX_WIDTH = 2**16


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
    quantization: Quantization


def read_config(folder: Path) -> Config:
    path = folder / "config.json"
    if not path.is_file():
        raise ValueError(f"{str(folder)!r} is not a model's folder: it has no config.json")
    given = read_json(path)
    modelopt = Fields(read_json(folder / MODELOPT_FILE, optional=True))
    try:
        declared = parse_quantization(modelopt)
    except ValueError as error:
        raise ValueError(f"{folder / MODELOPT_FILE}: {error}") from None
    try:
        return parse_config(given, declared if modelopt else None)
    except ValueError as error:
        raise ValueError(f"{path}: {error}") from None


def parse_config(given: dict[str, Any], quantization: Quantization | None = None) -> Config:
    _require_architecture(given)
    raw = Fields(given)
    raw.size("num_hidden_layers", 1, _MAX_LAYERS)  # transformers makes lists of this length
    declared = parse_quantization(raw.part("quantization_config") or raw.part("compression_config"))
    config = transformers_config(given)
    kind, fields = config.model_type, Fields(config.to_dict())
    fields.require("hidden_act", "silu", "swish")
    fields.require("rope_interleaved", False)
    fields.require("is_causal", True)

    width = fields.size("hidden_size", most=_MAX_WIDTH)
    heads = fields.size("num_attention_heads", most=_MAX_HEADS)
    kv_heads = fields.size("num_key_value_heads")
    head_dim = config.head_dim = fields.size("head_dim", width // heads, _MAX_HEAD_DIM)
    if heads % kv_heads:
        raise ValueError(f"num_key_value_heads must divide the {heads} heads, got {kv_heads}")
    if head_dim % 2:
        raise ValueError(f"head_dim must be even, got {head_dim}")
    biased = {"qkv"} if kind == "qwen2" else set()
    if kind in {"llama", "qwen3"} and config.attention_bias:
        biased |= {"qkv", "output"}
    if kind == "llama" and config.mlp_bias:
        biased |= {"gate_up", "down"}
    frequencies, amplitude, context = _rope(config, fields.size("max_position_embeddings"))
    return Config(
        vocabulary=fields.size("vocab_size"),
        width=width,
        mlp_width=fields.size("intermediate_size"),
        heads=heads,
        kv_heads=kv_heads,
        head_dim=head_dim,
        context=context,
        epsilon=fields.number("rms_norm_eps"),
        windows=_windows(fields, kind),
        biased=frozenset(biased),
        head_norms=kind == "qwen3",
        tied=bool(config.tie_word_embeddings),
        frequencies=frequencies,
        amplitude=amplitude,
        quantization=quantization or declared,
    )


def transformers_config(given: dict[str, Any]) -> Any:
    from transformers import AutoConfig

    # A copy, as it changes the objects inside. It saves infinity as {"__float__": "Infinity"}.
    fields = json.loads(json.dumps(given), object_hook=_special_float)
    if fields["model_type"] == "mistral" and "layer_types" in fields:
        fields["model_type"] = "ministral"  # as AutoConfig.from_pretrained does
    for key in "rope_scaling", "rope_parameters":
        Fields(fields).part(key)  # its own error would not name the key
    try:
        return AutoConfig.for_model(**fields)
    except Exception as error:  # its validators share no narrower class
        raise ValueError(f"transformers refuses it: {' '.join(str(error).split())}") from None


def _special_float(fields: dict[str, Any]) -> Any:
    name = fields.get("__float__")
    return float(name) if name in ("Infinity", "-Infinity", "NaN") else fields


def _require_architecture(given: dict[str, Any]) -> None:
    if (kind := given.get("model_type")) in _ARCHITECTURES:
        return
    text = Fields(given).part("text_config") or given
    mla = text.get("kv_lora_rank")
    advice = ""
    if mla or any("experts" in key and value for key, value in text.items()):
        model, backend = ("an MLA", "LATENS_MLA") if mla else ("a mixture-of-experts", "LATENS")
        advice = (
            f". Latens runs the attention of {model} model in vLLM, with --attention-backend {backend}, "
            'or in transformers, with attn_implementation="latens"'
        )
    raise ValueError(
        f"the architecture (model_type) must be one of {', '.join(_ARCHITECTURES)}, got {kind!r}{advice}"
    )


def _windows(fields: Fields, kind: str) -> tuple[int | None, ...]:
    layers = fields.size("num_hidden_layers", most=_MAX_LAYERS)
    if kind == "llama" or fields["sliding_window"] is None:
        return (None,) * layers
    window, known = fields.size("sliding_window"), ["full_attention", "sliding_attention"]
    types = fields.get("layer_types") or ["sliding_attention"] * layers
    if any(name not in known for name in types):
        raise ValueError(f"layer_types must list {' or '.join(known)}, got {types!r}")
    return tuple(window if name == "sliding_attention" else None for name in types)


def _rope(config: Any, context: int) -> tuple[Tensor, float, int]:
    """The frequencies, the amplitude and the context."""
    from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

    config.standardize_rope_params()
    rope = Fields(config.rope_parameters)
    # Dynamic scaling changes nothing within max_position_embeddings, where the context ends.
    rope.require("rope_type", "default", "linear", "dynamic", "llama3", "yarn")
    rope.require("partial_rotary_factor", 1)
    kind, theta = rope["rope_type"], rope.number("rope_theta")
    if kind == "default":
        exponents = torch.arange(0, config.head_dim, 2, dtype=torch.float64) / config.head_dim
        return (theta**-exponents).float(), 1.0, context
    if kind != "yarn" or rope.get("factor") is not None:
        rope.number("factor")
    try:
        frequencies, amplitude = ROPE_INIT_FUNCTIONS[kind](config)
    except (ArithmeticError, LookupError, TypeError, ValueError) as error:
        raise ValueError(f"transformers cannot compute RoPE from rope_parameters {rope}: {error}") from None
    if kind == "yarn":
        trained = rope.size("original_max_position_embeddings")
        context = max(context, min(int(trained * (rope.get("factor") or 1)), MAX_SIZE))
    return frequencies.float(), Fields(attention_factor=amplitude).number("attention_factor"), context
