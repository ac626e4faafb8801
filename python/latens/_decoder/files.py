"""A checkpoint's small files, on their way to transformers."""

import codecs
import json
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

# One of these holds the tokenizer's vocabulary.
VOCABULARIES = ["tokenizer.json", "tokenizer.model", "vocab.json", "tekken.json", "tiktoken.model"]
# What a checkpoint has beside its configs and weights, as globs.
TEXT_FILES = [
    *VOCABULARIES,
    "added_tokens.json",
    "additional_chat_templates/*.jinja",
    "chat_template.jinja",
    "generation_config.json",
    "merges.txt",
    "special_tokens_map.json",
    "tokenizer_config.json",
]


def read_json(path: Path, *, optional: bool = False) -> dict[str, Any]:
    if optional and not path.exists():
        return {}
    try:
        fields = json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not JSON: {error}") from None
    if not isinstance(fields, dict):
        raise ValueError(f"{path} must hold a JSON object, got {type(fields).__name__}")
    return fields


def copy_text_files(source: Path, target: Path) -> None:
    """The copies have no byte-order mark, which transformers refuses in JSON and prints from a template."""
    for file in _text_files(source):
        copy = target / file.relative_to(source)
        copy.parent.mkdir(exist_ok=True)
        copy.write_bytes(file.read_bytes().removeprefix(codecs.BOM_UTF8))


@contextmanager
def without_byte_order_marks(folder: Path) -> Iterator[Path]:
    """`folder`, or else a temporary copy of its config and text files."""
    if not any(map(_has_mark, [folder / "config.json", *_text_files(folder)])):
        yield folder
        return
    with tempfile.TemporaryDirectory() as copy:
        copy_text_files(folder, Path(copy))
        Path(copy, "config.json").write_text(json.dumps(read_json(folder / "config.json")))
        yield Path(copy)


def _text_files(folder: Path) -> list[Path]:
    return [file for pattern in TEXT_FILES for file in folder.glob(pattern)]


def _has_mark(file: Path) -> bool:
    with file.open("rb") as stream:
        return stream.read(3) == codecs.BOM_UTF8
