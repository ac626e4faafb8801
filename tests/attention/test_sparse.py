"""Attention to selected blocks and tokens."""

import itertools

import pytest
import torch

import latens
from support.cases import (
    EVERY_FORMAT,
    KV_FORMATS,
    MLA_FORMATS,
    Backend,
    Case,
    assert_same_bits,
    gqa,
    int32,
    memory_of,
    mla,
)
from support.decoders import PLAIN
from support.refusals import refused
from support.runtime import captured, scratch_of
from support.sparse_cases import INVERTED, SM90, draw, on_hopper

MIXED = [1500, 0, 140, 3, 700], [2, 1, 80, 5, 0]


def scales_for(format):
    return (1.0, 1.0) if format in PLAIN else (0.25, 4.0)


@pytest.mark.parametrize("format", KV_FORMATS)
@pytest.mark.parametrize(
    ("block_size", "page"), [(16, 16), (32, 64), (64, 16), (128, 128), (48, 32), (64, 3)]
)
def test_blocks(backend, format, block_size, page):
    case = Case(backend, gqa(format, page=page), *MIXED, scales=scales_for(format))
    case.check(splits=[None, 3], **draw(case, 5, block_size))


@pytest.mark.parametrize("format", MLA_FORMATS)
@pytest.mark.parametrize("heads", [16, 128])
def test_tokens(backend, format, heads):
    case = Case(backend, mla(format, heads), [1500, 0, 140, 3], [2, 1, 9, 5])
    case.check(splits=[None, [2, 1, 3, 1]], **draw(case, 200))


@pytest.mark.parametrize(
    ("shape", "block_size"),
    [
        (mla("fp8"), 32),
        (gqa("nvfp4", 7, 1, 64), None),
        (gqa("bf16", 4, 4, 256), None),
        (gqa("bf16", 64, 1), 64),
    ],
    ids=str,
)
def test_either_selection_on_either_cache(backend, shape, block_size):
    case = Case(backend, shape, [900, 40], 3)
    case.check(**draw(case, 20, block_size))


@pytest.mark.parametrize("k", [0, 1, 2048, 8192])
def test_small_and_large_k(backend, k):
    case = Case(backend, mla("fp8_block"), [5000, 30], 2)
    case.check(**draw(case, k))


@pytest.mark.parametrize("shape", EVERY_FORMAT, ids=str)
def test_sixteen_blocks_equal_dense_attention_up_to_2048_tokens(backend, shape):
    case = Case(backend, shape, [2048, 130], [3, 20])
    blocks = torch.arange(16, dtype=torch.int32, device=case.device).repeat(23, shape.kv_heads, 1)
    blocks[3:, :, 2:] = -1
    case.check(blocks=blocks, expected=case.expected())


def test_one_line_from_dense_to_sparse(backend):
    case = Case(backend, gqa(), [1000, 300], [2, 30])
    blocks = latens.select_blocks(case.q, case.cache, *case.batch, k=3, block_size=64, groups=2)
    case.check(blocks=blocks, block_size=64)


def test_a_part_filled_block_counts_its_own_keys_alone(backend):
    case = Case(backend, gqa(heads=2, kv_heads=1), [65])
    case.q.zero_()
    case.v.fill_(1)
    case.write()
    for order in ([0, 1], [1, 0]):
        out, lse = case.run(blocks=int32([[order]], case.device), block_size=64)
        assert (out == 1).all()
        torch.testing.assert_close(lse.exp(), torch.full_like(lse, 65), rtol=1e-3, atol=0)


