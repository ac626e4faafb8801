"""A checkpoint's tokenizer, chat template and stop tokens."""

import json
from collections.abc import Iterable, Iterator
from datetime import datetime
from pathlib import Path
from typing import Any, NoReturn

import jinja2.sandbox
from tokenizers import Tokenizer

from latens._config import read_json

_PLACEHOLDER = "\U0010fffd"  # for private use, so no template holds it


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


class Text:
    def __init__(self, folder: Path) -> None:
        self._folder = folder
        self._tokenizer = self._load()
        self._literal: Any = None
        self._settings = read_json(folder / "tokenizer_config.json", optional=True)
        added = self._tokenizer.get_added_tokens_decoder().values()
        self._special = [token.content for token in added if token.special]
        marked = self._tokenizer.encode("a")
        self.start: list[int] = marked.ids[:1] if marked.special_tokens_mask[:1] == [1] else []  # BOS, if any
        self.stops: set[int] = set()
        for file in ("config.json", "generation_config.json"):
            ids = read_json(folder / file, optional=True).get("eos_token_id")
            ids = [] if ids is None else ids if isinstance(ids, list) else [ids]
            if not all(isinstance(token, int) for token in ids):
                raise ValueError(f"{folder / file}: eos_token_id must be an integer or a list, got {ids!r}")
            self.stops.update(ids)

    def _load(self) -> Any:
        path = self._folder / "tokenizer.json"
        try:
            tokenizer = Tokenizer.from_str(path.read_text("utf-8-sig"))
        except Exception as error:  # the library raises no narrower class
            raise ValueError(f"cannot read the tokenizer {path}: {error}") from None
        tokenizer.no_truncation()
        tokenizer.no_padding()
        return tokenizer

    def plain(self, text: str) -> list[int]:
        """Takes the name of a special token as text."""
        tokenizer = self._tokenizer
        if self._has_special(text):
            if self._literal is None:
                self._literal = self._load()
                self._literal.encode_special_tokens = True
            tokenizer = self._literal
        return list(tokenizer.encode(text, add_special_tokens=False).ids)

    def prompt(self, text: str, *, raw: bool) -> list[int]:
        try:
            text.encode()
        except UnicodeEncodeError as error:
            raise ValueError(f"the prompt must be UTF-8 text: {error}") from None
        if raw or self.template is None:
            ids = self._encode(text)
            return ids if ids[:1] == self.start else self.start + ids  # the user may have written BOS
        if not self._has_special(text):
            return self._encode(self._render(text))
        # Otherwise the user's text could end its own turn.
        first, *others = map(self._encode, self._render(_PLACEHOLDER).split(_PLACEHOLDER))
        return first + [token for other in others for token in self.plain(text) + other]

    def pieces(self, tokens: Iterable[int], before: list[int]) -> Iterator[str]:
        """The text of `tokens` as it becomes whole characters. `before` decides on a leading space."""
        shown, pending = before, []
        piece = ""
        for token in tokens:
            if token in self.stops:
                break
            pending.append(token)
            piece = self._tokenizer.decode(shown + pending)[len(self._tokenizer.decode(shown)) :]
            if piece and not piece.endswith("\ufffd"):
                yield piece
                shown, pending, piece = pending, [], ""
        if piece:
            yield piece

    @property
    def template(self) -> str | None:
        if (file := self._folder / "chat_template.jinja").exists():
            return file.read_text("utf-8-sig")
        template = self._settings.get("chat_template")
        if isinstance(template, list):
            named = (entry for entry in template if isinstance(entry, dict))
            template = next(
                (entry.get("template") for entry in named if entry.get("name") == "default"), None
            )
        return template or None

    def _has_special(self, text: str) -> bool:
        return any(token in text for token in self._special)

    def _encode(self, text: str) -> list[int]:
        return list(self._tokenizer.encode(text, add_special_tokens=False).ids)

    def _render(self, text: str) -> str:
        """With the settings and names that templates are written for, which are transformers'."""
        sandbox = jinja2.sandbox.ImmutableSandboxedEnvironment(
            trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"]
        )
        sandbox.filters["tojson"] = lambda value, **how: json.dumps(value, **{"ensure_ascii": False} | how)
        tokens = {
            name: value.get("content") if isinstance(value, dict) else value
            for name, value in self._settings.items()
            if name.endswith("_token") and value
        }
        try:
            return sandbox.from_string(self.template or "").render(
                messages=[{"role": "user", "content": text}],
                add_generation_prompt=True,
                tools=None,
                raise_exception=_refuse,
                strftime_now=lambda format: datetime.now().strftime(format),
                **tokens,
            )
        except Exception as error:  # a template can raise anything
            raise ValueError(
                f"the chat template of {self._folder} failed, and raw skips it: {error}"
            ) from None
