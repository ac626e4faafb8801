"""Models whose attention layers pass vLLM's backends by. Each is built with Latens' subclass instead."""

import contextlib
import importlib
import sys
from collections.abc import Iterator
from typing import Any
from unittest.mock import patch

from latens.integrations._serving import require_interface
from latens.integrations.vllm import _interface


@contextlib.contextmanager
def adapted(model_config: Any) -> Iterator[None]:
    """While the model and its draft are built."""
    from vllm.model_executor.model_loader import get_model_cls

    get_model_cls(model_config)  # imports the modules that build its layers, whatever wraps them
    with contextlib.ExitStack() as undo:
        for family, needs in _interface.TO_ADAPT.items():
            if (theirs := sys.modules.get(f"vllm.models.{family}.nvidia.model")) is not None:
                require_interface("vllm", _interface.TO_SERVE | needs)
                ours = importlib.import_module(f"{__name__}.{family}")
                undo.enter_context(patch.multiple(theirs, **ours.REPLACEMENTS))
        yield
