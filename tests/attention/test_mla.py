"""`latens.mla` against attention on keys and values that are expanded in float64."""

import math

import pytest
import torch

import latens
from latens import _mla, _mla_prefill
from support.cases import (
    BF16,
    FP16,
    MLA_FORMATS,
    Backend,
    assert_same_bits,
    int32,
    mla,
)
from support.mla_cases import KV_LENS, QUERY_LENS, Model
from support.reference import Expected
from support.refusals import refused
from support.runtime import captured


@pytest.fixture
def auto(device):
    return Backend("auto", device)


@pytest.fixture
def expansions(monkeypatch):
    """(queries, keys) of each expanded call. A chunk is 200 tokens, at 4 heads of 192 / 128."""
    calls = []

    def recording(q, k, *arguments, **options):
        calls.append((len(q), len(k)))
        return latens.varlen_attention(q, k, *arguments, **options)

    monkeypatch.setattr(_mla_prefill, "varlen_attention", recording)
    monkeypatch.setattr(_mla, "_CHUNK_BYTES", 200 * 4 * 320 * 2)
    return calls


def test_both_forms_in_one_batch(backend, expansions):
    Model(backend, mla(heads=4)).check()
    assert expansions == [(135, 135), (180, 380), (180, 200), (180, 120), (66, 5)]


@pytest.mark.parametrize(
    "shape", [*(mla(f, 4, page=3) for f in MLA_FORMATS), mla("nvfp4", 4, dtype=FP16)], ids=str
)
def test_formats(auto, expansions, shape):
    scale = 0.25 if shape.format in {"fp8", "nvfp4"} else 1.0
    Model(auto, shape, scales=(scale, scale)).check()
    assert expansions


@pytest.mark.parametrize("splits", [None, 1], ids=["both_forms", "absorbed"])
@pytest.mark.usefixtures("expansions")
def test_dense_bf16_weights_cost_only_the_rounding_of_their_products(auto, splits):
    case = Model(auto, mla("nvfp4", 4), KV_LENS[:-1], QUERY_LENS[:-1], scales=(0.3, 0.3))
    case.w_uk = (case.gaussian(*case.w_uk.shape) / 512**0.5).to(BF16)
    expected, (k, v) = case.expected(), case.held()
    rounded = Expected(case.q, k.to(BF16), v, case.kv_lens, case.query_lens, case.scale)
    out, lse = case.run(splits=splits)
    expected.check(out, expected.lse.float())
    assert (lse - expected.lse).norm() <= 2 * (rounded.lse - expected.lse).norm()


@pytest.mark.parametrize(
    ("names", "others", "expanded"),
    [
        (["softcap", "sinks"], {}, True),
        (["sinks"], {"causal": False}, True),
        (["window", "softcap", "sinks"], {}, True),
        ([], {"window": 400}, True),
        (["tree_mask", "window"], {}, False),
        ([], {"splits": [3]}, False),
        ([], {"invariant": True}, False),
    ],
    ids=str,
)
def test_options(auto, expansions, names, others, expanded):
    case = Model(auto, mla(heads=4))
    case.check(**case.options(*names), **others)
    assert bool(expansions) == expanded


def test_a_window_reads_no_page_outside_it(auto, expansions):
    case = Model(auto, mla(heads=4, page=16), [900, 900], [1, 250])
    expected = case.expected(window=190)
    case.evict(190)
    case.check(expected=expected, window=190)
    assert expansions == [(250, 439)]


def test_a_shard(auto):
    Model(auto, mla(heads=4), shard=(1, 2, 16)).check()


@pytest.mark.parametrize(("dims", "expanded"), [((192, 256), True), ((64, 64), True), ((20, 24), False)])
def test_other_dimensions_and_equal_requests(auto, expansions, dims, expanded):
    Model(auto, mla(heads=2), [80, 90], 80, dims).check()
    assert bool(expansions) == expanded


@pytest.mark.parametrize(("kv_lens", "query_lens"), [([], []), ([0, 7], [0, 0]), ([0, 70], [70, 70])])
def test_empty_requests(auto, kv_lens, query_lens):
    Model(auto, mla(heads=4), kv_lens, query_lens).check()


@pytest.mark.usefixtures("expansions")
def test_float32_output_in_the_caller_s_tensor_with_padding_rows(auto):
    case = Model(auto, mla(heads=4))
    case.q = torch.cat([case.q, case.q[:3]])
    out = torch.full((len(case.q), 4, 256), math.nan, device=case.device)[..., :128]
    assert case.check(out=out)[0] is out
    assert (out[:200] != out[:200].to(BF16)).float().mean() > 0.9


