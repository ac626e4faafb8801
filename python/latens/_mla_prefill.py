"""MLA's chunked prefill, in the expanded form: the loop of both `latens.mla` and the vLLM plugin."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias

import torch
from torch import Tensor

from latens import _core
from latens._attention import varlen_attention
from latens._cache import MLACache

# From latents [S, latent_dim] to keys without RoPE [S, H, n] and values [S, H, v], with dense last axes.
Projection: TypeAlias = Callable[[Tensor], tuple[Tensor, Tensor]]


@dataclass(frozen=True)
class Chunk:
    """A range of cached keys for each of some requests whose queries are neighbours. Tensors are int32."""

    rows: slice  # of q
    query_starts: Tensor  # [B + 1], within `rows`
    page_table: Tensor  # [B, max_pages]
    first_positions: Tensor  # [B]
    kv_starts: Tensor  # [B + 1]
    keys: int  # kv_starts[B], known to the host


def gather(cache: MLACache, chunk: Chunk, dtype: torch.dtype) -> tuple[Tensor, Tensor]:
    """The chunk's latents and RoPE keys, packed and dequantized into `dtype`."""
    latent = cache.data.new_empty(chunk.keys, cache.latent_dim, dtype=dtype)
    rope = cache.data.new_empty(chunk.keys, cache.rope_dim, dtype=dtype)
    _core.gather(cache, chunk.page_table, chunk.first_positions, chunk.kv_starts, latent, rope)
    return latent, rope


def _fits_words(x: Tensor) -> bool:
    """Whether `x` can be viewed as int64."""
    *strides, last = x.stride()
    offsets = (n * x.element_size() for n in (*strides, x.shape[-1], x.storage_offset()))
    return last == 1 and all(offset % 8 == 0 for offset in (*offsets, x.data_ptr()))


def with_rope(nope: Tensor, rope: Tensor) -> Tensor:
    """Joins `nope` [S, H, n] and `rope` [S, H or 1, r], in a new, contiguous tensor."""
    dtype = nope.dtype
    # On a GPU torch copies strided tensors one element at a time, so wider elements are faster.
    if rope.dtype is dtype and _fits_words(nope) and _fits_words(rope):
        nope, rope = nope.view(torch.int64), rope.view(torch.int64)
    tokens, heads, width = nope.shape
    joined = nope.new_empty(tokens, heads, width + rope.shape[2])
    joined[..., :width], joined[..., width:] = nope, rope
    return joined.view(dtype)


def prefill(
    q: Tensor,
    latest: tuple[Tensor, Tensor],
    query_starts: Tensor,
    kv_starts: Tensor,
    *,
    cache: MLACache,
    chunks: Sequence[Chunk],
    project: Projection,
    fetch: Callable[[MLACache, Any, torch.dtype], tuple[Tensor, Tensor]] = gather,
    out: Tensor,
    **options: Any,
) -> Tensor:
    """Attends `q` to the `latest` latents and RoPE keys, and then to each chunk of older ones. Returns lse.

    `options` are `varlen_attention`'s. The mask and the sinks apply to `latest` alone, and every query sees
    all of its request's keys in a chunk. Chunks come in the order of their rows: neither end may go back.
    """

    def attend(
        q: Tensor, records: tuple[Tensor, Tensor], *starts: Tensor, **changes: Any
    ) -> tuple[Tensor, Tensor]:
        k, v = project(records[0])
        if cache.rope_dim:
            k = with_rope(k, records[1][:, None])
        return varlen_attention(q, k, v, *starts, **options | changes)

    if not chunks:
        return attend(q, latest, query_starts, kv_starts, out=out)[1]
    total, lse = attend(q, latest, query_starts, kv_starts, out_dtype=torch.float32)
    older = {"causal": False, "sinks": None, "out_dtype": torch.float32}
    written = 0  # rows of `out`
    for chunk, next_start in zip(chunks, [*(chunk.rows.start for chunk in chunks[1:]), len(q)], strict=True):
        start, stop = chunk.rows.start, chunk.rows.stop
        if written < start:  # requests with no older keys
            out[written:start] = total[written:start]
        part, part_lse = attend(
            q[start:stop], fetch(cache, chunk, q.dtype), chunk.query_starts, chunk.kv_starts, **older
        )
        # A row's last merge goes straight to `out`. Those before it stay in float32, in place.
        written = min(stop, next_start)
        for first, end, to in (start, written, out), (written, stop, total):
            if first < end:
                rows, own = slice(first, end), slice(first - start, end - start)
                _core.merge((total[rows], part[own]), (lse[rows], part_lse[own]), to[rows], lse[rows])
        del part  # or it would outlive the next chunk's expansion
    if written < len(q):
        out[written:] = total[written:]
    return lse
