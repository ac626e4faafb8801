"""Generation's peer: vLLM, on a model of the same shape with NVFP4 weights."""

import json
import statistics
import tempfile
from contextlib import ExitStack
from pathlib import Path
from typing import Any

import torch

from latens._terminal import ending_cleanly
from latens.bench import serve
from latens.bench.peers import Results, usable
from latens.bench.serve.process import Child, EngineError

_TURNS = 8
_WEIGHTS = {"num_bits": 4, "type": "float", "strategy": "tensor_group", "group_size": 16}
_QUANTIZATION = {
    "quant_method": "compressed-tensors",
    "format": "nvfp4-pack-quantized",
    "ignore": ["lm_head"],  # as in our own decoder
    "config_groups": {"group_0": {"targets": ["Linear"], "weights": _WEIGHTS}},
}


def measure(config: dict[str, Any], prompt: int, device: torch.device) -> Results:
    times: dict[str, float] = {}
    refusals: dict[str, str] = {}
    if not usable("vllm", device):
        return times, refusals
    config = config | {"architectures": ["LlamaForCausalLM"], "dtype": "bfloat16"}
    config |= {"max_position_embeddings": prompt + 1024, "quantization_config": _QUANTIZATION}
    with ending_cleanly(), ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory(prefix="latens-")))
        (folder / "config.json").write_text(json.dumps(config))
        options = serve.engine_options(folder, random=True) | {"max_num_seqs": 1}
        options["kv_cache_memory_bytes"] = config["max_position_embeddings"] << 20
        children = {}
        for backend in ["marlin", "humming"] if usable("humming", device) else ["marlin"]:
            name = f"vLLM NVFP4, {backend.title()}"
            children[name] = child = Child(serve.ENGINE, serve.environment(device, folder), folder / backend)
            stack.callback(child.close)
            child.send("start", options | {"linear_backend": backend})
        for name, child in children.items():  # none is timed until all have started
            try:
                child.receive(), child.receive()
            except EngineError as error:
                refusals[name] = str(error)
        for name in [name for name in children if name not in refusals]:
            try:
                children[name].call("admit", 1, prompt)
                times[name] = statistics.median(children[name].call("decode") for _ in range(_TURNS))
            except EngineError as error:
                refusals[name] = str(error)
    return times, refusals
