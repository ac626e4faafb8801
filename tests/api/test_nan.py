"""A NaN that is appended or quantized reaches the results that depend on it, and no other request or head."""

import math

import pytest
import torch

import latens
from support import checkpoints
from support.cases import EVERY_FORMAT, KV_FORMATS, MLA_FORMATS, Case, gqa, mla
from support.indexers import FORMATS, IndexCase, index
from support.matrices import BLOCKS, QUANTIZED

KV_LENS, POSITION = [300, 700, 40], 650  # the NaN is in the second request


@pytest.mark.parametrize("method", ["nearest", "search"])
@pytest.mark.parametrize("shape", EVERY_FORMAT, ids=str)
def test_read_finds_nan_in_its_block_alone(device, shape, method):
    cache, slots = shape.cache(1, device), torch.arange(3, device=device)
    clean = [torch.randn_like(part) for part in cache.read(slots)]
    cache.append(*clean, slots, method=method)
    before = cache.read(slots)
    for part in clean:
        part[1, ..., 37] = math.nan
    cache.append(*clean, slots, method=method)
    for plane, (got, was) in enumerate(zip(cache.read(slots), before, strict=True)):
        spoiled = clean[plane].isnan()
        if shape.format == "nvfp4" and not (shape.mla and plane == 1):
            spoiled[1, ..., 32:48] = True
        assert torch.equal(got.isnan(), spoiled)
        assert torch.equal(got[::2], was[::2])


@pytest.mark.parametrize("shape", EVERY_FORMAT, ids=str)
def test_infinity_stays_or_saturates(device, shape):
    cache, slots = shape.cache(1, device), torch.arange(1, device=device)
    a, b = cache.read(slots)
    a[..., 0], a[..., 1] = math.inf, -math.inf
    cache.append(a, b, slots)
    largest = {"fp8": 448, "nvfp4": 2688}.get(shape.format, math.inf)
    assert cache.read(slots)[0].flatten()[:3].tolist() == [largest, -largest, 0]


def spoil(case, part):
    """Returns which rows, [T, H], see the NaN, and which come before it in its request."""
    # MLA's last channel is RoPE, which is no value.
    getattr(case, part)[KV_LENS[0] + POSITION, 0, -1 if part == "k" else 37] = math.nan
    case.write()
    sees, precedes = (torch.zeros(case.q.shape[:2], dtype=torch.bool, device=case.device) for _ in range(2))
    first, end = case.query_lens[0], sum(case.query_lens[:2])
    split, group = max(first, end - (KV_LENS[1] - POSITION)), case.shape.heads // case.shape.kv_heads
    sees[split:end, :group], precedes[first:split, :group] = True, True
    return sees, precedes


def assert_reaches(result, part, sees, precedes):
    out, lse = result
    spoiled = out.isnan().any(2)
    if part == "k":
        assert torch.equal(lse.isnan(), sees)
        assert torch.equal(spoiled, sees)
    else:  # a masked key of the same tile has the probability 0, which does not hide NaN
        assert torch.equal(spoiled & ~precedes, sees)


@pytest.mark.parametrize("part", ["k", "v"])
@pytest.mark.parametrize(
    ("shape", "queries"),
    [
        *((mla(format), queries) for format in MLA_FORMATS for queries in (1, [4, 60, 1])),
        *((gqa(format), queries) for format in KV_FORMATS for queries in (1, [70, 140, 1])),
    ],
    ids=str,
)
def test_attention(backend, shape, queries, part):
    case = Case(backend, shape, KV_LENS, queries)
    rows = spoil(case, part)
    for options in {"splits": 1}, {"splits": 3}, case.options("sinks", "softcap"):
        assert_reaches(case.run(**options), part, *rows)


