"""How an engine's tensor ranks share one model's statistics."""

import pytest
import torch

from latens._statistics.layer import Recorder
from latens.integrations import _fitting


def measured(q, k, v):
    recorder = Recorder()
    recorder.add(q, k, v, 0.5)
    return recorder.statistics()


@pytest.mark.parametrize(("kv_heads", "world"), [(4, 1), (4, 2), (4, 4), (2, 8), (1, 4)])
def test_ranks_together_measure_what_one_would(kv_heads, world):
    q, (k, v) = torch.randn(20, 8, 16) * torch.arange(1, 9)[:, None], torch.randn(2, 20, kv_heads, 16)
    replicas = max(world // kv_heads, 1)
    shards = [[part for part in x.chunk(world // replicas, 1) for _ in range(replicas)] for x in (k, v)]
    parts = list(map(measured, q.chunk(world, 1), *shards))
    whole = _fitting.joined(parts, replicas)
    torch.testing.assert_close(whole, measured(q, k, v))
    for rank, part in enumerate(parts):
        own = _fitting.heads_of(whole, rank, world)
        torch.testing.assert_close((own.key_mean, own.value_max), (part.key_mean, part.value_max))
