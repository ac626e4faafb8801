"""The forward pass of DeepSeek-V4's attention module, on that module's own weights."""

from typing import Any

import torch
from torch import Tensor

import latens
from latens.integrations.transformers._attention import autocast, refuse_the_unsupported
from latens.integrations.transformers._compressor import compress, rotate
from latens.integrations.transformers._entry_layer import EntryLayer, layer_in
from latens.integrations.transformers._groups import Groups, Tokens
from latens.integrations.transformers._step import Step

_Angles = tuple[Tensor, Tensor]
_Result = tuple[Tensor, Tensor]


def _tokens(step: Step, position_ids: Tensor, device: torch.device) -> Tokens:
    tokens = Tokens(step, device)
    given = step.pack(position_ids.to(device).expand(len(step.mask), -1).flatten())
    if (given != tokens.positions).any():
        raise ValueError(
            "latens: DeepSeek-V4 rotates its compressed entries by their place in the row, so position_ids "
            "must count each row's tokens from 0, as in (attention_mask.cumsum(1) - 1).clamp(min=0)"
        )
    return tokens


def _packed(step: Step, states: Tensor) -> Tensor:
    return step.pack(states.flatten(0, 1))


def _query_dtype(layer: EntryLayer, dtype: torch.dtype) -> torch.dtype:
    held = layer.rings["window"].data.dtype
    if held.is_floating_point:
        return held
    return torch.bfloat16 if dtype is torch.float16 else dtype  # FP16 lacks the range of the records' scales


def _append(layer: EntryLayer, name: str, entries: Tensor, rows: Tensor, positions: Tensor) -> None:
    cache, slots = layer.entries(name), layer.rings[name].slots(rows, positions)
    cache.append(entries, None if isinstance(cache, latens.EntryCache) else entries[:, :0], slots)


def _read_window(module: Any, layer: EntryLayer, step: Step, q: Tensor, out_dtype: torch.dtype) -> _Result:
    cache, ring = layer.entries("window"), layer.rings["window"]

    def make() -> latens.Plan:
        table = ring.table(torch.arange(len(step.mask), device=q.device), step.mask.shape[1])
        batch = table, *step.batch(q.device)[1:]
        return latens.plan(q, cache, *batch, window=step.window, max_query_len=step.queries)

    plan = step.once(("window", ring.size, q.dtype, q.device), make)
    layer.kernels = plan.kernels
    sinks = module.sinks.detach().to(q.device, torch.float32)
    return plan(q, cache, scale=module.scaling, sinks=sinks, out_dtype=out_dtype)


def _batch(layer: EntryLayer, name: str, groups: Groups) -> tuple[Tensor, Tensor, Tensor]:
    table = layer.rings[name].table(groups.request_rows, groups.most_entries)
    return table, groups.kv_lens, groups.query_starts


def _select(
    indexer: Any, layer: EntryLayer, x: Tensor, index_q: Tensor, tokens: Tokens, groups: Groups
) -> Tensor:
    """In the order of the groups' requests."""
    keys, ring = layer.index_keys(), layer.rings["indexer"]
    if len(new := compress(indexer, x, layer.rings["indexer pool"], tokens, groups)):
        keys.append(new[:, None], None, ring.slots(groups.rows, groups.numbers))
    # The model's positive factors on all scores are left out, as they change no ranking.
    weights = indexer.scorer.weights_proj(x).float()
    operands = groups.by_request(index_q.to(ring.data.dtype)), groups.by_request(weights), keys
    return latens.select_tokens(*operands, *_batch(layer, "indexer", groups), k=indexer.index_topk)


def _read_entries(
    module: Any, layer: EntryLayer, step: Step, q: Tensor, groups: Groups, selected: Tensor | None
) -> _Result:
    cache, q = layer.entries("compressor"), groups.by_request(q)

    def make() -> latens.Plan:
        batch = _batch(layer, "compressor", groups)
        return latens.plan(q, cache, *batch, tokens=selected, max_query_len=groups.most_queries)

    plan = step.once((module.layer_type, layer.rings["compressor"].size, q.dtype, q.device), make)
    layer.kernels = [*layer.kernels, *plan.kernels, "merge"]
    out, lse = plan(q, cache, scale=module.scaling, tokens=selected, out_dtype=torch.float32)
    return groups.by_position(out), groups.by_position(lse)


def _attend(
    module: Any,
    layer: EntryLayer,
    step: Step,
    tokens: Tokens,
    x: Tensor,
    q: Tensor,
    index_q: Tensor | None,
) -> Tensor:
    """All are packed. The two caches take different batches, so they are merged here and not by `extra`."""
    if (compressor := module.compressor) is None:
        return _read_window(module, layer, step, q, q.dtype)[0]
    rate = compressor.compress_rate
    groups = step.once(("groups", rate, q.device), lambda: Groups(step, tokens, rate))
    if len(new := compress(compressor, x, layer.rings["compressor pool"], tokens, groups)):
        _append(layer, "compressor", new, groups.rows, groups.numbers)
    selected = None if index_q is None else _select(compressor.indexer, layer, x, index_q, tokens, groups)
    recent = _read_window(module, layer, step, q, torch.float32)
    older = _read_entries(module, layer, step, q, groups, selected)
    return latens.merge(*zip(recent, older, strict=True), out_dtype=q.dtype)[0]


def deepseek_v4(
    module: Any,
    hidden_states: Tensor,
    position_embeddings: dict[str, _Angles],
    position_ids: Tensor,
    attention_mask: object,
    **options: Any,
) -> tuple[Tensor, None]:
    x, (cos, sin) = hidden_states, position_embeddings[module.rope_layer_type]
    q_latent = module.q_a_norm(module.q_a_proj(x))
    q = module.q_b_norm(torch.unflatten(module.q_b_proj(q_latent), 2, (-1, module.head_dim)))
    q = autocast(rotate(module, q, cos, sin))

    # Newer releases add the counts of tokens, which the step has too.
    step = attention_mask["sliding_attention"] if isinstance(attention_mask, dict) else attention_mask
    dropout = module.attention_dropout if module.training else 0.0
    refuse_the_unsupported(
        module, q, step, options | {"dropout": dropout, "sliding_window": module.sliding_window}
    )
    if not isinstance(step, Step):
        raise ValueError("latens: DeepSeek-V4's attention needs the mask that its model makes, got None")
    layer = layer_in(options.get("cache", options.get("past_key_values")), module)
    tokens = step.once(("tokens", q.device), lambda: _tokens(step, position_ids, q.device))

    layer.begin(module, step, tokens, q.dtype)
    entries = rotate(module, module.kv_norm(module.kv_proj(x))[:, :, None], cos, sin)
    _append(layer, "window", _packed(step, entries)[:, 0], tokens.rows, tokens.positions)
    index_q = None
    if (indexer := getattr(module.compressor, "indexer", None)) is not None:
        index_q = torch.unflatten(indexer.q_b_proj(q_latent), 2, (-1, indexer.head_dim))
        index_q = _packed(step, rotate(module, index_q, cos, sin))
    packed_q = _packed(step, q).to(_query_dtype(layer, q.dtype))
    out = _attend(module, layer, step, tokens, _packed(step, x), packed_q, index_q)
    layer.finish(step, tokens)

    out = rotate(module, step.unpack(out.to(q.dtype)), cos, -sin)  # the values were rotated with the keys
    grouped = module.o_a_proj(out.reshape(*x.shape[:2], module.config.o_groups, -1))
    return module.o_b_proj(grouped.flatten(2)), None
