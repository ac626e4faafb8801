"""A report as a picture: each row's speed beside its fastest peer's, and sparse beside dense by length."""

import string
from collections import defaultdict
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from latens._figures import GREEN, GREY, RED, save
from latens.bench.report import Report, fastest_peer, microseconds, rows_of
from latens.bench.suite import DENSE, Row

_Bar = tuple[str, float, str]  # a row's name, its ratio and its label
_COLOURS = {"won": GREEN, "lost": RED, "peer": GREY}


def draw(report: Report, path: Path, against: str | None = None) -> None:
    """`against` is the word by which the report's peers were chosen, if they were."""
    rows = rows_of(report)
    curves = _curves(rows)
    kernels = [name for name in rows if name.rstrip(string.digits) not in curves and rows[name].gb_s]
    panels = {
        "In the kernel": _bars({name: rows[name] for name in kernels}),
        "In vLLM: output tokens a second": _bars({n: rows[n] for n in report["engines"] if n in rows}),
    }
    panels = {title: bars for title, bars in panels.items() if bars}
    if not panels and not curves:
        raise ValueError("no row has a peer to be plotted against")

    heights = [0.9 + 0.27 * len(bars) for bars in panels.values()] + [3.4] * bool(curves)
    figure = Figure(figsize=(9, sum(heights) + 0.5), layout="constrained")
    figure.suptitle(f"Latens on {report['device']}", x=0.01, ha="left", parse_math=False)
    grid = figure.add_gridspec(len(heights), max(len(curves), 1), height_ratios=heights)
    for number, (title, bars) in enumerate(panels.items()):
        axes = figure.add_subplot(grid[number, :])
        _draw_bars(axes, bars, max(ratio for panel in panels.values() for _, ratio, _ in panel))
        axes.set_title(title, loc="left", fontsize=10)
        if number == len(panels) - 1:
            peer = f"{against} peer" if against else "peer"
            axes.set_xlabel(f"speed relative to the fastest {peer}; red is slower", parse_math=False)
    for column, (stem, points) in enumerate(curves.items()):
        _draw_curve(figure.add_subplot(grid[-1, column]), stem, points)
    save(figure, path)


def _bars(rows: dict[str, Row]) -> list[_Bar]:
    bars = []
    for name, row in rows.items():
        if (peer := fastest_peer(row)) is None:
            continue
        ratio = row.peers[peer] / row.us
        bars.append(
            (name, ratio, f"{ratio:.2f}x   {microseconds(row.us)} µs; {peer} {microseconds(row.peers[peer])}")
        )
    return bars


def _draw_bars(axes: Axes, bars: list[_Bar], best: float) -> None:
    names, ratios, labels = zip(*bars, strict=True)
    colours = [_COLOURS["won"] if round(ratio, 2) >= 1 else _COLOURS["lost"] for ratio in ratios]
    backdrop = {"facecolor": "white", "edgecolor": "none", "pad": 1}
    axes.bar_label(
        axes.barh(names, ratios, color=colours, height=0.7), labels, padding=4, fontsize=8, bbox=backdrop
    )
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlim(0, 1.6 * max(1, best))
    axes.set_ylim(len(names) - 0.4, -0.6)


def _curves(rows: dict[str, Row]) -> dict[str, dict[int, Row]]:
    """Sparse rows whose names differ only in the length at their end."""
    curves: dict[str, dict[int, Row]] = defaultdict(dict)
    for name, row in rows.items():
        if DENSE in row.peers:
            stem = name.rstrip(string.digits)
            curves[stem][int(name.removeprefix(stem))] = row
    return {stem: points for stem, points in curves.items() if len(points) > 1}


def _draw_curve(axes: Axes, stem: str, points: dict[int, Row]) -> None:
    lengths = sorted(points)
    axes.loglog(lengths, [points[n].peers[DENSE] for n in lengths], "o-", color=_COLOURS["peer"], label=DENSE)
    axes.loglog(
        lengths,
        [points[n].us for n in lengths],
        "o-",
        color=_COLOURS["won"],
        label="sparse, with selection",
    )
    for n, row in points.items():
        ratio = f"{row.peers[DENSE] / row.us:.1f}x"
        axes.annotate(ratio, (n, row.us), (3, -11), textcoords="offset points", fontsize=8)
    axes.set_xticks(lengths, [f"{n / 1024:g}K" if n < 2**20 else f"{n / 2**20:g}M" for n in lengths])
    axes.set_xticks([], minor=True)
    axes.set(title=f"{stem}N", xlabel="N, tokens of context", ylabel="µs")
    axes.margins(0.08)
    axes.legend(frameon=False)
