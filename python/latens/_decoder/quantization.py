"""What a checkpoint says of its quantization, so that one which cannot load is refused before a download."""

from typing import NamedTuple

from latens._decoder.fields import MAX_SIZE, Fields

_MODELOPT_FP8 = ("FP8", "FP8_PER_CHANNEL_PER_TOKEN", "W8A16_FP8")
_MODELOPT_NVFP4 = ("NVFP4", "W4A16_NVFP4")
_MODELOPT_BLOCKS = "FP8_PB_WO"


class Quantization(NamedTuple):
    format: str | None = None  # the smallest that weights stay in, unless that is 16 bits
    blocks: tuple[tuple[int, int], ...] = ()  # rows and columns that may share one scale of FP8 weights
    fp8_cache_scales: bool = True  # if it has cache scales: those for another format have another meaning


def parse_quantization(fields: Fields) -> Quantization:
    """`fields` is `quantization_config`, or what ModelOpt's hf_quant_config.json holds."""
    fields.require("quant_method", "compressed-tensors", "modelopt", "fp8")
    fields.require("transform_config", {})
    fields.part("sparsity_config").require("format", "dense")
    fields = Fields(fields | fields.part("quantization"))
    if fields.get("quant_method") == "fp8":
        schemes = [_in_blocks(fields["weight_block_size"]) if fields.get("weight_block_size") else _FP8]
    elif fields.get("quant_algo") == "MIXED_PRECISION":
        schemes = [_modelopt(layer) for layer in fields.parts("quantized_layers")]
    elif fields.get("quant_algo"):
        schemes = [_modelopt(fields)]
    else:
        groups = fields.parts("config_groups")
        schemes = [_compressed_tensors(group.part("weights")) for group in groups if group.get("weights")]
    formats = [scheme.format for scheme in schemes]
    cache = fields.get("kv_cache_scheme") or fields.get("kv_cache_quant_algo") or "FP8"
    return Quantization(
        next((format for format in ("nvfp4", "fp8") if format in formats), None),
        tuple({block for scheme in schemes for block in scheme.blocks}),
        (cache.get("type"), cache.get("num_bits")) == ("float", 8)
        if isinstance(cache, dict)
        else cache == "FP8",
    )


_FP8 = Quantization("fp8")


def _in_blocks(block: object) -> Quantization:
    if not isinstance(block, list) or len(block) != 2 or any(type(n) is not int or n < 1 for n in block):
        raise ValueError(f"a block of FP8 weights must be two positive integers, got {block!r}")
    return Quantization(None, ((min(block[0], MAX_SIZE), min(block[1], MAX_SIZE)),))


def _modelopt(fields: Fields) -> Quantization:
    algorithm = str(fields.get("quant_algo")).upper()
    Fields(quant_algo=algorithm).require("quant_algo", *_MODELOPT_FP8, _MODELOPT_BLOCKS, *_MODELOPT_NVFP4)
    if algorithm in _MODELOPT_NVFP4:
        fields.require("group_size", 16)
        return Quantization("nvfp4")
    return _in_blocks([128, 128]) if algorithm == _MODELOPT_BLOCKS else _FP8


def _compressed_tensors(weights: Fields) -> Quantization:
    weights.require("symmetric", True)
    kind, bits, group = weights.get("type", "int"), weights.get("num_bits", 8), weights.get("group_size")
    if (kind, bits, group) == ("float", 4, 16):
        return Quantization("nvfp4")
    if (kind, bits) != ("float", 8) or "uint8" in str(weights.get("scale_dtype")):  # which is MXFP8
        groups = f" in groups of {group}" if group else ""
        raise ValueError(f"quantized weights must be FP8 or NVFP4, got {kind}{bits}{groups}")
    if weights.get("strategy") == "block":
        return _in_blocks(weights.get("block_structure"))
    return _in_blocks([1, group]) if weights.get("strategy") == "group" else _FP8
