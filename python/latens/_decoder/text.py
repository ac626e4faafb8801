"""A checkpoint's tokenizer, chat template and stop tokens, as transformers reads them."""

import itertools
import re
import secrets
from array import array
from bisect import bisect_left
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

from latens._decoder.config import transformers_config
from latens._decoder.files import VOCABULARIES, read_json, without_byte_order_marks

Messages = Sequence[Mapping[str, Any]]

_STRETCH = 2**16  # characters that are tokenized at once: the tokenizer takes some 200 bytes for each
_OVERLAP = 2**10
_MOST_PENDING = 32  # tokens that may wait for a whole character
_FLAGS = ("single_word", "lstrip", "rstrip", "normalized")  # what decides where an added token matches


class Text:
    def __init__(self, folder: Path, name: str | None = None) -> None:
        """`name` is the model's on the hub, by which transformers corrects some tokenizers."""
        self.name = name or str(folder)
        self._tokenizer = _load_tokenizer(folder, self.name)
        self._literal: Any = None
        added = self._tokenizer.added_tokens_decoder.items()
        self._special = {token: how for token, how in added if how.special}
        names = sorted((how.content for how in self._special.values()), key=len, reverse=True)
        self._spelt = re.compile("|".join(map(re.escape, names)) or "(?!)")
        self._secret = f"{secrets.randbits(128):040}"  # digits, which templates and normalizers leave alone
        self.size: int = max(self._tokenizer.get_vocab().values()) + 1
        marked = self._tokenizer("a", return_special_tokens_mask=True)
        prefix = marked["special_tokens_mask"][:1] == [1]
        self.start: list[int] = marked["input_ids"][:1] if prefix else []  # BOS, if any
        self.stops: set[int] = {self._tokenizer.eos_token_id} - {None}
        self.generation_config: dict[str, Any] = {}  # which older checkpoints keep in config.json
        for file in filter(lambda file: (folder / file).exists(), ["config.json", "generation_config.json"]):
            self.generation_config = read_json(folder / file)
            ids = self.generation_config.get("eos_token_id")
            ids = [] if ids is None else ids if isinstance(ids, list) else [ids]
            if not all(isinstance(token, int) for token in ids):
                raise ValueError(f"{folder / file}: eos_token_id must be an integer or a list, got {ids!r}")
            self.stops.update(ids)

    @property
    def has_template(self) -> bool:
        return bool(self._tokenizer.chat_template)

    def raw(self, text: str) -> list[int]:
        """Takes the name of a special token as that token."""
        ids: list[int] = self._encode(text)["input_ids"]
        return ids if ids[:1] == self.start else self.start + ids  # the user may have written BOS

    def plain(self, text: str) -> "array[int]":
        """Takes the name of a special token as text. A long text goes in stretches that overlap."""

        def located(start: int, end: int) -> list[tuple[int, int]]:
            encoding = self._encode_literally(text[start:end])
            return [
                (start + at, token) for (at, _), token in zip(encoding.offsets, encoding.ids, strict=True)
            ]

        ids, tokens = array("i"), located(0, _STRETCH)
        for end in range(_STRETCH, len(text), _STRETCH):
            # Only the tokens near a stretch's ends depend on where it was cut.
            lead, cut = (bisect_left(tokens, (end - margin,)) for margin in (2 * _OVERLAP, _OVERLAP))
            joint = tokens[cut : cut + 8]
            following = located(tokens[lead][0], end + _STRETCH) if joint else []
            del following[: bisect_left(following, (end - _OVERLAP,))]
            if not joint or following[: len(joint)] != joint:
                return array("i", self._encode_literally(text).ids)
            ids.extend(token for _, token in tokens[:cut])
            tokens = following
        ids.extend(token for _, token in tokens)
        return ids

    def chat(self, messages: Messages) -> list[int]:
        """Only the template can write a special token, or else a user's text could end its own turn."""
        spelt: list[str] = []

        def stand_in(match: re.Match[str]) -> str:
            spelt.append(match[0])
            return f"{self._secret}{len(spelt) - 1:09}"

        def hide(value: Any) -> Any:
            if isinstance(value, Mapping):
                return {hide(key): hide(part) for key, part in value.items()}
            if isinstance(value, (list, tuple)):
                return [hide(part) for part in value]
            return self._spelt.sub(stand_in, value) if isinstance(value, str) else value

        text = self._render(hide(messages))
        encoding = self._encode(text)
        if not spelt:
            return list(encoding["input_ids"])

        # The whole prompt is tokenized again, so that merges and leading spaces stay as they would be. This
        # time no special token matches, and markers that match in the same way hold the template's places.
        parts, done, written = [], 0, []
        for token, (start, end) in zip(encoding["input_ids"], encoding["offset_mapping"], strict=True):
            if (how := self._special.get(token)) and (start := text.find(how.content, start, end)) >= 0:
                parts += [text[done:start], self._marker(getattr(how, flag) for flag in _FLAGS)]
                done = start + len(how.content)
                written.append(token)
        marked = "".join([*parts, text[done:]])
        marked = re.sub(rf"{self._secret}(\d{{9}})", lambda match: spelt[int(match[1])], marked)
        ids = self._encode_literally(marked).ids
        markers, specials = set(map(self._literal.token_to_id, parts[1::2])), iter(written)
        return [next(specials) if token in markers else token for token in ids]

    def decode(self, ids: Sequence[int], *, special: bool = False) -> str:
        return str(self._tokenizer.backend_tokenizer.decode(ids, skip_special_tokens=not special))

    def pieces(self, tokens: Iterable[int], before: Sequence[int]) -> Iterator[str]:
        """The text of `tokens` as it becomes whole characters. `before` decides on a leading space."""
        shown = list(before)
        pending: list[int] = []

        def text_of(count: int) -> str:
            return self.decode(shown + pending[:count])[len(self.decode(shown)) :]

        for token in tokens:
            if token in self.stops:
                break
            if token in self._special:
                continue
            pending.append(token)
            count = len(pending)
            piece = text_of(count)
            if not piece or piece.endswith("\ufffd"):
                if count < _MOST_PENDING:
                    continue
                # U+FFFD is the text itself. A cut inside a character would make more of them.
                cuts = range(count - 4, count)
                count = min(cuts, key=lambda cut: len(text_of(cut) + self.decode(pending[cut:])))
                piece = text_of(count)
            shown, pending = pending[:count], pending[count:]
            if piece:
                yield piece
        if piece := text_of(len(pending)):
            yield piece

    def _render(self, messages: Messages) -> str:
        if not self.has_template:
            raise ValueError(f"messages need a chat template, and {self.name} has none")
        try:
            return str(
                self._tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
            )
        except Exception as error:  # a template can raise anything
            raise ValueError(f"the chat template of {self.name} failed, and raw skips it: {error}") from None

    def _encode(self, text: str) -> Any:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"the prompt must be UTF-8 text: {error}") from None
        return self._tokenizer(text, add_special_tokens=False, return_offsets_mapping=True, verbose=False)

    def _marker(self, flags: Iterable[bool]) -> str:
        return f"{self._secret}x{''.join(str(int(flag)) for flag in flags)}"

    def _encode_literally(self, text: str) -> Any:
        from tokenizers import AddedToken, Tokenizer

        if self._literal is None:
            literal = Tokenizer.from_str(self._tokenizer.backend_tokenizer.to_str())
            literal.no_truncation()
            literal.no_padding()
            for flags in itertools.product([False, True], repeat=len(_FLAGS)):
                literal.add_tokens([AddedToken(self._marker(flags), **dict(zip(_FLAGS, flags, strict=True)))])
            self._literal = literal
        if not self._literal.encode_special_tokens:  # a copy or a pickle loses this setting
            self._literal.encode_special_tokens = True
        return self._literal.encode(text, add_special_tokens=False)


def _load_tokenizer(folder: Path, name: str) -> Any:
    # Without a vocabulary, transformers makes up an empty tokenizer.
    if not any((folder / file).is_file() for file in VOCABULARIES):
        raise ValueError(f"{name} has no tokenizer: {folder / 'tokenizer.json'} is missing")
    from transformers import AutoTokenizer

    config = transformers_config(read_json(folder / "config.json"))
    config.name_or_path = name
    with without_byte_order_marks(folder) as readable:
        try:
            tokenizer = AutoTokenizer.from_pretrained(
                readable, config=config, trust_remote_code=False, mistral_format=False
            )
        except Exception as error:  # the tokenizers library raises no narrower class
            cause = " ".join(str(error).split())
            raise ValueError(f"transformers cannot read the tokenizer in {folder}: {cause}") from None
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ValueError(f"{name} must have a tokenizer of the tokenizers library, got {type(tokenizer)}")
    return tokenizer
