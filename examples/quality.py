"""Prints the table of docs/generation.md: perplexity and KL divergence for each weight and cache format.

python examples/quality.py TEXT_FILE [--model DIR_OR_HUB_ID] [--tokens N]
"""

from dataclasses import replace
from pathlib import Path

import typer

from latens._decoder.checkpoint import Checkpoint, hub_id, locate
from latens._decoder.network import Network, choose_formats
from latens._decoder.quality import compare, windows_of
from latens._decoder.text import Text
from latens._terminal import DEFAULT_MODEL, choose_device, one_line_errors, progress

WEIGHTS = ["bf16", "fp8", "nvfp4", "mxfp4"]
CACHES = ["bf16", "fp8", "nvfp4"]
NEAREST = [("nvfp4", "bf16"), ("bf16", "nvfp4"), ("nvfp4", "nvfp4")]


def main(text_file: Path, model: str = DEFAULT_MODEL, tokens: int = 4096) -> None:
    device, checkpoint = choose_device(None), Checkpoint(locate(model))
    text = Text(checkpoint.folder, hub_id(model))
    ids = text.plain(text_file.read_text("utf-8-sig"))[: tokens + (not text.start)]
    windows = windows_of(ids, text.start, checkpoint.config.context)

    cells = [(weights, cache, "search") for weights in WEIGHTS for cache in CACHES]
    cells += [(weights, cache, "nearest") for weights, cache in NEAREST]
    converted = {}
    for weights, method in {(weights, method) for weights, _, method in cells}:
        formats = choose_formats(weights, "bf16", checkpoint.format, checkpoint.plain_format, device)
        converted[weights, method] = Network(checkpoint, replace(formats, method=method), device)
    networks = [converted[weights, method].with_cache(cache) for weights, cache, method in cells]
    with progress("tokens", sum(len(window) - 1 for window in windows)) as advance:
        scores = dict(zip(cells, compare(networks, windows, advance=advance), strict=True))

    print("| Weights |", " | ".join(f"`{cache}` cache" for cache in CACHES), "|")
    print("|---" * (1 + len(CACHES)) + "|")
    for weights in WEIGHTS:
        row = (scores[weights, cache, "search"] for cache in CACHES)
        print(f"| `{weights}` |", " | ".join(f"{s.perplexity:.2f}, {s.kl:.4f}" for s in row), "|")
    print("\n| Weights | Cache | KL by `nearest` | The default's is less by |\n|---|---|---|---|")
    for weights, cache in NEAREST:
        default, nearest = (scores[weights, cache, method].kl for method in ("search", "nearest"))
        print(f"| `{weights}` | `{cache}` | {nearest:.4f} | {1 - default / nearest:.0%} |")


if __name__ == "__main__":
    with one_line_errors():
        typer.run(main)
