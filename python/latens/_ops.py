"""The extension's calls as `torch.ops.latens`, for torch.compile.

Each public function has the arguments of its namesake in `_core`. It calls that directly unless it is being
traced, as the dispatcher would add several microseconds to every eager call.
"""

import itertools
import weakref
from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_compiling

from latens import _core, _entry_call
from latens._options import Options, call_options, dialect_options, plan_options

_library = torch.library.Library("latens", "DEF")  # type: ignore[no-untyped-call]
_Arguments = Iterator[Any]  # an operation's, in the order of its schema


def _operation(
    name: str, *parameters: str, result: Callable[[_Arguments], Tensor] | None = None
) -> Callable[[Callable[[_Arguments], Any]], Any]:
    """Registers a function. `result` allocates what it returns; without that it writes to its arguments."""

    def register(run: Callable[[_Arguments], Any]) -> Any:
        schema = f"{name}({', '.join(parameters)}) -> {'Tensor' if result else '()'}"
        _library.define(schema, tags=(torch.Tag.pt2_compliant_tag,))  # type: ignore[no-untyped-call]
        for key, kernel in (
            ("CompositeExplicitAutograd", lambda *arguments: run(iter(arguments))),
            ("Meta", lambda *arguments: result(iter(arguments)) if result else None),
            ("Autograd", torch.library.fallthrough_kernel),
        ):
            _library.impl(name, kernel, key)  # type: ignore[no-untyped-call]
        return getattr(torch.ops.latens, name).default

    return register


def _take(arguments: _Arguments, count: int) -> tuple[Any, ...]:
    return tuple(itertools.islice(arguments, count))


# A schema holds tensors and plain values. For each other kind of argument: its parameters, its way in, and
# its way out.


def _flat_scale(scale: Any) -> tuple[Any, Any]:
    return (scale, None) if isinstance(scale, Tensor) else (None, scale)


def _either(arguments: _Arguments) -> Any:
    first, second = _take(arguments, 2)
    return second if first is None else first


_CACHE_REST = (
    "Tensor? k_scale_tensor, float? k_scale, Tensor? v_scale_tensor, float? v_scale, str kind, str? format, "
    "int[]? mla_dims, bool interleaved_v_scales, Tensor? transform_scales, Tensor? transform_mean, "
    "Tensor? transform_query"
)
_CACHE = (
    f"Tensor k, Tensor? v, Tensor? k_block_scales, Tensor? v_block_scales, Tensor? residuals, {_CACHE_REST}"
)
_WRITTEN_CACHE = (
    "Tensor(a!) k, Tensor(b!)? v, Tensor(c!)? k_block_scales, Tensor(d!)? v_block_scales, "
    f"Tensor(e!)? residuals, {_CACHE_REST}"
)


def _flat_cache(cache: Any) -> tuple[Any, ...]:
    transform = cache.transform or (None, None, None)
    if cache._kind == "EntryCache":  # its record's size gives the format, so that place has its layout
        return cache.data, *[None] * 8, cache._kind, cache.scales_after, None, False, *transform
    if cache._kind == "MLACache":
        memory = cache.data, None, None, None, cache.residuals
        scales = *_flat_scale(cache.scale), None, None
        return (
            *memory,
            *scales,
            cache._kind,
            cache.format,
            (cache.latent_dim, cache.rope_dim),
            False,
            *transform,
        )
    memory = cache.k, cache.v, cache.k_block_scales, cache.v_block_scales, cache.residuals
    scales = *_flat_scale(cache.k_scale), *_flat_scale(cache.v_scale)
    return *memory, *scales, cache._kind, cache.format, None, cache.interleaved_v_scales, *transform


def _cache(arguments: _Arguments) -> SimpleNamespace:
    cache = SimpleNamespace()
    cache.k, cache.v, cache.k_block_scales, cache.v_block_scales, cache.residuals = _take(arguments, 5)
    cache.k_scale, cache.v_scale = _either(arguments), _either(arguments)
    cache._kind, cache.format, dims, cache.interleaved_v_scales = _take(arguments, 4)
    transform = _take(arguments, 3)
    cache.transform = None if transform[0] is None else transform
    if cache._kind == "EntryCache":
        cache.data, cache.scales_after = cache.k, cache.format
    elif cache._kind == "MLACache":
        cache.data, cache.scale, (cache.latent_dim, cache.rope_dim) = cache.k, cache.k_scale, dims
    return cache


