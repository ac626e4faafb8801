"""Batches whose requests share prefixes."""

import torch

from support.cases import FP16, INT_MAX, Case, gqa, mla

SHAPES = [
    gqa("bf16", 16, 4, 64),
    gqa("fp16", 14, 2, 256, page=48),
    gqa("fp8", 4, 4, 64, page=5),
    gqa("nvfp4", 8, 4),
    mla("bf16", 16, page=1),
    mla("nvfp4", 8, dtype=FP16),
    mla("fp8_block", 5),
]


QUERY_LENS = [1, 1, 1, 2, 1, 0, 1, 1, 1, 1, 1]


def sharing(backend, shape, query_lens=QUERY_LENS, shard=None):
    """Two groups, whose members lie apart and share different amounts, and a request that shares nothing."""
    # Enough is saved if a third of the decodes are spared their reading.
    decodes = sum(0 < n <= 2 for n in query_lens)
    keys = int(45e6 / shape.cache(1, "cpu").bytes_per_token / (decodes / 3))
    prefix = keys + 200 if backend.device == "cuda" else 350
    lengths = [
        (prefix + 40 * (request % 3) + n) * (shard[1] if shard else 1) for request, n in enumerate(query_lens)
    ]
    case = Case(backend, shape, lengths, query_lens, shard=shard)
    for request in range(2, len(lengths) - 1):
        case.share(request, request % 2, (prefix - 10 * (request % 5)) // shape.page)
    case.q *= 3
    case.table = torch.nn.functional.pad(case.table, (0, 3 * case.table.shape[1]), value=INT_MAX)
    return case
