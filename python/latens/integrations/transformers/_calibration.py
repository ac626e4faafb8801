"""Measures the model that is running, for its quantized cache."""

import inspect
import os
from collections import defaultdict
from collections.abc import Callable
from functools import partial
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch
from transformers import PreTrainedModel

from latens._statistics import sample
from latens._statistics.layer import Recorder
from latens._statistics.model import NONE, Setting, Statistics, obtain, recorded

_CONTEXT = 8192  # where a config gives none


class Fitted(NamedTuple):
    statistics: Statistics
    options: dict[object, dict[str, Any]]  # of the layers' caches, as they are first asked for


_known: "WeakKeyDictionary[Any, tuple[object, Fitted]]" = WeakKeyDictionary()


def fitted_for(module: torch.nn.Module, setting: Setting, new_cache: Callable[[], Any]) -> Fitted:
    """Of the model that has called `module`. It is measured again once a weight has changed."""
    if setting == NONE:
        return Fitted({}, {})
    model = _running_model(module)
    key = _weights_key(model), _file_key(setting)
    if model not in _known or _known[model][0] != key:
        context = getattr(model.config.get_text_config(decoder=True), "max_position_embeddings", None)
        statistics = obtain(setting, partial(_measure, model, new_cache), context or _CONTEXT)
        _known[model] = (key[0], _file_key(setting)), Fitted(statistics, {})
    return _known[model][1]


def forget(model: torch.nn.Module) -> None:
    for module in model.modules():
        _known.pop(module, None)


def _running_model(module: torch.nn.Module) -> Any:
    """transformers tells a cache and an attention function nothing of their model, but it is on the stack."""
    frame = inspect.currentframe()
    while frame is not None:
        owner = frame.f_locals.get("self") if frame.f_code.co_name == "forward" else None
        if isinstance(owner, PreTrainedModel) and any(each is module for each in owner.modules()):
            return owner
        frame = frame.f_back
    raise ValueError('LatensCache: a layer that is called outside its model needs statistics="none"')


def _weights_key(model: torch.nn.Module) -> object:
    # An offloaded weight is a new tensor at each pass, and an inference tensor counts no changes.
    if any(weight.is_meta for weight in model.parameters()):
        return None
    return [(weight.data_ptr(), weight.is_inference() or weight._version) for weight in model.parameters()]


def _file_key(setting: Setting) -> object:
    if setting is None:
        return None
    return os.path.abspath(setting), os.path.exists(setting) and os.stat(setting).st_mtime_ns


@torch.no_grad()
def _measure(model: Any, new_cache: Callable[[], Any], tokens: int, context: int) -> Statistics:
    cache, embedding = new_cache(), model.get_input_embeddings().weight
    cache._recorders = defaultdict(Recorder)
    row = partial(torch.tensor, device="cpu" if embedding.is_meta else embedding.device)
    name = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    model(
        input_ids=row([sample.token_ids(tokens, len(embedding))]),
        position_ids=row([sample.positions(tokens, context)]),
        attention_mask=row([[1] * tokens]),
        use_cache=True,
        **{name: cache},
    )
    return recorded(cache._recorders)
