"""Which build is under test, graph capture, and how much scratch memory a call takes."""

from pathlib import Path

import torch

import latens

PLANTED = Path(latens.__file__).with_name("planted")
IS_SM100_MODEL = PLANTED.exists()  # only tests/tcgen05/run builds it


def captured(work):
    """Capture fails on any synchronization, host read or use of the default stream."""
    work()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        results = work()
    return graph, results


def scratch_of(device, work):
    if device == "cpu":
        with torch.profiler.profile(profile_memory=True, acc_events=True) as profile:
            result = work()
        return sum(max(event.self_cpu_memory_usage, 0) for event in profile.events()) - result.nbytes
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    result = work()
    return torch.cuda.max_memory_allocated() - before - result.nbytes
