"""The SGLang plugin: `--attention-backend latens`. docs/engines.md is the manual."""

from typing import Any

from latens.integrations._serving import release_fault

__all__ = ["register"]


def register() -> None:
    """The entry point. It changes nothing for an engine that does not ask for Latens."""
    try:
        from sglang.srt.arg_groups.choices import add_attention_backend_choices
        from sglang.srt.layers.attention.attention_registry import register_attention_backend
    except ImportError as error:
        raise ImportError(release_fault("sglang") or str(error)) from error  # SGLang logs it, and goes on
    register_attention_backend("latens")(_create)
    add_attention_backend_choices(["latens"])


def _create(model_runner: Any) -> Any:
    if fault := release_fault("sglang"):
        raise ValueError(fault)
    from latens.integrations.sglang._backend import LatensBackend

    return LatensBackend(model_runner)
