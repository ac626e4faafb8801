"""Makes a model create a `LatensCache` where it would create transformers' `DynamicCache`."""

import inspect
from functools import partial
from typing import Any

from transformers import DynamicCache, GenerationMixin, PreTrainedModel

from latens._formats import CACHE_FORMATS
from latens._statistics.model import Setting, check_setting
from latens.integrations.transformers._cache import LatensCache, in_place_of

_CACHE_NAMES = "cache", "past_key_values"  # the argument's name follows the release


def check_format(format: str | None, statistics: Setting) -> None:
    if format not in (None, "auto", *CACHE_FORMATS):
        raise ValueError(
            f"convert: cache_format must be one of auto, {', '.join(CACHE_FORMATS)}, got {format!r}"
        )
    check_setting("convert", statistics, format)


def set_format(model: Any, format: str | None, statistics: Setting) -> None:
    """The format is kept on the decoder and not in a config, so that saving the model leaves it out."""
    decoder = model.get_decoder()
    if not isinstance(decoder, PreTrainedModel):  # some models give that name to their output layer
        decoder = model.base_model
    if not hasattr(decoder, "_latens_cache_format"):
        if format is None:
            return
        decoder.register_forward_pre_hook(_before_forward, with_kwargs=True)
    decoder._latens_cache_format, decoder._latens_statistics = format, statistics
    for module in model.modules():  # an adapter's wrapper leaves generating to the model inside it
        if isinstance(module, GenerationMixin):
            vars(module)["_prepare_cache_for_generation"] = partial(_prepare_for_generation, module, decoder)


def _is_set(decoder: Any) -> bool:
    return decoder._latens_cache_format is not None and decoder.config._attn_implementation == "latens"


def _replace(decoder: Any, empty: DynamicCache) -> LatensCache:
    format = decoder._latens_cache_format
    return in_place_of(empty, None if format == "auto" else format, decoder._latens_statistics)


def _prepare_for_generation(
    model: Any,
    decoder: Any,
    generation_config: object,
    model_kwargs: dict[str, Any],
    *args: Any,
    **named: Any,
) -> None:
    missing = [name for name in _CACHE_NAMES if model_kwargs.get(name) is None]
    type(model)._prepare_cache_for_generation(model, generation_config, model_kwargs, *args, **named)
    for name in missing:
        made = model_kwargs.get(name)
        if type(made) is DynamicCache and not made.offloading and _is_set(decoder):
            model_kwargs[name] = _replace(decoder, made)


def _before_forward(decoder: Any, args: tuple[Any, ...], named: dict[str, Any]) -> Any:
    if not _is_set(decoder) or any(named.get(name) is not None for name in _CACHE_NAMES):
        return None
    parameters = list(inspect.signature(decoder.forward).parameters)
    name = next((name for name in _CACHE_NAMES if name in parameters), None)
    given = dict(zip(parameters, args, strict=False)) | named
    use_cache = given.get("use_cache")
    if use_cache is None:
        use_cache = getattr(decoder.config, "use_cache", False)
    if name is None or not use_cache or given.get(name) is not None:
        return None
    cache = _replace(decoder, DynamicCache(config=decoder.config))
    named = {key: value for key, value in named.items() if key not in _CACHE_NAMES}
    if (place := parameters.index(name)) < len(args):
        return (*args[:place], cache, *args[place + 1 :]), named
    return args, named | {name: cache}
