"""The implementation of `latens bench`. The command is public; nothing in this package is."""

import fnmatch
import gc
from collections.abc import Sequence
from contextlib import nullcontext

import torch
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from latens import _core
from latens._terminal import console, device_name
from latens.bench import decode, gemm, generate, prefill, recorded, selection, sparse, timing
from latens.bench.report import Report
from latens.bench.suite import Suite, WrongResultError

__all__: list[str] = []

SUITES: dict[str, Suite] = {
    "decode": decode,
    "prefill": prefill,
    "sparse": sparse,
    "selection": selection,
    "gemm": gemm,
    "generate": generate,
}


def select(arguments: Sequence[str], device: torch.device) -> dict[str, Suite]:
    """The rows that suite names, globs and row names stand for, each with its suite."""
    rows: dict[str, Suite] = {}
    for argument in arguments or list(SUITES):
        found: dict[str, Suite] = {}
        for suite_name, suite in SUITES.items():
            glob = "*" if argument == suite_name else argument
            names = [argument] if suite.parse(argument) else fnmatch.filter(suite.rows(device), glob)
            found |= dict.fromkeys(names, suite)
        if not found:
            raise ValueError(
                f"expected a suite ({', '.join(SUITES)}), a glob that matches its rows on {device}, "
                f"or a row name such as mla-nvfp4-h24-q2-7x5000; got {argument!r}"
            )
        rows |= found
    return rows


def run(arguments: Sequence[str], device: torch.device, *, peers: bool = True) -> Report:
    """Measures the selected rows. One whose result is wrong is listed as a failure, untimed."""
    selected = select(arguments, device)
    log = console(stderr=True)
    columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}", markup=False)
    # A refresh thread would compete with the kernels that are timed on the CPU.
    progress = Progress(
        *columns, console=log, transient=True, auto_refresh=False, disable=not log.is_terminal
    )
    with progress, torch.cuda.device(device) if device.type == "cuda" else nullcontext():
        task = progress.add_task("the device's limits", total=len(selected))
        limits = timing.limits(device)
        report = Report(
            device=device_name(device),
            commit=_core.commit,
            torch=str(torch.__version__),
            limits=limits,
            rows={},
            failures={},
        )
        for done, (name, suite) in enumerate(selected.items()):
            progress.update(task, completed=done, description=name, refresh=True)
            gc.collect()  # the last row's calls and its inputs refer to each other
            try:
                row = suite.measure(name, device, peers=peers)
            except WrongResultError as error:
                report["failures"][name] = str(error)
                continue
            row.share = max(row.gb_s / limits["gb_s"], row.tflop_s / limits["tflop_s"])
            if report["device"] != recorded.DEVICE:
                row.recorded_peers = {}
            report["rows"][name] = vars(row)
            if not log.is_terminal:
                log.print(f"{done + 1}/{len(selected)} {name} {row.us:.1f} µs")
    return report
