"""The gather by page table, against slots found in Python and the independent decoders."""

import itertools
import math
from dataclasses import replace

import pytest
import torch

from latens._mla_prefill import Chunk, gather
from support.cases import BF16, FP16, INT_MAX, MLA_FORMATS, Backend, Case, int32, mla, poisoned_allocations
from support.decoders import held
from support.refusals import refused

KV_LENS = [9, 200, 33, 0, 1, 150, 7]
# Empty ranges first, last and side by side, a whole request, and ranges that begin and end inside pages.
RANGES = [range(0), range(37, 190), range(5, 5), range(0), range(1), range(150), range(7, 7)]


def case_on(device, shape):
    scale = 0.25 if shape.format in {"fp8", "nvfp4"} else 1.0
    return Case(Backend("auto", device), shape, KV_LENS, scales=(scale, scale))


def chunk_of(table, ranges):
    starts = int32([0, *itertools.accumulate(map(len, ranges))], table.device)
    firsts = int32([own.start for own in ranges], table.device)
    return Chunk(slice(0), starts, table, firsts, starts, sum(map(len, ranges)))


def expected(cache, table, ranges, dtype):
    """Zeros where a position is outside the table, or its page outside the cache."""
    page_size, slots = cache.page_size, []
    for pages, positions in zip(table.tolist(), ranges, strict=True):
        for column, offset in (divmod(position, page_size) for position in positions):
            inside = 0 <= column < len(pages) and 0 <= pages[column] < cache.num_pages
            slots.append(pages[column] * page_size + offset if inside else -1)
    slots = torch.tensor(slots, device=table.device)
    parts = held(cache, slots.clamp(min=0))
    return [part.masked_fill(slots[:, None] < 0, 0).float().to(dtype) for part in parts]


def check(cache, chunk, wanted):
    with poisoned_allocations():
        results = gather(cache, chunk, wanted[0].dtype)
    for result, part in zip(results, wanted, strict=True):
        torch.testing.assert_close(result, part, rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [BF16, FP16, torch.float32], ids=str)
@pytest.mark.parametrize(
    "shape",
    [
        *(mla(format, 1, page=16) for format in MLA_FORMATS),
        mla("nvfp4", 1, page=3),
        mla("bf16", 1, page=1, latent=48, rope=0),
    ],
    ids=str,
)
def test_each_value_is_the_held_one_rounded_once(device, shape, dtype):
    case = case_on(device, shape)
    check(case.cache, chunk_of(case.table, RANGES), expected(case.cache, case.table, RANGES, dtype))


@pytest.mark.parametrize("requests", [slice(1, 2), slice(1, 3), slice(1, 6)], ids=str)
def test_some_rows_of_a_wider_table(device, requests):
    case = case_on(device, mla(heads=1, page=16))
    table, ranges = case.table.repeat(1, 2)[requests, : case.table.shape[1]], RANGES[requests]
    check(case.cache, chunk_of(table, ranges), expected(case.cache, table, ranges, BF16))


def test_no_keys(device):
    case = case_on(device, mla(heads=1))
    results = gather(case.cache, chunk_of(case.table, [range(0)] * len(KV_LENS)), BF16)
    assert [result.shape for result in results] == [(0, 512), (0, 64)]


@pytest.mark.parametrize(
    ("name", "index", "value"),
    [
        ("page_table", (1, 2), -1),
        ("page_table", (1, 11), INT_MAX),
        ("first_positions", 1, -1),
        ("first_positions", 5, INT_MAX),
        ("kv_starts", 0, 1),
        ("kv_starts", 3, 100),
        ("kv_starts", 7, 305),
    ],
    ids=str,
)
def test_wrong_indices_are_refused_where_they_are_checked(device, monkeypatch, name, index, value):
    monkeypatch.setenv("LATENS_CHECK", "1")
    case = case_on(device, mla(heads=1, page=16))
    chunk = chunk_of(case.table, RANGES)
    getattr(chunk, name)[index] = value
    with refused(name, str(value)):
        gather(case.cache, chunk, BF16)


@pytest.mark.parametrize("name", ["page_table", "first_positions", "kv_starts"])
def test_indices_of_the_wrong_type_or_shape_are_refused(device, name):
    case = case_on(device, mla(heads=1))
    chunk = chunk_of(case.table, RANGES)
    for wrong in getattr(chunk, name).long(), getattr(chunk, name)[:0]:
        with refused(name):
            gather(case.cache, replace(chunk, **{name: wrong}), BF16)


def test_unchecked_pages_and_positions_outside_read_as_zeros(gpu, monkeypatch):
    monkeypatch.setenv("LATENS_CHECK", "0")
    case = case_on(gpu, mla("nvfp4", 1, page=16))
    table = case.table[:, :9]  # beyond whose rows lie valid pages
    table[1, 3:7] = int32([-1, case.cache.num_pages, INT_MAX, -INT_MAX - 1], gpu)
    ranges = [range(-20, 9), *RANGES[1:6], range(INT_MAX - 2, INT_MAX + 3)]
    check(case.cache, chunk_of(table, ranges), expected(case.cache, table, ranges, BF16))


def test_unchecked_starts_stay_inside_the_cache(gpu, monkeypatch):
    monkeypatch.setenv("LATENS_CHECK", "0")
    case = case_on(gpu, mla(heads=1, page=16))
    memory = case.cache.data.new_full((3, *case.cache.data.shape), math.nan)
    case.cache.data = memory[1].fill_(1)
    for starts in [5, 900, -7, 3, INT_MAX, -INT_MAX, 40, 20], [-INT_MAX] * 8, [0] * 7 + [INT_MAX]:
        chunk = replace(chunk_of(case.table, RANGES), kv_starts=int32(starts, gpu))
        with poisoned_allocations():
            rows = torch.cat(gather(case.cache, chunk, BF16), 1)
        assert (rows.eq(0).all(1) | rows.eq(1).all(1)).all()
