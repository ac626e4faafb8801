"""PyTorch's attention, on unpaged BF16 data of a workload's shape."""

import itertools
from collections.abc import Callable, Iterator, Sequence
from functools import partial

import torch
from torch import Tensor
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

from latens.bench.workload import Inputs, Workload

# One call for each copy of the data. Each returns the output, with tokens before heads.
Calls = list[Callable[[], Tensor]]
Form = Callable[[Inputs], Calls]
Mask = Tensor | bool  # a bias to add, or whether to use PyTorch's own causal mask, which is for squares

_MOST_FOLDED_QUERIES = 64  # beyond this, a head's own queries fill the tiles


def forms(w: Workload, device: torch.device) -> Iterator[tuple[str, Form]]:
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