_QUERIES = "Tensor q, Tensor? q_rope"


def _flat_queries(q: Any) -> tuple[Any, ...]:
    return q if isinstance(q, tuple) else (q, None)


def _queries(arguments: _Arguments) -> Any:
    pair = _take(arguments, 2)
    return pair[0] if pair[1] is None else pair


_BATCH = "Tensor page_table, Tensor kv_lens, Tensor? query_starts"
_PLAIN_PLAN = {
    "causal": "bool",
    "window": "SymInt?",
    "shard": "int[]?",
    "invariant": "bool",
    "fp8_products": "bool",
    "backend": "str",
}
_PLAN = ", ".join(f"{kind} {name}" for name, kind in _PLAIN_PLAN.items())
_PLAN += ", SymInt[]? request_splits, SymInt? splits"


def _flat_plan(plan: Options) -> tuple[Any, ...]:
    splits = (None, plan["splits"]) if isinstance(plan["splits"], int) else (plan["splits"], None)
    return *[plan[name] for name in _PLAIN_PLAN], *splits


def _plan(arguments: _Arguments) -> Options:
    plain = {name: next(arguments) for name in _PLAIN_PLAN}
    return plan_options(**plain, splits=_either(arguments))


_DIALECT = "float? empty_lse, bool skips_unheld, bool checks_only"


def _flat_dialect(dialect: Options | None) -> tuple[Any, ...]:
    """Without `max_logits`, as a graph could not tell whether a kernel had found them, and without `kept`."""
    if dialect is None:
        return None, False, False
    return dialect["empty_lse"], dialect["skips_unheld"], dialect["checks_only"]


def _dialect(arguments: _Arguments) -> Options | None:
    empty_lse, skips_unheld, checks_only = _take(arguments, 3)
    if empty_lse is None:
        return None
    return dialect_options(empty_lse=empty_lse, skips_unheld=skips_unheld, checks_only=checks_only)


# Those of a call's options that a schema takes as they are, and their types.
_PLAIN_CALL = {
    "scale": "float",
    "out": "Tensor(a!)",
    "lse": "Tensor(b!)?",
    "softcap": "float?",
    "sinks": "Tensor?",
    "tree_mask": "Tensor?",
    "blocks": "Tensor?",
    "block_size": "SymInt",
    "tokens": "Tensor?",
}
_CALL = ", ".join(f"{kind} {name}" for name, kind in _PLAIN_CALL.items())
_CALL += f", Tensor? q_scale_tensor, float? q_scale, {_DIALECT}"


def _flat_call(call: Options) -> tuple[Any, ...]:
    plain = [call[name] for name in _PLAIN_CALL]
    return *plain, *_flat_scale(call["q_scale"]), *_flat_dialect(call["dialect"])


def _call(arguments: _Arguments) -> Options:
    plain = {name: next(arguments) for name in _PLAIN_CALL}
    return call_options(**plain, q_scale=_either(arguments), dialect=_dialect(arguments))


def _matrix_parameters(name: str) -> str:
    return f"Tensor {name}, Tensor? {name}_scales, Tensor? {name}_global_scale, str? {name}_format"


def _flat_matrix(matrix: Any) -> tuple[Any, ...]:
    if isinstance(matrix, Tensor):
        return matrix, None, None, None
    return matrix.codes, matrix.scales, matrix.global_scale, matrix.format


def _matrix(arguments: _Arguments) -> Any:
    codes, scales, global_scale, format = _take(arguments, 4)
    if format is None:
        return codes
    return SimpleNamespace(codes=codes, scales=scales, global_scale=global_scale, format=format)


_plans: "weakref.WeakValueDictionary[int, PlanHandle]" = weakref.WeakValueDictionary()
_numbers = itertools.count()
_HANDLE = "SymInt plan, Tensor(c!) turn"


class PlanHandle:
    """A graph names a plan by its number. Its calls claim to write `turn`, which keeps them in order.

    The workspace cannot serve for that: a compiler may pass a copy, and write it back afterwards.
    """

    def __init__(self, core: _core.Plan) -> None:
        self.core, self.number, self.turn = core, next(_numbers), core.workspace.new_empty(1)
        _plans[self.number] = self


def _core_plan(arguments: _Arguments) -> _core.Plan:
    return _plans[_take(arguments, 2)[0]].core


