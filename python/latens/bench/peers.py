"""Other libraries' attention, on BF16 data of a workload's shape."""

import importlib
import importlib.util
import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import pad, scaled_dot_product_attention

import latens
from latens.bench import timing
from latens.bench.workload import LATENT_DIM, ROPE_DIM, Inputs, Workload

# One call for each copy of the data. Each returns the output, with tokens before heads.
Calls = list[Callable[[], Tensor]]
Form = Callable[[Inputs], Calls]
Mask = Tensor | bool  # a bias to add, or whether to use PyTorch's own causal mask, which is for squares

_TOLERANCE = 3e-2  # a peer may round its scores to BF16
_MOST_FOLDED_QUERIES = 64  # beyond this, a head's own queries fill the tiles
_FLASHINFER_WORKSPACE = 128 * 2**20


@cache  # rows that differ only in format have the same peers
def time_peers(workload: Workload, device: torch.device) -> tuple[dict[str, float], dict[str, str]]:
    """Each peer's time in its fastest form, and the reason of each that could not run."""
    inputs = Inputs(workload, device)
    times: dict[str, float] = {}
    refusals: dict[str, str] = {}
    for name, form in _forms(workload, device):
        try:
            calls = form(inputs)
            inputs.check(calls[0](), _TOLERANCE)
            us = timing.microseconds(calls, device)
        except (RuntimeError, ValueError, TypeError, AssertionError, ImportError) as error:
            refusals[name] = f"{type(error).__name__}: {error}".splitlines()[0]
        else:
            times[name] = min(us, times.get(name, us))
    return times, {name: why for name, why in refusals.items() if name not in times}


def _forms(w: Workload, device: torch.device) -> Iterator[tuple[str, Form]]:
    on_gpu = device.type == "cuda"
    few_queries = min(w.query_lens) <= _MOST_FOLDED_QUERIES
    if w.shared_pages:
        pass  # without pages, every request would need its own copy of the prefix
    elif on_gpu and not w.mla and (len(set(w.lengths)) == 1 or w.queries > _MOST_FOLDED_QUERIES):
        for fold in {few_queries, False}:
            yield "cuDNN", partial(_unpaged, attend=_cudnn, fold=fold)
    else:
        yield "PyTorch", partial(_unpaged, attend=_fused, fold=few_queries)
        if few_queries:
            yield "PyTorch", partial(_unpaged, attend=_two_products, fold=True)
    optional: list[tuple[str, str, Callable[[Any, Inputs], Calls]]] = [
        ("FA3", "flash_attn_interface", _flash_attention),
    ]
    if w.paged and w.causal and not w.shared_pages:
        optional.append(("FlashInfer", "flashinfer", _flashinfer_mla if w.mla else _flashinfer_gqa))
    if w.mla:
        optional.append(("FlashMLA", "flash_mla", _flash_mla))
    for name, module, form in optional:
        if on_gpu and importlib.util.find_spec(module) is not None:
            yield name, partial(_imported, module, form)


def _imported(module: str, form: Callable[[Any, Inputs], Calls], x: Inputs) -> Calls:
    return form(importlib.import_module(module), x)


def _unpaged(x: Inputs, *, attend: Callable[..., Tensor], fold: bool) -> Calls:
    """PyTorch has no pages. `fold` makes a group's heads query rows, so that keys are read once."""
    w = x.workload
    fold_heads = w.heads // w.kv_heads if fold else 1
    # Neighbours of one shape are a batch, and each batch takes a call.
    shapes = zip(w.query_lens, w.lengths, strict=True)
    batches = [(len(list(alike)), *shape) for shape, alike in itertools.groupby(shapes)]

    def head_major(tokens: Tensor, lens: Sequence[int], folded: int = 1) -> list[Tensor]:
        sizes = [(size, n) for (size, _, _), n in zip(batches, lens, strict=True)]
        parts = torch.split(tokens, [size * n for size, n in sizes])
        rows = [
            part.view(*size, -1, folded, part.shape[-1]).transpose(1, 2).flatten(2, 3)
            for part, size in zip(parts, sizes, strict=True)
        ]
        return [part.clone(memory_format=torch.contiguous_format) for part in rows]

    def mask(queries: int, keys: int) -> Mask:
        if queries == 1 or not w.causal:
            return False
        if queries == keys and not fold:
            return True
        bias = x.q.new_full((queries, keys), -torch.inf).triu(keys - queries + 1)
        return bias.repeat_interleave(fold_heads, 0)[None, None]

    _, query_lens, lengths = zip(*batches, strict=True)
    q = head_major(x.q, query_lens, fold_heads)
    masks = list(map(mask, query_lens, lengths))

    def call(keys: list[Tensor], values: list[Tensor]) -> Tensor:
        outs = [attend(*part, w) for part in zip(q, keys, values, masks, strict=True)]
        outs = [torch.unflatten(out, 2, (-1, fold_heads)).transpose(1, 2) for out in outs]
        return outs[0] if len(outs) == 1 else torch.cat([out.flatten(0, 1) for out in outs])

    copies = [head_major(x.k, lengths) for _ in range(x.copies)]
    return [partial(call, keys, keys if w.mla else head_major(x.v, lengths)) for keys in copies]


