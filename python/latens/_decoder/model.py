"""Text from a checkpoint, through the C++ decoder."""

from __future__ import annotations

import math
import os
import reprlib
import time
from collections.abc import Iterator, Mapping, Sequence
from numbers import Integral

import torch

from latens._checks import device_or_default, require_sizes
from latens._decoder.checkpoint import Checkpoint, hub_id, locate_text, with_weights
from latens._decoder.config import read_config
from latens._decoder.defaults import MAX_TOKENS
from latens._decoder.network import Network, choose_formats, require_runnable
from latens._decoder.sampling import Sampling, choose_sampling
from latens._decoder.text import Messages, Text
from latens._statistics.model import Setting, check_setting


def load_network(
    checkpoint: Checkpoint,
    weights: str | None,
    cache: str | None,
    device: torch.device,
    statistics: Setting = None,
) -> Network:
    formats = choose_formats(weights, cache, checkpoint.format, checkpoint.plain_format, device)
    network = Network(checkpoint, formats, device, statistics)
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
        *,
        statistics: Setting = None,
    ) -> Model:
        """Reads a checkpoint that is 16-bit, or FP8 or NVFP4 from ModelOpt or compressed-tensors.

        `weights` is "bf16", "fp16", "fp8", "nvfp4" or "mxfp4", and `cache` any of the first four. By default
        the weights stay as stored, the cache has 16 bits, and the device is a GPU if this build can use one.
        A quantized cache is fitted to the model. `statistics` is a file in which to keep that, or "none".
        """
        place = device_or_default("Model.load", device)
        choose_formats(weights, cache, "bf16", "bf16", place)  # refuses before a download
        check_setting("Model.load", statistics, cache)
        # Loading works on the host and in the stored types, whatever the caller has told torch.
        with torch.device("cpu"), torch.autocast("cpu", enabled=False):
            folder = locate_text(folder_or_hub_id)
            config = read_config(folder)
            text = Text(folder, hub_id(folder_or_hub_id))
            formats = choose_formats(weights, cache, config.quantization.format or "bf16", "bf16", place)
            require_runnable(config, formats, place)
            checkpoint = Checkpoint(with_weights(folder_or_hub_id, folder))
            return cls(load_network(checkpoint, weights, cache, place, statistics), text)

    def generate(
        self,
        prompt: str | Messages | Sequence[int] | torch.Tensor,
        max_tokens: int = MAX_TOKENS,
        temperature: float | None = None,
        *,
        top_k: int | None = None,
        top_p: float | None = None,
        seed: int | None = None,
        raw: bool = False,
        generation_config: bool = False,
    ) -> Generation:
        """Yields text as it comes, until a stop token, `max_tokens` or the end of the context.

        `prompt` is a user's message, a list of messages with a "role" and a "content", or token ids. `raw`
        skips the chat template. A `temperature` of 0 is greedy, and a `top_k` of 0 keeps all tokens. `top_p`
        applies to those that `top_k` keeps. They default to 0.7, 0 and 1, or with `generation_config` to the
        checkpoint's own.
        """
        require_sizes("generate", 0, max_tokens=max_tokens)
        own = self._text.generation_config if generation_config else None
        sampling = choose_sampling(temperature, top_k, top_p, seed, own)
        ids, continues = self._ids_of(prompt, raw)
        config = self._speaker.config
        if not 0 < len(ids) < config.context:
            raise ValueError(
                f"generate: prompt must have 1 to {config.context - 1} tokens, to fit the model's context of "
                f"{config.context}, got {len(ids)}"
            )
        if strays := [token for token in ids if not 0 <= token < config.vocabulary]:
            raise ValueError(
                f"generate: prompt's ids must be from 0 to {config.vocabulary - 1}, got {strays[0]}"
            )
        sampling = sampling._replace(top_k=min(sampling.top_k, config.vocabulary))
        return Generation(self, ids, min(max_tokens, config.context - len(ids)), sampling, continues)

    def _ids_of(self, prompt: object, raw: bool) -> tuple[list[int], bool]:
        """Also says whether the answer continues the prompt's text, as it does outside a chat."""
        if isinstance(prompt, str):
            if raw or not self._text.has_template:
                return self._text.raw(prompt), True
            prompt = [{"role": "user", "content": prompt}]
        prompt = prompt.tolist() if hasattr(prompt, "tolist") else prompt
        if isinstance(prompt, (list, tuple)):
            if all(isinstance(token, Integral) and not isinstance(token, bool) for token in prompt):
                return list(map(int, prompt)), True
            if all(
                isinstance(message, Mapping) and {"role", "content"} <= set(message) for message in prompt
            ):
                if raw:
                    raise ValueError("generate: raw skips the chat template, so prompt cannot be messages")
                return self._text.chat(prompt), False
        raise TypeError(
            "generate: prompt must be a str, a list of token ids, or a list of messages that each have a "
            f"role and a content, got {reprlib.repr(prompt)}"
        )

    def __repr__(self) -> str:
        formats, device = self._network.formats, self._network.device
        return f"Model(weights={formats.weights!r}, cache={formats.cache!r}, device='{device}')"


class Generation(Iterator[str]):
    """Pieces of text. It has its own cache, which it gives back when it ends or is dropped.

    `token_ids` grows as it runs, and includes the stop token.
    """

    def __init__(
        self,
        model: Model,
        ids: list[int],
        count: int,
        sampling: Sampling,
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
    sampling: Sampling,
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
