"""The few checks that must precede an allocation. The extension makes all the others."""

import warnings
from numbers import Integral

import torch

from latens import _core


def require_tensor(operation: str, name: str, value: object) -> None:
    if not isinstance(value, torch.Tensor):
        raise TypeError(f"{operation}: {name} must be a torch.Tensor, got {type(value).__name__}")
    if value.layout is not torch.strided:
        raise ValueError(f"{operation}: {name} must be a strided tensor, got {value.layout}")
    if not (value.is_cuda or value.is_cpu):
        raise ValueError(f"{operation}: {name} must be on a cpu or cuda device, got {value.device}")


def require_sizes(operation: str, least: int, **sizes: object) -> None:
    for name, size in sizes.items():
        if isinstance(size, bool) or not isinstance(size, Integral):
            raise TypeError(f"{operation}: {name} must be an int, got {type(size).__name__}")
        if int(size) < least:
            raise ValueError(f"{operation}: {name} must be at least {least}, got {size}")


def require_dtype(operation: str, out_dtype: object, *allowed: torch.dtype) -> None:
    if out_dtype not in allowed:
        expected = " or ".join(map(str, dict.fromkeys(allowed)))
        raise TypeError(f"{operation}: out_dtype must be {expected}, got {out_dtype!r}")


def is_recording(device: torch.device) -> bool:
    """Whether calls are going into a graph, torch.compile's or CUDA's, so that no tensor can be read."""
    return torch.compiler.is_compiling() or (
        device.type == "cuda" and torch.cuda.is_current_stream_capturing()
    )


def usable_device(operation: str, device: str | torch.device) -> torch.device:
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())] if str(device) != "cpu" else []
    names = ["cpu", *(["cuda", *gpus] if gpus else [])]
    if str(device) not in names:
        raise ValueError(f"{operation}: device must be one of {', '.join(names)} here, got {device!r}")
    return torch.device(device)


def _runs_on_current_gpu(operation: str) -> bool:
    """Warns where it does not, as the CPU is then far slower than the user expects."""
    gpus, index = _core.gpus(), torch.cuda.current_device()
    if gpus and gpus[index][2]:
        return True
    if gpus or not _core.architectures:  # otherwise the driver is too old, and `gpus` has said so
        kernels = ", ".join(f"sm_{number}" for number in _core.architectures) or "no GPU"
        message = f"{operation}: taking the CPU, not cuda:{index}: this build has kernels for {kernels}"
        warnings.warn(message, RuntimeWarning, stacklevel=4)
    return False


def device_or_default(operation: str, device: str | torch.device | None) -> torch.device:
    """By default the current GPU, if both torch and this build can use it. "cuda" gains its index."""
    if device is None:
        device = "cuda" if torch.cuda.is_available() and _runs_on_current_gpu(operation) else "cpu"
    return torch.empty(0, device=usable_device(operation, device)).device
