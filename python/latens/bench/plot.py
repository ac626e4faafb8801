"""A report as a picture: each row's speed beside its fastest peer's, and sparse beside dense by length."""

import io
import string
import textwrap
from collections import defaultdict
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from latens.bench import recorded
from latens.bench.report import Report, microseconds, rows_of
from latens.bench.suite import DENSE, Row

_Bar = tuple[str, float, str]  # a row's name, its ratio and its label
_COLOURS = {"nvfp4": "#0b7a5b", "fp8": "#3f88c5", "": "#8a8f98"}


def draw(report: Report, path: Path) -> None:
    rows = rows_of(report)
    curves = _curves(rows)
    bars = _bars({name: row for name, row in rows.items() if name.rstrip(string.digits) not in curves})
    if not bars and not curves:
        raise ValueError("no row has a peer to be plotted against")

    heights = [1.6 + 0.3 * len(bars)] * bool(bars) + [3.4] * bool(curves)
    figure = Figure(figsize=(9, sum(heights)), layout="constrained")
    figure.suptitle(f"Latens on {report['device']}", x=0.01, ha="left", parse_math=False)
    grid = figure.add_gridspec(len(heights), max(len(curves), 1), height_ratios=heights)
    if bars:
        _draw_bars(figure.add_subplot(grid[0, :]), bars)
    for column, (stem, points) in enumerate(curves.items()):
        _draw_curve(figure.add_subplot(grid[-1, column]), stem, points)
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    if any("*" in label for _, _, label in bars):
        figure.supxlabel(textwrap.fill(f"* {recorded.SOURCE}", 140), fontsize=7)

    picture = io.BytesIO()  # a failure while drawing leaves no part of a file
    figure.savefig(picture, format=path.suffix[1:], dpi=150)
    path.write_bytes(picture.getvalue())


def _bars(rows: dict[str, Row]) -> list[_Bar]:
    bars = []
    has_tuned_peers = any(row.recorded_peers and row.gb_s for row in rows.values())
    for name, row in rows.items():
        # A peer that ran here replaces its own recorded time.
        peers = {f"{p}*": us for p, us in row.recorded_peers.items() if p not in row.peers}
        peers |= row.peers
        if not peers or (has_tuned_peers and set(peers) == {"PyTorch"}):
            continue  # beside tuned peers, a ratio to PyTorch alone would mislead
        if not row.gb_s:
            continue  # planning is not a kernel's speed
        peer = min(peers, key=peers.__getitem__)
        ratio = peers[peer] / row.us
        bars.append(
            (name, ratio, f"{ratio:.2f}x   {microseconds(row.us)} µs; {peer} {microseconds(peers[peer])}")
        )
    return bars


def _draw_bars(axes: Axes, bars: list[_Bar]) -> None:
    names, ratios, labels = zip(*bars, strict=True)
    colours = [next(c for word, c in _COLOURS.items() if word in name) for name in names]
    backdrop = {"facecolor": "white", "edgecolor": "none", "pad": 1}
    axes.bar_label(
        axes.barh(names, ratios, color=colours, height=0.7), labels, padding=4, fontsize=8, bbox=backdrop
    )
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlim(0, 1.45 * max(1, *ratios))
    axes.set_ylim(len(names) - 0.4, -0.6)
    axes.set_xlabel("speed relative to the fastest peer")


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
    axes.loglog(lengths, [points[n].peers[DENSE] for n in lengths], "o-", color=_COLOURS[""], label=DENSE)
    axes.loglog(
        lengths,
        [points[n].us for n in lengths],
        "o-",
        color=_COLOURS["nvfp4"],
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
