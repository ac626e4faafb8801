"""Forward passes for the attention modules that have an indexer, on those modules' own weights.

transformers' passes score every key and make a dense mask of the best. These leave both to the kernels.
"""

import inspect
from typing import Any

import torch
from torch import Tensor

import latens
from latens.integrations.transformers._attention import Indexing, attention
from latens.integrations.transformers._cache import DTYPES, LatensCache
from latens.integrations.transformers._step import Step, step_of_counts, token_major

_Angles = tuple[Tensor, Tensor]


def _by_head(x: Tensor, dim: int) -> Tensor:
    """[B, S, heads * dim] as [B, heads, S, dim]."""
    return torch.unflatten(x, 2, (-1, dim)).transpose(1, 2)


def model_file(module: object) -> Any:
    return inspect.getmodule(type(module))


def _rotate(module: object, q: Tensor, k: Tensor, angles: _Angles) -> tuple[Tensor, Tensor]:
    """The model's own RoPE, on as many of the first columns as it has angles for."""
    width = min(angles[0].shape[-1], q.shape[3])
    turned = model_file(module).apply_rotary_pos_emb(
        q[..., :width], k[..., :width], *(x[..., :width] for x in angles)
    )
    return torch.cat([turned[0], q[..., width:]], 3), torch.cat([turned[1], k[..., width:]], 3)


def _packed(step: Step, index_q: Tensor, keys: latens.KVCache) -> Tensor:
    """In the dtype of the keys, which autocast narrows."""
    return step.pack(token_major(index_q)).to(DTYPES[keys.format])


def _attend(
    module: Any, q: Tensor, k: Any, v: Tensor, indexing: Indexing, mask: object, options: dict[str, Any]
) -> tuple[Tensor, None]:
    if isinstance(mask, Tensor) and mask.ndim == 2:
        mask = step_of_counts(mask, q.shape[2])
    cache = options.get("cache", options.get("past_key_values"))  # its name follows the release
    if isinstance(cache, LatensCache):
        k, v = cache.update(k, v, module.layer_idx)
    elif cache is not None:
        # Each release keeps an indexer's keys in another way, but all keep values alike.
        both = torch.cat([v, indexing.keys.expand(-1, v.shape[1], -1, -1)], 3)
        k, both = cache.update(k, both, module.layer_idx)
        v, indexing.keys = both[..., : v.shape[3]], both[:, :1, :, v.shape[3] :]
        if hasattr(layer := cache.layers[module.layer_idx], "update_index"):
            layer.update_index(q[:, :1, :, :0])  # such a layer cannot be cropped while it has none
    dropout = module.attention_dropout if module.training else 0.0
    out, _ = attention(module, q, k, v, mask, module.scaling, indexing=indexing, dropout=dropout, **options)
    return module.o_proj(out.flatten(2)), None


def deepseek_v32(
    module: Any, hidden_states: Tensor, position_embeddings: _Angles, attention_mask: object, **options: Any
) -> tuple[Tensor, None]:
    x, angles, indexer = hidden_states, position_embeddings, module.indexer
    q_latent = module.q_a_layernorm(module.q_a_proj(x))
    q = _by_head(module.q_b_proj(q_latent), module.qk_head_dim)
    q_nope, q_rope = q.tensor_split((module.qk_nope_head_dim,), 3)
    latent, rope = module.kv_a_proj_with_mqa(x)[:, None].tensor_split((module.kv_lora_rank,), 3)
    q_rope, rope = model_file(module).apply_rotary_pos_emb_interleave(q_rope, rope, *angles)

    index_q = _by_head(indexer.wq_b(q_latent), indexer.head_dim)
    index_q, index_k = _rotate(indexer, index_q, indexer.k_norm(indexer.wk(x))[:, None], angles)
    # The model's positive factors on all scores are left out, as they change no ranking.
    weights = indexer.weights_proj(x.to(indexer.weights_proj.weight.dtype)).float().flatten(0, 1)

    def select(step: Step, keys: latens.KVCache) -> dict[str, Any]:
        operands = _packed(step, index_q, keys), step.pack(weights), keys, *step.batch(x.device)
        return {"tokens": latens.select_tokens(*operands, k=indexer.index_topk)}

    q, latent = torch.cat([q_nope, q_rope], 3), module.kv_a_layernorm(latent)
    return _attend(module, q, latent, rope, Indexing(index_k, select), attention_mask, options)


def minimax_m3(
    module: Any, hidden_states: Tensor, position_embeddings: _Angles, attention_mask: object, **options: Any
) -> tuple[Tensor, None]:
    x, indexer = hidden_states, module.indexer

    def queries_and_keys(owner: Any) -> tuple[Tensor, Tensor]:
        q, k = (_by_head(project(x), owner.head_dim) for project in (owner.q_proj, owner.k_proj))
        return _rotate(owner, owner.q_norm(q), owner.k_norm(k), position_embeddings)

    (q, k), (index_q, index_k) = queries_and_keys(module), queries_and_keys(indexer)

    def select(step: Step, keys: latens.KVCache) -> dict[str, Any]:
        operands, size = (_packed(step, index_q, keys), keys, *step.batch(x.device)), indexer.block_size
        blocks = latens.select_blocks(
            *operands, k=indexer.topk_blocks, block_size=size, keep_last=indexer.local_blocks
        )
        return {"blocks": blocks, "block_size": size}

    v = _by_head(module.v_proj(x), module.head_dim)
    return _attend(module, q, k, v, Indexing(index_k, select), attention_mask, options)