# Caches.


def check_cache(operation: str, cache: object) -> None:
    if not is_compiling():  # each operation checks it again as it runs
        _core.check_cache(operation, cache)


@_operation("append", _WRITTEN_CACHE, "Tensor a, Tensor? b, Tensor slots, str method")
def _append(arguments: _Arguments) -> None:
    _core.append(_cache(arguments), *arguments)


def append(cache: object, a: Tensor, b: Tensor | None, slots: Tensor, method: str) -> None:
    if is_compiling():
        _append(*_flat_cache(cache), a, b, slots, method)
    else:
        _core.append(cache, a, b, slots, method)


@_operation("read", _CACHE, "Tensor slots, Tensor(a!) a, Tensor(b!) b")
def _read(arguments: _Arguments) -> None:
    _core.read(_cache(arguments), *arguments)


def read(cache: object, slots: Tensor, a: Tensor, b: Tensor) -> None:
    if is_compiling():
        _read(*_flat_cache(cache), slots, a, b)
    else:
        _core.read(cache, slots, a, b)


@_operation("copy_pages", _WRITTEN_CACHE, "Tensor sources, Tensor targets")
def _copy_pages(arguments: _Arguments) -> None:
    _core.copy_pages(_cache(arguments), *arguments)


def copy_pages(cache: object, sources: Tensor, targets: Tensor) -> None:
    if is_compiling():
        _copy_pages(*_flat_cache(cache), sources, targets)
    else:
        _core.copy_pages(cache, sources, targets)


# A serving loop's small operations.


@_operation("rms_norm", "Tensor x, Tensor gain, float eps, Tensor(a!)? residual, Tensor(b!) out")
def _rms_norm(arguments: _Arguments) -> None:
    _core.rms_norm(*arguments)


def rms_norm(x: Tensor, gain: Tensor, eps: float, residual: Tensor | None, out: Tensor) -> None:
    (_rms_norm if is_compiling() else _core.rms_norm)(x, gain, eps, residual, out)


_ROPE = {
    "positions": "Tensor",
    "frequencies": "Tensor",
    "amplitude": "float",
    "interleaved": "bool",
    "q_gain": "Tensor?",
    "k_gain": "Tensor?",
    "eps": "float",
}


@_operation(
    "rope_append",
    _WRITTEN_CACHE,
    "Tensor(f!) q, Tensor(g!) a, Tensor(h!)? b, Tensor slots, str method",
    *(f"{kind} {name}" for name, kind in _ROPE.items()),
)
def _rope_append(arguments: _Arguments) -> None:
    cache, (q, a, b, slots, method) = _cache(arguments), _take(arguments, 5)
    _core.rope_append(cache, q, a, b, slots, method, dict(zip(_ROPE, arguments, strict=True)))


def rope_append(
    cache: object, q: Tensor, a: Tensor, b: Tensor | None, slots: Tensor, method: str, rope: Options
) -> None:
    if is_compiling():
        _rope_append(*_flat_cache(cache), q, a, b, slots, method, *(rope[name] for name in _ROPE))
    else:
        _core.rope_append(cache, q, a, b, slots, method, rope)


@_operation(
    "sample",
    "Tensor logits, Tensor seeds, Tensor positions, Tensor temperature, Tensor top_k, Tensor top_p",
    "Tensor(a!) out",
)
def _sample(arguments: _Arguments) -> None:
    _core.sample(*arguments)


def sample(*tensors: Tensor) -> None:
    (_sample if is_compiling() else _core.sample)(*tensors)


# Attention.


@_operation("attention", _QUERIES, _CACHE, _BATCH, _PLAN, _CALL)
def _attention(arguments: _Arguments) -> None:
    q, cache, (table, lens, starts) = _queries(arguments), _cache(arguments), _take(arguments, 3)
    _core.attention(q, cache, table, lens, starts, _plan(arguments), _call(arguments))


def attention(
    q: Any, cache: object, table: Tensor, lens: Tensor, starts: Any, plan: Options, call: Options
) -> bool:
    if not is_compiling():
        return _core.attention(q, cache, table, lens, starts, plan, call)
    _attention(
        *_flat_queries(q), *_flat_cache(cache), table, lens, starts, *_flat_plan(plan), *_flat_call(call)
    )
    return False


