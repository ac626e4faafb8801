"""The `gemm` suite: `linear` on quantized weights."""

import re
from dataclasses import dataclass
from functools import partial

import torch
from torch import Tensor

import latens
from latens.bench import timing
from latens.bench.peers import time_peers
from latens.bench.peers.gemm import Matrix, peers_of
from latens.bench.suite import Row, WrongResultError

_NAME = re.compile(
    r"(?P<w>nvfp4|mxfp4|fp8|bf16)(-(?P<x>nvfp4|mxfp4|fp8|bf16))?"
    r"-(?P<m>[1-9]\d*)x(?P<n>[1-9]\d*)x(?P<k>[1-9]\d*)"
)
_TOLERANCE = 4e-3  # BF16's own rounding gives about 1.7e-3
_CHECKED_TOKENS = 128

_CPU_ROWS = ["nvfp4-1x4096x4096", "nvfp4-128x4096x4096"]
_GPU_ROWS = [
    "nvfp4-1x4096x4096",
    "nvfp4-1x22016x4096",
    "nvfp4-16x22016x4096",
    "nvfp4-16x4096x11008",
    "nvfp4-64x22016x4096",
    "nvfp4-256x22016x4096",
    "nvfp4-4096x22016x4096",
    "fp8-16x22016x4096",
    "fp8-4096x22016x4096",
]


@dataclass(frozen=True)
class _Product:
    w_format: str
    x_format: str
    tokens: int
    features: int
    depth: int


def rows(device: torch.device) -> list[str]:
    return _GPU_ROWS if device.type == "cuda" else _CPU_ROWS


def parse(name: str) -> _Product | None:
    """Reads `W_FORMAT[-X_FORMAT]-MxNxK`. Unless it says otherwise, x is FP8 if w is, and else BF16."""
    match = _NAME.fullmatch(name)
    if match is None:
        return None
    x_format = match["x"] or ("fp8" if match["w"] == "fp8" else "bf16")
    return _Product(match["w"], x_format, int(match["m"]), int(match["n"]), int(match["k"]))


def _encode(values: Tensor, format: str) -> Matrix:
    return values if format == "bf16" else latens.quantize(values, format)


def _bytes(matrix: Matrix) -> int:
    return matrix.nbytes if isinstance(matrix, Tensor) else matrix.codes.nbytes + matrix.scales.nbytes


def _copy(matrix: Matrix) -> Matrix:
    if isinstance(matrix, Tensor):
        return matrix.clone()
    return latens.QuantizedTensor(
        matrix.codes.clone(), matrix.scales.clone(), matrix.global_scale, matrix.format
    )


def _check(x: Matrix, w: Matrix, out: Tensor, tolerance: float) -> float:
    """The relative error of tokens spread over the batch, against float64."""
    tokens, features = (matrix if isinstance(matrix, Tensor) else matrix.dequantize() for matrix in (x, w))
    picked = torch.linspace(0, len(out) - 1, min(len(out), _CHECKED_TOKENS), device=out.device).long()
    expected = tokens[picked].double() @ features.double().T
    error = float((out[picked] - expected).norm() / expected.norm())
    if not (error <= tolerance and out.isfinite().all()):
        raise WrongResultError(
            f"expected finite values within {tolerance} of float64's, got an error of {error:.3g}"
        )
    return error


def measure(name: str, device: torch.device, *, peers: bool, backend: str = "auto") -> Row:
    product = parse(name)
    if product is None:
        raise ValueError(f"expected the name of a row of this suite; got {name!r}")
    generator = torch.Generator(device).manual_seed(0)
    gaussian = partial(torch.randn, generator=generator, device=device, dtype=torch.bfloat16)
    plain_x, plain_w = gaussian(product.tokens, product.depth), gaussian(product.features, product.depth)
    x, w = _encode(plain_x, product.x_format), _encode(plain_w, product.w_format)
    out = plain_x.new_full((product.tokens, product.features), torch.nan)
    inputs = [(_copy(x), _copy(w)) for _ in range(timing.copies_for(_bytes(x) + _bytes(w)))]
    calls = [partial(latens.linear, *pair, out=out, backend=backend) for pair in inputs]
    error = _check(x, w, calls[-1](), _TOLERANCE)
    us = timing.microseconds(calls, device)
    moved = _bytes(x) + _bytes(w) + out.nbytes
    row = Row(us, moved / us / 1e3, 2 * out.numel() * product.depth / us / 1e6, error, [])
    row.fp8_products = product.x_format == product.w_format == "fp8"
    if peers:
        formats = product.x_format, product.w_format
        row.peers, row.refusals = time_peers(peers_of(plain_x, plain_w, formats, _check), device)
    return row
