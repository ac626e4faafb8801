"""`linear`'s peers: cuBLAS, PyTorch's FP8 product, Machete from vLLM's wheel, and Humming."""

import importlib
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

import latens
from latens.bench import timing
from latens.bench.peers import Peer, usable

Matrix = Tensor | latens.QuantizedTensor
# The operands as a peer has rounded them, and one call for each copy of them.
_Product = tuple[Matrix, Matrix, list[Callable[[], Tensor]]]

_TOLERANCE = 1e-2  # a peer may round its weights, or partial sums, to BF16
_MACHETE_GROUP = 128


def peers_of(
    x: Tensor, w: Tensor, formats: tuple[str, str], check: Callable[[Matrix, Matrix, Tensor, float], float]
) -> Iterator[Peer]:
    """A peer may quantize an operand, in any format, if the row does."""

    def checked(form: Callable[[Tensor, Tensor], _Product]) -> list[Callable[[], Tensor]]:
        *operands, calls = form(x, w)
        check(operands[0], operands[1], calls[-1](), _TOLERANCE)
        return calls

    x_format, w_format = formats
    yield "cuBLAS" if x.is_cuda else "PyTorch", partial(checked, _plain)
    if x.is_cuda and x_format != "bf16":
        yield "PyTorch FP8", partial(checked, _scaled_mm)
    if w_format != "bf16" and usable("vllm", x.device):
        yield "Machete INT4", partial(checked, _machete)
    if w_format != "bf16" and usable("humming", x.device):
        yield "Humming NVFP4", partial(checked, _humming)


def _copies(*tensors: Tensor) -> list[list[Tensor]]:
    count = timing.copies_for(sum(tensor.nbytes for tensor in tensors))
    return [[tensor.clone() for tensor in tensors] for _ in range(count)]


def _plain(x: Tensor, w: Tensor) -> _Product:
    out = x.new_empty((len(x), len(w)))
    return x, w, [partial(torch.mm, a, b.T, out=out) for a, b in _copies(x, w)]


def _scaled_mm(x: Tensor, w: Tensor) -> _Product:
    tokens, features = latens.quantize(x, "fp8"), latens.quantize(w, "fp8")
    scales = tokens.scales[:, None], features.scales[None]
    call = partial(torch._scaled_mm, out_dtype=x.dtype)
    return (
        tokens,
        features,
        [partial(call, a, b.T, *scales) for a, b in _copies(tokens.codes, features.codes)],
    )


def _machete(x: Tensor, w: Tensor) -> _Product:
    """It has no FP4, so it gets integers from -7 to 7, with a scale for each group."""
    from vllm import _custom_ops as ops
    from vllm.scalar_type import scalar_types

    if w.shape[1] % _MACHETE_GROUP:
        raise ValueError(f"K must be a multiple of {_MACHETE_GROUP}")
    groups = torch.unflatten(w, 1, (-1, _MACHETE_GROUP))
    scales = groups.abs().amax(2, keepdim=True) / 7
    integers = (groups / scales).round()
    nibbles = (integers + 8).to(torch.uint8).flatten(1)
    words = (nibbles[:, ::2] | nibbles[:, 1::2] << 4).view(torch.int32)
    kind = scalar_types.uint4b8
    packed = ops.machete_prepack_B(words.T, x.dtype, kind, x.dtype)
    calls: list[Callable[[], Tensor]] = [
        partial(ops.machete_mm, a, b, kind, b_group_scales=b_scales, b_group_size=_MACHETE_GROUP)
        for a, b, b_scales in _copies(x, packed, scales[..., 0].T.contiguous())
    ]
    return x, (integers.float() * scales).flatten(1), calls


def _humming(x: Tensor, w: Tensor) -> _Product:
    layers, forward = (importlib.import_module(f"humming.{name}") for name in ("layer", "forward"))
    held = latens.quantize(w, "nvfp4")
    schema = {"quant_method": "modelopt", "quant_algo": "nvfp4"}
    layer = layers.HummingLayer(*w.shape, schema, torch_dtype=x.dtype).to(x.device)
    layer.load_from_tensors(
        {"weight": held.codes, "weight_scale": held.scales, "weight_scale_2": held.global_scale}
    )
    layer.transform()
    call = partial(
        forward.humming_forward,
        layer.humming_config,
        weight_scale_2=getattr(layer, "weight_scale_2", None),
        locks=layer.locks,
    )
    return x, held, [partial(call, *copy) for copy in _copies(x, layer.weight, layer.weight_scale)]
