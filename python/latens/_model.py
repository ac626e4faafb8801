"""Text from a checkpoint, through the C++ decoder."""

from __future__ import annotations

import math
import os
import secrets
import time
from collections.abc import Iterator
from numbers import Real

import torch

from latens._checkpoint import Checkpoint, hub_id, locate_text, with_weights
from latens._checks import device_or_default, require_sizes
from latens._config import read_config
from latens._defaults import MAX_TOKENS, TEMPERATURE
from latens._network import Network, choose_formats, require_runnable
from latens._text import Text


def load_network(
    checkpoint: Checkpoint, weights: str | None, cache: str | None, device: torch.device
) -> Network:
    formats = choose_formats(weights, cache, checkpoint.format, checkpoint.plain_format, device)
    network = Network(checkpoint, formats, device)
    checkpoint.finish()
    return network


class Model:
    """A Llama 2 or 3, SmolLM2, Mistral, Qwen2 or Qwen3 model, from `Model.load`."""

    def __init__(self, network: Network, text: Text) -> None:
        self._network = network
        self._speaker = network.with_vocabulary(text.size)  # a head is often padded past the tokenizer
        self._text = text

    @classmethod
    def load(
        cls,
        folder_or_hub_id: str | os.PathLike[str],
        weights: str | None = None,
        cache: str | None = None,
        device: str | torch.device | None = None,
    ) -> Model:
        """Reads a checkpoint that is 16-bit, or FP8 or NVFP4 from ModelOpt or compressed-tensors.

        `weights` is "bf16", "fp16", "fp8", "nvfp4" or "mxfp4", and `cache` any of the first four. By default
        the weights stay as stored, the cache has 16 bits, and the device is a GPU if this build can use one.
        """
        place = device_or_default("Model.load", device)
        choose_formats(weights, cache, "bf16", "bf16", place)  # refuses before a download
        folder = locate_text(folder_or_hub_id)
        config = read_config(folder)
        text = Text(folder, hub_id(folder_or_hub_id))
        formats = choose_formats(weights, cache, config.quantization.format or "bf16", "bf16", place)
        require_runnable(config, formats, place)
        checkpoint = Checkpoint(with_weights(folder_or_hub_id, folder))
        return cls(load_network(checkpoint, weights, cache, place), text)

    def generate(
        self,
        prompt: str,
        max_tokens: int = MAX_TOKENS,
        temperature: float = TEMPERATURE,
        *,
        top_k: int = 0,
        top_p: float = 1.0,
        seed: int | None = None,
        raw: bool = False,
    ) -> Generation:
        """Yields text as it comes, until a stop token, `max_tokens` or the end of the context.

        A `temperature` of 0 is greedy, and a `top_k` of 0 keeps all tokens. `top_p` applies to those that
        `top_k` keeps. `raw` skips the chat template.
        """
        if not isinstance(prompt, str):
            raise TypeError(f"generate: prompt must be a str, got {type(prompt).__name__}")
        seed = secrets.randbits(64) if seed is None else seed
        check_sampling(max_tokens, temperature, top_k, top_p, seed)
        continues = raw or not self._text.has_template
        ids = self._text.raw(prompt) if continues else self._text.chat([{"role": "user", "content": prompt}])
        config = self._speaker.config
        if not 0 < len(ids) < config.context:
            raise ValueError(
                f"generate: prompt must have 1 to {config.context - 1} tokens, to fit the model's context of "
                f"{config.context}, got {len(ids)}"
            )
        sampling = temperature, min(top_k, config.vocabulary), top_p, seed
        return Generation(self, ids, min(max_tokens, config.context - len(ids)), sampling, continues)

    def __repr__(self) -> str:
        formats, device = self._network.formats, self._network.device
        return f"Model(weights={formats.weights!r}, cache={formats.cache!r}, device='{device}')"


def check_sampling(max_tokens: int, temperature: float, top_k: int, top_p: float, seed: int) -> None:
    require_sizes("generate", 0, max_tokens=max_tokens, top_k=top_k, seed=seed)
    for name, value in (("temperature", temperature), ("top_p", top_p)):
        if isinstance(value, bool) or not isinstance(value, Real):
            raise TypeError(f"generate: {name} must be a float, got {type(value).__name__}")
    if not 0 <= temperature <= torch.finfo(torch.float32).max:
        raise ValueError(f"generate: temperature must be finite and at least 0, got {temperature}")
    if not 0 < top_p <= 1:
        raise ValueError(f"generate: top_p must be above 0 and at most 1, got {top_p}")
    if seed >= 2**64:
        raise ValueError(f"generate: seed must be below 2**64, got {seed}")


class Generation(Iterator[str]):
    """Pieces of text. It has its own cache, which it gives back when it ends or is dropped.

    `token_ids` grows as it runs, and includes the stop token.
    """

    def __init__(
        self,
        model: Model,
        ids: list[int],
        count: int,
        sampling: tuple[float, int, float, int],
        continues: bool,
    ) -> None:
        self.prompt_ids = ids
        self.token_ids: list[int] = []
        self._seconds: list[float] = []
        tokens = _tokens(model._speaker, ids, count, sampling, self.token_ids, self._seconds)
        self._pieces = model._text.pieces(tokens, ids if continues else [])

    def __next__(self) -> str:
        return next(self._pieces)

    @property
    def tokens_per_second(self) -> float:
        """From the first token to the latest. With only one, it counts the prompt's time."""
        marks = self._seconds[1:] if len(self._seconds) > 2 else self._seconds
        return (len(marks) - 1) / (marks[-1] - marks[0]) if len(marks) > 1 else 0.0

    @property
    def seconds_to_first_token(self) -> float:
        return self._seconds[1] - self._seconds[0] if self.token_ids else math.nan


def _tokens(
    network: Network,
    ids: list[int],
    count: int,
    sampling: tuple[float, int, float, int],
    record: list[int],
    seconds: list[float],
) -> Iterator[int]:
    """Not a method, as a cycle of references would keep the cache alive."""
    if count == 0:
        return
    seconds.append(time.perf_counter())
    decoder = network.decoder(len(ids) + count)
    for step in network.steps(ids):
        decoder.feed(step, None)
    decoder.start(count, *sampling)
    for _ in range(count):
        record.append(decoder.next())
        seconds.append(time.perf_counter())
        yield record[-1]