@_operation(
    "varlen_attention", "Tensor q, Tensor k, Tensor v, Tensor query_starts, Tensor kv_starts", _PLAN, _CALL
)
def _varlen_attention(arguments: _Arguments) -> None:
    operands = *_take(arguments, 5), _plan(arguments), _call(arguments)
    _core.varlen_attention(*operands)


def varlen_attention(
    q: Tensor, k: Tensor, v: Tensor, query_starts: Tensor, kv_starts: Tensor, plan: Options, call: Options
) -> None:
    if is_compiling():
        _varlen_attention(q, k, v, query_starts, kv_starts, *_flat_plan(plan), *_flat_call(call))
    else:
        _core.varlen_attention(q, k, v, query_starts, kv_starts, plan, call)


@_operation(
    "entry_attention", "Tensor q, Tensor[] data, str[] scales_after, Tensor[] slots", _CALL, "str backend"
)
def _entry_attention(arguments: _Arguments) -> None:
    q, data, layouts, slots = _take(arguments, 4)
    caches = tuple(
        SimpleNamespace(_kind="EntryCache", data=pages, scales_after=layout or None, transform=None)
        for pages, layout in zip(data, layouts, strict=True)
    )
    _entry_call.run(q, caches, tuple(slots), _call(arguments), next(arguments))


def entry_attention(
    q: Tensor, caches: tuple[Any, ...], slots: tuple[Tensor, ...], call: Options, backend: str
) -> None:
    if is_compiling():
        data, layouts = [cache.data for cache in caches], [cache.scales_after or "" for cache in caches]
        _entry_attention(q, data, layouts, slots, *_flat_call(call), backend)
    else:
        _entry_call.run(q, caches, slots, call, backend)


@_operation("update_plan", _HANDLE, _BATCH)
def _update(arguments: _Arguments) -> None:
    _core.update(_core_plan(arguments), *arguments)


def update(plan: PlanHandle, page_table: Tensor, kv_lens: Tensor, query_starts: Tensor | None) -> None:
    if is_compiling():
        _update(plan.number, plan.turn, page_table, kv_lens, query_starts)
    else:
        _core.update(plan.core, page_table, kv_lens, query_starts)


@_operation("run_plan", _HANDLE, _QUERIES, _CACHE, _CALL)
def _run(arguments: _Arguments) -> None:
    _core.run(_core_plan(arguments), _queries(arguments), _cache(arguments), _call(arguments))


def run(plan: PlanHandle, q: Any, cache: object, call: Options) -> None:
    if is_compiling():
        _run(plan.number, plan.turn, *_flat_queries(q), *_flat_cache(cache), *_flat_call(call))
    else:
        _core.run(plan.core, q, cache, call)


@_operation("merge", "Tensor[] outs, Tensor[] lses, Tensor(a!) out, Tensor(b!)? lse")
def _merge(arguments: _Arguments) -> None:
    _core.merge(tuple(next(arguments)), tuple(next(arguments)), *arguments)


def merge(outs: tuple[Tensor, ...], lses: tuple[Tensor, ...], out: Tensor, lse: Tensor | None) -> None:
    (_merge if is_compiling() else _core.merge)(outs, lses, out, lse)


# Selection. `choice` is (k, groups, keep_first, keep_last), or is empty for scores.

_CHOICE = "SymInt? top_k, SymInt? groups, SymInt keep_first, SymInt keep_last"
_SCORES = None, None, 0, 0


def _choice(arguments: _Arguments) -> tuple[Any, ...]:
    choice = _take(arguments, 4)
    return () if choice[0] is None else choice


def _dtype(choice: tuple[Any, ...]) -> torch.dtype:
    return torch.int32 if choice else torch.float32


def _blocks_result(arguments: _Arguments) -> Tensor:
    q: Tensor = next(arguments)
    cache, batch, block_size, choice = (
        _cache(arguments),
        _take(arguments, 3),
        next(arguments),
        _choice(arguments),
    )
    blocks = (batch[0].shape[1] * cache.k.shape[1] + block_size - 1) // block_size
    shape = (choice[1] or q.shape[1], choice[0]) if choice else (q.shape[1], blocks)
    return q.new_empty((q.shape[0], *shape), dtype=_dtype(choice))


