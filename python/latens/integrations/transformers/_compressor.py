"""DeepSeek-V4's pooling of each group of tokens into one entry, on a compressor's or an indexer's weights."""

from typing import Any

import torch
from torch import Tensor

from latens.integrations.transformers._groups import Groups, Tokens
from latens.integrations.transformers._ring import Ring
from latens.integrations.transformers._sparse import model_file


def rotate(module: object, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """The model's own RoPE, on [B, S, heads, dim]. Each release has its own form of the angles."""
    rotated: Tensor = model_file(module).apply_rotary_pos_emb(x, cos, sin, unsqueeze_dim=2)
    return rotated


def span(compressor: Any) -> int:
    """How many groups an entry pools: its own, and with projections twice as wide, the one before."""
    return int(compressor.position_bias.shape[1] // compressor.head_dim)


def compress(compressor: Any, x: Tensor, pool: Ring, tokens: Tokens, groups: Groups) -> Tensor:
    """The entries, [G, dim], of the groups that the packed `x` completes. `pool` keeps projected tokens."""
    held, rate, dim = pool.pages.flatten(0, 1), compressor.compress_rate, compressor.head_dim
    projected = torch.cat([compressor.kv_proj(x), compressor.gate_proj(x)], 1)
    held[pool.slots(tokens.rows, tokens.positions)] = projected.to(held.dtype)
    if not len(groups.rows):
        return held.new_empty(0, dim)

    starts, count = groups.numbers * rate, span(compressor)
    positions = starts[:, None] + torch.arange((1 - count) * rate, rate, device=x.device)
    # Of [G, group, token, values or gates, part, dim], each group gives its own part of the projections.
    members = held[pool.slots(groups.rows[:, None], positions.clamp(min=0))]
    members = members.view(-1, count, rate, 2, count, dim)
    values, gates = torch.cat([members[:, part, :, :, part] for part in range(count)], 1).unbind(2)
    gates = gates + torch.cat(compressor.position_bias.split(dim, 1))
    shares = gates.masked_fill(positions[..., None] < 0, -torch.inf).softmax(1, dtype=torch.float32)
    entries = compressor.kv_norm((values * shares.to(values.dtype)).sum(1))
    angles = compressor.rotary_emb(entries, position_ids=starts[None], layer_type="compress")
    return rotate(compressor, entries[None, :, None], *angles)[0, :, 0]
