"""Problems for `varlen_attention`: keys and values packed by request."""

import itertools
import math

import torch

import latens
from support.cases import Case, int32, poisoned_allocations

# A prompt, requests with no queries, no keys or neither, a chunk, more queries than keys, a decode.
KV_LENS, QUERY_LENS = [130, 9, 0, 0, 257, 20, 70], [130, 0, 3, 0, 40, 45, 1]


class Packed(Case):
    """Its cache serves only the reference. Rows of NaN follow the last request's keys and values."""

    def __init__(self, backend, shape, kv_lens=KV_LENS, query_lens=QUERY_LENS):
        super().__init__(backend, shape, kv_lens, query_lens)
        self.q *= 3
        self.kv_starts = int32([0, *itertools.accumulate(kv_lens)], self.device)
        self.k, self.v = (
            torch.cat([x, x.new_full((3, *x.shape[1:]), math.nan)]).to(shape.dtype) for x in (self.k, self.v)
        )

    def arguments(self):
        starts = {"query_starts": self.starts, "kv_starts": self.kv_starts}
        return {
            "q": self.q,
            "k": self.k,
            "v": self.v,
            **starts,
            "scale": self.scale,
            "backend": self.backend.name,
        }

    def run(self, **options):
        with poisoned_allocations():
            return latens.varlen_attention(**self.arguments() | options)
