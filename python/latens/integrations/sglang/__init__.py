"""The SGLang plugin: `--attention-backend latens`. docs/sglang.md is the manual."""

import contextlib
from typing import Any

from latens.integrations._serving import check_release, require_interface
from latens.integrations.sglang import _interface

__all__ = ["register"]


def register() -> None:
    """The entry point. It changes nothing for an engine that does not ask for Latens."""
    require_interface("sglang", _interface.REGISTRY)  # SGLang logs the error, and goes on
    from sglang.srt.arg_groups import choices
    from sglang.srt.layers.attention.attention_registry import register_attention_backend

    register_attention_backend(_interface.NAME)(_create)
    choices.add_attention_backend_choices([_interface.NAME])
    choices.add_draft_attention_backend_choices([_interface.NAME])
    with contextlib.suppress(ImportError):  # `_create` says what is missing, to those who ask for Latens
        require_interface("sglang", _interface.START_UP)
        from latens.integrations.sglang import _arguments, _pools

        _arguments.install()
        _pools.install()


def _create(model_runner: Any) -> Any:
    check_release("sglang")
    require_interface("sglang", _interface.START_UP | _interface.BACKEND)
    require_interface("sglang", _interface.CALIBRATION)
    from latens.integrations.sglang import _backend, _calibration

    _calibration.install()
    if model_runner.is_draft_worker:
        require_interface("sglang", _interface.DRAFTS)
        _backend.install_drafts()
    return _backend.LatensBackend(model_runner)
