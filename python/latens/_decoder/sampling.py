"""The settings by which tokens are drawn."""

import secrets
import warnings
from collections.abc import Mapping
from numbers import Real
from typing import Any, NamedTuple

import torch
from torch import Tensor

from latens._checks import require_sizes
from latens._decoder.defaults import TEMPERATURE

# Settings of transformers' that the sampler lacks, each with the value at which it does nothing.
_LACKING = {
    "repetition_penalty": 1,
    "no_repeat_ngram_size": 0,
    "min_p": 0,
    "typical_p": 1,
    "epsilon_cutoff": 0,
    "eta_cutoff": 0,
    "num_beams": 1,
    "suppress_tokens": [],
    "bad_words_ids": [],
}


class Sampling(NamedTuple):
    temperature: float = TEMPERATURE
    top_k: int = 0
    top_p: float = 1.0
    seed: int = 0

    def draw(self, logits: Tensor, generator: torch.Generator) -> int:
        """One token, with the probabilities that the decoder's own sampler gives. Ties are kept."""
        if not logits.max().isfinite():
            raise ValueError(
                "the logits must be finite, got NaN or infinity; bf16 has a wider range than fp16"
            )
        if self.temperature == 0:
            return int(logits.argmax())
        weights = ((logits - logits.max()).double() / self.temperature).exp()
        if 0 < self.top_k < len(weights):
            weights = weights * (logits >= logits.topk(self.top_k).values[-1])
        if self.top_p < 1:
            ranked = weights.sort(descending=True).values
            sums = ranked.cumsum(0)
            weights = weights * (weights >= ranked[torch.searchsorted(sums, self.top_p * sums[-1])])
        return int(torch.multinomial(weights, 1, generator=generator))


def choose_sampling(
    temperature: float | None,
    top_k: int | None,
    top_p: float | None,
    seed: int | None,
    generation_config: Mapping[str, Any] | None = None,
) -> Sampling:
    """What is None comes from a checkpoint's `generation_config`, if that is given, or is the default."""
    defaults = Sampling() if generation_config is None else _sampling_of(generation_config)
    chosen = Sampling(
        defaults.temperature if temperature is None else temperature,
        defaults.top_k if top_k is None else top_k,
        defaults.top_p if top_p is None else top_p,
        secrets.randbits(64) if seed is None else seed,
    )
    _check("generate", chosen)
    return chosen


def _sampling_of(generation_config: Mapping[str, Any]) -> Sampling:
    """What it leaves out is as in transformers: greedy without `do_sample`, and else a top-k of 50."""
    own = {key: value for key, value in generation_config.items() if value is not None}
    if lacking := [f"{key}={own[key]}" for key, idle in _LACKING.items() if own.get(key, idle) != idle]:
        warnings.warn(f"the sampler does not apply the checkpoint's {', '.join(lacking)}", stacklevel=4)
    temperature = own.get("temperature", 1.0) if own.get("do_sample") else 0.0
    sampling = Sampling(temperature, own.get("top_k", 50), own.get("top_p", 1.0))
    try:
        _check("the checkpoint's generation config", sampling)
    except TypeError as error:
        raise ValueError(str(error)) from None
    return sampling


def _check(where: str, sampling: Sampling) -> None:
    temperature, top_k, top_p, seed = sampling
    require_sizes(where, 0, top_k=top_k, seed=seed)
    for name, value in (("temperature", temperature), ("top_p", top_p)):
        if isinstance(value, bool) or not isinstance(value, Real):
            raise TypeError(f"{where}: {name} must be a float, got {type(value).__name__}")
    if not 0 <= temperature <= torch.finfo(torch.float32).max:
        raise ValueError(f"{where}: temperature must be finite and at least 0, got {temperature}")
    if not 0 < top_p <= 1:
        raise ValueError(f"{where}: top_p must be above 0 and at most 1, got {top_p}")
    if seed >= 2**64:
        raise ValueError(f"{where}: seed must be below 2**64, got {seed}")
