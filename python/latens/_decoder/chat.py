"""`latens chat` at the terminal. Answers go to standard output, and all else to standard error."""

import contextlib
import importlib
import io
import json
import re
import signal
import sys
from collections.abc import Callable, Iterator
from pathlib import Path

from latens._decoder.conversation import ContextFullError, Conversation
from latens._terminal import read_text

_HELP = (
    "Ctrl-C ends an answer, and Ctrl-D or /exit the chat. A line that ends in \\ goes on in the next.\n"
    "/save FILE writes the conversation, and /forget drops its oldest exchange."
)
_CUT = {"max_tokens": "[The answer reached --max-tokens.]", "context": "[The context is full.]"}


def first_messages(system: str | None, saved: Path | None) -> list[dict[str, str]]:
    """`system` replaces the system prompt of a saved conversation."""
    try:
        messages = json.loads(read_text(saved)) if saved else []
    except json.JSONDecodeError as error:
        raise ValueError(f"{saved} is not JSON: {error}") from None
    if not isinstance(messages, list) or not all(
        isinstance(message, dict) and all(isinstance(message.get(key), str) for key in ("role", "content"))
        for message in messages
    ):
        raise ValueError(f"{saved} must hold a list of messages, each with a role and a content")
    if system is None:
        return messages
    return [{"role": "system", "content": system}, *(m for m in messages if m["role"] != "system")]


def converse(conversation: Conversation) -> None:
    if isinstance(sys.stdin, io.TextIOWrapper):
        sys.stdin.reconfigure(errors="surrogateescape")  # a stray byte then costs its message, not the chat
    if sys.stdin.isatty():
        with contextlib.suppress(ImportError):
            importlib.import_module("readline")  # gives `input` its editing and history
        _note(_HELP)
    waiting = None  # a message that did not fit
    for line in _lines():
        try:
            if line == "/exit":
                return
            if match := re.fullmatch(r"/save +(.+)", line):
                _save(conversation, Path(match[1]).expanduser())
            elif line == "/forget":
                _note(
                    "[Dropped the oldest exchange.]"
                    if conversation.forget()
                    else "[There is nothing to drop.]"
                )
                if waiting is not None:
                    waiting = _answer(conversation, waiting)
            elif re.fullmatch(r"/\w*", line):
                _note(_HELP)
            else:
                waiting = _answer(conversation, line)
        except (ValueError, OSError, MemoryError) as error:  # none of which should cost the conversation
            if isinstance(error, BrokenPipeError):
                raise
            _note(f"[{' '.join(str(error).split())}]")


def _note(text: str) -> None:
    print(text, file=sys.stderr, flush=True)


def _lines() -> Iterator[str]:
    """The user's messages. At a terminal, Ctrl-C drops the one that is being typed."""
    typing, parts = sys.stdin.isatty(), list[str]()
    while True:
        try:
            prompt = ("... " if parts else ">>> ") if typing and sys.stdout.isatty() else ""
            line = input(prompt).removeprefix("\ufeff").removesuffix("\r")
        except EOFError:
            if typing:
                _note("")
            if parts:
                yield "\n".join(parts)
            return
        except KeyboardInterrupt:
            if not typing:
                raise
            _note("")
            parts = []
            continue
        parts.append(line.removesuffix("\\"))
        if not line.endswith("\\"):
            message, parts = "\n".join(parts), []
            if message.strip():
                yield message


@contextlib.contextmanager
def _ctrl_c_as_a_flag() -> Iterator[Callable[[], bool]]:
    """An exception could come between a write to the cache and the record of it."""
    pressed: list[object] = []
    before = signal.signal(signal.SIGINT, lambda number, _: pressed.append(number))
    try:
        yield lambda: bool(pressed)
    finally:
        signal.signal(signal.SIGINT, before)


def _answer(conversation: Conversation, message: str) -> str | None:
    """Gives the message back if it does not fit."""
    try:
        with _ctrl_c_as_a_flag() as interrupted:
            for piece in conversation.answer(message, interrupted):
                print(piece, end="", flush=True)
            print(flush=True)
    except ContextFullError as error:
        _note(
            f"[Not sent: {error}. /save FILE keeps the conversation. "
            "/forget drops its oldest exchange and tries again.]"
        )
        return message
    if conversation.cut_by:
        _note(_CUT[conversation.cut_by])
    return None


def _save(conversation: Conversation, file: Path) -> None:
    data = (json.dumps(conversation.messages, indent=2, ensure_ascii=False) + "\n").encode()
    with file.open("xb") as stream:  # nothing is overwritten
        stream.write(data)
    _note(f"[Wrote {file}. `latens chat --resume` goes on from it.]")
