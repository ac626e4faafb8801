"""Stops an engine at start-up where a model would pass the flag by, or write the cache past the plugin.

Such a model may never load a Latens backend, so these checks are installed with the plugin itself.
"""

import functools
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from typing import Any
from unittest.mock import patch

from torch import nn

from latens.integrations._serving import check_release
from latens.integrations.vllm._layers import Adapted

_NAMES = "LATENS", "LATENS_MLA"


def is_ours(choice: Any) -> bool:
    return getattr(choice, "name", None) in _NAMES


def asks_for_latens(config: Any) -> bool:
    attention = config.attention_config
    return any(map(is_ours, [attention.backend, *attention.backend_per_kind.values()]))


def exchanges_pages(config: Any) -> bool:
    return config.kv_transfer_config is not None and config.kv_transfer_config.kv_connector is not None


def _without_limits_of_other_kernels() -> AbstractContextManager[object]:
    """This check refuses MiniMax-M3 an NVFP4 cache unless vLLM's own kernels could take each rank's heads."""
    from vllm.model_executor.models import config

    if not hasattr(config, "MiniMaxM3SparseConfig"):
        return nullcontext()
    return patch.object(config.MiniMaxM3SparseConfig, "verify_and_update_config", lambda _: None)


def watch_config(config_class: Any) -> None:
    """Models adjust the configuration in this method, and some replace the backend."""
    adjust = config_class.try_verify_and_update_config

    @functools.wraps(adjust)
    def checked(config: Any) -> None:
        if not asks_for_latens(config):
            adjust(config)
            return
        check_release("vllm")
        asked = config.attention_config.backend
        with _without_limits_of_other_kernels():
            adjust(config)
        if is_ours(asked) and (taken := config.attention_config.backend) is not asked:
            raise ValueError(f"{asked.name}: this model insists on vLLM's {taken.name} backend")
        extra = config.additional_config
        if getattr(config.kernel_config, "monokernel", False) or (
            isinstance(extra, dict) and extra.get("decode_backend") == "latency_specialized"
        ):
            raise ValueError("Latens: a model's specialized decode (--monokernel) has its own attention")

    config_class.try_verify_and_update_config = checked


def watch_layers(current_config: Callable[[], Any]) -> None:
    """Each attention layer is checked as its model takes it in, which is before any weight is read."""

    def check(parent: nn.Module, name: str, module: nn.Module | None) -> None:
        if hasattr(type(module), "get_attn_backend"):
            config = current_config()
            if config is not None and asks_for_latens(config):
                _check_layer(parent, module, config.attention_config)

    nn.modules.module.register_module_module_registration_hook(check)


def _is_a(layer: object, *endings: str) -> bool:
    return any(base.__name__.endswith(endings) for base in type(layer).__mro__)


def _leaves_the_cache_alone(layer: Any) -> bool:
    """Whether the backend is known to do all of a layer's writing and reading."""
    from vllm.model_executor.layers.attention import Attention, MLAAttention

    # Other sparse models hold a plain layer, and some write its pages from a kernel of their own.
    is_plain = getattr(type(layer), "forward", None) in (Attention.forward, MLAAttention.forward)
    return is_plain and not getattr(layer, "use_sparse", False)


def _check_layer(parent: object, layer: Any, attention_config: Any) -> None:
    if _is_a(layer, "IndexerCache", "CompressorStateCache"):  # nothing attends to these
        return
    if _is_a(layer, "PipelineCache"):
        raise ValueError("LATENS_MLA: a pipeline split between layers that share entries is not supported")
    if isinstance(layer, Adapted) or isinstance(parent, Adapted):
        return
    backend, kind = layer.get_attn_backend(), type(layer).__name__
    name = backend.get_name()
    if name in _NAMES:
        if not _leaves_the_cache_alone(layer):
            raise ValueError(
                f"{name}: this model's {kind} may write the cache itself, which is not supported"
            )
        return
    chosen = [choice.name for choice in attention_config.backend_per_kind.values()]
    attends = not backend.is_ssm() and name != "CACHE_ONLY_ATTN"
    if attends and is_ours(attention_config.backend) and name not in chosen:
        raise ValueError(
            f"{attention_config.backend.name}: this model's {kind} takes vLLM's {name} backend whichever "
            "is asked for, so Latens cannot serve it"
        )
