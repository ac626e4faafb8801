"""Prints the tables of docs/accuracy.md: the kernel's error and the format's error, apart.

python examples/accuracy.py TEXT_FILE [--model DIR] [--device D] [--max-length N]
"""

import contextlib
import math
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Annotated, Any

import torch
import transformers
import typer
from safetensors import SafetensorError
from torch import Tensor
from transformers.integrations.sdpa_attention import sdpa_attention_forward

import latens
from latens._terminal import choose_device, device_name, find_model, one_line_errors

LENGTHS = [16, 256, 4096, 32768, 131072]
MLA_FORMATS = ["bf16", "fp16", "fp8", "fp8_block", "nvfp4"]
KV_FORMATS = ["bf16", "fp16", "fp8", "nvfp4"]
LARGEST = {"fp8": 448, "nvfp4": 2688}  # what a format holds at a scale of 1
LATENT, ROPE, PAGE = 512, 64, 64
STEPS = 8  # decode steps that are measured at each length, ending there
WINDOW = 4096  # tokens that the model reads at once


@dataclass
class Data:
    q: Tensor  # [lengths, STEPS, heads, dim]
    k: Tensor  # [tokens, kv_heads, dim]
    v: Tensor
    scale: float
    mla: bool
    columns: Tensor | float = 1.0  # 1 where an output column counts, [heads, dim]


def synthetic(lengths: list[int], device: torch.device, *, mla: bool, outliers: bool) -> Data:
    generator = torch.Generator(device).manual_seed(0)

    def gaussian(*shape: int) -> Tensor:
        return torch.randn(shape, generator=generator, device=device)

    def cached(*shape: int) -> Tensor:
        x = gaussian(lengths[-1], *shape)
        # exp(2 z) has a root mean square of exp(4).
        return (x.sign() * (2 * gaussian(*x.shape) - 4).exp() if outliers else x).bfloat16()

    heads, kv_heads, dim = (16, 1, LATENT + ROPE) if mla else (8, 2, 128)
    q, k = gaussian(len(lengths), STEPS, heads, dim).bfloat16(), cached(kv_heads, dim)
    return Data(q, k, k[..., :LATENT] if mla else cached(kv_heads, dim), dim**-0.5, mla)


class CapturedError(Exception):
    """Ends a forward pass at the layer that is wanted."""


