"""GEMM problems for tests, and their check against float64."""

import torch

import latens
from support.matrices import BLOCKS, QUANTIZED, expected_product, in_format, uneven

# (x, w)
PAIRS = [(x, w) for x in ("bf16", "fp16") for w in (*QUANTIZED, x)]
PAIRS += [("fp8", "fp8"), ("nvfp4", "nvfp4"), ("fp8", "nvfp4"), ("nvfp4", "fp8"), ("mxfp4", "mxfp4")]
PAIRS += [("nvfp4", "bf16"), ("fp8", "fp16")]
ACTIVATIONS = [None, "silu", "swiglu"]


def operands(pair, tokens, features, columns, device):
    block = max(BLOCKS.get(format, 1) for format in pair)
    columns = -(-columns // block) * block
    x = in_format(uneven(tokens, columns, device, 1), pair[0])
    return x, in_format(uneven(features, columns, device, 2) * (8 / columns**0.5), pair[1])


def check(backend, x, w, bias=None, activation=None, dtype=torch.float32):
    """Every element must be right to its type's rounding, and nothing beside `out` may change."""
    expected = expected_product(x, w, bias, activation)
    tokens, columns = expected.shape
    buffer = torch.full((tokens + 2, columns + 16), torch.nan, dtype=dtype, device=backend.device)
    out = buffer[1:-1, 8:-8]
    assert latens.linear(x, w, bias, activation=activation, out=out, backend=backend.name) is out
    # FP8 tensor cores keep about 14 bits as they sum.
    short_sums = backend.name == "sm90" and all(getattr(m, "format", None) == "fp8" for m in (x, w))
    noise = (1e-3 if short_sums else 1e-4) * expected.abs().max().item()
    torch.testing.assert_close(out.double(), expected, rtol=torch.finfo(dtype).eps / 2, atol=noise)
    assert buffer.isnan().sum() == buffer.numel() - out.numel()
