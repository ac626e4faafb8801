"""Long runs: replays beside other work, host threads side by side, and leaks."""

import contextlib
import ctypes
import gc
import sys
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

import latens
from support import checkpoints
from support.cases import BF16, Backend, Case, assert_same_bits, gqa, poisoned_allocations
from support.runtime import IS_SM100_MODEL, captured
from support.workloads import WORK

# The model of Blackwell's instructions is too slow for the full count.
REPLAYS = 200 if IS_SM100_MODEL else 10_000


@pytest.mark.parametrize("name", WORK)
def test_replays_beside_a_competing_stream(gpu_backend, name):
    work = WORK[name](gpu_backend)
    first = [result.view(torch.uint8) for result in work()]
    same = torch.zeros((), dtype=torch.int64, device="cuda")

    def compared():
        with poisoned_allocations():
            results = work()
        pairs = zip(results, first, strict=True)
        same.add_(torch.stack([(result.view(torch.uint8) == bits).all() for result, bits in pairs]).all())

    graph, _ = captured(compared)
    square, rival = torch.ones(2048, 2048, dtype=BF16, device="cuda"), torch.cuda.Stream()
    same.zero_()
    torch.cuda.synchronize()
    for replay in range(REPLAYS):
        graph.replay()
        with torch.cuda.stream(rival):
            square[: 64 << replay % 6] @ square  # of many sizes, so that the free SMs keep changing
    torch.cuda.synchronize()
    assert same == REPLAYS


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return checkpoints.write(tmp_path_factory.mktemp("model"))


def generating(folder, device):
    model = latens.Model.load(folder, "nvfp4", device=device)

    def work():
        run = model.generate("Once", 4, seed=3)
        list(run)
        return [torch.tensor(run.token_ids)]

    return work


def test_two_host_threads_do_not_disturb_each_other(device, folder):
    """They share inputs and a model, and on a GPU each has a stream."""
    works = [prepare(Backend("auto", device)) for prepare in WORK.values()] + [generating(folder, device)]
    alone = [[result.cpu() for result in work()] for work in works]
    start = threading.Barrier(2)

    def run(order):
        with torch.cuda.stream(torch.cuda.Stream()) if device == "cuda" else contextlib.nullcontext():
            start.wait()
            results = [(which, works[which]()) for which in order * (20 if device == "cuda" else 2)]
            for which, result in results:
                assert_same_bits([part.cpu() for part in result], alone[which])

    order = list(range(len(works)))
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(run, [order, order[::-1]]))


class _Heap(ctypes.Structure):
    """glibc's `struct mallinfo2`."""

    _names = "arena ordblks smblks hblks hblkhd usmblks fsmblks uordblks fordblks keepcost"
    _fields_ = [(name, ctypes.c_size_t) for name in _names.split()]


def _fill_thread_cache(libc):
    """glibc keeps up to seven freed blocks of each small size for a thread, and counts them as in use."""
    libc.malloc.restype, libc.free.argtypes = ctypes.c_void_p, [ctypes.c_void_p]
    for block in [libc.malloc(size) for size in range(24, 1033, 16) for _ in range(14)]:
        libc.free(block)


def assert_no_leak(work, device, rounds):
    """Caches and pools grow now and then, but a leak grows in every stretch of calls."""
    libc = ctypes.CDLL(None)
    mallinfo = getattr(libc, "mallinfo2", None) or pytest.skip("needs glibc 2.33 or later")
    mallinfo.restype = _Heap
    marks = torch.zeros(6, 3, dtype=torch.int64)
    for mark in marks:
        for _ in range(rounds):
            work()
        gc.collect()
        sys._clear_type_cache()  # it keeps the names of up to 4,096 attributes alive
        if device == "cuda":
            torch.cuda.synchronize()
            mark[2] = torch.cuda.memory_allocated()
        _fill_thread_cache(libc)
        heap = mallinfo()
        mark[0], mark[1] = heap.uordblks + heap.hblkhd, sys.getallocatedblocks()
    host_bytes, objects, device_bytes = marks.diff(dim=0).amin(0).tolist()
    assert host_bytes < 32 * rounds  # malloc's smallest block
    assert objects < rounds
    assert device_bytes <= 0


def test_planning_leaks_nothing(device):
    case = Case(Backend("auto", device), gqa("nvfp4"), [90, 5], [1, 2])

    def work():
        plan = latens.plan(case.q, case.cache, *case.batch, splits=[2, 1])
        plan.update(*case.batch)
        plan(case.q, case.cache, scale=case.scale)
        latens.attention(case.q, case.cache, *case.batch, scale=case.scale)
        with contextlib.suppress(ValueError):
            plan.update(case.table, case.lens[:1])

    assert_no_leak(work, device, 200)


def test_generation_leaks_nothing(device, folder):
    """Every other run is dropped before its end."""
    model = latens.Model.load(folder, "nvfp4", device=device)
    assert_no_leak(
        lambda: (list(model.generate("Once", 3)), next(model.generate("Once", 50), None)), device, 20
    )


def test_a_leak_is_noticed():
    kept = []
    with pytest.raises(AssertionError):
        assert_no_leak(lambda: kept.append(torch.empty(1)), "cpu", 20)
