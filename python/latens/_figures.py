"""What the commands' plots share."""

import io
from pathlib import Path

from matplotlib.figure import Figure

from latens._terminal import write_whole

GREEN, AMBER, RED, GREY = "#0b7a5b", "#d9a033", "#c8553d", "#8a8f98"


def save(figure: Figure, path: Path) -> None:
    for axes in figure.axes:
        axes.spines[["top", "right"]].set_visible(False)
    picture = io.BytesIO()
    figure.savefig(picture, format=path.suffix[1:], dpi=150)
    write_whole(path, picture.getvalue())
