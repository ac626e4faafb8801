"""Small, seeded checkpoints of the sparse models that vLLM serves, with their real attention shapes."""

import re
from pathlib import Path

import torch

from support import checkpoints

CONTEXT = 1024
_SIZES = {"hidden_size": 128, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
_SIZES |= {"initializer_range": 0.1, "max_position_embeddings": CONTEXT}
_SIZES |= {"bos_token_id": 0, "eos_token_id": 1, "pad_token_id": None}
DRAWN_SCORES = torch.rand(CONTEXT + 1, CONTEXT, generator=torch.Generator().manual_seed(0))


def drawn_selection(counts, k):
    """For each count, `k` of that many entries in no order, and then -1."""
    scores = DRAWN_SCORES[counts].masked_fill(torch.arange(CONTEXT) >= counts[:, None], -1).topk(k)
    return scores.indices.masked_fill(scores.values < 0, -1).int()


def _config(kind, vocab_size, selected):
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
        return transformers.KimiLinearConfig(**sizes, linear_attn_config=layers, mla_use_nope=True)
    sizes |= {"q_lora_rank": 128, "index_topk": selected, "index_n_heads": 32, "num_nextn_predict_layers": 0}
    if kind == "glm5":  # its second layer reuses the first one's selection
        return transformers.GlmMoeDsaConfig(**sizes, indexer_types=["full", "shared"])
    return transformers.DeepseekV32Config(**sizes)


def _as_published(name, weight):
    """transformers saves these tensors in a way of its own."""
    name = re.sub(r"self_attn\.indexer\.([qk]_(proj|norm))", r"self_attn.index_\1", name)
    if "gate_up_proj" not in name:
        return {name: weight}
    halves = zip(["gate", "up"], weight.chunk(2), strict=True)
    return {name.replace("gate_up", half): part.clone() for half, part in halves}


def checkpoints_of(folder, kind, vocab_size=512, selected=80):
    """The folders for vLLM and for transformers. Each token attends to `selected` keys."""
    import transformers

    torch.manual_seed(0)
    served, reference = Path(folder, "served"), Path(folder, "reference")
    model = transformers.AutoModelForCausalLM.from_config(_config(kind, vocab_size, selected))
    for name, weight in model.named_parameters():
        if "norm" in name:  # else one norm could be taken for another
            weight.data += 0.3 * torch.randn_like(weight)
        # The same network, with latents or values too small for a quantized cache that is not fitted.
        if "kv_a_layernorm" in name or "v_proj" in name:
            weight.data /= 2**14
        if "kv_b_proj" in name or (kind == "minimax_m3" and "o_proj" in name):
            weight.data *= 2**14
    model.save_pretrained(reference)
    model.save_pretrained(served, save_original_format=kind != "kimi")
    if kind == "minimax_m3":
        weights = checkpoints.tensors(served)
        published = {new: x for name, old in weights.items() for new, x in _as_published(name, old).items()}
        checkpoints.change_tensors(served, dict.fromkeys(weights) | published)
        checkpoints.change_json(served / "config.json", architectures=["MiniMaxM3SparseForCausalLM"])
    return str(served), str(reference)


def draw_transformers_selection(monkeypatch):
    """Its DeepSeek-V3.2 and GLM-5 then select as `drawn_selection` does, in a pass over a whole sequence."""
    from transformers.models.deepseek_v32 import modeling_deepseek_v32
    from transformers.models.glm_moe_dsa import modeling_glm_moe_dsa

    for module in modeling_deepseek_v32, modeling_glm_moe_dsa:

        def select(scores, *rest, own=module.select_indexer_tokens, **options):
            _, queries, keys = scores.shape
            return own(DRAWN_SCORES[None, 1 : queries + 1, :keys].clone(), *rest, **options)

        monkeypatch.setattr(module, "select_indexer_tokens", select)
