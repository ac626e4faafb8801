"""Latens's defaults for the server's arguments, and what it refuses before a model loads."""

import logging
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias

from sglang.srt.arg_groups.model_override_base import attention_backends_of, model_config_of, resolving_view
from sglang.srt.arg_groups.overrides import declare_resolution
from sglang.srt.arg_groups.resolution_hooks import register_resolution_hook

from latens.integrations.sglang._interface import NAME

Stage: TypeAlias = Callable[[Any], None]

_PAGE_SIZE = 16  # the least at which every kernel has its full speed
_QUANTIZED_PAGE_SIZE = 32  # at which residuals take 3% of the memory
_CACHE_TYPES = ("auto", "bf16", "bfloat16", "fp8_e4m3", "nvfp4")
_ALGORITHMS = (None, "EAGLE", "EAGLE3", "NEXTN", "NGRAM", "STANDALONE")
_LARGEST_TREE = 256


def _backends(args: Any) -> tuple[str | None, ...]:
    """For prefill, decode and the draft model. An argument that is not given means the ones before it."""
    prefill, decode = attention_backends_of(args)
    return prefill, decode, args.speculative_draft_attention_backend or decode


def _nvfp4_backends(server_args: Any, stage: Stage) -> None:
    """SGLang would choose two backends of its own."""
    if NAME not in attention_backends_of(server_args):
        stage(server_args)


def _cache_settings(server_args: Any, stage: Stage) -> None:
    """SGLang's stage refuses NVFP4 before Blackwell."""
    args = resolving_view(server_args)
    if NAME not in attention_backends_of(args):
        stage(server_args)
        return
    sizes = (
        [_QUANTIZED_PAGE_SIZE, _PAGE_SIZE] if args.kv_cache_dtype in {"fp8_e4m3", "nvfp4"} else [_PAGE_SIZE]
    )
    whole = [size for size in sizes if max(args.chunked_prefill_size or 0, 0) % size == 0]
    if args.page_size is None and whole:
        declare_resolution(server_args, NAME, page_size=whole[0])
    if model_config_of(server_args).is_hybrid_swa:
        logging.getLogger(__name__).warning("latens: layers with a sliding window keep all their tokens")
        declare_resolution(server_args, NAME, disable_hybrid_swa_memory=True)


def _speculation(server_args: Any, stage: Stage) -> None:
    """SGLang's stage allows trees on longer pages only for backends that it lists by name."""
    args = resolving_view(server_args)
    if set(_backends(args)) != {NAME}:
        stage(server_args)
        return
    page_size = args.page_size
    declare_resolution(server_args, NAME, page_size=1)
    stage(server_args)
    declare_resolution(server_args, NAME, page_size=page_size)


def _unsupported(given: Any, args: Any) -> Iterator[str]:
    for asked, taken in dict.fromkeys(zip(_backends(given), _backends(args), strict=True)):
        if asked == NAME and taken != NAME:
            yield f"this model or these flags, for which SGLang takes its {taken} backend"
    prefill, decode, draft = _backends(args)
    types = {args.kv_cache_dtype} if NAME in (prefill, decode) else set()
    draft_type = args.speculative_draft_kv_cache_dtype or args.kv_cache_dtype
    types |= {draft_type} if draft == NAME else set()
    yield from (f"--kv-cache-dtype {name}" for name in sorted(types.difference(_CACHE_TYPES)))
    if (algorithm := args.speculative_algorithm) not in _ALGORITHMS:
        yield f"--speculative-algorithm {algorithm}"
    flags = ["enable_nvidia_megakernel", "enable_multi_layer_eagle", "speculative_draft_window_size"]
    yield from (f"--{flag.replace('_', '-')}" for flag in flags if getattr(args, flag, None))
    nvfp4, trees = (
        "nvfp4" in types,
        algorithm and (algorithm == "NGRAM" or (args.speculative_eagle_topk or 1) > 1),
    )
    findings = {
        "NVFP4 for a draft model on another backend": nvfp4 and draft != NAME and draft_type == "nvfp4",
        "NVFP4 with a cache on the host": nvfp4 and offloads(args),
        "NVFP4 with disaggregation": nvfp4 and args.disaggregation_mode != "null",
        "NVFP4 with --quantization-param-path": nvfp4 and args.quantization_param_path,
        "speculation with another backend for prefill or decode": algorithm and prefill != decode,
        f"a tree of more than {_LARGEST_TREE} draft tokens": trees
        and args.speculative_num_draft_tokens > _LARGEST_TREE,
    }
    yield from (what for what, found in findings.items() if found)


def offloads(args: Any) -> bool:
    """Whether pages are copied out of the pool, where another engine may find them."""
    stores = args.enable_lmcache, args.enable_flexkv, args.enable_unified_cache_external_linker
    return args.enable_hierarchical_cache or any(stores) or args.radix_cache_backend == "flexkv"


def refuse(faults: Iterator[str]) -> None:
    if reasons := "; ".join(faults):
        raise ValueError(f"The latens attention backend does not support {reasons}")


def _last_check(server_args: Any, stage: Stage) -> None:
    """By now the backends are final. `server_args` itself still holds what the user gave."""
    if NAME in _backends(server_args):
        refuse(_unsupported(server_args, resolving_view(server_args)))
    stage(server_args)


def install() -> None:
    register_resolution_hook("handle_nvidia_megakernel")(_last_check)
    register_resolution_hook("handle_nvfp4_prefill_kv_dequant_dtype")(_nvfp4_backends)
    register_resolution_hook("handle_kv4_compatibility")(_cache_settings)
    register_resolution_hook("handle_speculative_decoding")(_speculation)
