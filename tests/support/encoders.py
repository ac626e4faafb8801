"""The bytes that `quantize` must write, from the formats' descriptions."""

import ml_dtypes
import numpy as np
import torch

from support.decoders import e4m3
from support.matrices import BLOCKS

METHODS = ["nearest", "search"]


def encoded(values, dtype, limit):
    return torch.from_numpy(values.clamp(-limit, limit).numpy().astype(dtype).view(np.uint8))


def nibbles(values):
    codes = encoded(values.flatten(1), ml_dtypes.float4_e2m1fn, 6)
    return codes[:, ::2] | codes[:, 1::2] << 4


def nearest_bytes(x, format):
    """(codes, scales, global scale), in float32 arithmetic."""
    if format == "fp8":
        scales = x.abs().amax(1) / 448
        return encoded(x / scales[:, None], ml_dtypes.float8_e4m3fn, 448), scales.view(torch.uint8), None
    blocks = x.unflatten(1, (-1, BLOCKS[format]))
    largest = blocks.abs().amax(2)
    if format == "mxfp4":
        exponents = largest.double().log2().floor() - 2
        return nibbles(blocks / exponents.exp2().float()[..., None]), (exponents + 127).byte(), None
    g = x.abs().max() / 2688
    scales = encoded(largest / (6 * g), ml_dtypes.float8_e4m3fn, 448).clamp(min=1)
    return nibbles(blocks / (e4m3(scales).float() * g)[..., None]), scales, g.item()


def bytes_of(w):
    g = None if w.global_scale is None else w.global_scale.item()
    return w.codes.view(torch.uint8).cpu(), w.scales.view(torch.uint8).cpu(), g


def assert_same_bytes(got, expected):
    assert torch.equal(got[0], expected[0])
    assert torch.equal(got[1], expected[1])
    assert got[2] == expected[2]
