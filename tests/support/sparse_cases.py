"""Random selections of blocks and tokens, and the shapes that sparse prefill takes on Hopper."""

import pytest
import torch

import latens
from support.cases import FP16, KV_FORMATS, Backend, gqa, int32

SM90 = Backend("sm90", "cuda")
on_hopper = pytest.mark.skipif(
    not torch.cuda.is_available() or not any(gpu[2] == "sm90" for gpu in latens._core.gpus()),
    reason="needs a Hopper GPU",
)


def draw(case, k, block_size=None):
    """A selection as keywords: shuffled, with holes, and with entries that the causal rule hides."""
    lists = case.shape.kv_heads if block_size else 1
    counts = -(-case.lens.repeat_interleave(int32(case.query_lens, case.device)) // (block_size or 1))
    width = max(k, int(counts.max()))
    draws = case.gaussian(len(counts), lists, width)
    draws = draws.masked_fill(torch.arange(width, device=case.device) >= counts[:, None, None], -9)
    entries = draws.topk(k).indices
    entries = entries.masked_fill(
        (entries >= counts[:, None, None]) | (case.gaussian(*entries.shape) > 1.5), -1
    )
    entries = entries.gather(-1, case.gaussian(*entries.shape).argsort(-1)).int()
    return {"blocks": entries, "block_size": block_size} if block_size else {"tokens": entries[:, 0]}


INVERTED = [
    *[(gqa(format, 8, 2, page=page), 128, 8) for format in KV_FORMATS for page in (16, 128)],
    (gqa("bf16", 32, 2, page=1), 128, 8),
    (gqa("bf16", 7, 1, 64, page=48), 64, 24),
    (gqa("fp16", 3, 3, page=64), 16, 64),
    (gqa("nvfp4", 4, 2, 64, dtype=FP16), 32, 32),
    (gqa("fp8", 10, 2, dtype=FP16, page=3), 96, 12),
]
