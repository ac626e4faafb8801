"""The vLLM plugin: `--attention-backend LATENS`, or `LATENS_MLA`. docs/engines.md is the manual."""

import logging
from typing import Any

from latens.integrations._serving import release_fault

__all__ = ["register"]

_BACKENDS = {
    "LATENS": f"{__name__}._backends.LatensBackend",
    "LATENS_MLA": f"{__name__}._backends.LatensMLABackend",
}


def register() -> None:
    """The entry point. It changes nothing for an engine that does not ask for Latens."""
    try:
        from vllm.v1.attention.backends.registry import AttentionBackendEnum

        for name, path in _BACKENDS.items():
            if name not in AttentionBackendEnum.__members__:
                AttentionBackendEnum.register(name, path)
    except (ImportError, AttributeError):
        if (fault := release_fault("vllm")) is None:
            raise
        logging.getLogger(__name__).warning("%s, so its attention backends are not registered", fault)
        return
    from vllm.platforms import current_platform

    if current_platform.is_cpu():
        _honour_the_flag(type(current_platform))


def _honour_the_flag(platform: Any) -> None:
    """vLLM's CPU platform takes its own backend whichever was asked for."""
    own_choice = platform.get_attn_backend_cls

    def choose(selected_backend: Any, attn_selector_config: Any, **others: Any) -> Any:
        if getattr(selected_backend, "name", None) not in _BACKENDS:
            return own_choice(selected_backend, attn_selector_config, **others)
        backend = selected_backend.get_class()
        if reasons := backend.validate_configuration(
            device_capability=None, **attn_selector_config._asdict()
        ):
            raise ValueError(f"{selected_backend.name} cannot serve this configuration: {'; '.join(reasons)}")
        return selected_backend.get_path()

    platform.get_attn_backend_cls = staticmethod(choose)
