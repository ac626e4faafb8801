"""Each limit that the manual states is the one that is enforced. Huge inputs are views of a single row."""

import pytest
import torch

import latens

COUNT, DIM = 2**30, 2**16


def view(*shape, dtype=torch.bfloat16):
    return torch.zeros(shape[-1], dtype=dtype).expand(shape)


def ints(*shape):
    """A long last axis is never touched, so it takes no memory either."""
    return torch.empty(shape[-1], dtype=torch.int32).expand(shape)


def cache(pages=1, page_size=1, kv_heads=1, dim=1):
    memory = view(pages, page_size, kv_heads, dim)
    return latens.KVCache.wrap(memory, memory, format="bf16")


def batch(requests=1):
    return view(requests, 1, dtype=torch.int32), torch.ones(requests, dtype=torch.int32)


def plan(tokens=1, heads=1, dim=1, **options):
    return latens.plan(view(tokens, heads, dim), cache(dim=dim), *batch(), **options)


def attend(keys=None, **options):
    return latens.attention(view(1, 1, 1), keys or cache(), *batch(), scale=1.0, **options)


def scores(heads=1, dim=1, page_size=1, **options):
    return latens.block_scores(view(1, heads, dim), cache(1, page_size, 1, dim), *batch(), **options)


def selection(*shape):
    return torch.full(shape, -1, dtype=torch.int32)


# What the refusal names, the limit, and a call of that size.
CHEAP = [
    ("num_pages", COUNT, lambda n: cache(pages=n)),
    ("page_size", COUNT, lambda n: cache(page_size=n)),
    ("kv_heads", DIM - 1, lambda n: cache(kv_heads=n)),
    ("head_dim", DIM, lambda n: cache(dim=n)),
    ("v_dim", DIM, lambda n: latens.KVCache(1, 1, 1, 1, v_dim=n)),
    ("latent_dim", DIM, lambda n: latens.MLACache(1, 1, latent_dim=n)),
    ("rope_dim", DIM, lambda n: latens.MLACache(1, 1, rope_dim=n)),
    ("D of outs", DIM, lambda n: latens.merge(view(2, 1, 1, n), torch.zeros(2, 1, 1))),
    ("dimensions", 4096, lambda n: plan(dim=n)),
    ("max_query_len", COUNT, lambda n: plan(max_query_len=n)),
    ("splits", 1024, lambda n: attend(splits=n)),
    ("tree_mask", 256, lambda n: attend(tree_mask=torch.ones(1, n, dtype=torch.bool))),
    ("world", COUNT, lambda n: attend(shard=(0, n, 1))),
    ("interleave", COUNT // 4, lambda n: attend(shard=(0, 4, n))),
    ("k of tokens", 2**18, lambda n: attend(tokens=selection(1, n))),
    ("k of blocks", 2**18 // 256, lambda n: attend(blocks=selection(1, 1, n), block_size=256)),
    ("block_size", 2**18, lambda n: attend(blocks=selection(1, 1, 1), block_size=n)),
    ("k", 8192, lambda n: latens.topk(torch.zeros(1, 1), n)),
    ("H of index_q", 1024, lambda n: scores(heads=n)),
    ("dimensions", 4096, lambda n: scores(dim=n)),
    ("block_size", DIM, lambda n: scores(block_size=n)),
    ("max_pages . page_size", 2**29, lambda n: scores(page_size=n, block_size=DIM)),
]
# At the limit, these would take gigabytes.
COSTLY = [
    ("q", COUNT, lambda n: plan(tokens=n)),
    ("B of page_table", COUNT, lambda n: latens.plan(view(1, 1, 1), cache(), ints(n, 1), ints(1))),
    ("max_pages", COUNT, lambda n: latens.plan(view(1, 1, 1), cache(), ints(1, n), ints(1))),
    (
        "kv_lens",
        COUNT,
        lambda n: latens.plan(view(1, 1, 1), cache(1, COUNT), ints(1, 2), torch.tensor([n]).int()),
    ),
    (
        "k's tokens",
        COUNT,
        lambda n: latens.varlen_attention(view(1, 1, 1), *[view(n, 1, 1)] * 2, ints(2), ints(2), scale=1.0),
    ),
    ("slots", COUNT // 2**15, lambda n: cache(kv_heads=2**15).append(*[view(n, 2**15, 1)] * 2, ints(n))),
    ("T of scores", COUNT, lambda n: latens.topk(view(n, 1, dtype=torch.float32), 1)),
    ("n of scores", COUNT, lambda n: latens.topk(ints(1, n).view(torch.float32), 1)),
    ("w", COUNT, lambda n: latens.linear(view(0, 1), view(n, 1))),
]


def cases(rows):
    return pytest.mark.parametrize(("name", "limit", "call"), rows, ids=[row[0] for row in rows])


@cases(CHEAP)
def test_a_limit_can_be_reached(name, limit, call):
    assert call(limit) is not None, name


@cases(CHEAP + COSTLY)
def test_one_more_is_refused_with_the_limit(name, limit, call):
    with pytest.raises(ValueError, match=rf"\b{name}\b.*\b{limit}\b"):
        call(limit + 1)


@pytest.mark.parametrize(("inside", "outside"), [(1e30, 2e30), (1e-30, 5e-31)])
def test_softcap(inside, outside):
    assert attend(softcap=inside)[1].item() == 0
    with pytest.raises(ValueError, match=r"softcap .* 1e-30 to 1e30"):
        attend(softcap=outside)


def test_forced_splits_with_too_many_partial_rows():
    with pytest.raises(ValueError, match=f"splits must leave at most {COUNT} rows"):
        latens.plan(view(2**21, 1, 1), cache(page_size=2**22), *batch(), splits=1024)


def test_a_selection_from_too_many_slots():
    attend(cache(2**16, 2**15 - 1), tokens=selection(1, 1))
    with pytest.raises(ValueError, match=f"slots must be from 0 to {2**31 - 1}"):
        attend(cache(2**16, 2**15), tokens=selection(1, 1))
