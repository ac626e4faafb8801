"""`window`, `softcap`, `sinks`, `tree_mask` and `shard`: alone and together, in decode and prefill."""

import itertools
import math

import pytest
import torch

import latens
from support.cases import EVERY_FORMAT, TYPICAL, Backend, Case, assert_same_bits, gqa, int32, mla
from support.reference import held_positions
from support.refusals import assert_attention_refuses, refused
from support.runtime import captured

NAMES = ["window", "softcap", "sinks", "tree_mask"]
SHARD = (0, 3, 5)  # rank 0 is the one that counts the sinks
DECODE = [1, 0, 63, 200, 3, 38], [1, 1, 2, 4, 4, 1]
PREFILL = [150, 330, 9, 20, 130], [150, 70, 0, 45, 1]
# The kernel follows the shape and the number of queries.
STEPS = [
    *(pytest.param(shape, *DECODE, id=f"decode-{shape}") for shape in TYPICAL),
    pytest.param(gqa("bf16", 3, 1, 64), *PREFILL, id="prefill"),
]
every_step = pytest.mark.parametrize(("shape", "kv_lens", "query_lens"), STEPS)


@every_step
@pytest.mark.parametrize("name", [*NAMES, "shard"])
def test_alone(backend, shape, kv_lens, query_lens, name):
    case = Case(backend, shape, kv_lens, query_lens, shard=SHARD if name == "shard" else None)
    case.q *= 3
    case.check(splits=(None, 3), **case.options(*{name} - {"shard"}))


@pytest.mark.parametrize(("shape", "kv_lens", "query_lens"), [STEPS[0], STEPS[-1]])
@pytest.mark.parametrize("shard", [None, SHARD], ids=["whole", "shard"])
def test_every_combination(backend, shape, kv_lens, query_lens, shard):
    case = Case(backend, shape, kv_lens, query_lens, shard=shard)
    case.q *= 3
    for count in range(2, len(NAMES) + 1):
        for names in itertools.combinations(NAMES, count):
            case.check(splits=[2 if count % 2 else None], **case.options(*names))
    case.check(causal=False, **case.options("softcap", "sinks"))


@pytest.mark.parametrize("shape", [*EVERY_FORMAT, mla("nvfp4", 64)], ids=str)
def test_all_together_in_every_format(backend, shape):
    scale = 0.3 if shape.format in {"fp8", "nvfp4"} else 1.0  # a softcap must come after it
    case = Case(backend, shape, *DECODE, scales=(scale, scale), shard=SHARD)
    case.q *= 3
    case.check(splits=(1, 3), **case.options(*NAMES))


@every_step
@pytest.mark.parametrize("shard", [None, (1, 2, 1)], ids=["whole", "shard"])
def test_what_has_left_the_window_is_never_read(backend, shape, kv_lens, query_lens, shard):
    case = Case(backend, shape, [n + 300 for n in kv_lens], query_lens, shard=shard)
    expected = {window: case.expected(window=window) for window in (2**31 - 1, 129, 64, 1)}
    for window in expected:
        case.evict(window)
        case.check(splits=(None, 3), expected=expected[window], window=window)


def test_a_window_counts_the_query_itself_and_follows_depth_in_a_tree(backend):
    """With q = 0 and V[j] = j, the output is the mean of the positions seen."""
    case = Case(backend, gqa(heads=1, kv_heads=1, dim=64), [8], 4)
    case.q.zero_()
    case.v[:] = torch.arange(8.0)[:, None, None]
    case.write()
    assert case.run(window=2)[0][:, 0, 0].tolist() == [3.5, 4.5, 5.5, 6.5]
    # Token 4 has children 5 and 6, and 7 is a child of 5.
    tree = torch.tensor([[1, 0, 0, 0], [1, 1, 0, 0], [1, 0, 1, 0], [1, 1, 0, 1]], device=case.device).bool()
    assert case.check(window=2, tree_mask=tree)[0][:, 0, 0].tolist() == [3.5, 4.5, 5.0, 6.0]


@every_step
def test_sinks_count_once_whatever_their_size(backend, shape, kv_lens, query_lens):
    case = Case(backend, shape, kv_lens, query_lens)
    sinks = torch.tensor([-math.inf, 4.0, -200.0, 200.0] * shape.heads, device=case.device)[: shape.heads]
    case.check(splits=(1, 5), sinks=sinks)


@every_step
@pytest.mark.parametrize("softcap", [0.5, 50.0])
def test_scores_far_beyond_the_softcap(backend, shape, kv_lens, query_lens, softcap):
    case = Case(backend, shape, kv_lens, query_lens)
    case.q *= 30
    case.check(splits=(1, 2), softcap=softcap)


