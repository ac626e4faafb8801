"""The `prefill` suite: whole prompts, a prompt's chunk, a mixed batch and a shared prefix."""

import re

import torch

from latens.bench.prepared import Prepared
from latens.bench.suite import Row
from latens.bench.workload import BATCH, CACHE, FORMAT, SIZES, Workload, is_fitted

_NAME = re.compile(
    f"(?P<kind>prefill|chunk|mixed|shared-prefix)(?P<full>-full)?(-{FORMAT})?{CACHE}{SIZES}(-{BATCH})?"
)
# What BATCHxLENGTH is when a name leaves it out: the chunks, a mixed batch's decodes, or the prefix.
_BATCHES = {"chunk": (1, 8192), "mixed": (63, 4096), "shared-prefix": (64, 32768)}
_CHUNK_QUERIES = 2048
_OWN_TOKENS = 256  # after a shared prefix

_CPU_ROWS = ["prefill-1x1024"]
_GPU_ROWS = [
    "prefill-16x1024",
    "prefill-4x4096",
    "prefill-full-4x4096",
    "prefill-1x16384",
    "prefill-fp8-1x16384",
    "prefill-h64-kv8-d64-2x8192",
    "prefill-h128-d192-1x8192",
    "chunk-bf16",
    "chunk-fp8",
    "chunk-nvfp4",
    "mixed",
    "mixed-nvfp4",
    "shared-prefix",
]


def rows(device: torch.device) -> list[str]:
    return _GPU_ROWS if device.type == "cuda" else _CPU_ROWS


def parse(name: str) -> Workload | None:
    """Reads `KIND[-full][-FORMAT][-plain|-fitted][-hH][-kvH][-dD][-qQ][-pP][-BATCHxLENGTH]`.

    A `prefill` row has pages only if it says `-p` or is quantized, and in `fp8` its queries have 8 bits too.
    `-d192` is expanded MLA: every head has its own keys, and values of 128.
    """
    match = _NAME.fullmatch(name)
    if match is None or (match["kind"] == "prefill" and not match["batch"]):
        return None
    kind, format, page_size = match["kind"], match["format"] or "bf16", int(match["p"] or 16)
    paged = kind != "prefill" or match["p"] is not None or format not in {"bf16", "fp16", "fp32"}
    batch, length = (int(match["batch"]), int(match["length"])) if match["batch"] else _BATCHES[kind]
    queries = int(match["q"] or {"prefill": length, "shared-prefix": 1}.get(kind, _CHUNK_QUERIES))
    requests = [(queries, length + _OWN_TOKENS * (kind == "shared-prefix"))] * batch
    if kind == "mixed":
        requests = [(queries, 4 * queries)] + [(1, length)] * batch
    query_lens, lengths = zip(*requests, strict=True)
    if queries > lengths[0]:
        raise ValueError(f"a row needs at least as many keys as queries; got {name!r}")
    heads, dim = int(match["h"] or 32), int(match["d"] or 128)
    return Workload(
        mla=False,
        format=format,
        heads=heads,
        kv_heads=int(match["kv"] or (heads if dim == 192 else 8)),
        key_dim=dim,
        value_dim=128 if dim == 192 else dim,
        page_size=page_size,
        query_lens=query_lens,
        lengths=lengths,
        causal=not match["full"],
        paged=paged,
        shared_pages=length // page_size if kind == "shared-prefix" else 0,
        fp8_queries=(kind, format) == ("prefill", "fp8"),
        fitted=is_fitted(match, by_default=kind != "prefill"),
    )


def prepare(name: str, device: torch.device, backend: str = "auto") -> Prepared:
    return Prepared(name, parse(name), device, backend)


def measure(name: str, device: torch.device, *, peers: bool, backend: str = "auto") -> Row:
    return prepare(name, device, backend).measure(peers=peers)
