"""What only a GPU has: graph capture, streams, scratch memory and unchecked indices."""

import pytest
import torch

import latens
from support.cases import BF16, INT_MAX, TYPICAL, Backend, Case, assert_same_bits, gqa, int32, mla
from support.runtime import captured

typical = pytest.mark.parametrize("shape", TYPICAL, ids=str)
MB = 10**6


@typical
@pytest.mark.parametrize("planned", [False, True], ids=["attention", "plan"])
def test_replay_after_lengths_and_pages_change(gpu_backend, shape, planned):
    case = Case(gpu_backend, shape, [100_000] + [0] * 7)
    table, lens = torch.full_like(case.table, int(case.table[0, 0])), torch.ones_like(case.lens)
    plan = latens.plan(case.q, case.cache, table, lens, backend=gpu_backend.name)

    def step():
        if not planned:
            return latens.attention(
                case.q, case.cache, table, lens, scale=case.scale, backend=gpu_backend.name
            )
        plan.update(table, lens)
        return plan(case.q, case.cache, scale=case.scale)

    graph, results = captured(step)
    graph.replay()
    table.copy_(case.table)
    lens.copy_(case.lens)
    for _ in range(2):
        graph.replay()
    assert_same_bits(results, case.check())


@pytest.mark.parametrize("shape", [mla("nvfp4"), mla("fp8"), gqa("nvfp4"), gqa("fp8")], ids=str)
def test_a_whole_step_replays_with_new_data_and_scales(gpu_backend, shape):
    scales = torch.ones(2, 1, device="cuda")
    case = Case(gpu_backend, shape, [300, 50], [1, 3], scales=tuple(scales))

    def step():
        case.write()
        out, lse = case.run(splits=[3, 2])
        return out, lse, *latens.merge([out, out], [lse, lse]), *case.cache.read(case.slots)

    graph, results = captured(step)
    scales.copy_(torch.tensor([[0.3], [0.02]]))
    case.k *= 0.5
    graph.replay()
    case.expected().check(*results[:2])
    assert_same_bits(results, step())


@typical
def test_plans_queued_on_a_stalled_stream(gpu_backend, shape):
    cases = [Case(gpu_backend, shape, lens) for lens in ([900, 1, 40], [3, 2000, 0])]
    expected = [case.run() for case in cases]
    shared = cases[1].plan()
    queries = [case.q.clone() for case in cases]
    for case in cases:
        case.q.zero_()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        torch.cuda._sleep(100_000_000)
        for case, q in zip(cases, queries, strict=True):
            case.q.copy_(q)  # work on any other stream would still see zeros
        plans = [case.plan() for case in cases]
        results = [plan(c.q, c.cache, scale=c.scale) for plan, c in zip(plans, cases, strict=True)]
        shared.update(cases[1].table, torch.zeros_like(cases[1].lens))
        nothing, _ = shared(cases[1].q, cases[1].cache, scale=1.0)
        shared.update(*cases[1].batch)
        results.append(shared(cases[1].q, cases[1].cache, scale=cases[1].scale))
    torch.cuda.synchronize()
    assert (nothing == 0).all()
    for result, eager in zip(results, [*expected, expected[1]], strict=True):
        assert_same_bits(result, eager)


@typical
def test_a_plan_s_steps_allocate_nothing(gpu_backend, shape):
    case = Case(gpu_backend, shape, [5000, 70])
    plan, outputs = case.plan(), case.outputs()
    allocations = torch.cuda.memory_stats()["allocation.all.allocated"]
    plan.update(*case.batch)
    plan(case.q, case.cache, scale=case.scale, **outputs)
    assert torch.cuda.memory_stats()["allocation.all.allocated"] == allocations
    case.expected().check(*outputs.values())


@pytest.mark.parametrize(
    ("shape", "queries"), [(mla("nvfp4"), 1), (mla("bf16", 128), 2), (gqa("nvfp4", 32, 8), 1)], ids=str
)
def test_scratch_does_not_follow_the_context_length(gpu_backend, shape, queries):
    case = Case(gpu_backend, shape, [shape.page] * 128, queries)
    out, scratch = case.outputs()["out"], []
    for length in (8192, 32_768):  # both over the 256 MiB from which shared prefixes are provided for
        case.table = case.table[:, :1].repeat(1, length // shape.page)
        case.lens.fill_(length)
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_stats()["requested_bytes.all.current"]
        case.run(out=out)
        scratch.append(torch.cuda.memory_stats()["requested_bytes.all.peak"] - before)
    assert scratch[1] <= scratch[0] + case.table.nbytes  # a plan keeps a copy of the table
    assert scratch[1] < 68 * MB  # at most 48 for partial results, and 19 to flush sums to


def test_the_current_device_is_left_alone(gpu):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    Case(Backend("auto", "cuda:1"), mla("nvfp4"), [300]).check()
    assert torch.cuda.current_device() == 0


@pytest.mark.parametrize("page", [1, 16])
def test_wrong_indices_stay_inside_the_tensors(gpu_backend, page):
    """The cache lies between pages of NaN, and the results between rows of NaN."""
    memory = torch.full((300, page, 576), torch.nan, dtype=BF16, device="cuda")
    cache = latens.MLACache.wrap(memory[100:200].normal_(), format="bf16")
    slots = torch.tensor([100 * page, 150 * page, 2**32 + 100 * page, 2**62], device="cuda")
    rows = torch.ones(4, 576, dtype=BF16, device="cuda")
    cache.append(rows[:, :512], rows[:, 512:], slots)
    assert not any(part.isnan().any() for part in cache.read(slots))

    table = int32([[100, -1, 150], [INT_MAX, -50, 3], [1, 2, 3]], "cuda")
    q, out = torch.ones(3, 16, 576, dtype=BF16, device="cuda"), memory.new_full((9, 16, 512), torch.nan)
    options = {"scale": 0.1, "out": out[3:6], "backend": gpu_backend.name}
    for lens in ([3 * page] * 3, [INT_MAX, -7, 100 * page]):
        for starts in ([0, 1, 2, 3], [0, 2, 1, 3], [-2, 1, 2, 6]):
            latens.attention(q, cache, table, int32(lens, "cuda"), int32(starts, "cuda"), **options)
            assert out[3:6].isfinite().all()
    for guard in (memory[:100], memory[200:], out[:3], out[6:]):
        assert guard.isnan().all()
