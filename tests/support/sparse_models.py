"""Small, seeded checkpoints of the sparse models that vLLM serves, with their real attention shapes."""

import json
import re
from pathlib import Path

import torch

from support import checkpoints

CONTEXT = 1024
RATIOS = {"deepseek_v4": [0, 4, 128], "deepseek_v41": [0, 2, 2, 1]}
_SIZES = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
_SIZES |= {"initializer_range": 0.1, "max_position_embeddings": CONTEXT}
_SIZES |= {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
DRAWN_SCORES = torch.rand(CONTEXT + 1, CONTEXT, generator=torch.Generator().manual_seed(0))


def drawn_selection(counts, k):
    """For each count, `k` of that many entries in no order, and then -1."""
    scores = DRAWN_SCORES[counts].masked_fill(torch.arange(CONTEXT) >= counts[:, None], -1).topk(k)
    return scores.indices.masked_fill(scores.values < 0, -1).int()


def _config(kind, vocab_size, selected, recurrent):
    import transformers

    sizes = _SIZES | {"vocab_size": vocab_size}
    if kind == "minimax_m3":
        sizes |= {"num_key_value_heads": 2, "index_n_heads": 2, "dense_intermediate_size": 128}
        sizes |= {"layer_types": ["full_attention", "indexed_attention"], "mlp_layer_types": ["dense"] * 2}
        rope = {"rope_type": "default", "rope_theta": 1e4, "partial_rotary_factor": 0.5}
        sizes |= {"index_block_size": 16, "index_topk_blocks": selected // 16, "rope_parameters": rope}
        return transformers.MiniMaxM3VLTextConfig(**sizes)
    sizes |= {"num_key_value_heads": 4, "mlp_layer_types": ["dense"] * 2, "first_k_dense_replace": 2}
    if kind == "kimi":
        layers = {"kda_layers": [], "full_attn_layers": [1, 2]}
        if recurrent:
            layers = {"kda_layers": [1], "full_attn_layers": [2], "num_heads": 4, "head_dim": 128}
            layers["short_conv_kernel_size"] = 4
        return transformers.KimiLinearConfig(**sizes, linear_attn_config=layers, mla_use_nope=True)
    sizes |= {"q_lora_rank": 128, "index_topk": selected, "index_n_heads": 32, "num_nextn_predict_layers": 0}
    if kind == "glm5":  # its second layer reuses the first one's selection
        sizes["indexer_rope_interleave"] = True  # transformers always does, and vLLM only if told
        return transformers.GlmMoeDsaConfig(**sizes, indexer_types=["full", "shared"])
    return transformers.DeepseekV32Config(**sizes)


def _as_published(name, weight):
    """transformers saves these tensors in a way of its own."""
    name = re.sub(r"self_attn\.indexer\.([qk]_(proj|norm))", r"self_attn.index_\1", name)
    name = name.replace("block_sparse_moe", "mlp")  # of Kimi's dense layers
    if "gate_up_proj" not in name:
        return {name: weight}
    halves = zip(["gate", "up"], weight.chunk(2), strict=True)
    return {name.replace("gate_up", half): part.clone() for half, part in halves}


def checkpoints_of(folder, kind, vocab_size=512, selected=80, recurrent=False):
    """The folders for vLLM and for transformers. Each token attends to `selected` keys."""
    import transformers

    torch.manual_seed(0)
    served, reference = Path(folder, "served"), Path(folder, "reference")
    model = transformers.AutoModelForCausalLM.from_config(_config(kind, vocab_size, selected, recurrent))
    for name, weight in model.named_parameters():
        if "norm" in name:  # else one norm could be taken for another
            weight.data += 0.3 * torch.randn_like(weight)
        # The same network, with latents or values too small for a quantized cache that is not fitted.
        if "kv_a_layernorm" in name or (kind == "minimax_m3" and "v_proj" in name):
            weight.data /= 2**14
        if "kv_b_proj" in name or (kind == "minimax_m3" and "o_proj" in name):
            weight.data *= 2**14
    model.save_pretrained(reference)
    model.save_pretrained(served)
    if kind in {"minimax_m3", "kimi"}:
        weights = checkpoints.tensors(served)
        published = {new: x for name, old in weights.items() for new, x in _as_published(name, old).items()}
        checkpoints.change_tensors(served, dict.fromkeys(weights) | published)
    if kind == "minimax_m3":
        checkpoints.change_json(served / "config.json", architectures=["MiniMaxM3SparseForCausalLM"])
    return str(served), str(reference)


def entry_config(folder, kind, **sizes):
    """A folder with the config of a small DeepSeek-V4 or V4.1, and no weights."""
    own = {"vocab_size": 512, "hidden_size": 4096, "max_position_embeddings": CONTEXT, "rms_norm_eps": 1e-6}
    own |= {"num_hidden_layers": len(RATIOS[kind]), "compress_ratios": RATIOS[kind], "sliding_window": 128}
    own |= {"num_attention_heads": 16, "num_key_value_heads": 1, "head_dim": 512, "qk_rope_head_dim": 64}
    own |= {"q_lora_rank": 1024, "o_lora_rank": 1024, "o_groups": 2, "num_nextn_predict_layers": 0}
    own |= {"index_n_heads": 32, "index_head_dim": 128, "index_topk": 512}
    own |= {
        "rope_theta": 1e4,
        "compress_rope_theta": 1e4,
        "hc_mult": 4,
        "hc_eps": 1e-6,
        "hc_sinkhorn_iters": 20,
    }
    own |= {"n_routed_experts": 16, "n_shared_experts": 1, "num_experts_per_tok": 6, "num_hash_layers": 0}
    own |= {"moe_intermediate_size": 256, "hidden_act": "silu", "swiglu_limit": 10.0, "norm_topk_prob": True}
    own |= {"topk_method": "noaux_tc", "scoring_func": "sqrtsoftplus"} | sizes
    if kind == "deepseek_v41":  # its third layer reads the second one's entries
        sources = {"kv_source_layer_ids": [1, 3], "index_source_layer_ids": [1, 3]}
        own = {"text_config": own | sources | {"rope_scaling": {"rope_type": "default"}}}
    name = kind.replace("deepseek_v", "DeepseekV") + "ForCausalLM"
    Path(folder, "config.json").write_text(json.dumps(own | {"model_type": kind, "architectures": [name]}))
    return str(folder)


def through_nvfp4(entries):
    """What V4.1's record of 288 bytes gives back, by operations that a CUDA graph can hold."""
    blocks = entries.float().unflatten(1, (-1, 16))
    scales = (blocks.abs().amax(2, keepdim=True) / 6).clamp(2**-9, 448).to(torch.float8_e4m3fn).float()
    scaled = (blocks / scales).clamp(-6, 6)
    steps = 0.5 + 0.5 * (scaled.abs() >= 2) + (scaled.abs() >= 4)
    return ((scaled / steps).round() * steps * scales).flatten(1).to(entries.dtype)


def draw_transformers_selection(monkeypatch):
    """Its DeepSeek-V3.2 and GLM-5 then select as `drawn_selection` does, in a pass over a whole sequence."""
    from transformers.models.deepseek_v32 import modeling_deepseek_v32
    from transformers.models.glm_moe_dsa import modeling_glm_moe_dsa

    for module in modeling_deepseek_v32, modeling_glm_moe_dsa:

        def select(scores, *rest, own=module.select_indexer_tokens, **options):
            _, queries, keys = scores.shape
            return own(DRAWN_SCORES[None, 1 : queries + 1, :keys].clone(), *rest, **options)

        monkeypatch.setattr(module, "select_indexer_tokens", select)
