"""Chooses the blocks or tokens that sparse attention reads. docs/selection.md defines each result."""

from torch import Tensor

from latens import _ops
from latens._cache import KVCache
from latens._checks import require_tensor


def block_scores(
    index_q: Tensor,
    index_cache: KVCache,
    page_table: Tensor,
    kv_lens: Tensor,
    query_starts: Tensor | None = None,
    *,
    block_size: int = 128,
    backend: str = "auto",
) -> Tensor:
    """Float32 [T, H, blocks]: the largest dot product with a block's visible keys, or -inf if it has none."""
    batch = (page_table, kv_lens, query_starts)
    return _ops.index_blocks(index_q, index_cache, batch, block_size, (), backend)


def token_scores(
    index_q: Tensor,
    weights: Tensor,
    index_cache: KVCache,
    page_table: Tensor,
    kv_lens: Tensor,
    query_starts: Tensor | None = None,
    *,
    backend: str = "auto",
) -> Tensor:
    """Float32 [T, positions]: the sum over heads of `weights[t, h] * relu(q . k)`, or -inf if not visible."""
    batch = (page_table, kv_lens, query_starts)
    return _ops.index_tokens(index_q, weights, index_cache, batch, (), backend)


def topk(
    scores: Tensor, k: int, lengths: Tensor | None = None, *, keep_first: int = 0, keep_last: int = 0
) -> Tensor:
    """The int32 indices of the `k` largest along the last axis, ascending and padded with -1.

    `lengths[t]` bounds the rows of `scores[t]`. The first `keep_first` and last `keep_last` entries within it
    are always taken. Otherwise NaN and -inf never are, and a tie goes to the lower index.
    """
    require_tensor("topk", "scores", scores)
    rows = scores[None] if scores.ndim == 1 else scores.flatten(1, -2) if scores.ndim > 3 else scores
    indices = _ops.topk(rows, k, lengths, keep_first, keep_last)
    return indices if rows is scores else indices.view(*scores.shape[:-1], k)


def select_blocks(
    index_q: Tensor,
    index_cache: KVCache,
    page_table: Tensor,
    kv_lens: Tensor,
    query_starts: Tensor | None = None,
    *,
    k: int,
    block_size: int = 128,
    groups: int | None = None,
    keep_first: int = 0,
    keep_last: int = 1,
    backend: str = "auto",
) -> Tensor:
    """Int32 [T, groups, k], for `attention`'s `blocks`: the `topk` of each group's largest `block_scores`.

    By default every head is its own group. A model with no indexer passes its own `q` and cache, with
    `groups=kv_heads`.
    """
    batch, choice = (page_table, kv_lens, query_starts), (k, groups, keep_first, keep_last)
    return _ops.index_blocks(index_q, index_cache, batch, block_size, choice, backend)


def select_tokens(
    index_q: Tensor,
    weights: Tensor,
    index_cache: KVCache,
    page_table: Tensor,
    kv_lens: Tensor,
    query_starts: Tensor | None = None,
    *,
    k: int,
    backend: str = "auto",
) -> Tensor:
    """Int32 [T, k], for `attention`'s `tokens`: the `topk` of `token_scores`, in bounded memory."""
    batch = (page_table, kv_lens, query_starts)
    return _ops.index_tokens(index_q, weights, index_cache, batch, (k, None, 0, 0), backend)
