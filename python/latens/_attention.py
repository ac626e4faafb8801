"""Attention over a paged cache, as one call or as a plan and its calls, and the merge of partial results."""

from collections.abc import Sequence
from typing import TypeAlias

import torch
from torch import Tensor

from latens import _core, _ops
from latens._cache import Cache
from latens._checks import require_dtype, require_tensor
from latens._entry_cache import ENTRY_DIM, EntryCache
from latens._extra import Extra, Partials, blaming, require_entries, require_extra, require_same_batch
from latens._options import Options, call_options, plan_options

Queries: TypeAlias = Tensor | tuple[Tensor, Tensor]


def _v_dim(operation: str, cache: Cache) -> int:
    if not isinstance(cache, Cache):
        raise TypeError(
            f"{operation}: cache must be an MLACache, a KVCache or an EntryCache, got {type(cache).__name__}"
        )
    return cache.v_dim


def _out_dtype(q: Tensor) -> torch.dtype:
    return torch.bfloat16 if q.dtype is torch.float8_e4m3fn else q.dtype


def _first_part(q: Queries) -> Tensor:
    return q[0] if isinstance(q, tuple) and len(q) == 2 else q


def _require_mergeable(operation: str, q: Queries, out: Tensor) -> None:
    """The merge would take any floating type, and name its own arguments."""
    first = _first_part(q)
    require_tensor(operation, "q", first)
    require_tensor(operation, "out", out)
    if out.dtype not in (_out_dtype(first), torch.float32):
        raise TypeError(f"{operation}: out must be {_out_dtype(first)} or torch.float32, got {out.dtype}")
    if out.shape[:2] != first.shape[:2]:
        rows = list(first.shape[:2])
        raise ValueError(f"{operation}: out must begin with q's sizes, {rows}, got {list(out.shape)}")


def _extra_options(options: Options, entry: Extra) -> Options:
    shared = {"invariant": options["invariant"], "backend": options["backend"]}
    return plan_options(causal=entry.causal, window=entry.window, fp8_products=entry.fp8_products, **shared)


def _results(
    operation: str,
    q: Queries,
    v_dim: int,
    out: Tensor | None,
    lse: Tensor | None,
    out_dtype: torch.dtype | None,
) -> tuple[Tensor, Tensor]:
    """Allocates whichever of `out` and `lse` is missing. The extension refuses a `q` of the wrong shape."""
    if out is not None and lse is not None and out_dtype is None:
        return out, lse
    q = _first_part(q)
    require_tensor(operation, "q", q)
    rows = (*q.shape, 0, 0)[:2]  # torch takes separate sizes a microsecond sooner than a tuple of them
    if out_dtype is not None:
        allowed = [out.dtype] if isinstance(out, Tensor) else [_out_dtype(q), torch.float32]
        require_dtype(operation, out_dtype, *allowed)
    if out is None:
        out = q.new_empty(*rows, v_dim, dtype=out_dtype or _out_dtype(q))
    if lse is None:
        lse = q.new_empty(*rows, dtype=torch.float32)
    return out, lse


