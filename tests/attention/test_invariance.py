"""The same call gives the same bits, and with `invariant=True` so does the same request."""

import pytest
import torch

from support.cases import EVERY_FORMAT, INT_MAX, TYPICAL, Case, assert_same_bits


@pytest.mark.parametrize("shape", EVERY_FORMAT, ids=str)
def test_the_same_call_gives_the_same_bits(backend, shape):
    case = Case(backend, shape, [2000, 3, 300], 2)
    first = case.check()
    for _ in range(3):
        assert_same_bits(case.run(), first)


def among_others(alone, kv_lens, query_lens, place):
    """`alone`'s request at `place` in another batch, on other pages. Returns its rows' results."""
    keys, queries = alone.kv_lens[0], alone.query_lens[0]
    kv_lens = [*kv_lens[:place], keys, *kv_lens[place:]]
    query_lens = [*query_lens[:place], queries, *query_lens[place:]]
    crowd = Case(alone.backend, alone.shape, kv_lens, query_lens, seed=1)
    first_key, first_query = sum(kv_lens[:place]), sum(query_lens[:place])
    rows = slice(first_query, first_query + queries)
    crowd.q[rows] = alone.q
    crowd.k[first_key : first_key + keys], crowd.v[first_key : first_key + keys] = alone.k, alone.v
    crowd.write()
    return [result[rows] for result in crowd.run(invariant=True)]


@pytest.mark.parametrize("shape", EVERY_FORMAT, ids=str)
def test_a_long_request_among_short_ones(backend, shape):
    alone = Case(backend, shape, [4096])
    assert_same_bits(among_others(alone, list(range(63)), [1] * 63, 20), alone.check(invariant=True))


@pytest.mark.parametrize("shape", TYPICAL, ids=str)
@pytest.mark.parametrize("queries", [1, 3])
def test_a_decode_beside_a_prefill(backend, shape, queries):
    alone = Case(backend, shape, [1100], queries)
    assert_same_bits(among_others(alone, [3000, 40], [2, 40], 2), alone.check(invariant=True))


@pytest.mark.parametrize("shape", TYPICAL, ids=str)
def test_a_window_that_begins_at_a_tiles_last_key(backend, shape):
    """The spare rows of a tile of queries would see none of it, if they counted as later tokens."""
    case = Case(backend, shape, [1063, 40, 9])
    together = case.run(invariant=True, window=1000)
    case.q, case.table, case.lens = case.q[:1], case.table[:1], case.lens[:1]
    assert_same_bits(case.run(invariant=True, window=1000), [result[:1] for result in together])


@pytest.mark.parametrize("shape", TYPICAL, ids=str)
def test_capacities_change_no_bit(backend, shape):
    case = Case(backend, shape, [2500, 70])
    tight = case.check(invariant=True)
    roomy = Case(backend, shape, [0] * 9, [5] * 9)
    roomy.cache = case.cache
    roomy.table = torch.nn.functional.pad(roomy.table, (0, 5000), value=INT_MAX)
    for max_query_len in (None, 1, 8):
        roomy.starts = torch.arange(10, dtype=torch.int32, device=case.device)
        plan = roomy.plan(invariant=True, max_query_len=max_query_len)
        plan.update(case.table, case.lens, roomy.starts[:3])
        assert_same_bits(plan(case.q, case.cache, scale=case.scale), tight)


@pytest.mark.parametrize("shape", TYPICAL, ids=str)
def test_thread_count_changes_no_bit(backend, shape):
    case = Case(backend, shape, [2500, 70])
    threads, results = torch.get_num_threads(), []
    try:
        for count in (1, 3):
            torch.set_num_threads(count)
            results.append(case.run(invariant=True))
    finally:
        torch.set_num_threads(threads)
    assert_same_bits(*results)
