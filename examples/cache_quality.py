"""What each quantized cache costs a transformers model: its KL from the model on an unquantized cache.

Beside the model as it is, it tries disguises, which compute the same or nearly but are hard to quantize, and
the model's activations laid out as MLA records. It takes Llama-style models and GPT-2.
"""

import argparse
import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
import transformers
from torch import Tensor

import latens
from latens.integrations.transformers import LatensCache

WINDOW = 2048
LATENT, ROPE, RECENT, PAGE = 512, 64, 16, 64


def slow_channels(model: Any, width: int, value: float, others: float) -> Tensor:
    """For each channel of a projection. RoPE turns these four of each head least."""
    dim = model.config.hidden_size // model.config.num_attention_heads
    channels = torch.full((width // dim, dim), others)
    channels[:, [dim // 2 - 2, dim // 2 - 1, dim - 2, dim - 1]] = value
    return channels.flatten()


def scale(model: Any, **factors: Callable[[int], Tensor | float]) -> None:
    for layer in model.model.layers:
        for name, factor in factors.items():
            weight = getattr(layer.self_attn, f"{name}_proj").weight
            weight *= torch.as_tensor(factor(len(weight))).view(-1, 1)


def loud_channels(model: Any, gain: float) -> None:
    scale(
        model,
        k=lambda n: slow_channels(model, n, gain, 1.0),
        q=lambda n: slow_channels(model, n, 1 / gain, 1.0),
    )


def key_bias(model: Any) -> None:
    def bias(width: int) -> Tensor:
        return slow_channels(model, width, 50, 0.0) * (-1) ** torch.arange(width)

    for module in model.modules():
        if hasattr(module, "c_attn"):
            module.c_attn.bias.chunk(3)[1].add_(bias(module.embed_dim))
        elif hasattr(module, "k_proj"):
            module.k_proj.bias = torch.nn.Parameter(bias(module.k_proj.out_features))


DISGUISES: dict[str, Callable[[Any], None]] = {
    "none": lambda model: None,
    "channels-16": lambda model: loud_channels(model, 16),
    "channels-64": lambda model: loud_channels(model, 64),
    "quiet-values": lambda model: scale(model, v=lambda _: 1 / 256, o=lambda _: 256.0),
    "loud-keys": lambda model: scale(model, k=lambda _: 64.0, q=lambda _: 1 / 64),
    "key-bias": key_bias,
}


class AsLatents:
    """Attention on records of [V heads | zeros | K heads], times 0.004 to 100 over the layers."""

    def __init__(self, layers: int) -> None:
        self.sizes = torch.logspace(math.log10(0.004), 2, layers).tolist()
        self.transforms: dict[int, latens.KeyTransform] = {}
        self.format, self.fitted = "fp32", False

    def __call__(
        self, module: Any, q: Tensor, k: Tensor, v: Tensor, mask: None, scaling: float, **_: Any
    ) -> Any:
        layer, (_, kv_heads, tokens, dim) = module.layer_idx, k.shape
        own = torch.eye(kv_heads).repeat_interleave(q.shape[1] // kv_heads, 0)  # [heads, kv_heads]
        q = torch.einsum("htd,hk->thkd", q[0], own).flatten(2)
        q = torch.nn.functional.pad(q, (LATENT + ROPE - kv_heads * dim, 0)) / self.sizes[layer]
        k, v = (x[0].transpose(0, 1).flatten(1) * self.sizes[layer] for x in (k, v))
        records = torch.cat([v, v.new_zeros(tokens, LATENT + ROPE - 2 * kv_heads * dim), k], 1)
        if layer not in self.transforms:
            self.transforms[layer] = latens.fit_transform(
                q, records[1:, None], scale=scaling, latent_dim=LATENT
            )

        pages, lens = -(-tokens // PAGE), torch.tensor([tokens], dtype=torch.int32)
        table = torch.arange(pages, dtype=torch.int32)[None]
        options: dict[str, Any] = (
            {"transform": self.transforms[layer], "residuals": True} if self.fitted else {}
        )
        cache, exact = (
            latens.MLACache(pages, PAGE, format=self.format, **options),
            latens.MLACache(pages, PAGE, format="fp32"),
        )
        for each in cache, exact:
            each.append(records[:, :LATENT], records[:, LATENT:], torch.arange(tokens))
        extra = [latens.Extra(exact, table, lens, window=RECENT)] if self.fitted else []
        out = latens.attention(
            q.contiguous(), cache, table, lens - RECENT * self.fitted, scale=scaling, extra=extra
        )[0]
        values = out[..., : kv_heads * dim].unflatten(2, (kv_heads, dim)) / self.sizes[layer]
        return torch.einsum("thkd,hk->thd", values, own)[None], None


def show(
    name: str, windows: list[Tensor], reference: Callable[[Tensor], Tensor], others: dict[str, Any]
) -> None:
    sums = dict.fromkeys(others, 0.0)
    for window in windows:
        exact = reference(window)[0].log_softmax(1)
        for label, run in others.items():
            sums[label] += float((exact.exp() * (exact - run(window)[0].log_softmax(1))).sum(1).mean())
    print(
        f"{name:14}", *(f"{label} {total / len(windows):.4f}  " for label, total in sums.items()), flush=True
    )


@torch.no_grad()
def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("text", type=Path)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
    parser.add_argument("--windows", type=int, default=4)
    parser.add_argument("--case", action="append", choices=[*DISGUISES, "latents"], help="By default, none")
    parser.add_argument("--plain", action="store_true", help="Try caches without statistics too")
    options = parser.parse_args()
    tokenizer = transformers.AutoTokenizer.from_pretrained(options.model)
    ids = torch.tensor(tokenizer(options.text.read_text("utf-8-sig"), add_special_tokens=False).input_ids)
    kinds = {
        f"{format}{label}": (format, fitted)
        for label, fitted in [("", True), ("-plain", False)][: 1 + options.plain]
        for format in ("fp8", "nvfp4")
    }

    for case in options.case or ["none"]:
        model = transformers.AutoModelForCausalLM.from_pretrained(
            options.model, dtype=torch.float32, attn_implementation="latens"
        )
        size, start = (
            min(WINDOW, model.config.max_position_embeddings),
            torch.tensor([tokenizer.bos_token_id]),
        )
        windows = [torch.cat([start, part])[None] for part in ids.split(size - 1)[: options.windows]]
        latents = AsLatents(model.config.num_hidden_layers)

        def run(
            window: Tensor, format: str, fitted: bool, model: Any = model, latents: AsLatents = latents
        ) -> Any:
            latents.format, latents.fitted = format, fitted
            if model.config._attn_implementation == "latents":
                return model(window, use_cache=False).logits
            return model(
                window, past_key_values=LatensCache(format, statistics=None if fitted else "none")
            ).logits

        if case == "latents":
            transformers.AttentionInterface.register("latents", latents)
            model.set_attn_implementation("latents")
            run(
                ids[None, -size:], "fp32", False
            )  # fits the transforms on the text's end, which is not scored
        else:
            DISGUISES[case](model)
        runs = {
            label: partial(run, format=format, fitted=fitted) for label, (format, fitted) in kinds.items()
        }
        show(case, windows, partial(run, format="fp32", fitted=False), runs)


if __name__ == "__main__":
    main()
