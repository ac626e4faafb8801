"""A report as a picture: each row's speed beside its fastest peer's."""

import io
import textwrap
from pathlib import Path

from matplotlib.figure import Figure

from latens.bench import recorded
from latens.bench.report import Report, microseconds, rows_of

_COLOURS = {"nvfp4": "#0b7a5b", "fp8": "#3f88c5", "": "#8a8f98"}


def draw(report: Report, path: Path) -> None:
    names, ratios, labels = [], [], []
    rows = rows_of(report)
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
        names.append(name)
        ratios.append(peers[peer] / row.us)
        labels.append(f"{ratios[-1]:.2f}x   {microseconds(row.us)} µs; {peer} {microseconds(peers[peer])}")
    if not names:
        raise ValueError("no row has a peer to be plotted against")

    figure = Figure(figsize=(9, 1.6 + 0.3 * len(names)), layout="constrained")
    axes = figure.subplots()
    colours = [next(c for word, c in _COLOURS.items() if word in name) for name in names]
    bars = axes.barh(names, ratios, color=colours, height=0.7)
    backdrop = {"facecolor": "white", "edgecolor": "none", "pad": 1}
    axes.bar_label(bars, labels, padding=4, fontsize=8, bbox=backdrop)
    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xlim(0, 1.45 * max(1, *ratios))
    axes.set_ylim(len(names) - 0.4, -0.6)
    axes.set_xlabel("speed relative to the fastest peer on BF16")
    axes.set_title(f"Latens on {report['device']}", loc="left", parse_math=False)
    axes.spines[["top", "right"]].set_visible(False)
    if any("*" in label for label in labels):
        figure.supxlabel(textwrap.fill(f"* {recorded.SOURCE}", 140), fontsize=7)

    picture = io.BytesIO()  # a failure while drawing leaves no part of a file
    figure.savefig(picture, format=path.suffix[1:], dpi=150)
    path.write_bytes(picture.getvalue())
