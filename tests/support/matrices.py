"""What a quantized matrix's bytes mean, and `linear` in float64. It shares no code with the product."""

import torch

import latens
from support.decoders import PLAIN, e2m1, e4m3

QUANTIZED = ["nvfp4", "mxfp4", "fp8"]
BLOCKS = {"nvfp4": 16, "mxfp4": 32}


def values_of(matrix):
    if isinstance(matrix, torch.Tensor):
        return matrix.double()
    codes = matrix.codes.view(torch.uint8)
    if matrix.format == "fp8":
        return e4m3(codes) * matrix.scales.double()[:, None]
    scales = matrix.scales.view(torch.uint8)
    if matrix.format == "mxfp4":
        return e2m1(codes) * torch.exp2(scales.double() - 127).repeat_interleave(32, 1)
    return e2m1(codes) * e4m3(scales).repeat_interleave(16, 1) * matrix.global_scale.double()[:, None]


def expected_product(x, w, bias=None, activation=None):
    sums = values_of(x) @ values_of(w).T + (0 if bias is None else bias.double())
    if activation == "swiglu":
        gate, up = sums.chunk(2, -1)
        return gate * gate.sigmoid() * up
    return sums * sums.sigmoid() if activation == "silu" else sums


def uneven(rows, columns, device, seed=0):
    """Gaussian values whose rows and runs differ in size, so that a scale in the wrong place shows."""
    generator = torch.Generator(device).manual_seed(seed)
    values = torch.randn(rows, columns, generator=generator, device=device)
    runs = torch.rand(rows, -(-columns // 16), generator=generator, device=device)
    sizes = torch.rand(rows, 1, generator=generator, device=device)
    return values * 8 ** (runs.repeat_interleave(16, 1)[:, :columns] - 1) * (0.5 + sizes)


def in_format(values, format):
    return values.to(PLAIN[format]) if format in PLAIN else latens.quantize(values, format, method="nearest")


def among_nan(matrix, before, after):
    """A copy whose rows lie `before` and `after` elements from the ends of longer ones, in bytes of 0xFF."""
    if isinstance(matrix, latens.QuantizedTensor):
        scales = matrix.scales if matrix.format == "fp8" else among_nan(matrix.scales, before, after)
        codes = among_nan(matrix.codes, before, after)
        return latens.QuantizedTensor(codes, scales, matrix.global_scale, matrix.format)
    rows, columns = matrix.shape
    width = (before + columns + after) * matrix.itemsize
    buffer = torch.full((rows + 2, width), 0xFF, dtype=torch.uint8, device=matrix.device).view(matrix.dtype)
    return buffer[1:-1, before : before + columns].copy_(matrix)
