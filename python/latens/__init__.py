"""LLM inference kernels for compressed caches and weights."""

import torch as _torch  # noqa: F401  (first, so that the extension shares torch's OpenMP runtime)

from latens._attention import Plan, attention, merge, plan, varlen_attention
from latens._cache import KVCache, MLACache
from latens._core import version as _version
from latens._mla import mla
from latens._model import Model
from latens._selection import block_scores, select_blocks, select_tokens, token_scores, topk
from latens._weights import QuantizedTensor, linear, quantize

__version__ = _version
__all__ = [
    "KVCache",
    "MLACache",
    "Model",
    "Plan",
    "QuantizedTensor",
    "attention",
    "block_scores",
    "linear",
    "merge",
    "mla",
    "plan",
    "quantize",
    "select_blocks",
    "select_tokens",
    "token_scores",
    "topk",
    "varlen_attention",
]
