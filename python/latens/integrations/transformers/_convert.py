"""Switches a model whose layers do some of attention's work before they call the attention function."""

from collections.abc import Callable
from functools import partial
from typing import Any, TypeVar

import torch

from latens._statistics.model import Setting
from latens.integrations.transformers._calibration import forget
from latens.integrations.transformers._deepseek_v4 import deepseek_v4
from latens.integrations.transformers._default_cache import check_format, set_format
from latens.integrations.transformers._entry_layer import check_options
from latens.integrations.transformers._sparse import deepseek_v32, minimax_m3

_Model = TypeVar("_Model", bound=torch.nn.Module)

_FORWARDS = {"DeepseekV32Indexer": deepseek_v32, "MiniMaxM3VLIndexer": minimax_m3}


def _keep_latents(module: object, latent: object, rope: object) -> tuple[object, object]:
    return latent, rope


def _while_on_latens(module: Any, method: str, ours: Callable[..., Any], *args: Any, **named: Any) -> Any:
    chosen = ours if module.config._attn_implementation == "latens" else getattr(type(module), method)
    return chosen(module, *args, **named)


def _text_attention(config: Any) -> str | dict[str, str]:
    """Image and audio encoders are not causal, so they keep the attention that they have."""
    text = config.get_text_config(decoder=True)
    names = [name for name in config.sub_configs if getattr(config, name, None) is text]
    return dict.fromkeys(["", *names], "latens") if names else "latens"


def convert(model: _Model, *, cache_format: str | None = None, statistics: Setting = None) -> _Model:
    """Switches `model` to Latens in place, with absorbed MLA and sparse kernels where it has such layers.

    With a `cache_format`, each call that brings no cache gets a new `LatensCache` of that format; "auto" is
    the model's dtype. `statistics` is that cache's.
    The model's weights are not touched, and `set_attn_implementation` switches it back.
    """
    if not hasattr(model, "set_attn_implementation"):
        raise TypeError(f"convert: model must be a transformers model, got {type(model).__name__}")
    check_format(cache_format, statistics)
    changes: list[tuple[Any, str, Callable[..., Any]]] = []
    compressors: set[object] = set()  # whose indexers their attention modules run
    for module in model.modules():
        if hasattr(module, "expand_kv") and hasattr(module, "kv_b_proj"):
            changes.append((module, "expand_kv", _keep_latents))
        if type(module).__name__ == "DeepseekV4Attention":
            check_options("convert", module, cache_format, statistics)
            changes.append((module, "forward", deepseek_v4))
            compressors.add(module.compressor)
        if (indexer := getattr(module, "indexer", None)) is None or module in compressors:
            continue
        if (forward := _FORWARDS.get(kind := type(indexer).__name__)) is None:
            raise ValueError(f"convert: the indexer must be a {' or a '.join(_FORWARDS)}, got a {kind}")
        if forward is minimax_m3 and indexer.config.num_key_value_heads != indexer.num_heads:
            sizes = f"{indexer.config.num_key_value_heads} KV heads, got {indexer.num_heads}"
            raise ValueError(f"convert: index_n_heads must equal the {sizes}")
        changes.append((module, "forward", forward))
    model.set_attn_implementation(_text_attention(model.config))  # type: ignore[operator]
    for module, method, ours in changes:
        setattr(module, method, partial(_while_on_latens, module, method, ours))
    set_format(model, cache_format, statistics)
    forget(model)
    return model
