"""Latens as a transformers attention backend and cache. docs/transformers.md is the manual.

Importing this module registers `attn_implementation="latens"`.
"""

from transformers import AttentionInterface, AttentionMaskInterface

from latens.integrations.transformers._attention import attention as _attention_function
from latens.integrations.transformers._cache import LatensCache
from latens.integrations.transformers._convert import convert
from latens.integrations.transformers._step import mask as _mask_function

__all__ = ["LatensCache", "convert"]

AttentionInterface.register("latens", _attention_function)
AttentionMaskInterface.register("latens", _mask_function)
