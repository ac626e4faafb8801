"""The `append` suite: new tokens quantized into a cache, beside vLLM's writers."""

import re
from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor

import latens
from latens.bench import timing
from latens.bench.peers import time_peers, usable
from latens.bench.suite import Row, WrongResultError
from latens.bench.workload import FORMAT, LATENT_DIM, NUMBER, ROPE_DIM

_NAME = re.compile(f"append-(?P<kind>mla|gqa)-{FORMAT}(-(?P<method>nearest))?-(?P<tokens>{NUMBER})")
_HEADS = 8, 128
_SLOTS = 16384  # at least, so that the tokens are scattered
# Each format's own rounding of Gaussian data, with a margin.
_TOLERANCES = {"fp8": 4e-2, "fp8_block": 4e-2, "nvfp4": 0.12}
_CPU_ROWS = ["append-gqa-nvfp4-32"]
_GPU_ROWS = [
    f"append-{kind}-{format}-{tokens}"
    for kind in ("gqa", "mla")
    for format in ("nvfp4", "fp8")
    for tokens in (32, 8192)
]

_Cache = latens.MLACache | latens.KVCache
_Write = Callable[[_Cache, Tensor, Tensor, Tensor], object]


def rows(device: torch.device) -> list[str]:
    return _GPU_ROWS if device.type == "cuda" else _CPU_ROWS


def parse(name: str) -> re.Match[str] | None:
    """Reads `append-KIND-FORMAT[-nearest]-TOKENS`."""
    return _NAME.fullmatch(name)


class _Appends:
    """One call for each copy of the tokens and their cache, of which the first is checked."""

    def __init__(self, mla: bool, format: str, tokens: int, write: _Write, device: torch.device) -> None:
        generator = torch.Generator(device).manual_seed(0)
        gaussian = partial(torch.randn, generator=generator, device=device, dtype=torch.bfloat16)
        new = [gaussian(tokens, *shape) for shape in ([(LATENT_DIM,), (ROPE_DIM,)] if mla else [_HEADS] * 2)]
        page_size = 64 if mla else 16
        pages = -(-max(tokens, _SLOTS) // page_size)
        slots = torch.randperm(pages * page_size, generator=generator, device=device)[:tokens]

        def empty() -> _Cache:
            if mla:
                return latens.MLACache(pages, page_size, format=format, device=device)
            return latens.KVCache(pages, page_size, *_HEADS, format=format, device=device)

        cache = empty()
        write(cache, new[0], new[1], slots)
        held, given = (torch.cat([part.flatten() for part in pair]) for pair in (cache.read(slots), new))
        self.error = float((held - given).norm() / given.float().norm())
        if not self.error <= _TOLERANCES.get(format, 1e-3):
            raise WrongResultError(f"the cache's relative error is {self.error:.1e}")
        self.bytes = given.nbytes + tokens * cache.bytes_per_token
        copies = range(timing.copies_for(given.nbytes + pages * page_size * cache.bytes_per_token))
        self.calls = [partial(write, empty(), new[0].clone(), new[1].clone(), slots) for _ in copies]


def _vllm_calls(mla: bool, format: str, tokens: int, device: torch.device) -> list[partial[object]]:
    from vllm import _custom_ops as ops

    one, dtype = torch.ones(1, device=device), format.replace("bf16", "auto")

    def write(cache: _Cache, a: Tensor, b: Tensor, slots: Tensor) -> None:
        if isinstance(cache, latens.MLACache):
            ops.concat_and_cache_mla(a, b, cache.data, slots, dtype, one)
        else:
            ops.reshape_and_cache_flash(a, b, cache.k, cache.v, slots, dtype, one, one)

    return _Appends(mla, format, tokens, write, device).calls


def measure(name: str, device: torch.device, *, peers: bool) -> Row:
    if (match := parse(name)) is None:
        raise ValueError(f"expected the name of a row of this suite; got {name!r}")
    mla, tokens, method = match["kind"] == "mla", int(match["tokens"]), match["method"] or "search"
    ours = _Appends(
        mla,
        match["format"],
        tokens,
        lambda cache, a, b, slots: cache.append(a, b, slots, method=method),
        device,
    )
    us = timing.microseconds(ours.calls, device)
    row = Row(us, ours.bytes / us / 1e3, 0.0, ours.error, [])
    if peers and usable("vllm", device):
        formats = ["bf16", "fp8"] if match["format"] in _TOLERANCES else ["bf16"]
        row.peers, row.refusals = time_peers(
            [
                (f"vLLM {format.upper()}", partial(_vllm_calls, mla, format, tokens, device))
                for format in formats
            ],
            device,
        )
    return row
