"""Random valid calls for fuzz.py. Operands and references are made on the CPU, whatever runs the call."""

import contextlib
import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import pytest
import torch

import latens
from support import entries, sparse_cases
from support.cases import (
    BF16,
    FP16,
    INT_MAX,
    Backend,
    Case,
    assert_same_bits,
    fill,
    gqa,
    int32,
    interleave_v_scales,
    join_records,
    memory_of,
)
from support.decoders import PLAIN, held
from support.encoders import METHODS, assert_same_bytes, bytes_of, nearest_bytes
from support.fuzz_draw import SCALED
from support.gemm_cases import ACTIVATIONS, PAIRS, operands
from support.indexers import FORMATS, IndexCase, assert_scores, expected_topk, index
from support.matrices import BLOCKS, QUANTIZED, expected_product, uneven, values_of
from support.merge_cases import assert_merged, partials
from support.mla_cases import Model
from support.reference import Expected
from support.transforms import TransformedCase
from support.varlen_cases import Packed

CPU = Backend("cpu", "cpu")
FLOATS = [BF16, FP16, torch.float32]


@dataclass
class Call:
    function: Callable
    arguments: dict
    check: Callable  # takes the result, on the CPU


@contextlib.contextmanager
def instruction_set(name):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("LATENS_CPU_ISA", name)
        yield


def _listed(kv_lens, query_lens):
    return kv_lens, [query_lens] * len(kv_lens) if isinstance(query_lens, int) else query_lens


def _shard(draw):
    world = draw.size(4)
    return (draw.randrange(world), world, draw.size(70)) if draw.chance(0.15) else None


def _masks(draw, case):
    """The options that change the result."""
    options = {"causal": draw.chance(0.8)}
    if options["causal"] and draw.chance(0.25):
        options["window"] = draw.size(600)
    if draw.chance(0.2):
        options["softcap"] = 2 ** draw.uniform(-1, 6)
    if draw.chance(0.2):
        options["sinks"] = draw.strided(3 * case.gaussian(case.shape.heads))
    if options["causal"] and 0 < max(case.query_lens, default=0) <= 256 and draw.chance(0.15):
        options["tree_mask"] = draw.strided(case.options("tree_mask")["tree_mask"])
    return options


def _schedule(draw, case):
    """The options that do not."""
    splits = draw.one(None, None, None, draw.size(40), [draw.size(9) for _ in case.kv_lens])
    return {"splits": splits, "invariant": draw.chance(0.15), "backend": draw.backend.name}


def _output(draw, expected, dtype):
    dtype = draw.one(dtype, dtype, torch.float32)
    return {"out": draw.output(expected.out.shape, dtype)} if draw.chance(0.4) else {"out_dtype": dtype}


def _judge(expected, roundoff):
    """Over a few rows the yardstick's error is a matter of luck, so there it is at least one rounding."""
    rows = torch.tensor(expected.query_lens, dtype=torch.long)
    few = (rows * expected.out.shape[1] < 32).repeat_interleave(rows).nonzero()[:, 0]
    out = expected.out[few]
    expected.yardstick[few] = out + (expected.yardstick[few] - out).abs().maximum(roundoff * out.abs())
    return lambda result: expected.check(*result)


