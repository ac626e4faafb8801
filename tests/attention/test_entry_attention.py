"""`entry_attention`: the listed slots of one or two entry caches, and sinks, in one softmax."""

import math
import random

import pytest
import torch

import latens
from latens import _entry_call
from support import entries
from support.cases import Backend, assert_same_bits, int32
from support.entries import Case

V4, V41, NVFP4 = (584, "page"), (528, "entry"), (288, "entry")


@pytest.fixture
def fused(backend, monkeypatch):
    """On Hopper, these calls must get the kernel that takes both caches."""
    if backend.name == "sm100":
        pytest.skip("sm100 takes no entries")
    if backend.name == "sm90":
        monkeypatch.delattr(_entry_call, "_in_turn")
    return backend


@pytest.mark.parametrize("far", entries.LAYOUTS, ids=str)
@pytest.mark.parametrize(("tokens", "heads"), [(1, 64), (7, 16), (12, 3)])
def test_a_window_and_compressed_entries(fused, far, tokens, heads):
    Case(fused, tokens, heads, [(V4, 64, 128), (far, 2, 512)]).check()


@pytest.mark.parametrize("seed", range(12))
def test_random_shapes(fused, seed):
    draw = random.Random(seed).choice
    parts = [
        (draw(entries.LAYOUTS), draw([2, 6, 64]), draw([0, 1, 63, 64, 65, 200, 700]))
        for _ in range(draw([1, 2, 2]))
    ]
    shape = draw([1, 2, 5, 13]), draw([1, 8, 20, 64, 72, 128])
    Case(fused, *shape, parts, sinks=draw([False, True]), size=draw([1, 16])).check()


@pytest.mark.parametrize("tokens", [2, 300])
def test_padded_and_empty_lists(fused, tokens):
    case = Case(fused, tokens, 2, [(V41, 16, 70), (NVFP4, 16, 600)])
    for slots in case.slots:
        slots[::3] = -1
    case.slots[1][1::2, 70:530] = case.slots[1][2::3, 5:] = -1
    case.check()
    assert_same_bits(case.run(), case.run())
    case.sinks = None
    case.check()


def test_a_late_key_that_towers_over_the_rest(fused):
    case = Case(fused, 140, 2, [(V4, 64, 128), (NVFP4, 64, 130)])
    case.slots[1][:, -1] = 0
    case.caches[1].append(case.q[0, :1].float() * 2, None, int32([0], fused.device))
    case.held[1] = entries.decode(case.caches[1].data, "entry")
    case.check()


def test_the_longest_selection(fused):
    Case(fused, 2, 4, [(V4, 64, 128), (V4, 2, 8192)]).check()


@pytest.mark.parametrize("tokens", [2, 140])
@pytest.mark.parametrize("layout", [V4, NVFP4], ids=str)
def test_a_nan_reaches_only_the_token_that_lists_it(fused, layout, tokens):
    case = Case(fused, tokens, 2, [(layout, 64, 400)])
    clean = case.run()
    case.slots[0][0, 300] = 0
    for result, before in zip(case.run(), clean, strict=True):
        assert result[0].isnan().all()
        assert torch.equal(result[1:], before[1:])


def test_strided_tensors(fused):
    case = Case(fused, 9, 24, [(V41, 64, 100), (NVFP4, 64, 300)])
    expected, memory = case.expected(), case.q.new_zeros(9, 32, 520)
    case.q = torch.cat([case.q, case.q * math.nan], 1)[:, :24]
    case.slots = [torch.cat([slots, slots], 1)[:, slots.shape[1] :] for slots in case.slots]
    expected.check(*case.run(out=memory[:, :24, :512]))
    assert not memory[:, 24:].any()
    assert not memory[..., 512:].any()


def test_calls_that_go_cache_by_cache(device, monkeypatch):
    monkeypatch.setattr(_entry_call, "SLICE_ROWS", 16)
    case = Case(Backend("auto", device), 5, 8, [(V4, 64, 100), (NVFP4, 64, 300)])
    expected, case.q = case.expected(), -case.q
    expected.check(*case.run(scale=-entries.SCALE))
    case.q = torch.cat([case.q, -case.q[..., :1], -case.q], 2)[..., 513:]
    expected.check(*case.run())
    case.q, case.slots = case.q[:0], [slots[:0] for slots in case.slots]
    assert case.run()[0].shape == (0, 8, 512)


@pytest.mark.parametrize("tokens", [2, 140])
def test_a_graph_follows_the_lists(gpu, tokens):
    case, graph = (
        Case(Backend("auto", gpu), tokens, 8, [(V4, 64, 128), (NVFP4, 64, 512)]),
        torch.cuda.CUDAGraph(),
    )
    with torch.cuda.graph(graph):
        results = case.run()
    case.slots[1][:, 100:] = -1
    graph.replay()
    case.expected().check(*results)


CACHE, SLOTS = latens.EntryCache(2, 4, record_bytes=584), int32([[0, -1]], "cpu")


@pytest.mark.parametrize(
    ("changed", "error", "message"),
    [
        ({"caches": CACHE}, TypeError, "caches must be a list"),
        ({"caches": [], "slots": []}, ValueError, "the number of caches must be from 1 to 2, got 0"),
        ({"caches": [CACHE] * 3, "slots": [SLOTS] * 3}, ValueError, "from 1 to 2, got 3"),
        ({"caches": [CACHE] * 2}, ValueError, "slots must hold a tensor for each of the 2 caches"),
        ({"caches": [latens.MLACache(1, 1)]}, TypeError, r"caches\[0\] must be an EntryCache"),
        ({"slots": [SLOTS.long()]}, TypeError, r"slots\[0\] must be int32"),
        ({"slots": [SLOTS.T.contiguous()]}, ValueError, r"slots\[0\] must have shape"),
        ({"slots": [SLOTS + 8]}, ValueError, "must hold entries from -1 to 7, got 8"),
        ({"slots": [SLOTS * 0]}, ValueError, "must hold distinct entries"),
        ({"q": torch.ones(1, 2, 512).half()}, TypeError, "q must be bfloat16"),
        ({"q": torch.ones(1, 2, 576)}, ValueError, "q must have shape"),
        ({"sinks": torch.ones(3)}, ValueError, "sinks must have shape"),
        ({"scale": math.inf}, ValueError, "scale must be finite"),
        ({"backend": "sm90"}, ValueError, "backend must be"),
    ],
)
def test_a_bad_call_is_refused(changed, error, message):
    out = torch.ones(1, 2, 512)
    call = {"q": torch.ones(1, 2, 512), "caches": [CACHE], "slots": [SLOTS], "scale": 1.0, "out": out}
    with pytest.raises(error, match=f"^entry_attention: .*{message}"):
        latens.entry_attention(**call | changed)
    assert out.all()
