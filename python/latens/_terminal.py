"""What the command line and the demo share: plain output, one-line errors and the device option."""

import re
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from rich.console import Console


def console(*, stderr: bool = False) -> Console:
    """A console that prints text as it is, and leaves a piped table unwrapped."""
    stream = sys.stderr if stderr else sys.stdout
    width = None if stream.isatty() else 200
    return Console(stderr=stderr, width=width, markup=False, emoji=False, highlight=False)


@contextmanager
def one_line_errors() -> Iterator[None]:
    """Ends the program with one line where the cause is the user's input or machine."""
    try:
        yield
    except (ValueError, OSError, ModuleNotFoundError, torch.cuda.OutOfMemoryError) as error:
        raise SystemExit("latens: " + " ".join(str(error).split())) from None


def choose_device(name: str | None) -> torch.device:
    """The named device, or by default the first GPU if there is one."""
    gpus = torch.cuda.device_count() if torch.cuda.is_available() else 0
    if name is None:
        name = "cuda" if gpus else "cpu"
    if name == "cpu":
        return torch.device("cpu")
    match = re.fullmatch(r"cuda(?::(\d+))?", name)
    index = int(match[1] or 0) if match else gpus
    if index >= gpus:
        present = ["cpu", *(f"cuda:{i}" for i in range(gpus))]
        raise ValueError(f"device must be one of {', '.join(present)}; got {name!r}")
    return torch.device("cuda", index)


def device_name(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"CPU, {torch.get_num_threads()} threads"
