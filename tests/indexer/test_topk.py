"""topk against a stable sort."""

import math

import pytest
import torch

import latens
from support.cases import int32, poisoned_allocations
from support.indexers import expected_topk


def check(scores, k, lengths=None, **keep):
    with poisoned_allocations():
        indices = latens.topk(scores, k, lengths, **keep)
    assert indices.dtype == torch.int32
    assert torch.equal(indices, expected_topk(scores, k, lengths, **keep))
    return indices


def draw(kind, shape, device):
    generator = torch.Generator().manual_seed(shape[-1])
    scores = torch.randn(shape, generator=generator)
    if kind == "ties":
        scores = scores.round()  # which gives both zeros
    elif kind == "close":
        scores = -1 - (scores * 100).round().abs() * 2**-23
    elif kind == "bits":
        scores = torch.randint(-(2**31), 2**31, shape, generator=generator).int().view(torch.float32)
    elif kind == "special":
        largest = torch.finfo().max
        values = torch.tensor([math.nan, -math.nan, -math.inf, math.inf, largest, -largest, 1e-45, -0.0, 0.0])
        scores = values[torch.randint(len(values), shape, generator=generator)]
    elif kind == "rising":
        scores = scores.sort().values
    return scores.to(device)


@pytest.mark.parametrize("kind", ["gaussian", "ties", "close", "bits", "special", "rising"])
@pytest.mark.parametrize(
    ("n", "k"),
    [
        (1, 1),
        (9, 16),
        (256, 16),
        (1000, 999),
        (4097, 16),
        (16385, 2048),
        (16385, 8192),
        (70_000, 8192),
        (5000, 8192),
        (40_000, 1),
    ],
)
def test_exact(device, kind, n, k):
    check(draw(kind, (3, n), device), k)


@pytest.mark.parametrize("kind", ["gaussian", "ties"])
@pytest.mark.parametrize("k", [16, 2048])
def test_the_longest_rows(device, kind, k):
    check(draw(kind, (2, 2**21), device), k, int32([2**21, 140_000], device), keep_first=1, keep_last=2)


@pytest.mark.parametrize(("rows", "n"), [(70_000, 20), (200, 700), (200, 5000)])
def test_many_rows(device, rows, n):
    check(
        draw("ties", (rows, n), device),
        16,
        torch.arange(rows, device=device).int() * 29 % (n + 1),
        keep_last=1,
    )


@pytest.mark.parametrize(("first", "last"), [(0, 0), (0, 1), (3, 0), (2, 5), (4, 4)])
@pytest.mark.parametrize("kind", ["gaussian", "special"])
def test_lengths_and_kept_entries(device, kind, first, last):
    lengths = int32([0, 1, 6, 8, 9, 100, 16384, 16386, 20_000], device)
    check(draw(kind, (len(lengths), 2, 20_000), device), 8, lengths, keep_first=first, keep_last=last)


def test_equal_scores_give_the_lowest_indices(device):
    assert latens.topk(torch.ones(1, 20_000, device=device), 2048).tolist() == [list(range(2048))]


@pytest.mark.parametrize("value", [math.nan, -math.inf])
def test_nan_and_minus_infinity_are_taken_only_when_kept(device, value):
    scores = torch.full((2, 4096), value, device=device)
    assert (latens.topk(scores, 2048) == -1).all()
    assert latens.topk(scores, 4, keep_first=1, keep_last=1).tolist() == [[0, 4095, -1, -1]] * 2


@pytest.mark.parametrize("shape", [(50,), (2, 3, 4, 50), (0, 50), (2, 0, 50), (2, 0)], ids=str)
def test_any_shape(device, shape):
    assert check(draw("gaussian", shape, device), 5).shape == (*shape[:-1], 5)


def test_strided_scores(device):
    check(draw("gaussian", (4, 5, 301), device).transpose(0, 1)[:, ::2, 1:], 7)


def test_a_wrong_length_stays_inside_its_row(gpu, monkeypatch):
    scores, lengths = draw("gaussian", (2, 100), gpu), int32([2**31 - 1, -5], gpu)
    monkeypatch.setenv("LATENS_CHECK", "0")
    assert torch.equal(latens.topk(scores, 4, lengths), expected_topk(scores, 4, lengths.clamp(0, 100)))
    monkeypatch.setenv("LATENS_CHECK", "1")
    with pytest.raises(ValueError, match=r"lengths\[0\] must be from 0 to 100"):
        latens.topk(scores, 4, lengths)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"k": 0}, ValueError, "k must be from 1 to 8192, got 0"),
        ({"k": 8193}, ValueError, "k must be from 1 to 8192, got 8193"),
        ({"k": 2.0}, TypeError, "k must be an int, got float"),
        ({"keep_first": -1}, ValueError, "keep_first must be from 0 to 4, got -1"),
        ({"keep_first": 2, "keep_last": 3}, ValueError, r"must be at most k = 4, got 2 \+ 3"),
        ({"scores": [1.0]}, TypeError, "scores must be a torch.Tensor, got list"),
        ({"scores": torch.zeros(())}, ValueError, "scores must have at least one axis"),
        ({"scores": torch.zeros(2, 9).half()}, TypeError, "scores must be float32, got float16"),
        ({"scores": torch.zeros(9, 2).T}, ValueError, "scores must have a dense"),
        ({"lengths": torch.zeros(2).long()}, TypeError, "lengths must be int32, got int64"),
        ({"lengths": torch.zeros(3).int()}, ValueError, r"lengths must have shape \[2\], got \[3\]"),
        ({"lengths": torch.tensor([1, 10]).int()}, ValueError, r"lengths\[1\] must be from 0 to 9, got 10"),
    ],
)
def test_bad_input(change, error, message):
    with pytest.raises(error, match=f"^topk: .*{message}"):
        latens.topk(**{"scores": torch.zeros(2, 9), "k": 4} | change)