def attention(
    q: Queries,
    cache: Cache,
    page_table: Tensor,
    kv_lens: Tensor,
    query_starts: Tensor | None = None,
    *,
    scale: float,
    causal: bool = True,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    tree_mask: Tensor | None = None,
    blocks: Tensor | None = None,
    block_size: int = 128,
    tokens: Tensor | None = None,
    shard: tuple[int, int, int] | None = None,
    q_scale: float | Tensor | None = None,
    extra: Sequence[Extra] | None = None,
    splits: int | Sequence[int] | None = None,
    invariant: bool = False,
    fp8_products: bool = False,
    backend: str = "auto",
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Attends the packed queries `q`, [T, H, D], to their requests' keys. Returns (out, lse).

    `page_table` is int32 [B, max_pages]. `kv_lens` is int32 [B] and counts the new tokens, which are
    already appended. `query_starts` is int32 [B + 1]; without it each request has T / B tokens.
    With an `MLACache`, `q` may also be the pair of its latent and RoPE parts.
    `lse` is float32 [T, H], in natural log. docs/api.md describes the options.
    """
    out, lse = _results("attention", q, _v_dim("attention", cache), out, None, out_dtype)
    options = plan_options(
        causal=causal,
        window=window,
        shard=shard,
        splits=splits,
        invariant=invariant,
        fp8_products=fp8_products,
        backend=backend,
    )
    call = call_options(
        scale=scale,
        out=out,
        lse=lse,
        softcap=softcap,
        sinks=sinks,
        tree_mask=tree_mask,
        q_scale=q_scale,
        blocks=blocks,
        block_size=block_size,
        tokens=tokens,
    )
    if extra is None:
        _ops.attention(q, cache, page_table, kv_lens, query_starts, options, call)
        return out, lse
    require_extra("attention", extra, cache.v_dim, kv_lens)
    _require_mergeable("attention", q, out)
    partials = Partials(_first_part(q), cache.v_dim, len(extra))
    _ops.attention(q, cache, page_table, kv_lens, query_starts, options, partials.first_call(call))
    for index, entry in enumerate(extra):
        settings = _extra_options(options, entry), partials.extra_call(call, index, entry.tokens)
        blaming(index, _ops.attention, q, *entry[:3], query_starts, *settings)
    partials.merge(out, lse)
    return out, lse


def varlen_attention(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    query_starts: Tensor,
    kv_starts: Tensor,
    *,
    scale: float,
    causal: bool = True,
    window: int | None = None,
    softcap: float | None = None,
    sinks: Tensor | None = None,
    tree_mask: Tensor | None = None,
    splits: int | Sequence[int] | None = None,
    invariant: bool = False,
    backend: str = "auto",
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """`attention` with no cache: `k` and `v` are packed too, [tokens, kv_heads, dim]. Returns (out, lse).

    `query_starts` and `kv_starts` are int32 [B + 1]. A request's queries are its last tokens.
    """
    require_tensor("varlen_attention", "v", v)
    out, lse = _results("varlen_attention", q, v.shape[-1] if v.ndim else 0, out, None, out_dtype)
    options = plan_options(causal=causal, window=window, splits=splits, invariant=invariant, backend=backend)
    call = call_options(scale=scale, out=out, lse=lse, softcap=softcap, sinks=sinks, tree_mask=tree_mask)
    _ops.varlen_attention(q, k, v, query_starts, kv_starts, options, call)
    return out, lse


def entry_attention(
    q: Tensor,
    caches: Sequence[EntryCache],
    slots: Sequence[Tensor],
    *,
    scale: float,
    sinks: Tensor | None = None,
    backend: str = "auto",
    out: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """One softmax over the slots that each token lists of one or two caches. Returns (out, lse).

    `q` is [T, H, 512], and each cache's slots are int32 [T, k], with -1 for none.
    """
    require_entries("entry_attention", "caches", caches)
    require_entries("entry_attention", "slots", slots)
    out, lse = _results("entry_attention", q, ENTRY_DIM, out, None, None)
    call = call_options(scale=scale, out=out, lse=lse, sinks=sinks)
    _ops.entry_attention(q, tuple(caches), tuple(slots), call, backend)
    return out, lse


class Plan:
    """`attention` in two parts: `update` once a step, and a call once a layer. Made by `latens.plan`."""

    def __init__(self, core: _core.Plan, extra: Sequence[_core.Plan], partials: Partials | None) -> None:
        self._core = core
        self._handle = _ops.PlanHandle(core)
        self._extra = [_ops.PlanHandle(other) for other in extra]
        self._partials = partials
        self._is_torn = False

    @property
    def kernels(self) -> list[str]:
        """The names of the kernels that a call runs."""
        names = [name for handle in (self._handle, *self._extra) for name in handle.core.kernels]
        return [*names, "merge"] if self._extra else names

    def update(
        self,
        page_table: Tensor,
        kv_lens: Tensor,
        query_starts: Tensor | None = None,
        *,
        extra: Sequence[tuple[Tensor, Tensor]] = (),
    ) -> None:
        """Plans a step on the device. Copies what it needs, and accepts a smaller batch.

        `extra` has the `page_table` and `kv_lens` of each of the plan's extra caches.
        """
        require_entries("plan.update", "extra", extra, len(self._extra))
        for index, batch in enumerate(extra):
            if not isinstance(batch, tuple) or len(batch) != 2:
                raise TypeError(f"plan.update: extra[{index}] must be a pair (page_table, kv_lens)")
            require_same_batch("plan.update", index, batch[1], kv_lens)
        _ops.update(self._handle, page_table, kv_lens, query_starts)
        for index, handle in enumerate(self._extra):
            self._is_torn = True
            blaming(index, _ops.update, handle, *extra[index], query_starts)
            self._is_torn = False

    def __call__(
        self,
        q: Queries,
        cache: Cache,
        *,
        scale: float,
        softcap: float | None = None,
        sinks: Tensor | None = None,
        tree_mask: Tensor | None = None,
        blocks: Tensor | None = None,
        block_size: int = 128,
        tokens: Tensor | None = None,
        q_scale: float | Tensor | None = None,
        extra: Sequence[Cache] = (),
        extra_tokens: Sequence[Tensor | None] | None = None,
        out: Tensor | None = None,
        lse: Tensor | None = None,
        out_dtype: torch.dtype | None = None,
    ) -> tuple[Tensor, Tensor]:
        """Runs the planned step on one layer's queries and cache. Returns (out, lse)."""
        out, lse = _results("plan", q, _v_dim("plan", cache), out, lse, out_dtype)
        call = call_options(
            scale=scale,
            out=out,
            lse=lse,
            softcap=softcap,
            sinks=sinks,
            tree_mask=tree_mask,
            q_scale=q_scale,
            blocks=blocks,
            block_size=block_size,
            tokens=tokens,
        )
        if extra or self._extra:
            require_entries("plan", "extra", extra, len(self._extra))
        if extra_tokens is not None:
            require_entries("plan", "extra_tokens", extra_tokens, len(self._extra))
        if (partials := self._partials) is None:
            _ops.run(self._handle, q, cache, call)
            return out, lse
        if self._is_torn:
            raise ValueError("plan: the last update was refused, so its caches may be of different steps")
        _require_mergeable("plan", q, out)
        _ops.run(self._handle, q, cache, partials.first_call(call))
        for index, handle in enumerate(self._extra):
            own = partials.extra_call(call, index, extra_tokens[index] if extra_tokens else None)
            blaming(index, _ops.run, handle, q, extra[index], own)
        partials.merge(out, lse)
        return out, lse


def plan(
    q: Queries,
    cache: Cache,
    page_table: Tensor,
    kv_lens: Tensor,
    query_starts: Tensor | None = None,
    *,
    causal: bool = True,
    window: int | None = None,
    shard: tuple[int, int, int] | None = None,
    max_query_len: int | None = None,
    share_prefixes: bool = True,
    blocks: Tensor | None = None,
    block_size: int = 128,
    tokens: Tensor | None = None,
    extra: Sequence[Extra] | None = None,
    splits: int | Sequence[int] | None = None,
    invariant: bool = False,
    fp8_products: bool = False,
    backend: str = "auto",
) -> Plan:
    """Chooses kernels, allocates their scratch and plans the first step. These shapes become capacities.

    Any plan's calls take any selection. One that is given here is not read, and gets the scratch that its
    full speed needs.
    """
    options = plan_options(
        causal=causal,
        window=window,
        shard=shard,
        splits=splits,
        invariant=invariant,
        fp8_products=fp8_products,
        backend=backend,
    )
    batch, selection = (page_table, kv_lens, query_starts), (blocks, block_size, tokens)
    core = _core.plan(q, cache, *batch, *selection, max_query_len, share_prefixes, options)
    if extra is not None:
        require_extra("plan", extra, cache.v_dim, kv_lens)
    others = []
    for index, entry in enumerate(extra or ()):
        settings = None, 1, entry.tokens, max_query_len, share_prefixes, _extra_options(options, entry)
        others.append(blaming(index, _core.plan, q, *entry[:3], query_starts, *settings))
    return Plan(core, others, Partials(_first_part(q), cache.v_dim, len(others)) if others else None)


def _parts(name: str, parts: Sequence[Tensor] | Tensor, axes: tuple[str, ...]) -> tuple[Tensor, ...]:
    if isinstance(parts, Tensor):
        if parts.ndim != len(axes):
            raise ValueError(f"merge: {name} must have shape [{', '.join(axes)}], got {list(parts.shape)}")
    elif not isinstance(parts, Sequence):
        raise TypeError(f"merge: {name} must be a tensor or a sequence of them, got {type(parts).__name__}")
    if len(parts) == 0:
        raise ValueError(f"merge: {name} must hold at least one part, got none")
    return tuple(parts)


def merge(
    outs: Sequence[Tensor] | Tensor, lses: Sequence[Tensor] | Tensor, *, out_dtype: torch.dtype | None = None
) -> tuple[Tensor, Tensor]:
    """Combines results over disjoint keys, given as sequences or stacked on axis 0. Returns (out, lse)."""
    out_parts = _parts("outs", outs, ("parts", "T", "H", "D"))
    lse_parts = _parts("lses", lses, ("parts", "T", "H"))
    first = out_parts[0]
    require_tensor("merge", "outs[0]", first)
    if out_dtype is not None:
        require_dtype("merge", out_dtype, torch.bfloat16, torch.float16, torch.float32)
    out = first.new_empty(first.shape, dtype=out_dtype)
    lse = first.new_empty(first.shape[:2], dtype=torch.float32)
    _ops.merge(out_parts, lse_parts, out, lse)
    return out, lse
