"""Measures a network for its quantized cache."""

from collections import defaultdict
from typing import TYPE_CHECKING

import torch
from torch import Tensor

from latens._statistics import sample
from latens._statistics.layer import Recorder
from latens._statistics.model import Statistics, recorded

if TYPE_CHECKING:
    from latens._decoder.network import Network

_STEP = 96  # tokens, of which every layer's heads are held at once


def measure(network: "Network", tokens: int, context: int) -> Statistics:
    """`network` has a 16-bit cache. It reads consecutive positions, and RoPE then moves each to its place."""
    config, tokens = network.config, max(tokens - tokens % 2, 2)  # a step has at least two
    ids, decoder = sample.token_ids(tokens, config.vocabulary), network.decoder(tokens)
    moves = network.frequencies.new_tensor(
        [to - at for at, to in enumerate(sample.positions(tokens, context))]
    )
    recorders: dict[str, Recorder] = defaultdict(Recorder)
    for first in range(0, tokens, _STEP):
        step = ids[first : first + _STEP]
        shape = len(network.layers), len(step), config.heads + 2 * config.kv_heads, config.head_dim
        decoder.observe(step, observed := network.embedding.new_empty(shape))
        angles = moves[first : first + _STEP, None, None] * network.frequencies
        for layer, heads in enumerate(observed):
            q, k, v = heads.tensor_split((config.heads, config.heads + config.kv_heads), 1)
            turned = _turned(q, angles), _turned(k, angles)
            recorders[str(layer)].add(*turned, v, config.head_dim**-0.5, begins=first == 0)
    return recorded(recorders)


def _turned(heads: Tensor, angles: Tensor) -> Tensor:
    x, y = heads.float().chunk(2, 2)
    return torch.cat([x * angles.cos() - y * angles.sin(), y * angles.cos() + x * angles.sin()], 2)
