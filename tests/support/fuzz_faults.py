"""Ways to spoil one argument of a valid call, for fuzz.py."""

import copy
import math

import torch

import latens

HOLDERS = latens.KVCache, latens.MLACache, latens.EntryCache, latens.QuantizedTensor
REQUIRED = {"q", "cache", "page_table", "kv_lens", "scale", "k", "v", "kv_starts", "q_nope", "q_rope", "w_uk"}
REQUIRED |= {"w_uv", "outs", "lses", "scores", "index_q", "index_cache", "weights", "a", "slots", "x", "w"}
# The axes whose size another argument fixes.
TIED = dict.fromkeys(["q", "index_q", "k"], (-1,)) | dict.fromkeys(
    ["out", "lse", "a", "b", "weights"], (0, -1)
)
TIED |= dict.fromkeys(["page_table", "kv_lens", "query_starts", "kv_starts", "sinks", "tree_mask"], (0,))
TIED |= dict.fromkeys(["tokens", "lengths", "slots", "bias"], (0,))
TIED |= dict.fromkeys(["blocks", "v", "q_nope", "q_rope", "w_uk", "w_uv", "outs", "lses", "codes"], (0, 1))
BELOW_ONE = [0, -1, -(2**31), 2**31, 2**70, 1.5, True]
NOT_FINITE = [math.nan, math.inf, -math.inf, 1e39, 10**400, True]
OUT_OF_RANGE = {
    **dict.fromkeys(["window", "max_query_len", "block_size", "groups"], BELOW_ONE),
    **dict.fromkeys(["softcap", "q_scale", "k_scale", "v_scale", "global_scale"], (*NOT_FINITE, 0.0, -1.0)),
    **dict.fromkeys(["keep_first", "keep_last"], (-1, 8193, 2**31, 0.5)),
    **dict.fromkeys(["causal", "invariant", "fp8_products", "interleaved_v_scales"], (0, 1, None)),
    "scale": NOT_FINITE,
    "k": [*BELOW_ONE, 8193],
    "splits": [*BELOW_ONE, 1025, [1] * 200, [[1]]],
    "shard": [(0, 0, 1), (2, 2, 1), (-1, 2, 1), (0, 2, 0), (0, 2), (0, 2, 2**30), (0.0, 1, 1), 1],
    "out_dtype": [torch.float64, torch.int32, torch.float8_e4m3fn, float],
    "backend": ["", "AUTO", "cuda", None],
}


def _resized(tensor, axis, size):
    shape = list(tensor.shape)
    shape[axis] = size
    return tensor.new_zeros(shape)


def _with_entry(tensor, place, value):
    changed = tensor.clone()
    changed[place] = value
    return changed


def _bad_tensors(draw, name, tensor, arguments):
    yield from (tensor.new_zeros(tensor.shape, dtype=dtype) for dtype in (torch.float64, torch.int16))
    yield torch.empty_like(tensor, device="meta")
    yield torch.zeros(tensor.shape).to_sparse()
    if name not in {"scores", "x", "scales"} and not name.endswith("scale"):  # these take several ranks
        yield from (tensor[None, None], tensor.new_zeros(()))
    for axis in TIED.get(name, ()):
        yield _resized(tensor, axis, tensor.shape[axis] + draw.one(1, 16))
    if tensor.numel() == 0:
        return
    if name in {"out", "lse"} and len(tensor) > 1:
        yield tensor[:1].expand(tensor.shape)
    place = tuple(map(draw.randrange, tensor.shape))
    if name in {"kv_lens", "query_starts", "kv_starts", "lengths"}:
        yield from (_with_entry(tensor, place, value) for value in (-1, -(2**31), 2**31 - 1))
    if name == "slots":
        yield _with_entry(tensor, place, arguments["cache"].num_pages * arguments["cache"].page_size)
    if name in {"blocks", "tokens"}:
        yield from (_with_entry(tensor, place, value) for value in (-2, 2**31 - 1))
    if name == "x" and "format" in arguments:
        yield from (_with_entry(tensor, place, value) for value in (math.nan, -math.inf))


def invalid(draw, name, value, arguments):
    """A value that the interface refuses. `name` loses any `plan.`."""
    first, name = name.startswith("plan."), name.removeprefix("plan.")
    if isinstance(value, HOLDERS) and draw.chance(0.8):
        return _with_field(draw, value, lambda field, old: invalid(draw, field, old, {}))
    if isinstance(value, list) and name in {"outs", "lses"} and draw.chance(0.8):
        part = draw.randrange(len(value))
        return [*value[:part], invalid(draw, "v", value[part], {}), *value[part + 1 :]]
    choices = ["wrong", object(), 1j, {"a": 1}] + [None] * (name in REQUIRED and bool(arguments))
    if torch.is_tensor(value):
        choices += _bad_tensors(draw, name, value, arguments)
        if first and name in {"blocks", "tokens"}:  # only their shape is read
            choices = choices[:8]
    elif name in OUT_OF_RANGE:
        choices += OUT_OF_RANGE[name]
    return draw.choice(choices)


def wild(draw, value):
    """A value that may happen to be valid."""
    if isinstance(value, HOLDERS):
        return _with_field(draw, value, lambda _, old: wild(draw, old))
    if not torch.is_tensor(value):
        numbers = [0, 1, -1, 3, 2**16, 2**30, 2**31 - 1, 0.0, 1e-45, 3e38]
        return draw.one(*numbers, None, False, [], (), "fp8", "nvfp4", "fp32", "swiglu", torch.ones(1))
    axis = draw.randrange(value.ndim)
    noise = torch.randint(256, (*value.shape, value.itemsize), dtype=torch.uint8).view(value.dtype)[..., 0]
    choices = [
        noise,
        _resized(value, axis, draw.one(0, 1, draw.size(2 * value.shape[axis] + 1))),
        value.transpose(axis, -1),
        value.transpose(axis, -1).contiguous().transpose(axis, -1),
        value.narrow(axis, 0, min(value.shape[axis], 1)).expand(value.shape),
        value.flatten(),
        value.new_zeros(value.shape, dtype=draw.one(torch.bool, torch.uint8, torch.int64, torch.float16)),
    ]
    if value.dtype == torch.int32:
        choices += [noise % draw.size(1000) - 1, value.flip(axis), value + draw.one(-1, 1)]
    return draw.choice(choices)


def _with_field(draw, holder, change):
    changed = copy.copy(holder)
    field = draw.choice(sorted(vars(holder)))
    setattr(changed, field, change(field, getattr(holder, field)))
    return changed
