"""As `--worker-extension-cls`: vLLM's own V4.1 rounds its compressed entries to NVFP4 before it stores them.

On Hopper it stores 584 bytes, so their 8 bits then round those values once more, by a quarter as much.
"""

from types import SimpleNamespace

import torch
from vllm.models.deepseek_v41.compressor import DeepseekCompressor

from support.sparse_models import through_nvfp4
from support.vllm_seeded_loader import Extension

__all__ = ["Extension"]
_insert = DeepseekCompressor.insert_cache


def _insert_rounded(self, latent, positions, rotary_emb):
    if latent is None:
        return
    table = rotary_emb.cos_sin_cache
    cos, sin = table[positions - positions % self.compress_ratio].float().chunk(2, 1)
    even, odd = latent[:, 448::2], latent[:, 449::2]
    tail = torch.stack([even * cos - odd * sin, odd * cos + even * sin], 2).flatten(1)
    unturned = torch.zeros_like(table)  # the rounding follows RoPE, so the writer must not rotate again
    unturned[:, :32].fill_(1)
    rounded = through_nvfp4(torch.cat([latent[:, :448], tail.bfloat16()], 1))
    _insert(self, rounded, positions, SimpleNamespace(cos_sin_cache=unturned))


DeepseekCompressor.insert_cache = _insert_rounded
