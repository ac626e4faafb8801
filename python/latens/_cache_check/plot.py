"""A report as a picture: each format's KL and recall, and each layer's error."""

import math
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, PercentFormatter

from latens._cache_check.report import RUINOUS_KL, SAFE_KL, Report, Row, quantized, shown
from latens._figures import AMBER, GREEN, GREY, RED, save

_COLOURS = {"reference": GREY, "safe": GREEN, "lossy": AMBER, "ruined": RED}
_LINES = {"fp8": "#2f6db5", "fp8_block": "#7fb2d9", "nvfp4": "#5b3a8c"}
_LEAST_KL = 1e-4  # where the logarithmic axis starts


def draw(report: Report, path: Path) -> None:
    figure = Figure(figsize=(9, 6), layout="constrained")
    figure.suptitle(f"Quantized caches on {report['model']}", x=0.01, ha="left", parse_math=False)
    grid = figure.add_gridspec(2, 2 if report["codes"] else 1, height_ratios=[2, 3])
    _draw_kl(figure.add_subplot(grid[0, 0]), quantized(report))
    if report["codes"]:
        _draw_recall(figure.add_subplot(grid[0, 1]), report)
    _draw_layers(figure.add_subplot(grid[1, :]), quantized(report))
    save(figure, path)


def _draw_bars(axes: Axes, title: str, rows: dict[str, Row], lengths: list[float], labels: list[str]) -> None:
    names = [f"{name}\n{row['bytes_per_token']:,} B/token" for name, row in rows.items()]
    bars = axes.barh(names, lengths, color=[_COLOURS[row["verdict"]] for row in rows.values()], height=0.6)
    axes.bar_label(bars, labels, padding=4, fontsize=8, bbox={"facecolor": "white", "edgecolor": "none"})
    axes.invert_yaxis()
    axes.set_title(title, loc="left", fontsize=10)


def _draw_kl(axes: Axes, rows: dict[str, Row]) -> None:
    lengths = [max(row["kl"] or 0, _LEAST_KL) for row in rows.values()]
    labels = [f"{shown(row['kl'], '.4f')}, {row['verdict']}" for row in rows.values()]
    _draw_bars(axes, "KL, nats a token", rows, lengths, labels)
    axes.set(xscale="log", xlim=(_LEAST_KL, 40 * max(RUINOUS_KL, *lengths)))
    for limit, colour in (SAFE_KL, GREEN), (RUINOUS_KL, RED):
        axes.axvline(limit, color=colour, linewidth=0.8, linestyle="--", zorder=0)


def _draw_recall(axes: Axes, report: Report) -> None:
    rows = report["formats"]
    labels = [f"{row['codes_recalled']} of {report['codes']} recalled" for row in rows.values()]
    lengths = [row["code_probability"] or 0 for row in rows.values()]
    _draw_bars(axes, "Probability of a hidden code", rows, lengths, labels)
    axes.set(xlim=(0, 1.4), xticks=[0, 0.25, 0.5, 0.75, 1])


def _draw_layers(axes: Axes, rows: dict[str, Row]) -> None:
    for name, row in rows.items():
        errors = {layer: math.nan if error is None else error for layer, error in row["layer_errors"].items()}
        axes.plot(list(errors), list(errors.values()), "o-", markersize=3, color=_LINES[name], label=name)
        for layer in row["worst_layers"]:
            axes.annotate(str(layer), (layer, errors[layer]), (3, 3), textcoords="offset points", fontsize=8)
    axes.set_title("Error of each layer's attention, given exact inputs", loc="left", fontsize=10)
    axes.set(xlabel="layer", ylim=(0, None))
    axes.xaxis.set_major_locator(MaxNLocator(integer=True))
    axes.yaxis.set_major_formatter(PercentFormatter(1))
    axes.legend(frameon=False)
