"""The `generate` suite: µs for each token of one sequence, from a model of random weights."""

import importlib
import re
import statistics
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import functional

from latens._decoder.config import parse_config
from latens._decoder.defaults import TEMPERATURE
from latens._decoder.network import Matrix, Network, choose_formats
from latens.bench.peers import generate as vllm_peer
from latens.bench.suite import Row, WrongResultError

_KEYS = ("hidden_size", "intermediate_size", "num_attention_heads", "num_key_value_heads", "vocab_size")
_SHAPES = {
    "llama7b": (32, (4096, 11008, 32, 32, 32000)),
    "llama8b": (32, (4096, 14336, 32, 8, 128256)),
    "smollm135m": (30, (576, 1536, 9, 3, 49152)),
}
_NAME = re.compile(
    rf"(?P<shape>{'|'.join(_SHAPES)})-(?P<format>bf16|fp16|fp8|nvfp4|mxfp4)"
    r"(-l(?P<layers>[1-9]\d{0,2}))?(-p(?P<prompt>[1-9]\d{0,5}))?"
)
_CHECKED = 8  # tokens
_TIMED = {"cuda": 128, "cpu": 24}
_TOLERANCE = 3e-2


class Workload(NamedTuple):
    config: dict[str, Any]
    format: str
    prompt: int


def rows(device: torch.device) -> list[str]:
    small = ["smollm135m-bf16", "smollm135m-nvfp4"]
    return ["llama7b-bf16", "llama7b-nvfp4", "llama8b-nvfp4", *small] if device.type == "cuda" else small


def parse(name: str) -> Workload | None:
    """Reads `SHAPE-FORMAT[-lLAYERS][-pPROMPT]`."""
    if (match := _NAME.fullmatch(name)) is None:
        return None
    layers, sizes = _SHAPES[match["shape"]]
    config = {"model_type": "llama", "num_hidden_layers": int(match["layers"] or layers)}
    return Workload(
        config | dict(zip(_KEYS, sizes, strict=True)), match["format"], int(match["prompt"] or 128)
    )


class _Random:
    """Gaussian weights, under which activations keep their size from layer to layer."""

    def __init__(self, config: dict[str, Any], device: torch.device) -> None:
        self.config = parse_config(config)
        self._generator = torch.Generator(device).manual_seed(0)

    def has(self, module: str) -> bool:
        return True

    def tensor(self, name: str, *shape: int) -> Tensor:
        generator = self._generator
        values = torch.randn(shape, dtype=torch.bfloat16, device=generator.device, generator=generator)
        return values if len(shape) > 1 else 1 + values / 8

    def matrix(self, module: str, rows: int, columns: int) -> Tensor:
        return self.tensor(module, rows, columns).mul_(columns**-0.5)

    def cache_scale(self, layer: int, side: str) -> None:
        return None


def random_network(workload: Workload, device: torch.device) -> Network:
    formats = choose_formats(workload.format, None, "bf16", "bf16", device)
    return Network(_Random(workload.config, device), formats, device)


