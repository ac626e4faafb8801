"""The implementation of `latens bench`. The command is public; nothing in this package is."""

import contextlib
import fnmatch
import gc
import importlib.metadata
from collections.abc import Sequence

import torch
from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn

from latens import _core
from latens._terminal import console, device_name
from latens.bench import append, decode, entries, gemm, generate, prefill, selection, serve, sparse, timing
from latens.bench.report import Report
from latens.bench.suite import Row, Suite, WrongResultError

__all__: list[str] = []

SUITES: dict[str, Suite] = {
    "decode": decode,
    "prefill": prefill,
    "append": append,
    "sparse": sparse,
    "entries": entries,
    "selection": selection,
    "gemm": gemm,
    "generate": generate,
}
SERVE = "serve"  # its rows share engines, so they are measured together, and only if named

_PEERS = ("vllm", "flashinfer-python", "humming-kernels")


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
                f"expected a suite ({', '.join([*SUITES, SERVE])}), a glob that matches its rows on "
                f"{device}, or a row name such as mla-nvfp4-h24-q2-7x5000; got {argument!r}"
            )
        rows |= found
    return rows


def run(
    arguments: Sequence[str],
    device: torch.device,
    *,
    peers: bool = True,
    settings: serve.Settings | None = None,
) -> Report:
    """Measures the selected rows. One whose result is wrong is listed as a failure, untimed."""
    served = serve.select([word for word in arguments if word.startswith(SERVE)], settings)
    others = [word for word in arguments if not word.startswith(SERVE)]
    selected = select(others, device) if others or not served else {}
    report = Report(
        device=device_name(device),
        commit=_core.commit,
        torch=str(torch.__version__),
        versions=_versions() if device.type == "cuda" or served else {},
        limits={},
        rows={},
        engines={},
        failures={},
    )
    with torch.cuda.device(device) if device.type == "cuda" else contextlib.nullcontext():
        if selected:
            _run_kernels(selected, device, peers, report)
        if served:
            gc.collect()
            report["engines"] = serve.measure(served, device, settings or serve.Settings(), peers=peers)
    for name, contenders in report["engines"].items():
        try:
            report["rows"][name] = vars(serve.row_of(name, contenders))
        except serve.EngineError as error:
            report["failures"][name] = str(error)
    return report


def _versions() -> dict[str, str]:
    versions = {}
    for package in _PEERS:
        with contextlib.suppress(importlib.metadata.PackageNotFoundError):
            versions[package] = importlib.metadata.version(package)
    return versions


def _run_kernels(selected: dict[str, Suite], device: torch.device, peers: bool, report: Report) -> None:
    log = console(stderr=True)
    columns = BarColumn(), MofNCompleteColumn(), TextColumn("{task.description}", markup=False)
    # A refresh thread would compete with the kernels that are timed on the CPU.
    progress = Progress(
        *columns, console=log, transient=True, auto_refresh=False, disable=not log.is_terminal
    )
    rows: dict[str, Row] = {}
    with progress, contextlib.ExitStack() as stack:
        stack.callback(gc.unfreeze)
        task = progress.add_task("the device's limits", total=len(selected))
        limits = timing.limits(device)
        for done, (name, suite) in enumerate(selected.items()):
            progress.update(task, completed=done, description=name, refresh=True)
            gc.collect()  # the last row's calls and its inputs refer to each other
            gc.freeze()  # and the libraries' own objects take longer to search than a row to time
            try:
                rows[name] = suite.measure(name, device, peers=peers)
            except WrongResultError as error:
                report["failures"][name] = str(error)
                continue
            if not log.is_terminal:
                log.print(f"{done + 1}/{len(selected)} {name} {rows[name].us:.1f} µs")
    report["limits"] = set_shares(list(rows.values()), limits)
    report["rows"] = {name: vars(row) for name, row in rows.items()}


def set_shares(rows: Sequence[Row], probed: dict[str, float]) -> dict[str, float]:
    """Gives the limits: the best rates that PyTorch or a row has shown the device to have."""
    limits = dict(probed)
    units = ["fp8_tflop_s" if row.fp8_products and "fp8_tflop_s" in limits else "tflop_s" for row in rows]
    for row, unit in zip(rows, units, strict=True):
        limits["gb_s"], limits[unit] = max(limits["gb_s"], row.gb_s), max(limits[unit], row.tflop_s)
    for row, unit in zip(rows, units, strict=True):
        row.share = max(row.gb_s / limits["gb_s"], row.tflop_s / limits[unit])
    return limits