def _fused(q: Tensor, k: Tensor, v: Tensor, mask: Mask, w: Workload) -> Tensor:
    # MLA's values stay as wide as its keys, because the fused CPU kernel takes nothing else.
    bias, grouped = mask if isinstance(mask, Tensor) else None, q.shape[1] != k.shape[1]
    out = scaled_dot_product_attention(
        q, k, v, bias, is_causal=mask is True, scale=w.scale, enable_gqa=grouped
    )
    return out[..., : w.value_dim]


def _cudnn(q: Tensor, k: Tensor, v: Tensor, mask: Mask, w: Workload) -> Tensor:
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        return _fused(q, k, v, mask, w)


def _two_products(q: Tensor, k: Tensor, v: Tensor, mask: Mask, w: Workload) -> Tensor:
    scores = (q * w.scale) @ k.mT
    if isinstance(mask, Tensor):
        scores[..., -w.queries :] += mask[..., -w.queries :]
    return scores.softmax(-1) @ v[..., : w.value_dim]


def _planes(x: Inputs) -> Iterator[tuple[Tensor, Tensor]]:
    """Each cache's memory: (latent, rope) or (k, v)."""
    for copy in x.caches:
        if isinstance(copy, latens.MLACache):
            yield copy.data[..., :LATENT_DIM], copy.data[..., LATENT_DIM:]
        else:
            assert copy.v is not None
            yield copy.k, copy.v


def _flash_mla(module: Any, x: Inputs) -> Calls:
    w = x.workload
    q = torch.unflatten(x.q, 0, (-1, w.queries))
    metadata, _ = module.get_mla_metadata()  # the first call fills it

    def call(records: Tensor) -> Tensor:
        out: Tensor = module.flash_mla_with_kvcache(
            q, records, x.page_table, x.kv_lens, LATENT_DIM, metadata, None, w.scale, causal=True
        )[0]
        return out

    return [partial(call, c.data[:, :, None]) for c in x.caches if isinstance(c, latens.MLACache)]


def _flash_attention(module: Any, x: Inputs) -> Calls:
    w = x.workload
    if not w.paged:
        q, k, v = (torch.unflatten(rows, 0, (len(w.lengths), -1)) for rows in (x.q, x.k, x.v))
        dense = partial(module.flash_attn_func, softmax_scale=w.scale, causal=w.causal)
        return [partial(dense, q, k.clone(), v.clone()) for _ in range(x.copies)]
    mixed = len(set(w.query_lens)) > 1
    q = x.q if mixed else torch.unflatten(x.q, 0, (-1, w.queries))
    call = partial(
        module.flash_attn_with_kvcache,
        cache_seqlens=x.kv_lens,
        page_table=x.page_table,
        softmax_scale=w.scale,
        causal=w.causal,
        num_splits=0,  # automatic
        cu_seqlens_q=x.query_starts if mixed else None,
        max_seqlen_q=w.queries if mixed else None,
    )
    if not w.mla:
        return [partial(call, q, k, v) for k, v in _planes(x)]
    q_latent, q_rope = q[..., :LATENT_DIM], q[..., LATENT_DIM:]
    return [
        partial(call, q_rope, rope[:, :, None], latent[:, :, None], qv=q_latent)
        for latent, rope in _planes(x)
    ]


def _flashinfer_set_up(x: Inputs) -> tuple[Tensor, Tensor, Tensor]:
    """Its workspace, and where each request's queries and pages start."""
    workspace = torch.zeros(_FLASHINFER_WORKSPACE, dtype=torch.uint8, device=x.device)
    return workspace, x.query_starts, pad(x.page_counts.cumsum(0), (1, 0)).int()


def _flashinfer_mla(module: Any, x: Inputs) -> Calls:
    w = x.workload
    workspace, query_starts, page_starts = _flashinfer_set_up(x)
    wrapper = module.mla.BatchMLAPagedAttentionWrapper(workspace)
    batch = query_starts, page_starts, x.pages, x.kv_lens
    shape = w.heads, LATENT_DIM, ROPE_DIM, w.page_size
    wrapper.plan(*batch, *shape, w.queries > 1, w.scale, x.q.dtype, x.q.dtype)
    q_latent, q_rope = x.q[..., :LATENT_DIM], x.q[..., LATENT_DIM:]
    return [partial(wrapper.run, q_latent, q_rope, latent, rope) for latent, rope in _planes(x)]


def _flashinfer_gqa(module: Any, x: Inputs) -> Calls:
    w = x.workload
    workspace, query_starts, page_starts = _flashinfer_set_up(x)
    last_page_lens = (x.kv_lens - 1) % w.page_size + 1
    shape = page_starts, x.pages, last_page_lens, w.heads, w.kv_heads, w.key_dim, w.page_size
    if w.queries == 1:
        wrapper = module.BatchDecodeWithPagedKVCacheWrapper(workspace, "NHD", use_tensor_cores=True)
        wrapper.plan(*shape, sm_scale=w.scale, q_data_type=x.q.dtype)
    else:
        wrapper = module.BatchPrefillWithPagedKVCacheWrapper(workspace, "NHD")
        wrapper.plan(query_starts, *shape, causal=True, sm_scale=w.scale, q_data_type=x.q.dtype)
    return [partial(wrapper.run, x.q, planes) for planes in _planes(x)]