@pytest.mark.parametrize("part", ["k", "v"])
def test_8_bit_queries(backend, part):
    case = Case(backend, gqa("fp8"), KV_LENS, [70, 140, 1])
    rows = spoil(case, part)
    case.q = case.q.to(torch.float8_e4m3fn)
    for splits in 1, 3:
        assert_reaches(case.run(splits=splits), part, *rows)


@pytest.mark.parametrize("part", ["k", "v"])
@pytest.mark.parametrize("queries", [1, [70, 600, 1]], ids=str)
@pytest.mark.parametrize("shape", [gqa("bf16", 16, 1), gqa("nvfp4", 16, 1), mla("nvfp4")], ids=str)
def test_only_rows_that_select_it_see_it(backend, shape, queries, part):
    case = Case(backend, shape, KV_LENS, queries)
    sees, precedes = spoil(case, part)
    entries = torch.full((len(case.q), 2), -1, dtype=torch.int32, device=case.device)
    entries[:, 0] = 0
    chooses = (sees | precedes)[:, 0] & (torch.arange(len(case.q), device=case.device) % 2 == 1)
    entries[chooses, 1] = POSITION if shape.mla else POSITION // 128
    result = case.run(**{"tokens": entries} if shape.mla else {"blocks": entries[:, None]})
    assert_reaches(result, part, sees & chooses[:, None], precedes & chooses[:, None])


def test_merge(device):
    outs, lses = torch.randn(3, 2, 4, 64, device=device), torch.randn(3, 2, 4, device=device)
    outs[1, 0, 2], lses[1, 0, 2] = math.nan, math.nan
    out, lse = latens.merge(outs, lses)
    assert out.isnan().any(2).nonzero().tolist() == lse.isnan().nonzero().tolist() == [[0, 2]]


@pytest.mark.parametrize("format", FORMATS)
def test_index_keys(backend, format):
    case = IndexCase(backend, index(format), [200], 50)
    case.k[170, 0, 37] = math.nan
    case.write()
    assert case.check_blocks(32).isnan().sum() == 30 * 4
    assert case.check_tokens().isnan().sum() == 30


@pytest.mark.parametrize("steps", [[3], [1, 1, 1]], ids=str)
@pytest.mark.parametrize("row", [256, 384], ids=["key", "value"])
@pytest.mark.parametrize("format", ["bf16", "fp8", "nvfp4"])
def test_the_decoder_s_own_append(tmp_path, device, format, row, steps):
    """On Hopper, a lone token's is in the kernel of all layers."""
    checkpoints.write(tmp_path, "mistral", hidden_size=256, intermediate_size=768)
    network = latens.Model.load(tmp_path, cache=format, device=device)._network
    network.layers[0].qkv.weight[row] = math.nan
    decoder = network.decoder(3)
    out = torch.zeros(3, checkpoints.VOCABULARY, device=device)
    for part in out.split(steps):
        decoder.feed([5] * len(part), part)
    assert out.isnan().all()


@pytest.mark.parametrize("method", ["nearest", "search"])
@pytest.mark.parametrize("tokens", [2, 300])
@pytest.mark.parametrize("format", QUANTIZED)
def test_quantize_in_a_graph_which_cannot_refuse(gpu_backend, format, tokens, method):
    x = torch.randn(tokens, 512, dtype=torch.bfloat16, device=gpu_backend.device)
    w = latens.quantize(torch.randn(128, 512, device=x.device), format)
    options = {"method": method, "global_scale": 0.01 if format == "nvfp4" else None}
    latens.linear(latens.quantize(x, format, **options), w, backend=gpu_backend.name)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        coded = latens.quantize(x, format, **options)
        out = latens.linear(coded, w, backend=gpu_backend.name)
    x[1, 5] = math.nan
    graph.replay()
    width = 512 if format == "fp8" else BLOCKS[format]
    assert coded.dequantize().isnan().nonzero().tolist() == [[1, column] for column in range(width)]
    assert out.isnan().nonzero().tolist() == [[1, column] for column in range(128)]
