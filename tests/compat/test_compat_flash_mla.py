"""latens.compat.flash_mla against float64, on the head counts and page sizes of FlashMLA's own tests."""

import math

import pytest
import torch

from latens.compat import flash_mla
from support import reference
from support.cases import assert_same_bits, gqa, int32, mla
from support.drop_ins import by_request, case_on, check, packed, starts_of
from support.runtime import captured


def decode(case, metadata=None, **options):
    metadata = metadata or flash_mla.get_mla_metadata(case.lens, 16, 1)[0]
    records = case.cache.data[:, :, None] if case.shape.mla else case.cache.k
    return flash_mla.flash_mla_with_kvcache(
        by_request(case), records, case.table, case.lens, 512, metadata, None, **options
    )


@pytest.mark.parametrize(
    ("heads", "queries", "causal"),
    [
        (1, 1, False),
        (3, 4, True),
        (9, 2, False),
        (63, 1, True),
        (64, 2, True),
        (126, 1, False),
        (128, 2, True),
    ],
)
def test_dense_decode(device, heads, queries, causal):
    case = case_on(device, mla("fp16" if heads == 9 else "bf16", heads), [20, 0, 140, 1, 700], queries)
    out, lse = decode(case, causal=causal)
    assert (out.shape, lse.shape, lse.mT.is_contiguous()) == (
        (5, queries, heads, 512),
        (5, heads, queries),
        True,
    )
    check(case.expected(causal), out, lse.transpose(1, 2), math.inf)


@pytest.mark.parametrize(("heads", "kv_heads"), [(9, 3), (126, 2), (64, 8)])
def test_dense_decode_with_several_kv_heads(device, heads, kv_heads):
    case = case_on(device, gqa("bf16", heads, kv_heads, 576, page=64, v_dim=512), [20, 140], 2)
    case.v = case.k[..., :512]
    case.write()
    out, lse = decode(case, causal=True)
    check(case.expected(), out, lse.transpose(1, 2), math.inf)


def test_a_graph_follows_the_lengths(gpu):
    case, (metadata, _) = case_on(gpu, mla(), [5000, 200]), flash_mla.get_mla_metadata()
    case.lens.fill_(1)
    graph, (out, lse) = captured(lambda: decode(case, metadata))
    case.lens.copy_(int32(case.kv_lens, gpu))
    graph.replay()
    check(case.expected(), out, lse.transpose(1, 2), math.inf)


def test_a_schedule_put_into_the_metadata_asks_for_invariance(device):
    case, (metadata, _) = case_on(device, mla(), [3000, 200]), flash_mla.get_mla_metadata()
    metadata.tile_scheduler_metadata = int32([[0, 0, 1, 1, 0, 0, 0, 0]], device)
    whole = decode(case, metadata)
    case.q, case.table, case.lens, case.kv_lens = case.q[:1], case.table[:1], case.lens[:1], [3000]
    assert_same_bits(decode(case, metadata), [x[:1] for x in whole])


def test_dense_fp8_decode(device):
    case = case_on(device, mla("fp8"), [20, 300], 2, scales=(0.25, 1.0))
    q, scales = (case.q * 2).to(torch.float8_e4m3fn), torch.tensor([[0.5], [0.25]], device=device)
    case.q = q.bfloat16() / 2
    # vLLM copies the metadata into buffers, for its graphs.
    buffers = int32([[0] * 8] * 132, device), int32([0] * 257, device)
    fresh = flash_mla.get_mla_metadata_dense_fp8(case.lens, 32, 1)
    metadata = [buffer[: own.size(0)].copy_(own) for buffer, own in zip(buffers, fresh, strict=True)]
    operands = by_request(case, q), case.cache.data[:, :, None], case.table, case.lens, 512
    out, lse = flash_mla.flash_mla_with_kvcache_fp8(*operands, *metadata, None, True, *scales)
    assert out.dtype == torch.bfloat16
    check(case.expected(eight_bits="p" * (device == "cuda")), out, lse.transpose(1, 2), math.inf)


def selection(case, k):
    """Positions [T, k], with -1 among them and in the whole of the first row, and their slots."""
    positions, slots = [], []
    for own, queries in zip(case.slots.split(case.kv_lens), case.query_lens, strict=True):
        order = case.gaussian(queries, len(own) + k).argsort()[:, :k]
        positions.append(order.masked_fill(order >= len(own), -1))
        slots.append(torch.cat([own, own.new_full((1,), -1)])[positions[-1]])
    positions, slots = torch.cat(positions).int(), torch.cat(slots).int()
    positions[0] = slots[0] = -1
    return positions, slots


def with_sink(expected, sink):
    shares = torch.sigmoid(expected.lse - sink).nan_to_num(0)[..., None]
    expected.out = expected.out * shares
    expected.yardstick = (expected.yardstick * shares).bfloat16().double()
    return expected


def sink_for(case):
    sink = case.gaussian(case.shape.heads) + 3
    sink[0], sink[1] = math.inf, -math.inf
    return sink


