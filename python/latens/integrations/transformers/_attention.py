"""The attention function: it writes a layer's new keys, selects among all of them if asked, and attends."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

import latens
from latens.integrations.transformers._cache import DTYPES, Layer, Pending
from latens.integrations.transformers._step import Step, Unsupported, token_major

_UNSUPPORTED = {
    "position_bias": "a position bias",
    "indices": "without convert(model), a selection of tokens",
    "block_indices": "without convert(model), a selection of blocks",
    "cu_seq_lens_q": "packed sequences",
    "dropout": "dropout",
    "output_attentions": "attention weights as an output",
}


@dataclass
class Indexing:
    """An indexer's part in one call."""

    keys: Tensor  # [B, 1, n, dim], of the same positions as attention's keys
    select: Callable[[Step, latens.KVCache], dict[str, Any]]  # gives the selection, as keyword arguments


def refuse_the_unsupported(
    module: torch.nn.Module, query: Tensor, mask: object, options: dict[str, Any]
) -> None:
    for name, meaning in _UNSUPPORTED.items():
        if isinstance(options.get(name), Tensor) or options.get(name):
            raise ValueError(f"latens: {meaning} ({name}) is not supported")
    if isinstance(mask, Unsupported):
        mask.refuse()
    if mask is not None and not isinstance(mask, Step):
        raise ValueError("latens: an arbitrary attention_mask is not supported; pass [batch, tokens] padding")
    if isinstance(mask, Step) and options.get("sliding_window") not in (None, mask.window):
        raise ValueError("latens: a sliding_window that differs from the layer's mask is not supported")
    is_causal = options.get("is_causal")
    if not (getattr(module, "is_causal", True) if is_causal is None else is_causal):
        raise ValueError("latens: attention that is not causal (is_causal) is not supported")
    if query.requires_grad:
        raise ValueError("latens: gradients are not supported; run the model under torch.no_grad()")


def autocast(states: Tensor) -> Tensor:
    """As autocast treats the operands of torch's own attention. RoPE and norms leave some in float32."""
    device = states.device.type
    return states.to(torch.get_autocast_dtype(device)) if torch.is_autocast_enabled(device) else states


def _up_projections(module: Any, query: Tensor, q_nope: Tensor, latent_dim: int) -> tuple[Tensor, Tensor]:
    """`mla`'s `w_uk` and `w_uv`, in the dtype of `q_nope`. `query` has the model's."""
    projection, (_, heads, nope_dim) = module.kv_b_proj, q_nope.shape
    if type(projection) is torch.nn.Linear and projection.weight.device == query.device:
        weight = projection.weight.detach()
    else:  # quantized, adapted or offloaded: only its own forward pass knows its values
        weight = projection(torch.eye(latent_dim, dtype=query.dtype, device=query.device)).T
    w_uk, w_uv = torch.unflatten(weight.to(q_nope), 0, (heads, -1)).tensor_split((nope_dim,), 1)
    return w_uk, w_uv.transpose(1, 2)


def _mla(
    q_nope: Tensor,
    q_rope: Tensor,
    w_uk: Tensor,
    w_uv: Tensor,
    parts: list[latens.Extra],
    query_starts: Tensor,
    call: dict[str, Any],
) -> Tensor:
    """Each cache takes the form that costs it less, so they are merged here."""

    def attend(part: Any, **changes: Any) -> tuple[Tensor, Tensor]:
        batch = part.page_table, part.kv_lens, query_starts
        return latens.mla(
            q_nope, q_rope, part.cache, w_uk, w_uv, *batch, window=part.window, **call | changes
        )

    if len(parts) == 1:
        return attend(parts[0])[0]
    results = attend(parts[0], out_dtype=torch.float32), attend(parts[1], out_dtype=torch.float32, sinks=None)
    return latens.merge(*zip(*results, strict=True), out_dtype=q_nope.dtype)[0]


def attention(
    module: torch.nn.Module,
    query: Tensor,
    key: Tensor | Pending,
    value: Tensor,
    attention_mask: object,
    scaling: float | None = None,
    softcap: float | None = None,
    s_aux: Tensor | None = None,
    indexing: Indexing | None = None,
    **options: Any,
) -> tuple[Tensor, None]:
    refuse_the_unsupported(module, query, attention_mask, options)
    if getattr(module, "compressor", None) is not None:  # its entries would pass for recent tokens
        raise ValueError("latens: without convert(model), attention to compressed entries is not supported")
    # With another cache, or none, all the keys come each time and are paged for this call alone.
    pending = key if isinstance(key, Pending) else Pending(Layer(None), key, value)
    layer, keys, values = pending.parts
    query = autocast(query)
    batch, _, queries, dim = query.shape
    step = attention_mask
    if not isinstance(step, Step):
        positions = layer.get_seq_length() + (keys.shape[2] if pending.written is None else 0)
        mask = torch.ones(batch, positions, dtype=torch.bool, device="cpu")
        step = Step(mask, queries, options.get("sliding_window"))
    is_latent = "expand_kv" in vars(module)  # which `convert` has replaced
    if pending.written is None:  # or else this layer shares an earlier one's keys

        def fit() -> dict[str, Any]:
            assert pending.cache is not None  # no other is quantized
            latent_dim = keys.shape[3] if is_latent else 0
            return pending.cache._options_for(module, pending.name, latent_dim, bool(softcap), keys.device)

        index_keys = autocast(indexing.keys) if indexing else None
        pending.written = layer.append(step, autocast(keys), autocast(values), is_latent, index_keys, fit)
    pages, parts = pending.written[0], step.parts(*pending.written)
    q = step.pack(token_major(query)).to(pages.device, DTYPES.get(parts[-1].cache.format, query.dtype))
    selection = indexing.select(step, layer.index) if indexing and layer.index else {}
    call: dict[str, Any] = {
        "scale": dim**-0.5 if scaling is None else scaling,
        "softcap": softcap,
        **selection,
    }
    if s_aux is not None:
        call["sinks"] = s_aux.detach().to(q.device, torch.float32)
    recorders = None if pending.cache is None else pending.cache._recorders
    if isinstance(pages, latens.MLACache):
        q_nope, q_rope = q.tensor_split((dim - pages.rope_dim,), 2)
        w_uk, w_uv = _up_projections(module, query, q_nope, pages.latent_dim)
        if recorders is not None:
            absorbed = torch.cat([torch.einsum("thn,hnl->thl", q_nope, w_uk), q_rope], 2)
            records = token_major(torch.cat([keys, values], 3))
            recorders[pending.name].add(absorbed, records, records, call["scale"])
        out = _mla(q_nope, q_rope, w_uk, w_uv, parts, step.batch(q.device)[2], call)
    else:
        if recorders is not None:
            recorders[pending.name].add(q, token_major(keys), token_major(values), call["scale"])
        plan = step.plan(q, parts, **selection)
        out = plan(q, parts[0].cache, extra=[part.cache for part in parts[1:]], **call)[0]
        layer.kernels = plan.kernels
    return step.unpack(out.to(query.device, query.dtype)), None
