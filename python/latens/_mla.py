"""Multi-head latent attention from a model's own queries, in whichever form costs less."""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from latens._attention import attention
from latens._cache import MLACache
from latens._checks import is_recording, require_dtype, require_tensor
from latens._mla_prefill import Chunk, gather, prefill, with_rope

_CHUNK_BYTES = 2**29  # of expanded keys and values
_FEWEST_EXPANDED_QUERIES = 64  # below this, the extra launches cost more than the arithmetic saves
_DIM_MULTIPLE = 16  # of the head dimensions that the kernels take


@dataclass(frozen=True)
class _Request:
    """One to expand."""

    index: int
    rows: slice  # of q
    keys: range  # the positions that its queries can see

    @property
    def queries(self) -> int:
        return int(self.rows.stop - self.rows.start)


@dataclass(frozen=True)
class _Layer:
    """One call's operands, and the two forms of attention on them."""

    q_nope: Tensor
    q_rope: Tensor
    cache: MLACache
    w_uk: Tensor
    w_uv: Tensor

    def check(self) -> None:
        if not isinstance(self.cache, MLACache):
            raise TypeError(f"mla: cache must be an MLACache, got {type(self.cache).__name__}")
        self._check("q_nope", self.q_nope, "T", "H", "n")
        if self.q_nope.dtype not in (torch.bfloat16, torch.float16, torch.float32):
            raise TypeError(f"mla: q_nope must be bfloat16, float16 or float32, got {self.q_nope.dtype}")
        tokens, heads, nope_dim = self.q_nope.shape
        self._check("q_rope", self.q_rope, tokens, heads, self.cache.rope_dim)
        self._check("w_uk", self.w_uk, heads, nope_dim, self.cache.latent_dim)
        self._check("w_uv", self.w_uv, heads, self.cache.latent_dim, "v")

    def output(self, out: Tensor | None, out_dtype: torch.dtype | None) -> Tensor:
        shape = *self.q_nope.shape[:2], self.w_uv.shape[2]
        if out is not None:
            self._check("out", out, *shape, or_dtype=torch.float32)
            _require_no_overlap(out)
        if out_dtype is not None:
            allowed = [self.q_nope.dtype, torch.float32] if out is None else [out.dtype]
            require_dtype("mla", out_dtype, *allowed)
        return self.q_nope.new_empty(shape, dtype=out_dtype) if out is None else out

    def _check(self, name: str, x: Tensor, *shape: int | str, or_dtype: torch.dtype | None = None) -> None:
        """An axis given by name may have any size."""
        require_tensor("mla", name, x)
        if x.ndim != len(shape) or any(isinstance(n, int) and n != x.shape[i] for i, n in enumerate(shape)):
            expected = ", ".join(map(str, shape))
            raise ValueError(f"mla: {name} must have shape [{expected}], got {list(x.shape)}")
        if x.dtype not in (self.q_nope.dtype, or_dtype):
            raise TypeError(f"mla: {name} must have q_nope's dtype, {self.q_nope.dtype}, got {x.dtype}")
        if x.device != self.cache.device:
            raise ValueError(
                f"mla: {name} must be on the cache's device, {self.cache.device}, got {x.device}"
            )

    @property
    def chunk(self) -> int:
        """How many cached tokens are expanded at a time."""
        _, heads, nope_dim = self.q_nope.shape
        elements = heads * (nope_dim + self.cache.rope_dim + self.w_uv.shape[2])
        return max(1, _CHUNK_BYTES // max(1, elements * self.q_nope.element_size()))

    def expanding_pays(self, queries: int, context: int, causal: bool, window: int | None) -> bool:
        """Absorbing projects each query; expanding projects each key, but its dot products are shorter."""
        nope_dim, (_, latent_dim, v_dim) = self.q_nope.shape[2], self.w_uv.shape
        if (
            queries < _FEWEST_EXPANDED_QUERIES
            or math.gcd(nope_dim + self.cache.rope_dim, v_dim) % _DIM_MULTIPLE
        ):
            return False
        pairs = queries * min(context + (queries // 2 if causal else queries), window or math.inf)
        return pairs * (2 * latent_dim - nope_dim - v_dim) > context * latent_dim * (nope_dim + v_dim)

    def absorbed(
        self, rows: Tensor | slice, batch: Sequence[Any], out_dtype: torch.dtype, options: dict[str, Any]
    ) -> tuple[Tensor, Tensor]:
        def project(x: Tensor, weights: Tensor) -> Tensor:
            # A GEMM's order of sums follows its shape. In float64 that is lost in the final rounding.
            dtype = torch.float64 if options["invariant"] else x.dtype
            return torch.bmm(x.transpose(0, 1).to(dtype), weights.to(dtype)).transpose(0, 1).to(x.dtype)

        q = project(self.q_nope[rows], self.w_uk).contiguous(), self.q_rope[rows].contiguous()
        latents, lse = attention(q, self.cache, *batch, out_dtype=out_dtype, **options)
        return project(latents, self.w_uv), lse

    def expanded(
        self, group: list[_Request], page_table: Tensor, out: Tensor, options: dict[str, Any]
    ) -> Tensor:
        """Neighbouring requests whose keys fit in one chunk together, or a single request of any length.

        Writes the group's `out`, and returns its lse.
        """
        rows = slice(group[0].rows.start, group[-1].rows.stop)
        q = with_rope(self.q_nope[rows], self.q_rope[rows])
        query_starts = _starts([request.queries for request in group], q.device)
        table = page_table.index_select(0, page_table.new_tensor([request.index for request in group]))

        def chunk_of(*keys: range) -> Chunk:
            lengths, firsts = [len(own) for own in keys], table.new_tensor([own.start for own in keys])
            return Chunk(
                slice(0, len(q)), query_starts, table, firsts, _starts(lengths, q.device), sum(lengths)
            )

        # The latest keys are the new tokens and a chunk before them. Only a single request has older ones.
        cut = -len(q) - self.chunk
        latest, older = chunk_of(*(request.keys[cut:] for request in group)), group[0].keys[:cut]
        dense = out if out.stride(2) == 1 else q.new_empty(out.shape, dtype=out.dtype)
        lse = prefill(
            q,
            gather(self.cache, latest, q.dtype),
            query_starts,
            latest.kv_starts,
            cache=self.cache,
            chunks=[chunk_of(older[i : i + self.chunk]) for i in range(0, len(older), self.chunk)],
            project=self._project,
            out=dense,
            **options,
        )
        if dense is not out:
            out.copy_(dense)
        return lse

    def _project(self, latent: Tensor) -> tuple[Tensor, Tensor]:
        k = torch.einsum("sl,hnl->shn", latent, self.w_uk).contiguous()
        return k, torch.einsum("sl,hlv->shv", latent, self.w_uv).contiguous()


def _require_no_overlap(out: Tensor) -> None:
    """As in `attention`, each axis must step over all that the axes of smaller stride reach."""
    reach = 0
    for stride, size in sorted(zip(out.stride(), out.shape, strict=True)):
        if size > 1 and stride <= reach and out.numel():
            layout = f"shape {list(out.shape)} with strides {list(out.stride())}"
            raise ValueError(f"mla: out must not overlap itself, got {layout}")
        reach += (size - 1) * stride


def _starts(lengths: Sequence[int], device: torch.device) -> Tensor:
    return torch.tensor([0, *itertools.accumulate(lengths)], dtype=torch.int32, device=device)


def _host_starts(q: Tensor, page_table: Tensor, kv_lens: Tensor, query_starts: Tensor | None) -> list[int]:
    """Each request's first row and the last one's end. Empty if nothing can be long enough to expand,
    or if the batch is irregular: `attention` deals with that."""

    def is_index(x: object, ndim: int) -> bool:
        return isinstance(x, Tensor) and (x.ndim, x.dtype, x.device) == (ndim, torch.int32, q.device)

    if len(q) < _FEWEST_EXPANDED_QUERIES or not (is_index(page_table, 2) and is_index(kv_lens, 1)):
        return []
    batch = len(kv_lens)
    if query_starts is None:
        each, rest = divmod(len(q), max(batch, 1))
        starts = [] if rest or each < _FEWEST_EXPANDED_QUERIES else list(range(0, len(q) + 1, each))
    else:
        starts = query_starts.tolist() if is_index(query_starts, 1) else []
    regular = len(starts) == batch + 1 == len(page_table) + 1 and starts == sorted(starts)
    return starts if regular and starts[0] == 0 and starts[-1] <= len(q) else []


def _to_expand(
    layer: _Layer, starts: list[int], page_table: Tensor, kv_lens: Tensor, causal: bool, window: int | None
) -> Iterator[_Request]:
    page_size = layer.cache.page_size
    for index, kv_len in enumerate(kv_lens.tolist()):
        queries = starts[index + 1] - starts[index]
        context = kv_len - queries if window is None else min(kv_len - queries, window - 1)
        if kv_len <= 0 or kv_len > page_table.shape[1] * page_size:
            continue
        if window is not None and context > layer.chunk:
            continue  # the early chunks have no mask, so a window cannot end in one
        if layer.expanding_pays(queries, max(context, 0), causal, window):
            keys = range(kv_len - queries - context, kv_len)
            pages = page_table[index].cpu()[keys[0] // page_size : keys[-1] // page_size + 1]
            if pages.min() >= 0 and pages.max() < layer.cache.num_pages:
                yield _Request(index, slice(*starts[index : index + 2]), keys)


def _groups(requests: list[_Request], most_keys: int) -> Iterator[list[_Request]]:
    group: list[_Request] = []
    keys = 0
    for request in requests:
        if group and (keys + len(request.keys) > most_keys or group[-1].rows.stop != request.rows.start):
            yield group
            group, keys = [], 0
        group.append(request)
        keys += len(request.keys)
    if group:
        yield group


def mla(
    q_nope: Tensor,
    q_rope: Tensor,
    cache: MLACache,
    w_uk: Tensor,
    w_uv: Tensor,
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
    tokens: Tensor | None = None,
    shard: tuple[int, int, int] | None = None,
    splits: int | Sequence[int] | None = None,
    invariant: bool = False,
    backend: str = "auto",
    out: Tensor | None = None,
    out_dtype: torch.dtype | None = None,
) -> tuple[Tensor, Tensor]:
    """Attends `q_nope` [T, H, n] and `q_rope` [T, H, r] to a latent cache. Returns (out [T, H, v], lse).

    `w_uk` is [H, n, latent] and `w_uv` is [H, latent, v]. The other arguments are `attention`'s.
    Each request is absorbed or expanded, whichever costs less; docs/mla.md gives the rule.
    """
    layer = _Layer(q_nope, q_rope, cache, w_uk, w_uv)
    layer.check()
    out = layer.output(out, out_dtype)
    options = {
        "scale": scale,
        "causal": causal,
        "window": window,
        "softcap": softcap,
        "sinks": sinks,
        "invariant": invariant,
        "backend": backend,
    }
    absorbed_options = {"tree_mask": tree_mask, "tokens": tokens, "shard": shard, "splits": splits}

    may_expand = all(value is None for value in absorbed_options.values()) and invariant is False
    may_expand &= isinstance(causal, bool) and (window is None or (isinstance(window, int) and window > 0))
    may_expand &= not is_recording(q_nope.device)
    starts = _host_starts(q_nope, page_table, kv_lens, query_starts) if may_expand else []
    requests = list(_to_expand(layer, starts, page_table, kv_lens, causal, window)) if starts else []

    rows: Tensor | slice = slice(None)
    if requests:
        # Expanded requests stay in the absorbed batch, with no queries, so that it checks every argument.
        query_lens = [end - start for start, end in itertools.pairwise(starts)]
        is_absorbed = torch.ones(len(out), dtype=torch.bool, device="cpu")
        for request in requests:
            query_lens[request.index], is_absorbed[request.rows] = 0, False
        rows, query_starts = is_absorbed.nonzero()[:, 0].to(out.device), _starts(query_lens, out.device)

    lse = out.new_empty(out.shape[:2], dtype=torch.float32)
    with torch.no_grad(), torch.autocast(out.device.type, enabled=False):
        batch = page_table, kv_lens, query_starts
        absorbed = layer.absorbed(rows, batch, out.dtype, options | absorbed_options)
        for group in _groups(requests, layer.chunk):
            span = slice(group[0].rows.start, group[-1].rows.stop)
            lse[span] = layer.expanded(group, page_table, out[span], options)
        out[rows], lse[rows] = absorbed
    return out, lse
