"""`make run`: a real model in each format, then MLA decode beside PyTorch."""

from pathlib import Path
from typing import Annotated

import torch
import typer
from rich import box
from rich.table import Table

from latens._decoder.model import Model
from latens._decoder.quality import compare
from latens._terminal import choose_device, console, device_name, find_model, one_line_errors
from latens.bench import decode
from latens.bench.report import microseconds

__all__: list[str] = []

_PROMPT = "Explain in a few sentences why the sky is blue."
_NEW_TOKENS = 64
# Of the weights and the cache.
_FORMATS = [
    ("bf16", "bf16"),
    ("fp16", "fp16"),
    ("bf16", "fp8"),
    ("bf16", "nvfp4"),
    ("fp8", "bf16"),
    ("nvfp4", "bf16"),
    ("nvfp4", "nvfp4"),
]


def _table(*headings: str) -> Table:
    table = Table(headings[0], box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in headings[1:]:
        table.add_column(heading, justify="right")
    return table


def _answer(folder: Path, prompt: str, device: torch.device) -> None:
    out = console()
    table = _table("weights", "cache", "weights' MB", "cache bytes/token", "tokens/s", "KL", "same top token")
    table.columns[1].justify = "left"
    original = Model.load(folder, "bf16", "bf16", device)
    window: list[int] = []
    for weights, cache in _FORMATS:
        model = Model.load(folder, weights, cache, device) if window else original
        list(model.generate(prompt, 2))  # loads the kernels
        out.print(f"\n{weights} weights, {cache} cache:", style="bold")
        run = model.generate(prompt, _NEW_TOKENS, temperature=0)
        for piece in run:
            print(piece, end="", flush=True)
        print()

        # Every format predicts along BF16's text, or one changed word would make the rest incomparable.
        window = window or run.prompt_ids + run.token_ids
        network = model._network
        quality = compare([original._network, network], [window], given=len(run.prompt_ids))[1]
        sizes = f"{network.nbytes / 1e6:,.0f}", f"{network.cache_bytes_per_token:,}"
        scores = f"{run.tokens_per_second:.1f}", f"{quality.kl:.4f}", f"{quality.same_top:.0%}"
        table.add_row(weights, cache, *sizes, *scores)
    out.print("", table, sep="\n")
    out.print(
        f"KL is from the first row, in nats a token, along its {len(window) - len(run.prompt_ids)} tokens."
    )


def _time_mla(device: torch.device) -> None:
    out = console()
    batch, length = (32, 32768) if device.type == "cuda" else (4, 4096)
    out.print(f"\nMLA decode: 16 heads, {batch} requests of {length:,} tokens", style="bold")
    rows = {
        format: decode.measure(f"mla-{format}-h16-{batch}x{length}", device, peers=format == "nvfp4")
        for format in ("bf16", "fp8", "nvfp4")
    }
    table = _table("", "µs", "speed-up", "plan.kernels")
    table.columns[-1].justify = "left"
    peers = rows["nvfp4"].peers  # a quantized row meets every format
    pytorch = peers["PyTorch"]
    for peer, us in peers.items():
        table.add_row("PyTorch bf16" if peer == "PyTorch" else peer, microseconds(us), f"{pytorch / us:.2f}x")
    for format, row in rows.items():
        table.add_row(
            f"Latens {format}", microseconds(row.us), f"{pytorch / row.us:.2f}x", ", ".join(row.kernels)
        )
    out.print(table)


def _demo(
    folder: Annotated[
        Path | None,
        typer.Option("--model", metavar="DIR", help="A local model folder, in place of a download."),
    ] = None,
    prompt: Annotated[str, typer.Option(help="What the model is asked.")] = _PROMPT,
    device_option: Annotated[
        str | None, typer.Option("--device", metavar="D", help="cpu, cuda or cuda:N.")
    ] = None,
) -> None:
    """Answer a prompt through Latens's decoder, in each format."""
    device = choose_device(device_option)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    name, folder = find_model(folder, "make run MODEL=path/to/folder")
    console().print(f"{name} on {device_name(device)}", style="bold")
    console().print(f"Prompt: {prompt}", soft_wrap=True)
    _answer(folder, prompt, device)
    _time_mla(device)


if __name__ == "__main__":
    with one_line_errors():
        _app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
        _app.command()(_demo)
        _app()