@pytest.mark.parametrize(("shape", "block_size"), [(gqa("nvfp4"), 16), (mla("bf16", page=16), None)], ids=str)
def test_what_is_not_selected_is_never_read(backend, shape, block_size):
    case = Case(backend, shape, [800])
    selection = draw(case, 9, block_size)
    result = case.check(**selection)
    entries = selection["blocks" if block_size else "tokens"]
    unused = ~torch.isin(torch.arange(800, device=case.device) // (block_size or 1), entries)
    for tensor in memory_of(case.cache).values():
        tensor.view(torch.uint8)[case.slots[unused] // 16, case.slots[unused] % 16] = 0xFF
    assert_same_bits(case.run(**selection), result)


@pytest.mark.parametrize(("shape", "block_size"), [(gqa("fp8"), 32), (mla("nvfp4"), None)], ids=str)
@pytest.mark.parametrize("shard", [None, (0, 2, 5), (1, 3, 32)], ids=str)
def test_with_every_option(backend, shape, block_size, shard):
    case = Case(backend, shape, [300, 4, 90], [6, 5, 1], shard=shard)
    selection = draw(case, 6 if block_size else 150, block_size)
    case.check(causal=False, **selection)
    for names in itertools.product(["window", "tree_mask"], ["softcap", "sinks"]):
        case.check(**case.options(*names), **selection)


def test_eight_bit_queries(backend):
    case = Case(backend, gqa("fp8"), *MIXED)
    selection, codes = draw(case, 4, 64), case.q.to(torch.float8_e4m3fn)
    case.q = codes.bfloat16() / 2
    expected, case.q = case.expected(**selection, eight_bits="p" * (backend.name == "sm90")), codes
    case.check(expected=expected, q_scale=0.5, **selection)


def test_a_selection_may_be_strided_or_broadcast(backend):
    case = Case(backend, gqa(), [600, 600], 3)
    blocks = draw(case, 8, 32)["blocks"]
    for view in (
        blocks[..., :5],
        blocks[:1, :1].expand(6, 2, 8),
        blocks.transpose(0, 1).contiguous().transpose(0, 1),
    ):
        case.check(blocks=view, block_size=32)


def test_invariant_bits_do_not_depend_on_the_batch(backend):
    case = Case(backend, gqa(), [4096, 50, 3000], [1, 40, 600])
    blocks = draw(case, 16, 128)["blocks"]
    together = case.check(blocks=blocks, invariant=True)
    batch = case.table[:1], case.lens[:1]
    options = {"scale": case.scale, "invariant": True, "backend": backend.name}
    alone = latens.attention(case.q[:1], case.cache, *batch, blocks=blocks[:1], **options)
    assert_same_bits(alone, [part[:1] for part in together])


@pytest.mark.parametrize("announced", [False, True], ids=["any plan", "planned for it"])
def test_a_plan_runs_dense_and_sparse_layers(backend, announced):
    case = Case(backend, gqa(), *MIXED)
    blocks, tokens = draw(case, 5, 64), draw(case, 70)
    plan = case.plan(**blocks if announced else {})
    assert ("list_selected" in plan.kernels) == announced
    for selection in (blocks, {}, tokens, blocks):
        case.expected(**selection).check(
            *plan(case.q, case.cache, scale=case.scale, **selection, **case.outputs())
        )


def test_a_plans_padding_comes_out_empty_whatever_it_selects(backend):
    case = Case(backend, gqa(), [500, 90, 70], [2, 7, 4])
    selection = draw(case, 3, 32) | case.options("sinks")
    plan, expected = case.plan(), case.expected(**selection)
    plan.update(case.table[:2], case.lens[:2], case.starts[:3])
    selection["blocks"][9:] = 2**31 - 1
    expected.out[9:] = expected.yardstick[9:] = 0
    expected.lse[9:] = -torch.inf
    expected.check(*plan(case.q, case.cache, scale=case.scale, **selection, **case.outputs()))


def test_a_plan_slices_what_its_scratch_cannot_hold(backend):
    case = Case(backend, gqa("bf16", 2, 2, 64, page=1), [2100], 1500)
    selection = draw(case, 16, 128)
    case.expected(**selection).check(*case.plan()(case.q, case.cache, scale=case.scale, **selection))


@on_hopper
@pytest.mark.gpu
@pytest.mark.parametrize(("shape", "block_size", "k"), INVERTED, ids=str)
def test_inverted_prefill(shape, block_size, k):
    case = Case(SM90, shape, [2700, 0, 900, 5, 333], [2100, 1, 1, 9, 333], scales=scales_for(shape.format))
    selection = draw(case, k, block_size)
    assert "sm90_sparse_prefill" in case.plan(**selection).kernels
    assert_same_bits(case.check(**selection), case.run(**selection))
    case.check(causal=False, out_dtype=torch.float32, **case.options("softcap", "sinks"), **selection)
    case.q *= 8
    case.scale *= -1
    case.check(**selection)


@pytest.mark.parametrize("queries", [1, 2000])
@pytest.mark.parametrize("planned", [False, True], ids=["attention", "plan"])
def test_selection_and_attention_replay_in_one_graph(gpu_backend, queries, planned):
    case = Case(gpu_backend, gqa(), [5000, 0], queries)
    table, lens = torch.full_like(case.table, int(case.table[0, 0])), torch.ones_like(case.lens)
    plan = case.plan(**draw(case, 8, 128))

    def step():
        blocks = latens.select_blocks(case.q, case.cache, table, lens, k=8, groups=2)
        options = {"scale": case.scale, "blocks": blocks}
        if not planned:
            return blocks, latens.attention(
                case.q, case.cache, table, lens, backend=gpu_backend.name, **options
            )
        plan.update(table, lens)
        return blocks, plan(case.q, case.cache, **options)

    graph, (blocks, results) = captured(step)
    graph.replay()
    table.copy_(case.table)
    lens.copy_(case.lens)
    graph.replay()
    assert (blocks[queries - 1] >= 0).all()
    case.expected(blocks=blocks).check(*results)


@pytest.mark.parametrize("queries", [2, 2000])
def test_wild_entries_stay_inside_the_tensors(gpu_backend, queries):
    case = Case(gpu_backend, gqa(), [3000, 3000], queries)
    selection = draw(case, 8, 128)
    expected = case.expected(**selection)
    selection["blocks"][-1] = int32([-(2**31), -2, 24, 2**24, 2**31 - 1, 0, 0, 0], case.device)
    out, lse = case.run(**selection)
    out[-1], lse[-1] = expected.out[-1], expected.lse[-1]
    expected.check(out, lse)


def test_scratch_is_bounded_at_a_million_tokens(gpu):
    """Whole, the partial results would take 17 GB."""
    cache = latens.KVCache(1, 256, 4, 128, device=gpu)
    q = torch.ones(1, 64, 128, dtype=torch.bfloat16, device=gpu).expand(65_536, 64, 128)
    batch = cache, torch.zeros(1, 4096, dtype=torch.int32, device=gpu), int32([2**20], gpu)
    blocks = torch.arange(16, dtype=torch.int32, device=gpu).expand(65_536, 4, 16)
    assert scratch_of(gpu, lambda: latens.attention(q, *batch, scale=1, blocks=blocks)[0]) < 1.5e9


def zeros(*shape):
    return torch.zeros(shape, dtype=torch.int32)


BAD = [
    ({"blocks": zeros(4, 2, 1), "tokens": zeros(4, 1)}, ["blocks", "tokens", "both"]),
    ({"blocks": zeros(4, 2, 1).long()}, ["blocks", "int32", "int64"]),
    ({"blocks": zeros(4, 1, 1)}, ["blocks", r"\[4, 1, 1\]"]),
    ({"blocks": [0]}, ["blocks", "list"]),
    ({"tokens": zeros(3, 1)}, ["tokens", r"\[3, 1\]"]),
    ({"tokens": zeros(4, 2**18 + 1)}, ["k", "262144", "262145"]),
    ({"blocks": zeros(4, 2, 2048), "block_size": 256}, ["k", "1024", "2048"]),
    ({"blocks": zeros(4, 2, 1), "block_size": 0}, ["block_size", "0"]),
    ({"blocks": zeros(4, 2, 1) + 2, "block_size": 16}, ["blocks", "request 1", "got 2"]),
    ({"tokens": zeros(4, 1) + 20}, ["tokens", "19", "20"]),
    ({"tokens": zeros(4, 1) - 2}, ["tokens", "-2"]),
    ({"tokens": zeros(4, 2) + 7}, ["tokens", "distinct", "7"]),
    (
        {"tokens": zeros(4, 1), "window": 3, "tree_mask": zeros(4, 2).bool()},
        ["tokens", "tree_mask", "window"],
    ),
]


@pytest.mark.parametrize(("options", "words"), BAD, ids=[" ".join(row[1]) for row in BAD])
def test_bad_selections(device, options, words, monkeypatch):
    monkeypatch.setenv("LATENS_CHECK", "1")
    case = Case(Backend("auto", device), gqa(), [40, 20], 2)
    out = case.outputs()["out"]
    with refused(*words):
        case.run(out=out, **{name: x.to(device) if torch.is_tensor(x) else x for name, x in options.items()})
    assert out.isnan().all()
