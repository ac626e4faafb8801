"""Several caches in one softmax."""

import math

import pytest
import torch

import latens
from support import reference
from support.cases import Backend, Case, gqa, int32, mla
from support.refusals import refused
from support.runtime import captured
from support.sparse_cases import draw
from support.transforms import TransformedCase

QUERY_LENS = [1, 6, 1, 30]


def cases(backend, first, second):
    main = TransformedCase(backend, first, [200, 6, 0, 90], QUERY_LENS)
    other = Case(backend, second, [40, 0, 0, 130], QUERY_LENS, seed=1)
    other.q = main.q
    return main, other


def extra_of(case, **options):
    return [latens.Extra(case.cache, case.table, case.lens, **options)]


def check(results, *parts):
    """Against one softmax over all the parts' keys."""
    expected = parts[0]
    expected.yardstick = reference.merge([part.yardstick for part in parts], [part.lse for part in parts])[0]
    expected.out, expected.lse = reference.merge([part.out for part in parts], [part.lse for part in parts])
    expected.check(*results)


pairs = pytest.mark.parametrize(
    "shapes",
    [(gqa("nvfp4", page=64), gqa("bf16", page=5)), (mla("fp8", page=2), mla("nvfp4"))],
    ids=["per_head", "mla"],
)


@pairs
def test_formats_page_sizes_and_masks_differ(backend, shapes):
    main, other = cases(backend, *shapes)
    options = main.options("sinks", "tree_mask")
    results = main.run(extra=extra_of(other, window=16), **options)
    check(results, main.expected(**options), other.expected(window=16))


@pairs
def test_a_window_and_selected_entries_with_sinks(backend, shapes):
    """As DeepSeek-V4 attends."""
    main, other = cases(backend, *shapes)
    selection, sinks = draw(other, 9), main.options("sinks")
    plan = main.plan(window=37, extra=extra_of(other, causal=False, **selection))
    call = {"extra": [other.cache], "extra_tokens": [selection["tokens"]], **sinks, **main.outputs()}
    results = plan(main.q, main.cache, scale=main.scale, **call)
    check(results, main.expected(window=37, **sinks), other.expected(causal=False, **selection))
    assert plan.kernels[-1] == "merge"


def test_softcap_applies_to_all_of_three_caches(backend):
    parts = [
        Case(backend, gqa(format), [50, 9], seed=seed) for seed, format in enumerate(["fp8", "bf16", "nvfp4"])
    ]
    for part in parts:
        part.q = parts[0].q
    results = parts[0].run(softcap=1.5, extra=extra_of(parts[1]) + extra_of(parts[2]))
    check(results, *(part.expected(softcap=1.5) for part in parts))


@pairs
def test_a_plan_is_updated_and_replayed(backend, shapes):
    main, other = cases(backend, *shapes)
    plan, results = main.plan(extra=extra_of(other)), main.outputs()
    lens = [torch.zeros_like(main.lens) for _ in range(2)]

    def step():
        plan.update(main.table, lens[0], main.starts, extra=[(other.table, lens[1])])
        plan(main.q, main.cache, scale=main.scale, extra=[other.cache], **results)

    step()
    assert (results["lse"] == -math.inf).all()
    replay = captured(step)[0].replay if backend.device == "cuda" else step
    lens[0].copy_(main.lens)
    lens[1].copy_(other.lens)
    replay()
    check(results.values(), main.expected(), other.expected())


@pytest.fixture
def on_cpu():
    return cases(Backend("cpu", "cpu"), gqa("fp8"), gqa("bf16"))


@pytest.mark.parametrize(
    ("change", "words"),
    [
        (lambda entry: entry, ["extra", "list"]),
        (lambda entry: [tuple(entry)], [r"extra\[0\]", "Extra"]),
        (lambda entry: [entry] * 9, ["extra", "8"]),
        (lambda entry: [entry._replace(cache=gqa(v_dim=64).cache(1, "cpu"))], [r"extra\[0\]", "v_dim"]),
        (lambda entry: [entry._replace(kv_lens=entry.kv_lens[:2])], [r"extra\[0\]", "kv_lens"]),
        (lambda entry: [entry, entry._replace(window=0)], [r"extra\[1\]", "window"]),
        (lambda entry: [entry._replace(kv_lens=entry.kv_lens + 9999)], [r"extra\[0\]", "kv_lens"]),
    ],
)
def test_a_refused_call_writes_nothing(on_cpu, change, words):
    main, other = on_cpu
    out = main.outputs()["out"]
    with refused(*words):
        main.run(extra=change(extra_of(other)[0]), out=out)
    assert out.isnan().all()


def test_a_plan_takes_the_caches_that_it_was_made_with(on_cpu):
    main, other = on_cpu
    plan, call = main.plan(extra=extra_of(other)), {"scale": 1.0, "extra": [other.cache]}
    for use in (
        lambda: plan(main.q, main.cache, scale=1.0),
        lambda: plan.update(*main.batch),
        lambda: main.plan()(main.q, main.cache, **call),
    ):
        with refused("extra", "as in the plan"):
            use()
    with refused("kv_lens", r"extra\[0\]"):
        plan.update(*main.batch, extra=[(other.table, int32([-1] * 4, "cpu"))])
    with refused("update was refused"):
        plan(main.q, main.cache, **call)
    plan.update(*main.batch, extra=[(other.table, other.lens)])
    assert plan(main.q, main.cache, **call)[0].isfinite().all()
