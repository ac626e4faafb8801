"""The `selection` suite: `topk` beside PyTorch's, and DeepSeek's indexer."""

import re
from functools import partial

import torch
from torch import Tensor

import latens
from latens.bench import timing
from latens.bench.peers import time_peers
from latens.bench.suite import Row, WrongResultError
from latens.bench.workload import BATCH, FORMAT, NUMBER, Inputs, Workload

_NAME = re.compile(
    f"(topk|tokens-{FORMAT}(-h(?P<h>{NUMBER}))?(-q(?P<q>{NUMBER}))?)(-k(?P<k>{NUMBER}))?-{BATCH}"
)
_CPU_ROWS = ["topk-k2048-4x131072", "tokens-fp8_block-4x8192"]
_GPU_ROWS = [
    "topk-k2048-4x1048576",
    "topk-k2048-4096x32768",
    "topk-k16-16x8192",
    "topk-k16-131072x256",
    "tokens-fp8_block-128x32768",
    "tokens-fp8_block-q2048-1x131072",
    "tokens-bf16-q2048-1x131072",
]


def rows(device: torch.device) -> list[str]:
    return _GPU_ROWS if device.type == "cuda" else _CPU_ROWS


def parse(name: str) -> re.Match[str] | None:
    """Reads `topk[-kK]-ROWSxLENGTH` or `tokens-FORMAT[-hHEADS][-qQUERIES][-kK]-BATCHxLENGTH`."""
    return _NAME.fullmatch(name)


def measure(name: str, device: torch.device, *, peers: bool, backend: str = "auto") -> Row:
    match = parse(name)
    if match is None:
        raise ValueError(f"expected the name of a row of this suite; got {name!r}")
    k, batch, length = int(match["k"] or 2048), int(match["batch"]), int(match["length"])
    queries = int(match["q"] or 1)
    if max(k, queries) > length:
        raise ValueError(f"a row needs at least as many keys as queries and k; got {name!r}")
    if not match["format"]:
        return _topk(batch, length, k, device, peers)
    lens = (queries,) * batch, (length,) * batch
    return _tokens(
        Inputs(Workload(False, match["format"], int(match["h"] or 64), 1, 128, 0, 64, *lens), device),
        k,
        backend,
    )


def _check(scores: Tensor, chosen: Tensor, tolerance: float) -> None:
    taken = scores.take_along_dim(chosen.long().clamp(min=0), -1).sort(descending=True).values
    if not torch.allclose(taken, scores.topk(chosen.shape[-1]).values, rtol=tolerance, atol=tolerance):
        raise WrongResultError("the selection is not the best entries")


def _topk(count: int, length: int, k: int, device: torch.device, peers: bool) -> Row:
    generator, size = torch.Generator(device).manual_seed(0), 4 * count * length
    copies = torch.randn(timing.copies_for(size), count, length, generator=generator, device=device)
    _check(copies[0], latens.topk(copies[0], k), 0)
    us = timing.microseconds([partial(latens.topk, scores, k) for scores in copies], device)
    row = Row(us, size / us / 1e3, 0.0, 0.0, [])

    def pytorch() -> list[timing.Call]:
        _check(copies[0], torch.topk(copies[0], k, sorted=False).indices, 0)
        return [partial(torch.topk, scores, k, sorted=False) for scores in copies]

    if peers:
        row.peers, row.refusals = time_peers([("torch.topk", pytorch)], device)
    return row


def _tokens(x: Inputs, k: int, backend: str) -> Row:
    w, weights = x.workload, x.q[..., 0].float()
    calls = [
        partial(latens.select_tokens, x.q, weights, cache, x.page_table, x.kv_lens, k=k, backend=backend)
        for cache in x.caches
        if isinstance(cache, latens.KVCache)
    ]
    keys = x.held(len(w.lengths) - 1, torch.arange(w.lengths[0], device=x.device))[0][:, 0]
    _check(weights[-1].double() @ (x.q[-1].double() @ keys.double().T).relu(), calls[0]()[-1], 1e-4)
    us = timing.microseconds(calls, x.device)
    return Row(us, x.cache_bytes / us / 1e3, w.flops / us / 1e6, 0.0, [])
