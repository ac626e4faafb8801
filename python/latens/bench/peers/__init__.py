"""Other libraries' kernels, checked and then timed in this process."""

import importlib.util
from collections.abc import Callable, Iterable, Sequence

import torch

from latens.bench import timing

# A peer's name, and a function that checks one form of it and gives a call for each copy of its inputs.
Peer = tuple[str, Callable[[], Sequence[timing.Call]]]
Results = tuple[dict[str, float], dict[str, str]]


def time_peers(peers: Iterable[Peer], device: torch.device) -> Results:
    """Each peer's time in its fastest form, and the reason of each that is wrong or could not run."""
    times: dict[str, float] = {}
    refusals: dict[str, str] = {}
    for name, checked_calls in peers:
        try:
            us = timing.microseconds(checked_calls(), device)
        except Exception as error:  # a library may fail in any way, and the row still has its own time
            refusals[name] = f"{type(error).__name__}: {error}".splitlines()[0]
        else:
            times[name] = min(us, times.get(name, us))
    return times, {name: why for name, why in refusals.items() if name not in times}


def usable(package: str, device: torch.device) -> bool:
    """The kernels that we take from vLLM's wheel are for Hopper alone."""
    if device.type != "cuda" or importlib.util.find_spec(package) is None:
        return False
    return package != "vllm" or torch.cuda.get_device_capability(device)[0] == 9
