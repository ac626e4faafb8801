"""LLM inference kernels for compressed caches and weights.

A name is imported at its first use, so that `latens --help` need not wait for torch.
"""

import importlib
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from latens._attention import Plan, attention, entry_attention, merge, plan, varlen_attention
    from latens._cache import KeyTransform, KVCache, MLACache
    from latens._decoder.model import Model
    from latens._entry_cache import EntryCache
    from latens._extra import Extra
    from latens._mla import mla
    from latens._selection import block_scores, select_blocks, select_tokens, token_scores, topk
    from latens._serving import rms_norm, rope_append, sample
    from latens._statistics.layer import fit_transform
    from latens._weights import QuantizedTensor, linear, quantize

    __version__: str
else:
    _MODULES = (
        "_attention",
        "_cache",
        "_entry_cache",
        "_mla",
        "_decoder.model",
        "_selection",
        "_serving",
        "_statistics.layer",
        "_weights",
    )

    def __getattr__(name):
        if name not in {*__all__, "__version__", "_core"}:
            raise AttributeError(f"module 'latens' has no attribute {name!r}")
        importlib.import_module("torch")  # first, so that the extension shares torch's OpenMP runtime
        globals()["__version__"] = importlib.import_module("latens._core").version
        if name in __all__:
            for module in _MODULES:
                members = vars(importlib.import_module(f"latens.{module}"))
                globals().update({public: members[public] for public in __all__ if public in members})
        return globals()[name]

    def __dir__():
        return sorted({*globals(), *__all__, "__version__"})


__all__ = [
    "EntryCache",
    "Extra",
    "KVCache",
    "KeyTransform",
    "MLACache",
    "Model",
    "Plan",
    "QuantizedTensor",
    "attention",
    "block_scores",
    "entry_attention",
    "fit_transform",
    "linear",
    "merge",
    "mla",
    "plan",
    "quantize",
    "rms_norm",
    "rope_append",
    "sample",
    "select_blocks",
    "select_tokens",
    "token_scores",
    "topk",
    "varlen_attention",
]
