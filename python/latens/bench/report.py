"""Results as JSON holds them, and as a table."""

import json
from pathlib import Path
from typing import Any, TypedDict

from rich import box
from rich.table import Table

from latens._terminal import console
from latens.bench import recorded
from latens.bench.suite import Row


class Report(TypedDict):
    device: str
    commit: str | None
    torch: str
    limits: dict[str, float]
    rows: dict[str, dict[str, Any]]  # the fields of a Row
    failures: dict[str, str]


def rows_of(report: Report) -> dict[str, Row]:
    return {name: Row(**fields) for name, fields in report["rows"].items()}


def load(path: Path) -> Report:
    try:
        report: Report = json.loads(path.read_text())
        _lines(report)  # reads every field that is shown
    except (ValueError, KeyError, TypeError, AttributeError, ZeroDivisionError) as error:
        raise ValueError(f"expected JSON written by `latens bench`; {str(path)!r} has {error!r}") from None
    return report


def show(report: Report) -> None:
    out = console()
    for line in _lines(report):
        out.print(line)


def microseconds(us: float) -> str:
    return f"{us:.1f}" if us < 100 else f"{us:.0f}"


def _lines(report: Report) -> list[Table | str]:
    rows = rows_of(report)
    table = Table("row", box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False, collapse_padding=True)
    table.columns[0].no_wrap = True
    for heading in ("µs", "GB/s", "TFLOP/s", "limit"):
        table.add_column(heading, justify="right", no_wrap=True)
    table.add_column("speed-up over (peer's µs)")
    for name, row in rows.items():
        peers = row.peers | {f"{peer}*": us for peer, us in row.recorded_peers.items()}
        ratios = [f"{us / row.us:.2f}x {peer} ({microseconds(us)})" for peer, us in peers.items()]
        rates = [f"{row.gb_s:.0f}", f"{row.tflop_s:.3g}", f"{row.share:.0%}"]
        table.add_row(name, microseconds(row.us), *(rates if row.gb_s else [""] * 3), ", ".join(ratios))

    limits = report["limits"]
    lines: list[Table | str] = [
        f"{report['device']}: PyTorch reads {limits['gb_s']:.0f} GB/s and multiplies at "
        f"{limits['tflop_s']:.3g} TFLOP/s. Peers run on BF16.",
        table,
    ]
    if any(row.recorded_peers for row in rows.values()):
        lines.append(f"* Not from this run: {recorded.SOURCE}.")
    for name, row in rows.items():
        lines += [f"{peer} did not run {name}: {why}" for peer, why in row.refusals.items()]
    return lines + [f"FAILED {name}: {why}" for name, why in report["failures"].items()]