@pytest.mark.parametrize(("shape", "kv_lens", "query_lens"), [STEPS[0], STEPS[-1]])
@pytest.mark.parametrize(("world", "interleave"), [(2, 1), (3, 16), (4, 200)])
@pytest.mark.parametrize("names", [[], NAMES], ids=["plain", "all"])
def test_shards_merge_to_the_whole(backend, shape, kv_lens, query_lens, world, interleave, names):
    """At an interleave of 200, the last ranks hold nothing."""
    whole, parts = Case(backend, shape, kv_lens, query_lens), []
    options, firsts = whole.options(*names), [0, *itertools.accumulate(kv_lens[:-1])]
    for rank in range(world):
        part = Case(backend, shape, kv_lens, query_lens, shard=(rank, world, interleave))
        own = torch.cat(
            [first + held_positions(n, part.shard) for first, n in zip(firsts, kv_lens, strict=True)]
        )
        part.q, part.k, part.v = whole.q, whole.k[own], whole.v[own]
        part.write()
        parts.append(part.run(out_dtype=torch.float32, **options))
    whole.expected(**options).check(*latens.merge(*zip(*parts, strict=True)))


@every_step
def test_a_plan_keeps_the_window_and_shard_and_each_call_brings_the_rest(backend, shape, kv_lens, query_lens):
    case = Case(backend, shape, kv_lens, query_lens, shard=SHARD)
    plan = case.plan(window=37)
    plan.update(*case.batch)
    for names in (NAMES[1:], [], ["sinks"]):
        options = case.options(*names)
        result = plan(case.q, case.cache, scale=case.scale, **options, **case.outputs())
        assert_same_bits(result, case.check(window=37, **options))


@every_step
def test_a_graph_replays_with_new_lengths_sinks_and_trees(gpu_backend, shape, kv_lens, query_lens):
    case = Case(gpu_backend, shape, kv_lens, query_lens, shard=SHARD)
    options = case.options("sinks", "tree_mask") | {"lens": case.lens}
    inputs = {name: torch.zeros_like(tensor) for name, tensor in options.items()}
    plan = case.plan(window=37)

    def step():
        plan.update(case.table, inputs["lens"], case.starts)
        layer = {"softcap": 2.5, "sinks": inputs["sinks"], "tree_mask": inputs["tree_mask"]}
        return plan(case.q, case.cache, scale=case.scale, **layer)

    graph, results = captured(step)
    for name, tensor in options.items():
        inputs[name].copy_(tensor)
    graph.replay()
    assert_same_bits(results, case.check(**case.options(*NAMES)))


def test_a_tree_mask_may_be_a_slice(backend):
    case = Case(backend, gqa(), *DECODE)
    tree = case.options("tree_mask")["tree_mask"]
    case.check(tree_mask=torch.cat([~tree, tree], 1)[:, tree.shape[1] :])


BAD_OPTIONS = [
    ("window", 0, "0"),
    ("window", -3, "-3"),
    ("window", 2.5, "float"),
    ("softcap", 0.0, "0"),
    ("softcap", -1.0, "-1"),
    ("softcap", math.nan, "nan"),
    ("softcap", math.inf, "inf"),
    ("sinks", torch.zeros(7), "7"),
    ("sinks", torch.zeros(8).half(), "float16"),
    ("sinks", [0.0] * 8, "list"),
    ("tree_mask", torch.ones(5, 2, dtype=torch.bool), "5"),
    ("tree_mask", torch.ones(3, 2), "float32"),
    ("shard", (2, 2, 1), "2"),
    ("shard", (-1, 2, 1), "-1"),
    ("shard", (0, 0, 1), "0"),
    ("shard", (0, 2, 0), "0"),
    ("shard", (0, 2), "2"),
]


@pytest.mark.parametrize(("name", "value", "word"), BAD_OPTIONS, ids=[row[0] for row in BAD_OPTIONS])
def test_bad_options(device, name, value, word):
    value = value.to(device) if isinstance(value, torch.Tensor) else value
    assert_attention_refuses(
        Case(Backend("auto", device), gqa(), [20, 5], [1, 2]), name, lambda _: value, word
    )


def test_options_that_do_not_suit_the_batch(device, monkeypatch):
    monkeypatch.setenv("LATENS_CHECK", "1")
    case = Case(Backend("auto", device), gqa(), [20, 5], [1, 3], shard=(0, 2, 1))
    with refused("window", "causal"):
        case.run(window=4, causal=False)
    with refused("tree_mask"):
        case.run(tree_mask=torch.ones(4, 2, dtype=torch.bool, device=device))
    case.lens = int32([65, 5], device)  # this rank's 33 tokens, in a table of 32
    with refused("kv_lens", "65"):
        case.run()
