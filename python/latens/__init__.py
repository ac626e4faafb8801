"""Attention kernels for LLM inference over paged, compressed caches."""

import torch as _torch  # noqa: F401  (first, so that the extension shares torch's OpenMP runtime)

from latens._attention import Plan, attention, merge, plan, varlen_attention
from latens._cache import KVCache, MLACache
from latens._core import version as _version
from latens._mla import mla

__version__ = _version
__all__ = ["KVCache", "MLACache", "Plan", "attention", "merge", "mla", "plan", "varlen_attention"]