def _reference(network: Network, ids: list[int], last: int) -> Tensor:
    """The logits of the `last` tokens, from PyTorch in float32, with the values that the weights hold."""
    config = network.config

    def times(x: Tensor, w: Matrix) -> Tensor:
        return x @ (w.float() if isinstance(w, Tensor) else w.dequantize()).T

    def norm(x: Tensor, gain: Tensor) -> Tensor:
        return functional.rms_norm(x, [config.width], gain, config.epsilon)

    angles = torch.arange(len(ids), device=network.device)[:, None] * network.frequencies
    cos, sin = angles.cos(), angles.sin()
    x = network.embedding[ids].float()
    for layer in network.layers:
        qkv = times(norm(x, layer.attention_gain), layer.qkv.weight).view(len(ids), -1, config.head_dim)
        qk, v = qkv.transpose(0, 1).tensor_split([config.heads + config.kv_heads])
        a, b = qk.chunk(2, -1)
        q, k = torch.cat([a * cos - b * sin, b * cos + a * sin], -1).tensor_split([config.heads])
        k, v = (part.repeat_interleave(config.heads // config.kv_heads, 0) for part in (k, v))
        attended = functional.scaled_dot_product_attention(q[None], k[None], v[None], is_causal=True)[0]
        x = x + times(attended.transpose(0, 1).flatten(1), layer.output.weight)
        gate, up = times(norm(x, layer.mlp_gain), layer.gate_up.weight).chunk(2, -1)
        x = x + times(functional.silu(gate) * up, layer.down.weight)
    return times(norm(x[-last:], network.final_gain), network.head)


def _check(network: Network, prompt: list[int]) -> float:
    """Greedy tokens, by the path that is timed, must be the reference's best to within the logits' error."""
    decoder = network.decoder(len(prompt) + _CHECKED)
    logits = torch.full((1, network.config.vocabulary), torch.nan, device=network.device)
    decoder.feed(prompt[:-1], None)
    decoder.feed(prompt[-1:], logits)
    if not logits.isfinite().all():
        raise WrongResultError("the logits hold NaN or infinity")
    decoder.start(_CHECKED, 0, 0, 1, 0)
    tokens = [decoder.next() for _ in range(_CHECKED)]
    expected = _reference(network, prompt + tokens[:-1], _CHECKED)
    error = float((logits[0] - expected[0]).norm() / expected[0].norm())
    if not error < _TOLERANCE:
        raise WrongResultError(f"the logits' relative error is {error:.2g}")
    shortfall = float((expected.amax(-1) - expected[range(_CHECKED), tokens]).max() / expected.std())
    if not shortfall < 5 * _TOLERANCE:
        raise WrongResultError(f"a greedy token is {shortfall:.2g} standard deviations below the best")
    return error


def _median_us(step: Callable[[], object], count: int) -> float:
    """By the host's clock, as a user would see tokens come."""
    samples = []
    for _ in range(count):
        start = time.perf_counter()
        step()
        samples.append(time.perf_counter() - start)
    return statistics.median(samples) * 1e6


def _transformers_us(workload: Workload, prompt: list[int], dtype: torch.dtype) -> float:
    transformers = importlib.import_module("transformers")
    config = transformers.AutoConfig.for_model(**workload.config)
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    cache, ids = transformers.DynamicCache(), [torch.tensor([prompt])]

    @torch.inference_mode()
    def step() -> None:
        ids.append(model(ids[-1], past_key_values=cache, logits_to_keep=1).logits.argmax(-1))

    step()
    return _median_us(step, _TIMED["cpu"])


def measure(name: str, device: torch.device, *, peers: bool) -> Row:
    if (workload := parse(name)) is None:
        raise ValueError(f"expected the name of a row of this suite; got {name!r}")
    network = random_network(workload, device)
    generator = torch.Generator().manual_seed(0)
    prompt = torch.randint(network.config.vocabulary, (workload.prompt,), generator=generator).tolist()
    error = _check(network, prompt)

    count = _TIMED[device.type]
    decoder = network.decoder(len(prompt) + count)
    decoder.feed(prompt, None)
    decoder.start(count, TEMPERATURE, 0, 1, 0)
    us = _median_us(decoder.next, count)
    moved = network.read_bytes + (len(prompt) + count // 2) * network.cache_bytes_per_token
    flops = 2 * sum(matrix.shape.numel() for matrix in network.matrices())
    row = Row(us, moved / us / 1e3, flops / us / 1e6, error, decoder.kernels)
    row.scratch_bytes = decoder.workspace.nbytes
    if peers and device.type == "cpu":
        # Where a CPU has no BF16 instructions, float32 can be the faster.
        for peer, dtype in (("transformers", torch.bfloat16), ("transformers fp32", torch.float32)):
            row.peers[peer] = _transformers_us(workload, prompt, dtype)
    elif peers and workload.format == "nvfp4":
        row.peers, row.refusals = vllm_peer.measure(workload.config, workload.prompt, device)
    return row