@_operation(
    "index_blocks",
    "Tensor q",
    _CACHE,
    _BATCH,
    "SymInt block_size",
    _CHOICE,
    "str backend",
    result=_blocks_result,
)
def _index_blocks(arguments: _Arguments) -> Tensor:
    operands = next(arguments), _cache(arguments), _take(arguments, 3), next(arguments)
    choice = _choice(arguments)
    return _core.index_blocks(*operands, choice, next(arguments), _dtype(choice))


def index_blocks(q: Tensor, cache: object, batch: Any, block_size: int, choice: Any, backend: str) -> Tensor:
    if not is_compiling():
        return _core.index_blocks(q, cache, batch, block_size, choice, backend, _dtype(choice))
    result: Tensor = _index_blocks(q, *_flat_cache(cache), *batch, block_size, *(choice or _SCORES), backend)
    return result


def _tokens_result(arguments: _Arguments) -> Tensor:
    q: Tensor = _take(arguments, 2)[0]
    cache, batch, choice = _cache(arguments), _take(arguments, 3), _choice(arguments)
    width = choice[0] if choice else batch[0].shape[1] * cache.k.shape[1]
    return q.new_empty((q.shape[0], width), dtype=_dtype(choice))


@_operation(
    "index_tokens", "Tensor q, Tensor weights", _CACHE, _BATCH, _CHOICE, "str backend", result=_tokens_result
)
def _index_tokens(arguments: _Arguments) -> Tensor:
    operands = next(arguments), next(arguments), _cache(arguments), _take(arguments, 3)
    choice = _choice(arguments)
    return _core.index_tokens(*operands, choice, next(arguments), _dtype(choice))


def index_tokens(q: Tensor, weights: Tensor, cache: object, batch: Any, choice: Any, backend: str) -> Tensor:
    if not is_compiling():
        return _core.index_tokens(q, weights, cache, batch, choice, backend, _dtype(choice))
    result: Tensor = _index_tokens(q, weights, *_flat_cache(cache), *batch, *(choice or _SCORES), backend)
    return result


def _topk_result(arguments: _Arguments) -> Tensor:
    scores: Tensor = next(arguments)
    return scores.new_empty((*scores.shape[:-1], next(arguments)), dtype=torch.int32)


@_operation(
    "topk",
    "Tensor scores, SymInt k, Tensor? lengths, SymInt keep_first, SymInt keep_last",
    result=_topk_result,
)
def _topk(arguments: _Arguments) -> Tensor:
    operands = *arguments, torch.int32
    return _core.topk(*operands)


def topk(scores: Tensor, k: int, lengths: Tensor | None, keep_first: int, keep_last: int) -> Tensor:
    if not is_compiling():
        return _core.topk(scores, k, lengths, keep_first, keep_last, torch.int32)
    result: Tensor = _topk(scores, k, lengths, keep_first, keep_last)
    return result


# Weights.


def check_quantized(matrix: object) -> None:
    if not is_compiling():
        _core.check_quantized(matrix)


@_operation(
    "quantize",
    "Tensor x, Tensor(a!) codes, Tensor(b!) scales, Tensor(c!)? global_scale, str format",
    "str method, bool global_scale_given",
)
def _quantize(arguments: _Arguments) -> None:
    _core.quantize(next(arguments), _matrix(arguments), *arguments)


def quantize(x: Tensor, out: object, method: str, global_scale_given: bool) -> None:
    if is_compiling():
        _quantize(x, *_flat_matrix(out), method, global_scale_given)
    else:
        _core.quantize(x, out, method, global_scale_given)


@_operation("dequantize", _matrix_parameters("w"), "Tensor(a!) out")
def _dequantize(arguments: _Arguments) -> None:
    _core.dequantize(_matrix(arguments), *arguments)


def dequantize(w: object, out: Tensor) -> None:
    if is_compiling():
        _dequantize(*_flat_matrix(w), out)
    else:
        _core.dequantize(w, out)


@_operation(
    "linear",
    _matrix_parameters("x"),
    _matrix_parameters("w"),
    "Tensor? bias, str? activation, Tensor(a!) out, str backend",
)
def _linear(arguments: _Arguments) -> None:
    _core.linear(_matrix(arguments), _matrix(arguments), *arguments)


def linear(
    x: object, w: object, bias: Tensor | None, activation: str | None, out: Tensor, backend: str
) -> None:
    if is_compiling():
        _linear(*_flat_matrix(x), *_flat_matrix(w), bias, activation, out, backend)
    else:
        _core.linear(x, w, bias, activation, out, backend)
