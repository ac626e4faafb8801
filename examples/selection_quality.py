"""Prints the table of docs/selection.md: what a dense model loses when each token reads only k blocks.

python examples/selection_quality.py TEXT_FILE [--model M] [--context N] [--block-size N] [--k K ...]
"""

from pathlib import Path

import torch
import typer
from torch import Tensor
from transformers import AttentionInterface, AutoModelForCausalLM, AutoTokenizer

import latens


def attend(
    module: torch.nn.Module,
    q: Tensor,
    k: Tensor,
    v: Tensor,
    mask: None,
    *,
    scaling: float,
    selection: dict[str, int],
    **_: object,
) -> tuple[Tensor, None]:
    """One causal request, whose keys are one page. Without a selection, it is dense."""
    q = q[0].transpose(0, 1)
    cache = latens.KVCache.wrap(k.transpose(1, 2), v.transpose(1, 2), format="bf16")
    batch = q.new_zeros(1, 1, dtype=torch.int32), q.new_full((1,), len(q), dtype=torch.int32)
    if not selection:
        return latens.attention(q, cache, *batch, scale=scaling)[0][None], None
    blocks = latens.select_blocks(q, cache, *batch, groups=k.shape[1], keep_first=1, **selection)
    out = latens.attention(q, cache, *batch, scale=scaling, blocks=blocks, block_size=selection["block_size"])
    return out[0][None], None


@torch.inference_mode()
def main(
    text_file: Path,
    model: str = "HuggingFaceTB/SmolLM2-135M-Instruct",
    context: int = 4096,
    block_size: int = 32,
    k: list[int] = [4, 8, 16, 32],  # noqa: B006 (typer takes a repeated option as a list)
) -> None:
    ids = AutoTokenizer.from_pretrained(model)(text_file.read_text("utf-8-sig"), verbose=False).input_ids
    if not 2 <= context < len(ids):
        raise typer.BadParameter(f"--context must be at least 2 and below the text's {len(ids)} tokens")
    if min(k) < 2:
        raise typer.BadParameter("--k must be at least 2, for the first block and the token's own")
    AttentionInterface.register("selected", attend)
    network = AutoModelForCausalLM.from_pretrained(
        model, dtype=torch.bfloat16, attn_implementation="selected"
    )
    tokens = torch.tensor(ids[: context + 1])
    scored = context // 2  # the later half, as early tokens have few blocks to lose

    def predict(**selection: int) -> Tensor:
        result = network(tokens[None, :-1], use_cache=False, logits_to_keep=scored, selection=selection)
        return result.logits[0].log_softmax(-1, dtype=torch.float32)

    dense = predict()

    def cell(log_p: Tensor) -> str:
        loss = torch.nn.functional.nll_loss(log_p, tokens[-scored:])
        kl = torch.nn.functional.kl_div(log_p, dense, reduction="batchmean", log_target=True)
        return f"{loss.exp():.2f}, {kl:.4f}"

    print("| `k` | Keys read, at most | Selected | First and latest |\n|--:|--:|---|---|")
    for count in k:
        cells = (cell(predict(k=count, block_size=block_size, keep_last=last)) for last in (1, count - 1))
        print(f"| {count} | {count * block_size:,} |", " | ".join(cells), "|", flush=True)
    print(f"| Dense | {context:,} | {cell(dense)} | |")


if __name__ == "__main__":
    typer.run(main)
