"""The small real model that the command line, the demo and the accuracy script run by default."""

from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError

from latens._checkpoint import locate

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def find_model(folder: Path | None, hint: str) -> tuple[str, Path]:
    """A model's name and folder: the user's, or else the default from the hub or its local cache."""
    if folder is not None:
        if not (folder / "config.json").is_file():
            raise ValueError(f"the model must be a folder that holds config.json; got {str(folder)!r}")
        return str(folder), folder
    try:
        return DEFAULT_MODEL, locate(DEFAULT_MODEL)
    except OSError:
        raise OSError(f"cannot download {DEFAULT_MODEL}; name a local model folder: {hint}") from None


def load_model(folder: Path, device: torch.device, attention: str) -> tuple[Any, Any]:
    """transformers' model, in BF16, and its tokenizer."""
    import transformers

    transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
    try:
        model: Any = transformers.AutoModelForCausalLM.from_pretrained(
            folder, dtype=torch.bfloat16, attn_implementation=attention
        )
    except SafetensorError as error:
        raise ValueError(f"the weights in {str(folder)!r} cannot be read: {error}") from None
    return model.to(device), transformers.AutoTokenizer.from_pretrained(folder)