def activations(model: Any, ids: Tensor, lengths: list[int]) -> Data:
    """One layer's attention inputs. Past one window, the keys of separate windows are joined."""
    window = min(WINDOW, model.config.max_position_embeddings, lengths[-1])
    count = math.ceil(lengths[-1] / window)
    if len(ids) < window + count:
        raise ValueError(f"the text must have at least {window + count} tokens; got {len(ids)}")
    windows, scales = [], []

    def capture(module: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, **options: Any) -> Any:
        if module.layer_idx < model.config.num_hidden_layers // 3:
            return sdpa_attention_forward(module, q, k, v, mask, **options)
        windows.append([x[0].transpose(0, 1) for x in (q, k, v)])
        scales.append(options.get("scaling") or q.shape[-1] ** -0.5)
        raise CapturedError

    transformers.AttentionInterface.register("capture", capture)
    model.set_attn_implementation("capture")
    stride = min(window, (len(ids) - window) // max(count - 1, 1))  # a short text's windows overlap
    for index in range(count):
        with contextlib.suppress(CapturedError):
            model(ids[None, index * stride :][:, :window], use_cache=False)
    q, k, v = (torch.cat(parts)[: lengths[-1]] for parts in zip(*windows, strict=True))
    return Data(torch.stack([q[n - STEPS : n] for n in lengths]), k, v, scales[0], mla=False)


def as_mla(data: Data) -> Data:
    """The same attention on records of [V heads | zeros | K heads], for as many KV heads as fit."""
    dim, group = data.k.shape[2], data.q.shape[2] // data.k.shape[1]
    kv_heads = min(data.k.shape[1], (LATENT + ROPE) // (2 * dim))
    width = kv_heads * dim
    records = data.k.new_zeros(len(data.k), 1, LATENT + ROPE)
    records[:, 0, :width] = data.v[:, :kv_heads].flatten(1)
    records[:, 0, -width:] = data.k[:, :kv_heads].flatten(1)
    own = torch.eye(kv_heads).to(data.q).repeat_interleave(group, 0).repeat_interleave(dim, 1)
    q = data.q[:, :, : kv_heads * group].repeat(1, 1, 1, kv_heads) * own
    q = torch.nn.functional.pad(q, (LATENT + ROPE - width, 0))
    columns = torch.nn.functional.pad(own, (0, LATENT - width))
    return Data(q, records, records[..., :LATENT], data.scale, mla=True, columns=columns)


def exact(q: Tensor, k: Tensor, v: Tensor, scale: float) -> Tensor:
    """Causal attention in float64, for the last `len(q)` tokens."""
    grouped = torch.unflatten(q.double(), 1, (k.shape[1], -1))
    scores = torch.einsum("thgd,nhd->hgtn", grouped, k.double()) * scale
    scores[..., -len(q) :] += scores.new_full((len(q), len(q)), -math.inf).triu(1)
    return torch.einsum("hgtn,nhd->thgd", scores.softmax(-1), v.double()).flatten(1, 2)


def store(data: Data, format: str) -> tuple[latens.MLACache | latens.KVCache, Tensor, Tensor]:
    """A cache of the data, with scales set by its largest values, and the keys and values that it holds."""

    def scale_of(x: Tensor) -> float:
        return float(x.abs().max()) / LARGEST[format] if format in LARGEST else 1.0

    (tokens, kv_heads, dim), device = data.k.shape, data.k.device
    pages, slots = math.ceil(tokens / PAGE), torch.arange(tokens, device=device)
    if data.mla:
        scale = scale_of(data.k if format == "fp8" else data.v)  # NVFP4's covers the latent alone
        latents = latens.MLACache(pages, PAGE, format=format, scale=scale, device=device)
        latents.append(data.v[:, 0], data.k[:, 0, LATENT:], slots)
        records = torch.cat(latents.read(slots), 1)[:, None].double()
        return latents, records, records[..., :LATENT]
    k_scale, v_scale = scale_of(data.k), scale_of(data.v)
    cache = latens.KVCache(
        pages, PAGE, kv_heads, dim, format=format, k_scale=k_scale, v_scale=v_scale, device=device
    )
    cache.append(data.k, data.v, slots)
    return cache, *cache.read(slots)


def measure(data: Data, lengths: list[int]) -> Iterator[tuple[str, list[float], list[float], list[str]]]:
    """For each format: the kernel's error and the format's at each length, and the kernels that ran."""

    def error(result: Tensor, truth: Tensor) -> float:
        return float(((result - truth) * data.columns).norm() / (truth * data.columns).norm())

    device = data.k.device
    truths = [exact(q, data.k[:n], data.v[:n], data.scale) for q, n in zip(data.q, lengths, strict=True)]
    for format in MLA_FORMATS if data.mla else KV_FORMATS:
        cache, k, v = store(data, format)
        table = torch.arange(cache.num_pages, dtype=torch.int32, device=device).repeat(STEPS, 1)
        kernel_errors, format_errors = [], []
        for q, n, truth in zip(data.q, lengths, truths, strict=True):
            # Each step is a request of its own, so that the decode kernels are the ones measured.
            kv_lens = torch.arange(n - STEPS + 1, n + 1, dtype=torch.int32, device=device)
            typed = q.half() if format == "fp16" else q
            plan = latens.plan(typed, cache, table, kv_lens)
            on_held = exact(typed, k[:n], v[:n], data.scale)
            kernel_errors.append(error(plan(typed, cache, scale=data.scale)[0], on_held))
            format_errors.append(error(on_held, truth))
        yield format, kernel_errors, format_errors, plan.kernels


def print_table(title: str, headings: list[str], rows: list[list[str]]) -> None:
    print(f"\n### {title}\n")
    for cells in (headings, ["---"] * len(headings), *rows):
        print("| " + " | ".join(cells) + " |")


def load_model(folder: Path) -> Any:
    transformers.logging.disable_progress_bar()
    try:
        return transformers.AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16)
    except SafetensorError as error:
        raise ValueError(f"the weights in {str(folder)!r} cannot be read: {error}") from None


@torch.no_grad()
def main(
    text_file: Path,
    folder: Annotated[Path | None, typer.Option("--model", metavar="DIR")] = None,
    device_option: Annotated[str | None, typer.Option("--device", metavar="D")] = None,
    max_length: Annotated[int, typer.Option(min=LENGTHS[0])] = LENGTHS[-1],
) -> None:
    """Measure attention's error on Gaussian data, on outliers, and on a model reading TEXT_FILE."""
    device, text = choose_device(device_option), text_file.read_text(encoding="utf-8")
    lengths = [n for n in LENGTHS if n <= max_length]
    name, folder = find_model(folder, "--model DIR")
    model, tokenizer = load_model(folder).to(device), transformers.AutoTokenizer.from_pretrained(folder)
    ids = torch.tensor(tokenizer(text, verbose=False)["input_ids"], device=device)
    real = activations(model, ids, lengths)

    kernel_rows, format_rows, kernels = [], [], set()
    for kind in ("Gaussian", "outliers", "real"):
        for mla in (True, False):
            if kind == "real":
                data = as_mla(real) if mla else real
            else:
                data = synthetic(lengths, device, mla=mla, outliers=kind == "outliers")
            for format, kernel_errors, format_errors, names in measure(data, lengths):
                label = [kind, "MLA" if mla else "per head", f"`{format}`"]
                kernel_rows.append(label + [f"{100 * error:.3f}" for error in kernel_errors])
                if format not in ("bf16", "fp16"):
                    format_rows.append(label + [f"{100 * error:.1f}" for error in format_errors])
                kernels.update(names)

    print(f"{device_name(device)}; {name} on {len(ids):,} tokens; kernels: {', '.join(sorted(kernels))}")
    headings = ["Data", "Cache", "Format", *(f"{n:,}" for n in lengths)]
    print_table("The kernel's error, in percent, by length", headings, kernel_rows)
    print_table("The format's error, in percent, by length", headings, format_rows)


if __name__ == "__main__":
    with one_line_errors():
        typer.run(main)
