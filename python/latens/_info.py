"""What this build holds and what it finds on this machine, for the command line."""

from typing import Any

import torch

from latens import _core


def describe() -> dict[str, Any]:
    """A GPU's `backend` is the one that "auto" prefers there, or None if this build cannot run on it."""
    return {
        "version": _core.version,
        "commit": _core.commit,
        "cpu_instruction_set": _core.instruction_set(),
        "threads": torch.get_num_threads(),
        "architectures": [f"sm_{number}" for number in _core.architectures],
        "gpus": [
            {"name": name, "architecture": f"sm_{capability}", "backend": backend}
            for name, capability, backend in _core.gpus()
        ],
    }