def attention(draw, sparse=False):
    shape = draw.mla_shape() if draw.chance(0.4) else draw.gqa_shape()
    lengths = draw.lengths(shape)
    kind, is_scaled = Case, shape.format in SCALED
    if is_scaled and shape.key_dim % 16 == shape.value_dim % 16 == 0 and draw.chance(0.3):
        residuals = draw.chance(0.6) and not sparse
        kind = partial(TransformedCase, mean=draw.chance(0.8), residuals=residuals, bias=0.5)
    case = kind(CPU, shape, *lengths, scales=draw.scales(shape), seed=draw.number, shard=_shard(draw))
    loudness, gain = draw.one(1, 1, 3), draw.one(1, 1, 1, -1, 0.1)
    case.q *= loudness
    case.scale *= gain
    options = _masks(draw, case)
    if sparse and len(case.q) and not {"window", "tree_mask"} <= set(options):
        block_size = draw.one(None, None, 16, 32, 64, 128, draw.size(200))
        selection = sparse_cases.draw(case, draw.size(16 if block_size else 300, 0), block_size)
        options |= {name: draw.strided(x) if torch.is_tensor(x) else x for name, x in selection.items()}
    shares = draw.chance(0.25)
    for request in range(1, len(case.kv_lens) * shares):
        case.share(request, draw.one(0, draw.randrange(request)), draw.one(draw.size(300), INT_MAX))
    if case.starts is not None and not {"tree_mask", "blocks", "tokens", "sinks"} & set(options):
        case.q = torch.cat([case.q, case.q.new_full((draw.one(0, 0, 1, 70), *case.q.shape[1:]), math.nan)])

    q, dtype, eight_bits = case.q, shape.dtype, ""
    extras = {"scale": case.scale, "shard": case.shard}
    if is_scaled and draw.chance(0.4):
        extras["fp8_products"], eight_bits = True, "qkvp"
    if is_scaled and draw.chance(0.3):
        extras["q_scale"] = draw.scale(shape.kv_heads)
        factors = torch.as_tensor(extras["q_scale"]).expand(shape.kv_heads)
        factors = factors.repeat_interleave(shape.heads // shape.kv_heads)[:, None]
        case.q = (q.float() / factors).to(torch.float8_e4m3fn)
        q, dtype = case.q.float() * factors, BF16
        eight_bits = "p" if shape.format == "fp8" and kind is Case else "qkvp"
    eight_bits *= draw.backend.may_be_tuned
    lens, rounding = (case.kv_lens, case.query_lens), {"rounding": dtype, "eight_bits": eight_bits}
    expected = Expected(q, *case.held(), *lens, case.scale, shard=case.shard, **options, **rounding)
    if "k" in eight_bits:  # over a few rows, the yardstick's is a matter of luck
        expected.lse_slack = max(expected.lse_slack, 0.15 * loudness * abs(gain))
    elif kind is not Case:  # transformed queries are rounded to FP16
        expected.lse_slack = 1e-3 * loudness * abs(gain)
    check = _judge(expected, 2**-4 if eight_bits else torch.finfo(dtype).eps / 2)

    if "window" in options and not shares:
        case.evict(options["window"])
    if shape.format == "nvfp4" and not shape.mla and shape.page % 4 == 0 and draw.chance(0.3):
        interleave_v_scales(case.cache)
    elif shape.format == "nvfp4" and not shape.mla and draw.chance(0.5):
        join_records(case.cache, by_head=draw.chance(0.5))
    else:
        draw.restride(case.cache, memory_of(case.cache))
    batch = dict(zip(["page_table", "kv_lens", "query_starts"], map(draw.strided, case.batch), strict=True))
    arguments = {"q": draw.strided(case.q), "cache": case.cache} | batch | options | extras
    return Call(latens.attention, arguments | _schedule(draw, case) | _output(draw, expected, dtype), check)


def sparse(draw):
    return attention(draw, sparse=True)


def two_caches(draw):
    """DeepSeek-V4's, each with its own record and selection."""
    tokens, heads, parts, extra = draw.size(4), draw.size(draw.budget(70)), [], []
    for seed in range(draw.one(1, 2, 2)):
        pages, page = draw.size(6), draw.size(64)
        cache, values = entries.filled(draw.choice(entries.LAYOUTS), pages, page, "cpu", draw.number + seed)
        slots = entries.selection(
            tokens + 1, draw.size(pages * page), pages * page, "cpu", draw.number + seed
        )
        batch = int32([list(range(pages))], "cpu"), int32([pages * page], "cpu")
        parts.append((values, slots))
        extra.append(latens.Extra(cache, *batch, causal=False, tokens=draw.strided(slots)))
    q, sinks = torch.randn(tokens + 1, heads, 512).bfloat16(), draw.one(None, 3 * torch.randn(heads))
    expected = entries.expected(q, parts, sinks)
    arguments = {"q": draw.strided(q), "scale": entries.SCALE, "sinks": sinks, "backend": draw.backend.name}
    if draw.chance(0.5):
        arguments |= {"caches": [each.cache for each in extra], "slots": [each.tokens for each in extra]}
        return Call(
            latens.entry_attention, arguments | {"out": draw.output(q.shape, BF16)}, _judge(expected, 2**-8)
        )
    arguments |= extra[0]._asdict() | {"extra": extra[1:], "splits": draw.one(None, draw.size(9))}
    return Call(latens.attention, arguments | _output(draw, expected, BF16), _judge(expected, 2**-8))


def _planned(page_table, kv_lens, query_starts, **arguments):
    """Names that begin with `plan.` are `latens.plan`'s."""
    first = {name[5:]: arguments.pop(name) for name in list(arguments) if name.startswith("plan.")}
    plan = latens.plan(**first)
    plan.update(page_table, kv_lens, query_starts)
    return plan(**arguments)


def plan(draw):
    """It is made for an idle step of the same or larger shapes."""
    call = attention(draw, sparse=draw.chance(0.25))
    given = call.arguments
    names = ["causal", "window", "shard", "splits", "invariant", "fp8_products", "backend"]
    first = {name: given.pop(name) for name in names if name in given}
    (requests, columns), tokens, starts = given["page_table"].shape, len(given["q"]), given["query_starts"]
    each = tokens // max(requests, 1) if starts is None else max(starts.diff().tolist(), default=0)
    spare = 0 if isinstance(first["splits"], list) else draw.one(0, draw.size(40))
    tokens += spare * each
    first |= {
        "q": given["q"].new_zeros((tokens, *given["q"].shape[1:])),
        "cache": given["cache"],
        "page_table": torch.full((requests + spare, columns + draw.one(0, draw.size(300))), INT_MAX).int(),
        "kv_lens": int32([0] * (requests + spare), "cpu"),
        "query_starts": None if starts is None else int32([0] * (requests + spare + 1), "cpu"),
        "max_query_len": draw.one(None, max(each, 1), each + draw.size(200)),
    }
    for name in {"blocks", "tokens"} & set(given) if draw.chance(0.5) else ():
        first |= {name: given[name].new_zeros((tokens, *given[name].shape[1:]))}
        first |= {"block_size": given.get("block_size", 128)}
    if draw.chance(0.4):
        given["lse"] = draw.output(given["q"].shape[:2], torch.float32)
    return Call(_planned, given | {f"plan.{name}": value for name, value in first.items()}, call.check)


def _without_pages(draw, case, function):
    options = _masks(draw, case)
    expected = case.expected(**options)
    arguments = {name: draw.strided(x) if torch.is_tensor(x) else x for name, x in case.arguments().items()}
    arguments |= options | _output(draw, expected, case.shape.dtype)
    arguments |= _schedule(draw, case) if draw.chance(0.5) else {"backend": draw.backend.name}
    return Call(function, arguments, _judge(expected, torch.finfo(case.shape.dtype).eps / 2))


def varlen(draw):
    shape = draw.gqa_shape(["bf16", "fp16"])
    shape = gqa(shape.format, shape.heads, shape.kv_heads, shape.key_dim, v_dim=shape.value_dim)
    return _without_pages(draw, Packed(CPU, shape, *_listed(*draw.lengths(shape))), latens.varlen_attention)


def projected_mla(draw):
    shape = draw.mla_shape(most_heads=draw.size(4))
    dims = draw.dim(min(shape.value_dim, 128)), draw.dim(128)
    # A power of two, as expanded keys are otherwise rounded, which the bound on `lse` does not allow for.
    scale = draw.one(0.25, 1.0, 2.0) if shape.format in SCALED else 1.0
    options = {"scales": (scale, scale), "seed": draw.number, "shard": _shard(draw)}
    return _without_pages(draw, Model(CPU, shape, *draw.lengths(shape, 2), dims, **options), latens.mla)


def merge(draw):
    outs, lses = partials("cpu", draw.size(70), draw.dim(576), draw.choice(FLOATS), draw.size(20, 0))
    lses += draw.one(0, 200, -200)
    absent = torch.rand(lses.shape) < draw.one(0, 0.3, 0.9)
    outs[absent], lses[absent] = math.nan, -math.inf
    arguments = {
        name: draw.strided(parts) if draw.chance(0.5) else list(map(draw.strided, parts))
        for name, parts in (("outs", outs), ("lses", lses))
    }
    arguments["out_dtype"] = draw.one(None, *FLOATS)
    return Call(latens.merge, arguments, lambda result: assert_merged(*result, outs, lses))


def _ranks(draw, most):
    k = draw.size(most)
    first = draw.one(0, draw.size(k, 0))
    return {"k": k, "keep_first": first, "keep_last": draw.one(0, draw.size(k - first, 0))}


def topk(draw):
    leading = [draw.size(5, draw.one(0, 1, 1, 1)) for _ in range(draw.randrange(4))]
    scores = torch.randn(*leading, draw.size(draw.budget(50_000) // max(math.prod(leading), 1), 0))
    scores = draw.one(scores, scores.round(), 1 + scores / 1e6, scores * 1e-41, scores.sort().values)
    for value in (math.nan, math.inf, -math.inf):
        scores[torch.rand(scores.shape) < draw.one(0, 0, 0, 0.01, 0.9)] = value
    lengths = torch.randint(scores.shape[-1] + 1, leading[:1]).int() if leading and draw.chance(0.5) else None
    options = _ranks(draw, 8192) | {"lengths": lengths}
    arguments = {"scores": draw.strided(scores)} | options
    return Call(
        latens.topk, arguments, lambda got: assert_same_bits([got], [expected_topk(scores, **options)])
    )


def _selected(**arguments):
    """The scores too, as near ties make those the only fair reference for a selection."""
    select, score = latens.select_blocks, latens.block_scores
    if "weights" in arguments:
        select, score = latens.select_tokens, latens.token_scores
    ranks = {
        name: arguments.pop(name) for name in ("k", "groups", "keep_first", "keep_last") & arguments.keys()
    }
    return select(**arguments, **ranks), score(**arguments)


def selection(draw):
    by_token, format = draw.chance(0.5), draw.choice(FORMATS)
    dim = 128 if draw.chance(0.7) else draw.dim(576, BLOCKS.get(format, 1))
    kv_heads = 1 if by_token else draw.size(4)
    group = draw.size(128 if dim <= 128 else 32) if by_token else draw.size(16)
    shape = index(format, kv_heads * group, kv_heads, dim, page=draw.page(), dtype=draw.dtype(format))
    scales = draw.scales(shape)[0], 1.0
    case = IndexCase(CPU, shape, *draw.lengths(shape), scales=scales, seed=draw.number)
    batch = dict(zip(["page_table", "kv_lens", "query_starts"], map(draw.strided, case.batch), strict=True))
    arguments = {"index_q": draw.strided(case.q), "index_cache": case.cache, "backend": draw.backend.name}
    if by_token:
        case.weights = case.weights.to(draw.choice(FLOATS))
        ranks = {"k": draw.size(2048)}
        arguments["weights"] = draw.strided(case.weights)
    else:
        ranks, size = _ranks(draw, 40), draw.one(16, 32, 64, 128, draw.dim(300))
        groups = draw.choice([n for n in range(1, shape.heads + 1) if shape.heads % n == 0])
        arguments |= {"block_size": size, "groups": groups}

    def check(result):
        chosen, scores = result
        if by_token:
            assert_scores(scores, case.expected_tokens(), case.expected_tokens(torch.abs))
            return assert_same_bits([chosen], [expected_topk(scores, **ranks)])
        assert_scores(scores, case.expected_blocks(size), case.expected_blocks(size, torch.abs))
        best = scores.unflatten(1, (groups, -1)).amax(2)
        return assert_same_bits([chosen], [expected_topk(best, lengths=-(-case.visible() // size), **ranks)])

    draw.restride(case.cache, memory_of(case.cache))
    return Call(_selected, arguments | batch | ranks, check)


def _appended(cache, a, b, slots, method):
    latens.KVCache.append(cache, a, b, slots, method=method)
    return cache, cache.read(slots[slots >= 0])


def append(draw):
    format = draw.choice(FORMATS)
    keys_alone = index(format, 1, draw.size(3), draw.dim(256, BLOCKS.get(format, 16)), page=draw.page())
    shape = draw.one(draw.mla_shape(), draw.gqa_shape(), keys_alone)
    pages, scales = draw.size(4), draw.scales(shape)
    cache, twin = (
        fill(shape.cache(pages, "cpu", scales[0], scales[1] if shape.value_dim else 1)) for _ in "ab"
    )
    slots = torch.randperm(pages * shape.page)[: draw.size(100, 0)].to(draw.one(torch.int32, torch.int64))
    slots[torch.rand(slots.shape) < draw.one(0, 0.3)] = draw.one(-1, -INT_MAX)
    dims = [(shape.value_dim,), (shape.key_dim - shape.value_dim,)]
    dims = dims if shape.mla else [(shape.kv_heads, shape.key_dim), (shape.kv_heads, shape.value_dim)]
    dtype, size = draw.choice(FLOATS), 2 ** draw.uniform(0, 3)
    a, b = ((size * torch.randn(len(slots), *dim)).to(dtype) if dim[-1] else None for dim in dims)
    method = draw.choice(METHODS)
    # Of the largest value. NVFP4's search may clip a block's by a quarter. MXFP4's may be half a step of 2
    # from a code, under a largest value of 5 or more.
    error = {"nvfp4": 0.3, "mxfp4": 0.2, "fp8": 2**-4, "fp8_block": 2**-4}.get(shape.format)
    error = error or torch.finfo(PLAIN[shape.format]).eps / 2

    def check(result):
        written, read = result
        with instruction_set("baseline"):
            twin.append(a, b, slots, method=method)
        assert_same_bits(memory_of(written).values(), memory_of(twin).values())
        used = slots >= 0
        spare = torch.ones(pages * shape.page, dtype=torch.bool).index_fill(0, slots[used].long(), False)
        for tensor in memory_of(written).values():
            assert (tensor.view(torch.uint8).flatten(0, 1)[spare] == 0xFF).all(), "another slot changed"
        for given, got, values in zip((a, b), read, held(written, slots[used]), strict=True):
            if given is not None and used.any():
                torch.testing.assert_close(got, values.float(), rtol=2**-22, atol=0)
                assert (values - given[used]).abs().max() <= error * given.abs().max() + 2**-8 * (
                    error > 0.01
                )

    arguments = {"a": draw.strided(a), "b": draw.strided(b), "slots": draw.strided(slots), "method": method}
    return Call(_appended, {"cache": draw.restride(cache, memory_of(cache))} | arguments, check)


def quantize(draw):
    format, method = draw.choice(QUANTIZED), draw.choice(METHODS)
    block = BLOCKS.get(format, 1)
    x = uneven(draw.size(draw.budget(70)), block * draw.size(1500 // block), "cpu", draw.number)
    x = (x * 2 ** draw.uniform(-2, 10)).to(draw.choice(FLOATS))
    options = {"format": format, "method": method}
    if format == "nvfp4" and draw.chance(0.3):
        options["global_scale"] = draw.scale(len(x))

    def check(w):
        with instruction_set("baseline"):
            twin = latens.quantize(x, **options)
        assert_same_bits([w.codes, w.scales, values_of(w)], [twin.codes, twin.scales, values_of(twin)])
        nearest = latens.quantize(x, **options | {"method": "nearest"})
        if "global_scale" not in options:
            assert_same_bytes(bytes_of(nearest), nearest_bytes(x.float(), format))
        assert (values_of(w) - x).norm() <= (values_of(nearest) - x).norm() + 1e-6 * x.double().norm()

    return Call(latens.quantize, {"x": draw.strided(x)} | options, check)


def linear(draw):
    pair = [draw.choice([*PLAIN, *QUANTIZED]) for _ in "xw"] if draw.cpu_only else draw.choice(PAIRS)
    activation = draw.choice(ACTIVATIONS)
    tokens, columns = draw.size(600, draw.one(0, 1, 1, 1)), draw.size(6000, draw.one(1, 100))
    columns = min(columns, draw.budget(200_000) // max(tokens, 1))
    features = draw.size(draw.budget(200_000) // max(columns, tokens, 40)) * (1 + (activation == "swiglu"))
    x, w = operands(pair, tokens, features, columns, "cpu")
    bias = torch.randn(features).to(draw.choice(FLOATS)) if draw.chance(0.5) else None
    expected = expected_product(x, w, bias, activation)
    # FP8 tensor cores keep about 14 bits as they sum. Many sums' largest would be near 4.
    short_sums = draw.backend.may_be_tuned and set(pair) == {"fp8"}
    noise = (1e-3 if short_sums else 1e-4) * max([4, *expected.abs().amax(1).tolist()])

    def check(out):
        torch.testing.assert_close(out.double(), expected, rtol=torch.finfo(out.dtype).eps / 2, atol=noise)

    x, w = (draw.strided(m) if torch.is_tensor(m) else draw.restride(m, ["codes", "scales"]) for m in (x, w))
    arguments = {"x": x, "w": w, "bias": draw.strided(bias), "activation": activation}
    if draw.chance(0.6):
        arguments["out"] = draw.output(expected.shape, draw.choice(FLOATS))
    return Call(latens.linear, arguments | {"backend": draw.backend.name}, check)


# How often each is drawn.
KINDS = {
    attention: 5,
    plan: 3,
    sparse: 2,
    two_caches: 1,
    varlen: 2,
    projected_mla: 1,
    merge: 1,
    topk: 1,
    selection: 2,
    append: 1,
    quantize: 1,
    linear: 3,
}
