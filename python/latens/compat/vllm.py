"""In place of some of `vllm._custom_ops`, on any GPU and on the CPU. It does not import vLLM."""

from torch import Tensor

from latens import _ops
from latens._cache import KVCache, MLACache
from latens._options import call_options, plan_options
from latens.compat._common import Records, check, format_of, refuse

__all__ = [
    "concat_and_cache_mla",
    "merge_attn_states",
    "reshape_and_cache_flash",
    "sm100_cutlass_mla_decode",
    "sm100_cutlass_mla_get_workspace_size",
]

_CAUSAL = plan_options(causal=True)
_PLAIN = "auto", "float16", "bfloat16"
_KV_FORMATS = {"fp8": "fp8", "fp8_e4m3": "fp8"}
_MLA_FORMATS = {**_KV_FORMATS, "fp8_ds_mla": "fp8_block", "nvfp4_ds_mla": "nvfp4"}


def _format(operation: str, kv_cache_dtype: str, formats: dict[str, str], cache: Tensor) -> str:
    if kv_cache_dtype in _PLAIN:
        return format_of(operation, "the cache", cache)
    if kv_cache_dtype not in formats:
        names = ", ".join([*_PLAIN, *formats])
        raise ValueError(f"{operation}: kv_cache_dtype must be one of {names}, got {kv_cache_dtype!r}")
    return formats[kv_cache_dtype]


def sm100_cutlass_mla_get_workspace_size(
    max_seq_len: int, num_batches: int, sm_count: int = 0, num_kv_splits: int = -1
) -> int:
    """Latens takes its scratch from torch's allocator."""
    return 0


def sm100_cutlass_mla_decode(
    out: Tensor,
    lse: Tensor,
    q_nope: Tensor,
    q_pe: Tensor,
    kv_c_and_k_pe_cache: Tensor,
    seq_lens: Tensor,
    page_table: Tensor,
    workspace: Tensor,
    scale: float,
    num_kv_splits: int,
) -> Tensor:
    """`out` and `lse` may have more heads than `q_nope`, which are left alone, and `lse` may be empty."""
    name = "sm100_cutlass_mla_decode"
    check(name, "q_nope", q_nope, 3)
    check(name, "q_pe", q_pe, 3)
    check(name, "kv_c_and_k_pe_cache", kv_c_and_k_pe_cache, 3)
    check(name, "out", out, 3)
    _, heads, latent_dim = q_nope.shape
    format = format_of(name, "kv_c_and_k_pe_cache", kv_c_and_k_pe_cache)
    cache = Records(kv_c_and_k_pe_cache, format, latent_dim, q_pe.shape[2], 1.0)
    call = call_options(
        scale=scale, out=_first_heads(out, heads), lse=_first_heads(lse, heads) if lse.numel() else None
    )
    _ops.attention((q_nope, q_pe), cache, page_table, seq_lens, None, _CAUSAL, call)
    return out


def _first_heads(result: Tensor, heads: int) -> Tensor:
    return result if result.shape[1] <= heads else result.narrow(1, 0, heads)


def merge_attn_states(
    output: Tensor,
    prefix_output: Tensor,
    prefix_lse: Tensor,
    suffix_output: Tensor,
    suffix_lse: Tensor,
    output_lse: Tensor | None = None,
    prefill_tokens_with_context: int | None = None,
    output_scale: Tensor | None = None,
) -> None:
    """Outputs are [T, H, D], and each lse is [H, T]. Either infinity marks a part as empty."""
    name = "merge_attn_states"
    refuse(name, output_scale=output_scale)
    check(name, "output", output, 3)
    check(name, "prefix_output", prefix_output, 3)
    check(name, "suffix_output", suffix_output, 3)
    if prefill_tokens_with_context is not None and prefill_tokens_with_context < len(output):
        prefix_lse = prefix_lse.clone()
        prefix_lse[:, prefill_tokens_with_context:] = float("-inf")
    # A merge treats tokens and heads alike, so the outputs are turned to suit the lses, with no copy.
    outs = prefix_output.transpose(0, 1), suffix_output.transpose(0, 1)
    lses = tuple(lse if lse.stride(-1) == 1 else lse.contiguous() for lse in (prefix_lse, suffix_lse))
    if output_lse is None or output_lse.stride(-1) == 1:
        _ops.merge(outs, lses, output.transpose(0, 1), output_lse)
    else:
        _ops.merge(outs, lses, output.transpose(0, 1), dense := output_lse.new_empty(output_lse.shape))
        output_lse.copy_(dense)


def concat_and_cache_mla(
    kv_c: Tensor,
    k_pe: Tensor,
    kv_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str,
    scale: Tensor,
    skip_scale: bool = False,
) -> None:
    """Writes as many tokens as `slot_mapping` has. `scale` applies to dense FP8 alone."""
    name, tokens = "concat_and_cache_mla", len(slot_mapping)
    check(name, "kv_c", kv_c, 2)
    check(name, "k_pe", k_pe, 2)
    format = _format(name, kv_cache_dtype, _MLA_FORMATS, kv_cache)
    own_scale = scale if format == "fp8" and not skip_scale else 1.0
    cache = MLACache.wrap(
        kv_cache, format=format, latent_dim=kv_c.shape[1], rope_dim=k_pe.shape[1], scale=own_scale
    )
    cache.append(kv_c[:tokens], k_pe[:tokens], slot_mapping)


def reshape_and_cache_flash(
    key: Tensor,
    value: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    slot_mapping: Tensor,
    kv_cache_dtype: str,
    k_scale: Tensor,
    v_scale: Tensor,
) -> None:
    """The caches are [pages, page_size, kv_heads, dim]. Writes as many tokens as `slot_mapping` has."""
    name, tokens = "reshape_and_cache_flash", len(slot_mapping)
    check(name, "key", key, 3)
    check(name, "value", value, 3)
    format = _format(name, kv_cache_dtype, _KV_FORMATS, key_cache)
    scales = (k_scale, v_scale) if format == "fp8" else (1.0, 1.0)
    cache = KVCache.wrap(key_cache, value_cache, format=format, k_scale=scales[0], v_scale=scales[1])
    cache.append(key[:tokens], value[:tokens], slot_mapping)
