"""What the tests of drop-ins and engines share."""

import itertools
import math

import torch

from support.cases import Backend, Case, int32


def case_on(device, *args, **options):
    return Case(Backend("auto", device), *args, **options)


def starts_of(lengths, device):
    return int32([0, *itertools.accumulate(lengths)], device)


def packed(case):
    """Keys and values with no pages, in the queries' type."""
    return (part.to(case.q.dtype) for part in case.held())


def by_request(case, rows=None):
    """[T, ...] as [B, S, ...]."""
    return (case.q if rows is None else rows).unflatten(0, (len(case.kv_lens), -1))


def check(expected, out, lse=None, empty=-math.inf):
    """`lse` is [..., H], and has `empty` where a row sees no key. Without it, only `out` is checked."""
    out = out.flatten(0, -3)
    if lse is None:
        return expected.check(out, expected.lse.float())
    lse = lse.flatten(0, -2)
    assert torch.equal(lse == empty, expected.lse == -math.inf)
    return expected.check(out, lse.masked_fill(lse == empty, -math.inf))
