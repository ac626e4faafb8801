"""The few checks that must precede an allocation. The extension makes all the others."""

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


def device_or_default(operation: str, device: str | torch.device | None) -> torch.device:
    """By default the current GPU, if both torch and this build can use it. "cuda" gains its index."""
    if device is None:
        backends = [backend for *_, backend in _core.gpus()] if torch.cuda.is_available() else []
        device = "cuda" if backends and backends[torch.cuda.current_device()] else "cpu"
    return torch.empty(0, device=usable_device(operation, device)).device
