"""Blackwell's conversion of two floats to a byte of E2M1, for Triton kernels on older GPUs."""

import triton
import triton.language as tl


@triton.jit
def _code(x):
    """Counts the midpoints below the magnitude. A tie goes to the even code."""
    size, sign = tl.abs(x), (x.to(tl.int32, bitcast=True) < 0).to(tl.int32)
    code = 8 * sign + (size > 0.25) + (size >= 0.75) + (size > 1.25) + (size >= 1.75)
    return code + (size > 2.5) + (size >= 3.5) + (size > 5)


@triton.jit
def pack(low, high):
    return (_code(low) + 16 * _code(high)).to(tl.uint8)
