"""vLLM's CPU worker, with stand-ins for the CUDA kernels around the attention of its sparse models."""

import torch
import triton.language as tl
from triton.runtime import interpreter
from vllm import ModelRegistry, _custom_ops
from vllm.models.deepseek_v32 import attention as deepseek_v32
from vllm.models.deepseek_v32.nvidia.model import DeepseekV32ForCausalLM
from vllm.models.kimi_k3 import KimiLinearForCausalLM
from vllm.models.minimax_m3.nvidia import model as minimax_m3
from vllm.v1.attention.backends.mla import sparse_swa
from vllm.v1.worker.gpu.model_states.default import DefaultModelState

from latens.compat import flash_mla
from support import sparse_models, vllm_entry_model
from support.vllm_cpu_worker import Worker

__all__ = ["Worker"]


def _normalize_and_rotate(qkv, q_norm, k_norm, cos_sin, positions, heads, kv_heads, dim, eps, *index, **_):
    """MiniMax-M3's, in place. Values are left alone."""
    index_q_norm, index_k_norm, index_heads = index or (None, None, 0)
    parts = qkv.unflatten(1, (-1, 128)).split([heads, kv_heads, kv_heads, index_heads, bool(index)], 1)
    cos, sin = cos_sin[positions, None].chunk(2, 2)
    for x, weight in zip(parts, [q_norm, k_norm, None, index_q_norm, index_k_norm], strict=True):
        if weight is not None:
            x.copy_(torch.rms_norm(x, [128], 1 + weight, eps))
            low, high = x[..., :dim].chunk(2, 2)
            x[..., :dim] = torch.cat([low * cos - high * sin, high * cos + low * sin], 2)


def _gemma_norm(norm, x, residual=None, mxfp8=False):
    """vLLM's own always gives BF16."""
    summed = x if residual is None else x + residual
    normalized = torch.rms_norm(summed, x.shape[-1:], 1 + norm.weight, norm.variance_epsilon)
    return normalized if residual is None else (normalized, summed)


def _rotated_queries(positions, q_rope, cos_sin, *_, **__):
    """DeepSeek-V3.2's, which take minutes in Triton's interpreter. There are none for its indexer."""
    turned = torch.view_as_complex(q_rope.unflatten(2, (-1, 2))) * torch.complex(
        *cos_sin[positions, None].chunk(2, 2)
    )
    return positions, positions, torch.view_as_real(turned).flatten(2)


def _compiled_for_hopper(kernel):
    """The interpreter skips its branch for NVFP4, whose instruction ptxas refuses before Blackwell."""

    def checked(*operands, mla_kv_cache_dtype, **options):
        assert "nvfp4" not in mla_kv_cache_dtype
        return kernel(*operands, mla_kv_cache_dtype=mla_kv_cache_dtype, **options)

    return checked


def _with_drawn_selection(attend):
    """DeepSeek-V3.2's indexer needs DeepGEMM, and its FP8 scores would choose unlike transformers' anyway."""

    def selecting(layer, positions, *operands):
        if layer.indexer is not None:
            chosen = sparse_models.drawn_selection(positions + 1, layer.indexer.topk_tokens)
            layer.topk_indices_buffer[: len(positions)] = chosen
        attend(layer, positions, *operands)

    return selecting


def _rounding_as_a_gpu(convert):
    """Triton's interpreter cuts BF16 short, and drops a carry when it rounds to E4M3."""
    types = {tl.bfloat16: (torch.bfloat16, torch.uint16), tl.float8e4nv: (torch.float8_e4m3fn, torch.uint8)}

    def rounding(values, source, target, mode):
        if source != tl.float32 or target not in types:
            return convert(values, source, target, mode)
        dtype, bits = types[target]
        return torch.tensor(values).to(dtype).view(bits).numpy()

    return rounding


def install():
    interpreter._convert_float = _rounding_as_a_gpu(interpreter._convert_float)
    torch.cuda.is_current_stream_capturing = lambda: False
    sparse_swa.get_mla_metadata = flash_mla.get_mla_metadata
    minimax_m3.MiniMAXGemmaRMSNorm.forward = _gemma_norm
    # Its recurrent layers need a GPU, and its own state needs at least one of them.
    KimiLinearForCausalLM.get_model_state_cls = staticmethod(lambda: DefaultModelState)
    _custom_ops.fused_minimax_m3_qknorm_rope_kv_insert = _normalize_and_rotate
    deepseek_v32.sparse_attn_indexer = lambda *_, **__: None
    deepseek_v32.fused_norm_rope = _compiled_for_hopper(deepseek_v32.fused_norm_rope)
    deepseek_v32.fused_q = _rotated_queries
    layer = deepseek_v32.DeepseekV32Attention
    layer._sparse_indexer_and_attn = _with_drawn_selection(layer._sparse_indexer_and_attn)
    for name in "DeepseekV4ForCausalLM", "DeepseekV41ForCausalLM":
        ModelRegistry.register_model(name, vllm_entry_model.Model)
    for name in "DeepseekV32ForCausalLM", "GlmMoeDsaForCausalLM":  # the CPU would take another model
        ModelRegistry.register_model(name, DeepseekV32ForCausalLM)


install()
