"""A transformers model on Latens. What its config rules out is refused before its weights are fetched."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
import transformers

from latens._cache_check.measure import attention_modules, refusal
from latens._decoder.checkpoint import hub_id, locate_text, with_any_weights
from latens._decoder.fields import Fields
from latens._decoder.files import read_json, without_byte_order_marks
from latens._decoder.memory import require_memory
from latens._decoder.text import Text
from latens.integrations.transformers import convert

_DTYPES = {"bf16": torch.bfloat16, "fp16": torch.float16, "fp32": torch.float32}
_MAX_LAYERS = 1024


class Source:
    def __init__(self, name: str, dtype: str | None, device: torch.device) -> None:
        allowed = [key for key in _DTYPES if device.type == "cpu" or key != "fp32"]
        if dtype not in (None, *allowed):
            raise ValueError(f"--dtype must be one of {', '.join(allowed)} on {device}; got {dtype!r}")
        self._name, self._device, self._folder = name, device, locate_text(name)
        self._config = self._read_config()
        stored = "fp16" if self._config.dtype == torch.float16 else "bf16"
        # Most CPUs multiply 16-bit matrices several times slower than float32.
        self.dtype = _DTYPES[dtype or ("fp32" if device.type == "cpu" else stored)]
        self.reference = stored if dtype is None or dtype == "fp32" else dtype

        with self._blaming("transformers cannot build"), torch.device("meta"):
            outline = transformers.AutoModelForCausalLM.from_config(self._read_config())  # type: ignore[no-untyped-call]
        with self._blaming("Latens does not serve"):
            _require_served(convert(outline))
        self.is_mla = any(hasattr(module, "kv_b_proj") for module in outline.modules())
        self.context: int | None = getattr(_text_config(outline), "max_position_embeddings", None)
        self._vocabulary: int = outline.get_input_embeddings().weight.shape[0]
        weights = outline.num_parameters() * self.dtype.itemsize
        require_memory(f"the weights, with --dtype {dtype or 'fp32'},", weights, device)
        self.text = Text(self._folder, hub_id(name))

    def require_known(self, *sequences: Sequence[int]) -> None:
        if (last := max(map(max, sequences))) >= self._vocabulary:
            raise ValueError(
                f"{self._name} has {self._vocabulary} embeddings, but its tokenizer gives id {last}"
            )

    def load(self) -> Any:
        folder = with_any_weights(self._name, self._folder)
        transformers.logging.disable_progress_bar()  # type: ignore[no-untyped-call]
        with self._blaming("transformers cannot load"):
            loaded: Any = transformers.AutoModelForCausalLM.from_pretrained(
                folder,
                config=self._config,
                dtype=self.dtype,
                trust_remote_code=False,
                output_loading_info=True,
                ignore_mismatched_sizes=True,  # its own error only points to a log
            )
        model, loading = loaded
        # transformers fills these with random numbers, and carries on.
        if absent := [*loading["missing_keys"], *(key for key, *_ in loading["mismatched_keys"])]:
            raise ValueError(
                f"{self._name} lacks {min(absent)}, or has it in another shape than its config's"
            )
        model = convert(model.to(self._device).eval())
        with self._blaming("Latens does not serve"):
            if why := refusal(model, self.reference):
                raise ValueError(why)
        return model

    def _read_config(self) -> Any:
        path = self._folder / "config.json"
        if not path.is_file():
            raise ValueError(f"{self._name!r} is not a model's folder: it has no config.json")
        given = read_json(path)
        if not isinstance(kind := given.get("model_type"), str) or kind not in transformers.CONFIG_MAPPING:
            raise ValueError(
                f"{self._name} has the model_type {kind!r}, which transformers {transformers.__version__} "
                "does not know. A checkpoint's own code is never run"
            )
        with self._blaming("transformers cannot read"), without_byte_order_marks(self._folder) as readable:
            Fields(given).size("num_hidden_layers", 1, _MAX_LAYERS)  # transformers makes lists of this length
            config = transformers.AutoConfig.from_pretrained(readable, trust_remote_code=False)
        if config.is_encoder_decoder or type(config) not in transformers.MODEL_FOR_CAUSAL_LM_MAPPING:
            raise ValueError(f"{self._name} must be a causal language model; got the model_type {kind!r}")
        return config

    @contextmanager
    def _blaming(self, failure: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # a model's code, and the libraries under it, can raise anything
            raise ValueError(f"{failure} {self._name}: {str(error).removeprefix('latens: ')}") from None


def _text_config(model: Any) -> Any:
    return model.config.get_text_config(decoder=True)


def _require_served(model: Any) -> None:
    config, modules = _text_config(model), attention_modules(model)
    if config._attn_implementation != "latens":
        raise ValueError("its attention does not go through transformers' AttentionInterface")
    if not modules:
        raise ValueError("it has no attention layer with a cache")
    if not any(getattr(module, "is_causal", True) for module in modules):
        raise ValueError("its attention is not causal")
    if "chunked_attention" in (getattr(config, "layer_types", None) or ()):
        raise ValueError("chunked attention is not supported")
