"""`make run`: a real model on each cache format, then MLA decode beside PyTorch."""

import time
from pathlib import Path
from typing import Annotated, Any

import torch
import typer
from rich import box
from rich.table import Table

from latens._models import find_model, load_model
from latens._terminal import choose_device, console, device_name, one_line_errors
from latens.bench import decode
from latens.bench.report import microseconds
from latens.integrations.transformers import LatensCache

__all__: list[str] = []

_PROMPT = "Explain in a few sentences why the sky is blue."
_NEW_TOKENS = 64
_FORMATS = ["bf16", "fp16", "fp8", "nvfp4"]


def _table(*headings: str) -> Table:
    table = Table(headings[0], box=box.SIMPLE_HEAD, show_edge=False, pad_edge=False)
    for heading in headings[1:]:
        table.add_column(heading, justify="right")
    return table


def _encode(tokenizer: Any, prompt: str) -> torch.Tensor:
    if tokenizer.chat_template is None:
        encoded = tokenizer(prompt, return_tensors="pt")
    else:
        chat = [{"role": "user", "content": prompt}]
        encoded = tokenizer.apply_chat_template(chat, add_generation_prompt=True, return_tensors="pt")
    ids: torch.Tensor = encoded["input_ids"]
    return ids


def _generate(model: Any, prompt: torch.Tensor, cache: LatensCache, tokens: int) -> torch.Tensor:
    ids: torch.Tensor = model.generate(
        prompt,
        attention_mask=torch.ones_like(prompt),
        past_key_values=cache,
        max_new_tokens=tokens,
        do_sample=False,
    )
    return ids


def _continue_prompt(model: Any, tokenizer: Any, text: str) -> None:
    out = console()
    prompt = _encode(tokenizer, text).to(model.device)
    start = prompt.shape[1]
    limit = getattr(model.config, "max_position_embeddings", start + _NEW_TOKENS) - _NEW_TOKENS
    if not 0 < start <= limit:
        raise ValueError(f"--prompt must have 1 to {limit} tokens for this model; got {start}")
    table = _table("cache", "bytes/token", "tokens/s", "KL from bf16", "same top token")
    kernels = []
    for format in _FORMATS:
        _generate(model, prompt, LatensCache(format), 2)  # loads the kernels
        cache = LatensCache(format)
        began = time.perf_counter()
        ids = _generate(model, prompt, cache, _NEW_TOKENS)
        new = ids[0, start:].tolist()
        speed = len(new) / (time.perf_counter() - began)
        out.print(f"\n{format}:", style="bold")
        out.print(tokenizer.decode(new, skip_special_tokens=True).strip(), soft_wrap=True)

        # Every format predicts along BF16's text, or one changed word would make the rest incomparable.
        if format == "bf16":
            bf16_ids = ids
        logits = model(bf16_ids[:, :-1], past_key_values=LatensCache(format)).logits
        log_p = logits[0, start - 1 :].float().log_softmax(-1)
        if format == "bf16":
            bf16_log_p = log_p
        divergence = (bf16_log_p.exp() * (bf16_log_p - log_p)).sum(-1).mean()
        agreement = (log_p.argmax(-1) == bf16_log_p.argmax(-1)).float().mean()
        table.add_row(
            format, f"{cache.bytes_per_token:,}", f"{speed:.1f}", f"{divergence:.4f}", f"{agreement:.0%}"
        )
        kernels.append(f"  {format}: {', '.join(cache.kernels)}")
    out.print("", table, sep="\n")
    out.print(f"KL is in nats a token, along BF16's {len(bf16_log_p)} tokens. Speed is the whole model's.")
    out.print("\nplan.kernels", *kernels, sep="\n")


def _time_mla(device: torch.device) -> None:
    out = console()
    batch, length = (32, 32768) if device.type == "cuda" else (4, 4096)
    out.print(f"\nMLA decode: 16 heads, {batch} requests of {length:,} tokens", style="bold")
    rows = {
        format: decode.measure(f"mla-{format}-h16-{batch}x{length}", device, peers=format == "bf16")
        for format in ("bf16", "fp8", "nvfp4")
    }
    table = _table("", "µs", "speed-up", "plan.kernels")
    table.columns[-1].justify = "left"
    pytorch = rows["bf16"].peers["PyTorch"]
    for peer, us in rows["bf16"].peers.items():
        table.add_row(f"{peer} bf16", microseconds(us), f"{pytorch / us:.2f}x")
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
    prompt: Annotated[str, typer.Option(help="The text to continue.")] = _PROMPT,
    device_option: Annotated[
        str | None, typer.Option("--device", metavar="D", help="cpu, cuda or cuda:N.")
    ] = None,
) -> None:
    """Continue a prompt with Latens doing the attention, in each cache format."""
    device = choose_device(device_option)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    name, folder = find_model(folder, "make run MODEL=path/to/folder")
    model, tokenizer = load_model(folder, device, "latens")
    console().print(f"{name} on {device_name(device)}", style="bold")
    console().print(f"Prompt: {prompt}", soft_wrap=True)
    with torch.no_grad():
        _continue_prompt(model, tokenizer, prompt)
        _time_mla(device)


if __name__ == "__main__":
    with one_line_errors():
        _app = typer.Typer(add_completion=False, pretty_exceptions_enable=False, rich_markup_mode=None)
        _app.command()(_demo)
        _app()
