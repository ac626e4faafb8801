"""Quantized matrices, and products with them."""

import torch
from torch import Tensor

from latens import _ops
from latens._checks import require_tensor

# How many values share a scale byte.
_BLOCKS = {"nvfp4": 16, "mxfp4": 32, "fp8": 1}


def _per_row(values: Tensor) -> Tensor:
    """Checkpoints keep such scales with no axis, or as a column."""
    return values.reshape(-1) if values.ndim == 0 or values.shape[1:] == (1,) else values


def _global_scale(operation: str, value: object, device: torch.device) -> Tensor | None:
    if value is None:
        return None
    if isinstance(value, Tensor):
        return _per_row(value)
    if isinstance(value, bool) or not isinstance(value, (int, float)):
        kind = type(value).__name__
        raise TypeError(f"{operation}: global_scale must be a float or a torch.Tensor, got {kind}")
    if not torch.finfo(torch.float32).tiny <= value <= torch.finfo(torch.float32).max:
        raise ValueError(f"{operation}: global_scale must be positive and finite in float32, got {value}")
    return torch.full((1,), value, dtype=torch.float32, device=device)


class QuantizedTensor:
    """An [N, K] matrix in "nvfp4", "mxfp4" or "fp8", over existing bytes, which are not copied.

    `codes` and `scales` are row-major, as in a checkpoint. NVFP4's `global_scale` is one value or one for
    each row, and the other formats' is None. docs/weights.md gives the shapes.
    """

    def __init__(
        self, codes: Tensor, scales: Tensor, global_scale: Tensor | float | None, format: str
    ) -> None:
        require_tensor("QuantizedTensor", "codes", codes)
        require_tensor("QuantizedTensor", "scales", scales)
        if format == "mxfp4" and str(scales.dtype) == "torch.float8_e8m0fnu":
            scales = scales.view(torch.uint8)
        self.codes = codes
        self.scales = _per_row(scales) if format == "fp8" else scales
        self.global_scale = _global_scale("QuantizedTensor", global_scale, codes.device)
        self.format = format
        _ops.check_quantized(self)

    @property
    def shape(self) -> torch.Size:
        length = self.codes.shape[1]
        return self.codes.shape[:1] + (length if self.format == "fp8" else 2 * length,)  # noqa: RUF005

    def dequantize(self) -> Tensor:
        """Returns the values that it holds, as float32."""
        out = self.codes.new_empty(self.shape, dtype=torch.float32)
        _ops.dequantize(self, out)
        return out

    def __repr__(self) -> str:
        return f"QuantizedTensor({self.format}, shape={list(self.shape)}, device={self.codes.device})"


def quantize(
    x: Tensor, format: str, *, global_scale: Tensor | float | None = None, method: str = "search"
) -> QuantizedTensor:
    """Quantizes `x`, [N, K], to "nvfp4", "mxfp4" or "fp8". It refuses a NaN or an infinity.

    NVFP4's `global_scale` is by default the largest magnitude / 2688. "search" tries the block scales around
    the "nearest" one, and keeps the best.
    """
    require_tensor("quantize", "x", x)
    if not isinstance(format, str) or format not in _BLOCKS:
        raise ValueError(f"quantize: format must be one of {', '.join(_BLOCKS)}, got {format!r}")
    block = _BLOCKS[format]
    if x.ndim != 2 or x.shape[1] % block != 0:
        multiple = f" with K a multiple of {block} in {format}" if block > 1 else ""
        raise ValueError(f"quantize: x must have shape [N, K]{multiple}, got {list(x.shape)}")
    rows, columns = x.shape
    if format == "fp8":
        codes = x.new_empty((rows, columns), dtype=torch.float8_e4m3fn)
        scales = x.new_empty(rows, dtype=torch.float32)
    else:
        codes = x.new_empty((rows, columns // 2), dtype=torch.uint8)
        scale_type = torch.float8_e4m3fn if format == "nvfp4" else torch.uint8
        scales = x.new_empty((rows, columns // block), dtype=scale_type)
    given = _global_scale("quantize", global_scale, x.device)
    chosen = x.new_empty(1, dtype=torch.float32) if format == "nvfp4" else None
    # A copy, as the codes would be wrong for any later value of the caller's tensor.
    out = QuantizedTensor(codes, scales, chosen if given is None else given.detach().clone(), format)
    _ops.quantize(x, out, method, given is not None)
    return out


def linear(
    x: Tensor | QuantizedTensor,
    w: Tensor | QuantizedTensor,
    bias: Tensor | None = None,
    *,
    activation: str | None = None,
    out: Tensor | None = None,
    backend: str = "auto",
) -> Tensor:
    """Returns activation(x @ w.T + bias), for `x` [..., K] and `w` [N, K]. Either may be quantized.

    `activation` is "silu", or "swiglu" with the gate's rows first, which gives N / 2 columns. The result has
    `x`'s dtype, or BF16 if `x` is quantized; an `out` may be BF16, FP16 or float32.
    """
    for name, matrix in (("x", x), ("w", w)):
        if not isinstance(matrix, (Tensor, QuantizedTensor)):
            kind = type(matrix).__name__
            raise TypeError(f"linear: {name} must be a torch.Tensor or a QuantizedTensor, got {kind}")
        if len(matrix.shape) == 0:
            raise ValueError(f"linear: {name} must have at least one axis, got shape []")
    shape = (*x.shape[:-1], w.shape[0] // 2 if activation == "swiglu" else w.shape[0])
    if out is None:
        out = x.new_empty(shape) if isinstance(x, Tensor) else x.codes.new_empty(shape, dtype=torch.bfloat16)
    rows = out
    if isinstance(x, Tensor) and x.ndim != 2:
        require_tensor("linear", "out", out)
        if out.shape != shape or not out.is_contiguous():
            raise ValueError(
                f"linear: out must be contiguous, of shape {list(shape)}, got {list(out.shape)} "
                f"with strides {list(out.stride())}"
            )
        tokens = x.shape[:-1].numel()
        x, rows = x.reshape(tokens, x.shape[-1]), out.view(tokens, shape[-1])
    _ops.linear(x, w, bias, activation, rows, backend)
    return out
