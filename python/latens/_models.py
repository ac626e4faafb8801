"""The small real model that the demo and the accuracy script run."""

from pathlib import Path
from typing import Any

import huggingface_hub
import torch
import transformers
from huggingface_hub.utils import httpx  # type: ignore[attr-defined, unused-ignore]
from safetensors import SafetensorError

_HUB_MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "openai-community/gpt2"]
# By name, because these repositories also hold the model in several other forms.
_FILES = [
    "config.json",
    "generation_config.json",
    "model.safetensors",
    "tokenizer.json",
    "tokenizer_config.json",
]


def find_model(folder: Path | None, hint: str) -> tuple[str, Path]:
    """A model's name and folder: the user's, or else the first that the hub or its local cache has."""
    if folder is not None:
        if not (folder / "config.json").is_file():
            raise ValueError(f"the model must be a folder that holds config.json; got {str(folder)!r}")
        return str(folder), folder
    for name in _HUB_MODELS:
        try:
            return name, Path(huggingface_hub.snapshot_download(name, allow_patterns=_FILES))
        except (OSError, httpx.HTTPError):
            continue
    raise OSError(f"cannot download {' or '.join(_HUB_MODELS)}; name a local model folder: {hint}")


def load_model(folder: Path, device: torch.device, attention: str) -> tuple[Any, Any]:
    """The model, in BF16, and its tokenizer."""
    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    try:
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.bfloat16, attn_implementation=attention
        )
    except SafetensorError as error:
        raise ValueError(f"the weights in {str(folder)!r} cannot be read: {error}") from None
    return model.to(device), transformers.AutoTokenizer.from_pretrained(folder)
