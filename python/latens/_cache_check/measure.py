"""Runs a converted model on a `LatensCache`. Its prefill reads the cache, so it predicts as decoding does."""

import inspect
import math
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack
from typing import Any, NamedTuple

import torch
from torch import Tensor

from latens._cache_check.material import Passage
from latens._decoder.quality import ROWS
from latens.integrations.transformers import LatensCache

_Advance = Callable[[int], object]


class Recall(NamedTuple):
    recalled: int  # codes that greedy decoding would give
    probability: float  # of a whole code, on average


def attention_modules(model: Any) -> dict[torch.nn.Module, int]:
    """Each with its layer's number. They have no base class to be known by."""
    return {
        module: module.layer_idx
        for module in model.modules()
        if isinstance(getattr(module, "layer_idx", None), int)
        and (hasattr(module, "is_causal") or type(module).__name__.endswith("Attention"))
    }


@torch.no_grad()
def _feed(model: Any, cache: LatensCache, ids: Sequence[int], *, wanted: bool = True) -> Tensor:
    """The logits of `ids`. Unless they are `wanted`, it may give only the last row."""
    parameters = inspect.signature(model.forward).parameters
    options: dict[str, object] = {
        "cache" if "cache" in parameters else "past_key_values": cache
    }  # by release
    if not wanted and "logits_to_keep" in parameters:
        options["logits_to_keep"] = 1
    logits: Tensor = model(torch.tensor([list(ids)], device=model.device), use_cache=True, **options).logits
    return logits[0]


def _parts(ids: Sequence[int]) -> Iterator[Sequence[int]]:
    return (ids[first : first + ROWS] for first in range(0, len(ids), ROWS))


def refusal(model: Any, format: str) -> str | None:
    """Why the model cannot run on this format, if it cannot."""
    cache = LatensCache(format)
    try:
        _feed(model, cache, [0, 0], wanted=False)
    except ValueError as error:
        return str(error)
    return None if cache.bytes_per_token else "it keeps no keys in the cache that it is given"


def logits_of(model: Any, format: str, ids: Sequence[int]) -> Iterator[Tensor]:
    cache = LatensCache(format)
    return (_feed(model, cache, part).float() for part in _parts(ids))


def recall(model: Any, format: str, passages: Sequence[Passage], advance: _Advance) -> Recall | None:
    recalled, probabilities = 0, []
    for ids, answers in passages:
        cache, asked = LatensCache(format), answers[0].start - 1
        for part in _parts(ids[:asked]):
            _feed(model, cache, part, wanted=False)
            advance(len(part))
        log_p: dict[int, float] = {}  # by position
        is_top: dict[int, bool] = {}
        for first in range(asked, len(ids) - 1, ROWS):
            places = range(first + 1, min(first + 1 + ROWS, len(ids)))
            rows = _feed(model, cache, ids[first : places.stop - 1]).float().log_softmax(-1)
            targets = torch.tensor(ids[places.start : places.stop], device=rows.device)
            log_p |= zip(places, rows.gather(1, targets[:, None])[:, 0].tolist(), strict=True)
            is_top |= zip(places, (rows.argmax(-1) == targets).tolist(), strict=True)
            advance(len(places))
        recalled += sum(all(is_top[place] for place in answer) for answer in answers)
        probabilities += [math.exp(sum(log_p[place] for place in answer)) for answer in answers]
    return Recall(recalled, sum(probabilities) / len(probabilities)) if passages else None


def layer_errors(
    model: Any, formats: Sequence[str], ids: Sequence[int], advance: _Advance
) -> tuple[list[dict[int, float]], list[int]]:
    """For each format, its attention layers' relative errors from the first format's, and its bytes a token.

    Each layer's output is replaced with the reference's, or else a bad layer would spoil all that follow it.
    """
    layers, caches = attention_modules(model), [LatensCache(format) for format in formats]
    # Sums of squares: the reference's outputs, and then each format's errors.
    squares: list[dict[int, float]] = [{} for _ in formats]
    exact: list[Tensor] = []
    awaited: deque[Tensor] = deque()

    def replace(module: torch.nn.Module, _: object, result: Any) -> Any:
        out, *rest = result if isinstance(result, tuple) else (result,)
        error = out.float()
        if index == 0:
            exact.append(out.clone())  # the model may add to it in place
        else:
            out = awaited.popleft().clone()
            error = error - out.float()
        squares[index][layers[module]] = squares[index].get(layers[module], 0) + float(error.norm()) ** 2
        return (out, *rest) if isinstance(result, tuple) else out

    with ExitStack() as hooks:
        for module in layers:
            hooks.enter_context(module.register_forward_hook(replace))
        for part in _parts(ids):
            exact.clear()
            for index in range(len(caches)):
                awaited.extend(exact)
                _feed(model, caches[index], part, wanted=False)
                advance(len(part))
    sizes, *others = squares
    # A recurrent layer may be named as attention is. It has no error.
    errors = [{n: math.sqrt(own[n] / sizes[n]) for n in own if own[n] and sizes[n]} for own in others]
    return [{}, *errors], [cache.bytes_per_token for cache in caches]
