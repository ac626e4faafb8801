"""What the `serve` rows' names mean, the models that they run, and the contenders."""

import json
import re
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from latens._decoder.checkpoint import _download
from latens.bench.workload import NUMBER

USERS = "model"  # in a row's name, the model of --model
GROWTH = 192  # the most tokens that a request generates while it is timed

_NAME = re.compile(
    f"serve-(?P<model>{USERS}|(?P<shape>llama|mla)(-l(?P<layers>[1-9]\\d{{0,2}}))?)"
    f"-((?P<batch>{NUMBER})x|capacity-)(?P<length>{NUMBER})"
)
_CONTENDER = re.compile(r"((?P<backend>\w+):)?(?P<cache>\w+)")
_LAYERS = 32
_CONTEXT = 40960  # a page table's width costs time, so it must not follow the other rows of a run
_VOCABULARY = 32000
# Each shape's config, and the parameters of one of its layers.
_SHAPES: dict[str, tuple[dict[str, Any], float]] = {
    "llama": (
        {
            "architectures": ["LlamaForCausalLM"],
            "model_type": "llama",
            "hidden_size": 4096,
            "intermediate_size": 14336,
            "num_attention_heads": 32,
            "num_key_value_heads": 8,
        },
        219e6,
    ),
    "mla": (
        {
            "architectures": ["DeepseekV3ForCausalLM"],
            "model_type": "deepseek_v3",
            "hidden_size": 7168,
            "intermediate_size": 2304,
            "num_attention_heads": 16,
            "num_key_value_heads": 16,
            "q_lora_rank": 1536,
            "kv_lora_rank": 512,
            "qk_nope_head_dim": 128,
            "qk_rope_head_dim": 64,
            "v_head_dim": 128,
            "first_k_dense_replace": 1000,
            "moe_layer_freq": 1,
            "num_nextn_predict_layers": 0,
        },
        87e6,
    ),
}


@dataclass(frozen=True)
class Workload:
    model: str  # as in the name, with its layers
    shape: str | None  # None for the user's model
    layers: int
    batch: int | None  # None for as many requests as fit
    length: int

    @staticmethod
    def parse(name: str) -> "Workload | None":
        """Reads `serve-llama|mla[-lLAYERS]-SIZE` or `serve-model-SIZE`. SIZE is BxN or capacity-N."""
        if (match := _NAME.fullmatch(name)) is None:
            return None
        batch = int(match["batch"]) if match["batch"] else None
        layers = int(match["layers"] or _LAYERS)
        return Workload(match["model"], match["shape"], layers, batch, int(match["length"]))


@dataclass(frozen=True)
class Model:
    folder: Path
    config: dict[str, Any]
    weight_bytes: float
    random: bool

    @property
    def mla(self) -> bool:
        return bool(self.config.get("kv_lora_rank"))

    @staticmethod
    def of_shape(shape: str, layers: int, longest: int, folder: Path) -> "Model":
        """Writes the config to a new folder."""
        sizes, parameters = _SHAPES[shape]
        config = sizes | {"num_hidden_layers": layers, "vocab_size": _VOCABULARY, "dtype": "bfloat16"}
        config |= {"max_position_embeddings": max(_CONTEXT, longest + 2 * GROWTH), "hidden_act": "silu"}
        folder.mkdir()
        (folder / "config.json").write_text(json.dumps(config))
        return Model(folder, config, 2 * (layers * parameters + 2 * _VOCABULARY * sizes["hidden_size"]), True)

    @staticmethod
    def find(name: str) -> "Model":
        folder = Path(name).expanduser()
        if not folder.is_dir():
            if not re.fullmatch(r"\w[\w.-]*/[\w.-]+", name):
                raise ValueError(f"--model must be a folder or a hub id, and there is no folder {name!r}")
            folder = _download(name, ["*.json", "*.py", "*.safetensors"])
        try:
            config = json.loads((folder / "config.json").read_text())
            config = config.get("text_config") or config
        except (OSError, ValueError, AttributeError) as error:
            raise ValueError(f"--model must have a config.json; {name!r} gives {error}") from None
        files = list(folder.glob("*.safetensors")) or list(folder.glob("*.bin"))
        return Model(folder, config, sum(file.stat().st_size for file in files), False)


@dataclass(frozen=True)
class Contender:
    backend: str | None  # None leaves the choice to vLLM
    cache: str

    def __str__(self) -> str:
        return f"{self.backend}:{self.cache}" if self.backend else self.cache

    @staticmethod
    def parse(text: str) -> "Contender":
        if (match := _CONTENDER.fullmatch(text)) is None:
            raise ValueError(f"--contender must be [BACKEND:]CACHE, such as FLASH_ATTN:fp8; got {text!r}")
        return Contender(match["backend"] and match["backend"].upper(), match["cache"])


def contenders_for(model: Model, chosen: list[Contender]) -> list[Contender]:
    """The first is the one that a row's ratio is about. One list can serve both kinds of model."""
    # vLLM has no 4-bit cache of its own for dense MLA.
    own_4_bits = [] if model.mla else ["int4_per_token_head", "turboquant_4bit_nc", "FLASHINFER:nvfp4"]
    contenders = []
    for contender in chosen or map(Contender.parse, ["LATENS:nvfp4", "fp8", *own_4_bits]):
        if model.mla and contender.backend == "LATENS":
            cache = "nvfp4_ds_mla" if contender.cache == "nvfp4" else contender.cache
            contender = Contender("LATENS_MLA", cache)
        contenders.append(contender)
    return list(dict.fromkeys(contenders))
