"""The `latens` command."""

import importlib.util
import json
from pathlib import Path
from typing import Annotated

import typer
from rich.table import Table

from latens import _info, bench
from latens._terminal import choose_device, console, one_line_errors
from latens.bench import report

__all__ = ["main"]

_app = typer.Typer(
    help="Attention over paged, compressed caches.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
)


@_app.command("info")
def _show_info() -> None:
    """Show this build and the devices that it can use."""
    info = _info.describe()
    table = Table.grid(padding=(0, 2))
    table.add_row("version", f"{info['version']}, commit {info['commit']}")
    table.add_row("GPU kernels", ", ".join(info["architectures"]) or "none in this build")
    table.add_row("cpu", f"{info['cpu_instruction_set']}, {info['threads']} threads")
    for index, gpu in enumerate(info["gpus"]):
        backend = f"backend {gpu['backend']}" if gpu["backend"] else "not supported by this build"
        table.add_row(f"cuda:{index}", f"{gpu['name']}, {gpu['architecture']}, {backend}")
    console().print(table)


@_app.command("bench")
def _bench(
    suites: Annotated[
        list[str] | None,
        typer.Argument(
            metavar="[SUITE]...",
            help="A suite (decode, prefill), a glob over its rows ('mla-nvfp4-*'), or any row name, such as "
            "mla-nvfp4-h24-q2-7x5000 or prefill-d64-2x3000. By default, every suite.",
        ),
    ] = None,
    json_file: Annotated[
        Path | None, typer.Option("--json", metavar="FILE", help="Write the results as JSON.")
    ] = None,
    plot_file: Annotated[
        Path | None, typer.Option("--plot", metavar="FILE", help="Draw them as .svg, .png or .pdf.")
    ] = None,
    device: Annotated[
        str | None, typer.Option(metavar="D", help="cpu, cuda or cuda:N. By default, a GPU if any.")
    ] = None,
    saved: Annotated[
        Path | None,
        typer.Option("--from-json", metavar="FILE", help="Show saved results; measure nothing."),
    ] = None,
) -> None:
    """Time Latens beside the other libraries that are installed."""
    _check_outputs(json_file, plot_file)
    if saved is None:
        results = bench.run(suites or [], choose_device(device))
    elif suites or device:
        raise ValueError("--from-json measures nothing, so it takes no suite and no --device")
    else:
        results = report.load(saved)
    report.show(results)
    if json_file is not None:
        json_file.write_text(json.dumps(results, indent=2) + "\n")
    if plot_file is not None:
        importlib.import_module("latens.bench.plot").draw(results, plot_file)
    if results["failures"]:
        raise typer.Exit(1)


def _check_outputs(json_file: Path | None, plot_file: Path | None) -> None:
    """Refuses now what would otherwise fail after the measurements."""
    for option, path in (("--json", json_file), ("--plot", plot_file)):
        if path is not None and (path.is_dir() or not path.parent.is_dir()):
            raise ValueError(f"{option} must name a file in an existing folder; got {str(path)!r}")
    if plot_file is None:
        return
    if plot_file.suffix not in {".svg", ".png", ".pdf"}:
        raise ValueError(f"--plot must end in .svg, .png or .pdf; got {str(plot_file)!r}")
    if importlib.util.find_spec("matplotlib") is None:
        raise ValueError("--plot needs matplotlib: pip install matplotlib")


def main() -> None:
    with one_line_errors():
        _app(prog_name="latens")
