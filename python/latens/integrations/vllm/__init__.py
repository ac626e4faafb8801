"""The vLLM plugin: `--attention-backend LATENS`, or `LATENS_MLA`. docs/engines.md is the manual."""

import contextlib
import functools
import logging
from typing import Any

from latens.integrations._serving import require_interface
from latens.integrations.vllm import _guards, _interface, _models

__all__ = ["register"]

_BACKENDS = {
    "LATENS": f"{__name__}._interface.LatensBackend",
    "LATENS_MLA": f"{__name__}._interface.LatensMLABackend",
}


@functools.cache
def register() -> None:
    """The entry point. It changes nothing for an engine that does not ask for Latens."""
    try:
        require_interface("vllm", _interface.TO_REGISTER)
    except ImportError as error:  # an engine that does not ask for Latens must still start
        logging.getLogger(__name__).warning("%s, so its attention backends are not registered", error)
        return
    from vllm.config import VllmConfig, get_current_vllm_config_or_none
    from vllm.platforms import current_platform
    from vllm.v1.worker.worker_base import WorkerWrapperBase

    for name in _BACKENDS:
        _member(name)
    _guards.watch_config(VllmConfig)
    _guards.watch_layers(get_current_vllm_config_or_none)
    WorkerWrapperBase.determine_available_memory = _memory_for_pages
    WorkerWrapperBase.get_supported_kv_cache_layouts = _layouts
    WorkerWrapperBase.load_model = _load_model
    _honour_the_flag(current_platform)


def _load_model(wrapper: Any, **options: Any) -> Any:
    config = wrapper.worker.vllm_config
    is_ours = _guards.is_ours(config.attention_config.backend)
    with _models.adapted(config.model_config) if is_ours else contextlib.nullcontext():
        return wrapper.worker.load_model(**options)


def _memory_for_pages(wrapper: Any) -> Any:
    """The wrapper passes any other call straight to its worker, of whatever class."""
    worker = wrapper.worker
    if not _guards.asks_for_latens(worker.vllm_config):
        return worker.determine_available_memory()
    from latens.integrations.vllm import _calibration

    share = _calibration.fit(worker)
    return int(share * worker.determine_available_memory())


def _layouts(wrapper: Any) -> list[str]:
    """A decode is faster with a head's tokens together. Pages that leave the engine keep vLLM's order."""
    config = wrapper.worker.vllm_config
    names: list[str] = wrapper.worker.get_supported_kv_cache_layouts()
    if not _guards.asks_for_latens(config) or config.model_config.use_mla or _guards.exchanges_pages(config):
        return names
    from vllm.v1.kv_cache_layout import KVCacheLayout

    return sorted(names, key=lambda name: not KVCacheLayout[name].is_block_contiguous)


def _member(name: str) -> Any:
    """The backend's member of vLLM's enumeration, which is added if this process lacks it."""
    from vllm.v1.attention.backends.registry import AttentionBackendEnum

    if name not in AttentionBackendEnum.__members__:
        member = AttentionBackendEnum.register(name, _BACKENDS[name])
        # A spawned engine or worker unpickles its configuration before it loads any plugin.
        member.__reduce_ex__ = lambda protocol: (_member, (name,))
    return AttentionBackendEnum[name]


def _honour_the_flag(platform: Any) -> None:
    """vLLM has one class for each name, dense or sparse. Its CPU platform ignores the name altogether."""
    own_choice = platform.get_attn_backend_cls

    def choose(selected_backend: Any, attn_selector_config: Any, **others: Any) -> Any:
        if not _guards.is_ours(selected_backend):
            return own_choice(selected_backend, attn_selector_config, **others)
        path = selected_backend.get_path()
        if selected_backend.name == "LATENS_MLA" and attn_selector_config.use_sparse:
            path = f"{_interface.__name__}.LatensSparseMLABackend"
        elif not platform.is_cpu():
            return own_choice(selected_backend, attn_selector_config, **others)
        capability = None if platform.is_cpu() else platform.get_device_capability()
        if reasons := getattr(_interface, path.rpartition(".")[2]).validate_configuration(
            device_capability=capability, **attn_selector_config._asdict()
        ):
            raise ValueError(f"{selected_backend.name} cannot serve this configuration: {'; '.join(reasons)}")
        return path

    type(platform).get_attn_backend_cls = staticmethod(choose)