@pytest.mark.usefixtures("expansions")
def test_queries_and_output_with_any_strides(auto):
    case = Model(auto, mla(heads=4))
    case.q = case.q.mT.contiguous().mT
    out = case.q.new_full((len(case.q), 128, 4), math.nan).mT
    assert case.check(out=out)[0] is out


def test_no_rope(auto, expansions):
    Model(auto, mla(heads=4, rope=0), [700], [180]).check()
    assert len(expansions) == 3


def test_an_idle_request_between_two_that_are_expanded_together(auto, expansions):
    Model(auto, mla(heads=4), [70, 30, 90], [70, 0, 80]).check()
    assert expansions == [(150, 160)]


def test_invariant_bits_do_not_depend_on_the_batch(auto):
    case = Model(auto, mla(heads=4))
    together = case.run(invariant=True)
    case.q, case.table, case.lens, case.starts = case.q[:1], case.table[:1], case.lens[:1], None
    assert_same_bits(case.run(invariant=True), [result[:1] for result in together])


BAD_ARGUMENTS = [
    ("q_nope", lambda q: q[0], "128"),
    ("q_nope", lambda q: q.double(), "float64"),
    ("q_rope", lambda q: q[..., :32], "32"),
    ("q_rope", lambda q: q.half(), "float16"),
    ("cache", lambda _: latens.KVCache(1, 1, 1, 16), "KVCache"),
    ("w_uk", lambda w: w.mT, "512"),
    ("w_uv", lambda w: w[:3], "3"),
    ("w_uv", lambda w: None, "NoneType"),
    ("out", lambda out: out[1:], "69"),
    ("out", lambda out: out.half(), "float16"),
    ("out", lambda out: out[:1].expand(70, -1, -1), "overlap"),
    ("out", lambda out: out.as_strided(out.shape, (256, 128, 1)), "overlap"),
    ("out_dtype", lambda _: torch.float32, "float32"),
    ("page_table", lambda table: table + 99, "page_table"),
    ("page_table", lambda table: table.long(), "int64"),
    ("kv_lens", lambda lens: lens + 930, "1000"),
    ("query_starts", lambda starts: starts + int32([0, 5], "cpu"), "75"),
    ("window", lambda _: "wide", "str"),
    ("window", lambda _: 0, "0"),
    ("softcap", lambda _: -1.0, "-1"),
    ("backend", lambda _: "tpu", "tpu"),
]


@pytest.mark.parametrize(("name", "change", "word"), BAD_ARGUMENTS, ids=[row[0] for row in BAD_ARGUMENTS])
def test_bad_arguments(name, change, word):
    case = Model(Backend("auto", "cpu"), mla(heads=4), [70], [70])
    out = case.q.new_full((70, 4, 128), math.nan)
    arguments = case.arguments() | {"out": out}
    with refused(name, word):
        latens.mla(**arguments | {name: change(arguments.get(name))})
    assert out.isnan().all()


def test_a_graph_replays_after_lengths_change(gpu_backend):
    case = Model(gpu_backend, mla("nvfp4", 4))
    lens, starts = case.lens.clamp(max=1), torch.zeros_like(case.starts)
    arguments = case.arguments() | {"kv_lens": lens, "query_starts": starts}
    graph, results = captured(lambda: latens.mla(**arguments))
    lens.copy_(case.lens)
    starts.copy_(case.starts)
    graph.replay()
    case.expected().check(*results)


def test_a_long_context_takes_under_4_gb(gpu):
    new, cached = 8192, 131_072
    case = Model(Backend("auto", gpu), mla("bf16", 128), [cached + new], new)
    torch.cuda.empty_cache()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    out, lse = latens.mla(**case.arguments())
    assert torch.cuda.max_memory_allocated() - before - out.nbytes - lse.nbytes < 4e9

    # The reference has room for the last tokens of two heads.
    case.shape, case.w_uk, case.w_uv = mla("bf16", 2), case.w_uk[-2:], case.w_uv[-2:]
    expected = Expected(case.q[-8:, -2:], *case.held(), case.kv_lens, [8], case.scale)
    expected.check(out[-8:, -2:], lse[-8:, -2:])


def test_keys_are_joined_where_their_memory_begins_between_words(device):
    """Another library's tensor has a storage offset of 0, wherever it begins."""
    memory = torch.randn(5, 4, 136, dtype=torch.bfloat16, device=device)
    nope, rope = torch.from_dlpack(memory[..., 1:129]), memory[:, :1, :64]
    assert nope.storage_offset() == 0
    assert not _mla_prefill._fits_words(nope)  # only a GPU would fault
    assert torch.equal(_mla_prefill.with_rope(nope, rope), torch.cat([nope, rope.expand(-1, 4, -1)], 2))