@pytest.mark.parametrize(
    ("format", "heads", "page", "k", "extras"),
    [
        ("fp8_block", 64, 2, 64, False),
        ("fp8_block", 128, 53, 576, True),
        ("fp8_block", 64, 61, 64, True),
        ("fp8_block", 64, 69, 2048, False),
        ("fp8_block", 128, 64, 64, False),
        ("nvfp4", 64, 64, 4096, False),
        ("nvfp4", 128, 64, 576, True),
    ],
)
def test_sparse_decode(device, format, heads, page, k, extras):
    case = case_on(device, mla(format, heads, page=page), [512, 0, 1046], 3)
    (positions, slots), options = selection(case, k), {}
    if extras:
        options = {"attn_sink": sink_for(case), "topk_length": int32([k, 5, 40], device)}
        positions[6:, 40:] = -1
    records, metadata = case.cache.data[:, :, None], flash_mla.get_mla_metadata()
    out, lse = flash_mla.flash_mla_with_kvcache(
        by_request(case),
        records,
        None,
        None,
        512,
        *metadata,
        None,
        False,
        True,
        by_request(case, slots),
        **options,
    )
    expected = case.expected(False, tokens=positions)
    check(with_sink(expected, options.get("attn_sink", -math.inf)), out, lse.transpose(1, 2), math.inf)


@pytest.mark.parametrize(
    ("heads", "rope", "keys", "k", "extras"),
    [
        (64, 64, 592, 128, False),
        (128, 0, 95, 256, True),
        (64, 64, 1521, 512, True),
        (64, 64, 2000, 4096, True),
        (4, 64, 12000, 8192, False),
    ],
)
def test_sparse_prefill(device, heads, rope, keys, k, extras):
    case = case_on(device, mla(heads=heads, rope=rope), [keys], 13)
    (positions, _), (kv, _), options = selection(case, k), packed(case), {}
    skipped = int32([-1, keys, 2**31 - 1, -123456], device).repeat(k // 4)
    indices = torch.where(positions < 0, skipped, positions)[:, None]
    if extras:
        options = {"attn_sink": sink_for(case), "topk_length": int32([k - 50] * 13, device)}
        positions[:, -50:] = -1
    out, max_logits, lse = flash_mla.flash_mla_sparse_fwd(case.q, kv, indices, case.scale, **options)
    check(
        with_sink(case.expected(False, tokens=positions), options.get("attn_sink", -math.inf)),
        out,
        lse,
        math.inf,
    )
    scores = case.q.double() @ kv[:, 0].double().T * case.scale
    scores.masked_fill_(~reference.selected(positions, 1, keys)[:, None], -math.inf)
    torch.testing.assert_close(max_logits, scores.amax(2).float(), rtol=3e-5, atol=3e-6)
    fast = flash_mla.flash_mla_sparse_fwd(case.q, kv, indices, case.scale, **options, return_max_logits=False)
    assert fast[1] is None
    assert_same_bits(fast[::2], (out, lse))


def test_max_logits_below_zero(device):
    generator = torch.Generator().manual_seed(0)
    q, kv = (
        torch.rand(*shape, 576, generator=generator).bfloat16().to(device) for shape in [(5, 64), (300, 1)]
    )
    indices = torch.arange(256, dtype=torch.int32, device=device).repeat(5, 1, 1)
    max_logits = flash_mla.flash_mla_sparse_fwd(-q, kv, indices, 0.04)[1]
    expected = (-q.double() @ kv[:256, 0].double().T * 0.04).amax(2)
    torch.testing.assert_close(max_logits, expected.float(), rtol=3e-5, atol=0)


@pytest.mark.parametrize(("dim", "kv_heads", "causal"), [(192, 8, True), (128, 2, False)])
def test_dense_prefill(device, dim, kv_heads, causal):
    case = case_on(device, gqa("bf16", 8, kv_heads, dim, v_dim=128), [150, 64, 300], [150, 1, 70])
    starts = case.starts, starts_of(case.kv_lens, device)
    out, lse = flash_mla.flash_attn_varlen_func(case.q, *packed(case), *starts, 150, 300, causal=causal)
    check(case.expected(causal), out, lse)


def test_packed_prefill(device):
    case = case_on(device, gqa("bf16", 4, 4, 192, v_dim=128), [150, 9], [150, 9])
    qkv, starts = torch.cat([case.q, *packed(case)], 2), case.starts
    check(case.expected(), *flash_mla.flash_attn_varlen_qkvpacked_func(qkv, starts, 150, 192, causal=True))
    operands = case.q, qkv[..., 192:], starts, starts, 150, 150, 192
    check(case.expected(False), *flash_mla.flash_attn_varlen_kvpacked_func(*operands))


def test_what_cannot_be_honoured_is_refused_by_name():
    case = case_on("cpu", mla(), [20])
    for options in [
        {"extra_k_cache": case.cache.data},
        {"attn_sink": sink_for(case)},
        {"is_fp8_kvcache": True},
    ]:
        with pytest.raises(ValueError, match=next(iter(options))):
            decode(case, **options)
    with pytest.raises(TypeError, match="tile_scheduler_metadata must come from get_mla_metadata"):
        decode(case, object())
    case.q.requires_grad_()
    with pytest.raises(ValueError, match="q needs a gradient"):
        decode(case)
