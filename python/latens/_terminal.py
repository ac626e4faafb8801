"""What the command line and the demo share: plain output, one-line errors, and their defaults.

It imports torch only where it needs it, so that `--help` answers at once.
"""

import os
import re
import signal
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from rich import box
from rich.console import Console
from rich.progress import MofNCompleteColumn, Progress
from rich.table import Table

from latens import _files

if TYPE_CHECKING:
    import torch

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_LOG_SECONDS = 5


def console(*, stderr: bool = False) -> Console:
    """A console that prints text as it is, and leaves a piped table unwrapped."""
    stream = sys.stderr if stderr else sys.stdout
    width = None if stream.isatty() else 200
    return Console(stderr=stderr, width=width, markup=False, emoji=False, highlight=False)


def table_of(*headings: str) -> Table:
    """A heading that starts with > is a column of numbers. Only a last column of text wraps."""
    table = Table(box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    for heading in headings:
        numbers = heading.startswith(">")
        no_wrap = numbers or heading != headings[-1]
        table.add_column(heading.lstrip(">"), justify="right" if numbers else "left", no_wrap=no_wrap)
    return table


@contextmanager
def one_line_errors() -> Iterator[None]:
    """Ends the program with one line where the cause is the user's input or machine."""
    if not sys.stderr.isatty():
        os.environ.setdefault("HF_HUB_DISABLE_PROGRESS_BARS", "1")
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")  # its advice is for its own users
    try:
        yield
    except (ValueError, OSError, ModuleNotFoundError, MemoryError, RuntimeError) as error:
        message = " ".join(str(error).split())
        # Neither torch's CPU allocator nor the CUDA runtime has a class for this.
        starved = isinstance(error, MemoryError) or re.search("allocate memory|out of memory", message)
        if isinstance(error, RuntimeError) and not starved:
            raise
        raise SystemExit(f"latens: {'too little memory: ' if starved else ''}{message}") from None


@contextmanager
def ending_cleanly() -> Iterator[None]:
    """`kill` and a closed terminal act as Ctrl-C does, unless they are ignored, as under nohup."""
    fatal = [
        number for number in (signal.SIGTERM, signal.SIGHUP) if signal.getsignal(number) == signal.SIG_DFL
    ]
    for number in fatal:
        signal.signal(number, signal.default_int_handler)
    try:
        yield
    finally:
        for number in fatal:
            signal.signal(number, signal.SIG_DFL)


@contextmanager
def progress(unit: str, total: int) -> Iterator[Callable[[int], object]]:
    """Gives a function that counts work done. A terminal gets a bar, and a log a line now and then."""
    log = console(stderr=True)
    columns = *Progress.get_default_columns(), MofNCompleteColumn()
    bar = Progress(*columns, console=log, transient=True, disable=not log.is_terminal)
    task = bar.add_task(unit, total=total)
    logged = time.monotonic()

    def advance(count: int) -> None:
        nonlocal logged
        bar.advance(task, count)
        if not log.is_terminal and time.monotonic() - logged > _LOG_SECONDS:
            logged = time.monotonic()
            log.print(f"{bar.tasks[0].completed:.0f}/{total} {unit}")

    with bar:
        yield advance


def read_text(file: Path) -> str:
    """`-` is standard input. Line endings, a byte-order mark and final newlines make no difference."""
    piped = str(file) == "-"
    try:
        with open(0 if piped else file, encoding="utf-8-sig", closefd=not piped) as stream:
            return stream.read().rstrip("\n")
    except UnicodeDecodeError as error:
        raise ValueError(f"{'standard input' if piped else file} must be UTF-8 text: {error}") from None


def write_whole(path: Path, data: bytes) -> None:
    """For a command, which may be killed meanwhile."""
    with ending_cleanly():
        _files.write_whole(path, data)


def find_model(folder: Path | None, hint: str) -> tuple[str, Path]:
    """A model's name and folder: the user's, or else the default from the hub or its local cache."""
    from latens._decoder.checkpoint import locate

    if folder is not None:
        if not (folder / "config.json").is_file():
            raise ValueError(f"the model must be a folder that holds config.json; got {str(folder)!r}")
        return str(folder), folder
    try:
        return DEFAULT_MODEL, locate(DEFAULT_MODEL)
    except OSError:
        raise OSError(f"cannot download {DEFAULT_MODEL}; name a local model folder: {hint}") from None


def choose_device(name: str | None) -> "torch.device":
    from latens._checks import device_or_default

    return device_or_default("--device", name)


def device_name(device: "torch.device") -> str:
    import torch

    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"CPU, {torch.get_num_threads()} threads"
