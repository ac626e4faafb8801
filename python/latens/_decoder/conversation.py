"""A conversation whose cache lasts from turn to turn."""

from bisect import bisect_left
from collections.abc import Callable, Iterator

import torch

from latens import _core
from latens._decoder.network import Network
from latens._decoder.sampling import Sampling
from latens._decoder.text import Text

_LEAST_CAPACITY = 4096


class ContextFullError(ValueError):
    pass


class Conversation:
    """The C++ decoder takes no more of a prompt once it has sampled, so tokens are drawn here and fed back.

    Nor can it go back: when the earlier turns change, or outgrow the cache, they are all read again.
    """

    def __init__(
        self,
        network: Network,
        text: Text,
        messages: list[dict[str, str]],
        max_tokens: int,
        sampling: Sampling,
    ) -> None:
        if not text.has_template:
            raise ValueError(f"chat needs a chat template, and {text.name} has none: try `latens generate`")
        self.messages = messages
        self.cut_by: str | None = None  # "max_tokens" or "context", if one of them ended the last answer
        self._network, self._text = network, text
        self._max_tokens, self._sampling = max_tokens, sampling
        self._generator = torch.Generator(network.device).manual_seed(sampling.seed)
        self._decoder: _core.Decoder | None = None
        self._capacity = 0
        self._held: list[int] = []  # the tokens in the cache
        self._unfed: list[int] = []  # the last one of an answer that was cut short

    def answer(self, message: str, interrupted: Callable[[], bool]) -> Iterator[str]:
        """Adds the message and its answer, which ends early once `interrupted()`. A refusal adds nothing."""
        turn = [{"role": "user", "content": message}, {"role": "assistant", "content": ""}]
        ids = self._text.chat([*self.messages, turn[0]])
        context = self._network.config.context
        if len(ids) >= context:
            raise ContextFullError(
                f"with that message the conversation has {len(ids)} tokens, and the context holds {context}"
            )
        decoder, unread = self._decoder_for(ids)
        self.messages += turn
        for piece in self._text.pieces(self._tokens(decoder, unread, interrupted), []):
            turn[1]["content"] += piece
            yield piece

    def forget(self) -> bool:
        """Drops the oldest of the user's messages with its answer, if there is one."""
        firsts = [index for index, message in enumerate(self.messages) if message["role"] == "user"]
        if firsts:
            del self.messages[firsts[0] : [*firsts, None][1]]
        return bool(firsts)

    def _decoder_for(self, ids: list[int]) -> tuple[_core.Decoder, list[int]]:
        """With the tokens of `ids` that it has yet to read."""
        context, known = self._network.config.context, self._count_known(ids)
        unread, self._unfed = self._unfed + ids[known:], []
        needed = len(self._held) + len(unread)
        fits = needed < context and min(needed + self._max_tokens, context) <= self._capacity
        if self._decoder is not None and 0 < known < len(ids) and fits:
            return self._decoder, unread
        self._decoder, self._held = None, []  # frees the old cache first
        self._capacity = min(max(2 * (len(ids) + self._max_tokens), _LEAST_CAPACITY), context)
        self._decoder = self._network.decoder(self._capacity)
        return self._decoder, ids

    def _count_known(self, ids: list[int]) -> int:
        """How many of `ids` spell what has been read and drawn, or 0 if no number does.

        Text is compared, since a model may spell a word in other tokens than the tokenizer would.
        """

        def spelt(tokens: list[int]) -> str:
            return self._text.decode(tokens, special=True)

        known = self._held + self._unfed
        if ids[: len(known)] == known:
            return len(known)
        text = spelt(known)
        count = bisect_left(range(len(ids)), len(text), key=lambda count: len(spelt(ids[:count])))
        # A character may take several tokens.
        return next((n for n in range(count, count + 4) if spelt(ids[:n]) == text), 0)

    def _tokens(
        self, decoder: _core.Decoder, unread: list[int], interrupted: Callable[[], bool]
    ) -> Iterator[int]:
        config, self.cut_by = self._network.config, None
        for step in self._network.steps(unread[:-1]):
            if interrupted():
                return
            decoder.feed(step, None)
            self._held += step
        token = unread[-1]
        logits = torch.empty(1, config.vocabulary, dtype=torch.float32, device=self._network.device)
        count = min(self._max_tokens, config.context - len(self._held) - 1)
        for _ in range(count):
            if interrupted():
                return
            decoder.feed([token], logits)
            self._held.append(token)
            self._unfed = []
            token = self._sampling.draw(logits[0], self._generator)
            if token in self._text.stops:
                return
            self._unfed = [token]
            yield token
        self.cut_by = "max_tokens" if count == self._max_tokens else "context"
