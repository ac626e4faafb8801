"""The clock, and the device's limits as that clock sees them."""

import math
import statistics
import time
from collections.abc import Callable, Sequence
from functools import partial
from itertools import pairwise

import torch

Call = Callable[[], object]

_ROTATED_BYTES = 300e6  # several times any last-level cache
_MAX_COPIES = 256
_IDLE_S = 0.1  # lets the card recover from its power limit
_GPU_WINDOW_US = 60e3
_GRAPH_US = 1e3  # long enough to hide the graph's own launch
_CPU_WINDOW_S = 0.5  # other processes disturb a CPU more
_MIN_SAMPLES = 3


def copies_for(input_bytes: int) -> int:
    """How many copies of its inputs a call must rotate over, so that it finds none in a cache."""
    return min(math.ceil(_ROTATED_BYTES / input_bytes), _MAX_COPIES)


def microseconds(calls: Sequence[Call], device: torch.device) -> float:
    """The median time of one call, where `calls` do the same work on different copies of it."""
    calls[0]()  # lazy set-up may be neither captured nor timed
    return _on_gpu(calls) if device.type == "cuda" else _on_cpu(calls)


def _on_cpu(calls: Sequence[Call]) -> float:
    samples: list[float] = []
    while sum(samples) < _CPU_WINDOW_S or len(samples) < _MIN_SAMPLES:
        start = time.perf_counter()
        for call in calls:
            call()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples) / len(calls) * 1e6


def _on_gpu(calls: Sequence[Call]) -> float:
    graph = _capture(calls)
    pass_us = _replay(graph, 1)[0]
    passes = math.ceil(_GRAPH_US / pass_us)
    if passes > 1:
        graph = _capture(list(calls) * passes)
        pass_us = _replay(graph, 1)[0] / passes
    time.sleep(_IDLE_S)
    replays = max(_MIN_SAMPLES, round(_GPU_WINDOW_US / (pass_us * passes)))
    return statistics.median(_replay(graph, replays)) / (passes * len(calls))


def _capture(calls: Sequence[Call]) -> torch.cuda.CUDAGraph:
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        for call in calls:
            call()
    return graph


def _replay(graph: torch.cuda.CUDAGraph, count: int) -> list[float]:
    """Each replay's µs. They are queued behind an untimed one, so the card never waits."""
    events = [torch.cuda.Event(enable_timing=True) for _ in range(count + 1)]  # type: ignore[no-untyped-call]
    for event in events:
        graph.replay()
        event.record()
    torch.cuda.synchronize()
    return [start.elapsed_time(end) * 1e3 for start, end in pairwise(events)]


def limits(device: torch.device) -> dict[str, float]:
    """The best read bandwidth and matrix rate that PyTorch reaches here."""
    on_gpu = device.type == "cuda"
    data = torch.ones(2**16 if on_gpu else 2**14, 2**13, device=device)
    reads: list[Call] = [data.sum, partial(data.sum, 1), partial(torch.mv, data, data[0])]
    read_us = min(microseconds([read], device) for read in reads)

    size = 8192 if on_gpu else 768
    dtypes = [torch.bfloat16] if on_gpu else [torch.bfloat16, torch.float32]
    factors = [torch.randn(2, size, size, dtype=dtype, device=device) for dtype in dtypes]
    product_us = min(microseconds([partial(torch.mm, a, b.T)], device) for a, b in factors)
    rates = {"gb_s": data.nbytes / read_us / 1e3, "tflop_s": 2 * size**3 / product_us / 1e6}
    if on_gpu and torch.cuda.get_device_capability(device) >= (8, 9):
        (a, b), one = factors[0].to(torch.float8_e4m3fn), data[0, 0]
        product = partial(
            torch._scaled_mm, a, b.T, scale_a=one, scale_b=one, out_dtype=torch.bfloat16, use_fast_accum=True
        )
        rates["fp8_tflop_s"] = 2 * size**3 / microseconds([product], device) / 1e6
    return rates
