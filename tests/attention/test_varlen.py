"""`varlen_attention`: keys and values packed by request, with no cache."""

import itertools
import math

import pytest
import torch

import latens
from support.cases import BF16, INT_MAX, Backend, assert_same_bits, gqa, int32
from support.refusals import refused
from support.runtime import captured
from support.varlen_cases import Packed


@pytest.mark.parametrize("causal", [True, False])
@pytest.mark.parametrize(
    "shape",
    [gqa("bf16", 4, 1), gqa("fp16", 6, 2, 64), gqa("bf16", 2, 1, 256), gqa("bf16", 2, 2, 192, v_dim=128)],
    ids=str,
)
def test_ragged_requests(backend, shape, causal):
    Packed(backend, shape).check(causal=causal, splits=(None, 3))


@pytest.mark.parametrize("shape", [gqa(), gqa("fp16", 2, 2, 192, v_dim=128)], ids=str)
def test_few_queries(backend, shape):
    Packed(backend, shape, [300, 1, 65], [1, 1, 2]).check(splits=(None, 2))


def test_options(backend):
    case = Packed(backend, gqa("bf16", 3, 1, 64))
    case.check(splits=(None, 2), **case.options("window", "softcap", "sinks", "tree_mask"))
    assert case.check(invariant=True, out_dtype=torch.float32)[0].dtype == torch.float32


def test_a_neighbour_s_nan_stays_its_own(backend):
    case = Packed(backend, gqa("bf16", 2, 1), [70, 50, 70], [70, 0, 70])
    clean = case.check()
    case.k[70:120] = case.v[70:120] = math.nan
    assert_same_bits(case.run(), clean)


@pytest.mark.parametrize(("kv_lens", "query_lens"), [([], []), ([5], [0]), ([0, 0], [70, 2])])
def test_nothing_to_attend(backend, kv_lens, query_lens):
    case = Packed(backend, gqa(), kv_lens, query_lens)
    case.k, case.v = case.k[:-3], case.v[:-3]
    case.check()


@pytest.mark.parametrize("head_major", [False, True])
def test_slices_of_one_fused_tensor(backend, head_major):
    case = Packed(backend, gqa("bf16", 4, 2, 64), [100, 33], [100, 33])
    packed = case.check()
    fused = torch.cat([case.q, case.k[:-3], case.v[:-3], torch.full_like(case.q, math.nan)], 1)
    if head_major:
        fused = fused.transpose(0, 1).contiguous().transpose(0, 1)
    case.q, case.k, case.v, out = fused.split([4, 2, 2, 4], 1)
    assert_same_bits(case.run(out=out), packed)
    assert_same_bits([out], packed[:1])


BAD_ARGUMENTS = [
    ("k", lambda k: k[0], []),
    ("k", lambda k: k.tolist(), ["list"]),
    ("k", lambda k: k.repeat(1, 1, 2)[..., ::2], []),
    ("v", lambda v: v[:20], ["20"]),
    ("v", lambda v: v[:, :1], []),
    ("v", lambda v: v.half(), ["float16"]),
    ("q", lambda q: q[..., :48], ["48"]),
    ("q", lambda q: q[:, :7], ["7"]),
    ("kv_starts", lambda starts: starts.long(), ["int64"]),
    ("kv_starts", lambda starts: starts[:2], []),
    ("kv_starts", lambda starts: starts.new_tensor([0, 20, 11]), ["11"]),
    ("kv_starts", lambda starts: starts.new_tensor([0, 20, 99]), ["99"]),
    ("kv_starts", lambda starts: starts.new_tensor([-1, 20, 25]), ["-1"]),
    ("query_starts", lambda starts: starts.new_tensor([0, 3, 2]), ["2"]),
    ("query_starts", lambda starts: starts.new_tensor([0, 1, 44]), ["44"]),
]


@pytest.mark.parametrize(("name", "change", "words"), BAD_ARGUMENTS, ids=[row[0] for row in BAD_ARGUMENTS])
def test_bad_arguments(device, monkeypatch, name, change, words):
    monkeypatch.setenv("LATENS_CHECK", "1")
    case = Packed(Backend("auto", device), gqa(), [20, 5], [1, 2])
    out = case.outputs()["out"]
    with refused(name, *words):
        case.run(out=out, **{name: change(case.arguments()[name])})
    assert out.isnan().all()
    case.check()


def test_wrong_starts_stay_inside_the_tensors(gpu_backend):
    """Each tensor lies between rows of NaN."""
    memory = torch.full((4, 600, 2, 128), math.nan, dtype=BF16, device="cuda")
    q, k, v, out = memory[:, 200:400].normal_()
    wrong = [[0, 100, 200], [0, 150, 50], [-70, 100, 300], [0, INT_MAX, 200]]
    for starts in itertools.product([int32(values, "cuda") for values in wrong], repeat=2):
        latens.varlen_attention(q, k, v, *starts, scale=0.1, out=out, backend=gpu_backend.name)
        assert out.isfinite().all()
    assert memory[:, :200].isnan().all()
    assert memory[:, 400:].isnan().all()


def test_a_graph_replays_after_the_starts_change(gpu_backend):
    case = Packed(gpu_backend, gqa())
    starts = {name: torch.zeros_like(case.starts) for name in ("query_starts", "kv_starts")}
    graph, results = captured(lambda: case.run(**starts))
    starts["query_starts"].copy_(case.starts)
    starts["kv_starts"].copy_(case.kv_starts)
    graph.replay()
    assert_same_bits(results, case.check())
