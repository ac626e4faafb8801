"""Kinds of input that have broken other attention kernels."""

import dataclasses
import math
import random

import pytest
import torch

import latens
from support.cases import BF16, EVERY_FORMAT, TYPICAL, Case, assert_same_bits, gqa, int32, mla

every_format = pytest.mark.parametrize("shape", EVERY_FORMAT, ids=str)
typical = pytest.mark.parametrize("shape", TYPICAL, ids=str)
fp8 = pytest.mark.parametrize("shape", [mla("fp8", 2), mla("fp8_block", 2), gqa("fp8", 2, 1, 64)], ids=str)


@typical
def test_request_without_keys(backend, shape):
    case = Case(backend, shape, [5, 0])
    out, lse = case.check(out=case.outputs()["out"])
    assert (out[1] == 0).all()
    assert (lse[1] == -math.inf).all()


@typical
@pytest.mark.parametrize(("kv_lens", "query_lens"), [([], 1), ([], []), ([5, 3], [0, 0])])
def test_empty_batch(backend, shape, kv_lens, query_lens):
    out, lse = Case(backend, shape, kv_lens, query_lens).run()
    assert (out.shape, lse.shape) == ((0, shape.heads, shape.value_dim), (0, shape.heads))


@typical
def test_more_queries_than_keys(backend, shape):
    out, lse = Case(backend, shape, [2], 5).check(splits=(2, None))
    assert (out[:3] == 0).all()
    assert (lse[:3] == -math.inf).all()
    assert lse[3:].isfinite().all()


@pytest.mark.parametrize("shape", [mla(), gqa(), gqa("fp8")], ids=str)
def test_causal_mask_is_aligned_to_the_last_key(backend, shape):
    case = Case(backend, shape, [5], 2)
    case.q.zero_()
    case.v[:] = torch.arange(5, device=case.device)[:, None, None]
    case.write()
    out, _ = case.run()
    assert (out[0] == 1.5).all()
    assert (out[1] == 2.0).all()


@every_format
def test_unused_memory_changes_no_bit(backend, shape):
    shape = dataclasses.replace(shape, page=16)
    poisoned, clean = (Case(backend, shape, [17], 2, unused=byte) for byte in (0xFF, 0))
    assert_same_bits(poisoned.check(), clean.run())


@every_format
def test_a_later_token_changes_no_bit_of_an_earlier_draft(backend, shape):
    case = Case(backend, shape, [130], 4)
    out, lse = case.run(splits=2)
    case.k[-1], case.v[-1] = 100, 100
    case.write()
    changed_out, changed_lse = case.run(splits=2)
    assert_same_bits([out[:3], lse[:3]], [changed_out[:3], changed_lse[:3]])
    assert not torch.equal(lse[3], changed_lse[3])


@every_format
@pytest.mark.parametrize("page", [1, 3, 16, 256])
def test_length_one_past_a_page(backend, shape, page):
    Case(backend, dataclasses.replace(shape, page=page), [page + 1, (64 // page + 1) * page + 1]).check()


@pytest.mark.parametrize("per_head", [False, True], ids=["mla", "kv"])
def test_offsets_past_32_bits(backend, per_head, tmp_path):
    pages = [0, 29_128, 58_255, 116_509]
    size = (pages[-1] + 1) * 64 * 576
    if backend.device == "cpu":
        with (tmp_path / "pages").open("wb") as file:
            file.truncate(2 * size)  # sparse: only the pages that are used take space
        memory = torch.from_file(file.name, shared=True, size=size, dtype=BF16)
    elif torch.cuda.mem_get_info()[0] < 3 * size:
        pytest.skip("needs 13 GB of free GPU memory")
    else:
        memory = torch.empty(size, dtype=BF16, device="cuda")
    memory = memory.view(-1, 64, 576)

    case = Case(backend, gqa(page=64) if per_head else mla(), [64] * 4)
    expected = case.expected()
    if per_head:
        k, v = memory[..., :512].unflatten(2, (2, 2, 128)).unbind(2)
        case.cache = latens.KVCache.wrap(k, v, format="bf16")
        del k, v
    else:
        case.cache = latens.MLACache.wrap(memory, format="bf16")
    case.table = int32(pages, case.device)[:, None]
    case.slots = (case.table * 64 + torch.arange(64, device=case.device)).flatten()
    case.write()
    result = case.run()
    read_back = case.cache.read(case.slots)[0].flatten(1)
    del case.cache, memory
    torch.cuda.empty_cache()  # other test processes share the card
    expected.check(*result)
    assert torch.equal(read_back, (case.k if per_head else case.v).flatten(1).to(BF16).float())


def test_65536_requests_of_one_key(backend):
    case = Case(backend, gqa(heads=1, kv_heads=1, dim=64, page=1), [1] * 65_536)
    out, _ = case.check()
    assert torch.equal(out, case.v.to(BF16))


@pytest.mark.parametrize("causal", [False, True])
def test_one_request_of_65536_queries(backend, causal):
    Case(backend, gqa(heads=1, kv_heads=1, dim=64), [33], 65_536).check(causal=causal)


@every_format
def test_splits_with_scores_near_200(backend, shape):
    case = Case(backend, shape, [256])
    case.k[..., -16:] = 3
    case.q[..., -16:] = 200 / (48 * case.scale)
    case.write()
    _, lse = case.check(splits=(1, 2))
    assert (lse > 190).all()


@typical
def test_one_key_and_eight_splits(backend, shape):
    case = Case(backend, shape, [1])
    assert_same_bits(case.check(splits=[8])[:1], case.run(splits=1)[:1])


@pytest.mark.parametrize("shape", [mla("nvfp4", 2), gqa(heads=2, kv_heads=1, dim=64)], ids=str)
@pytest.mark.parametrize("requests", [1, 2, 67, 133, 300])
def test_empty_splits_finish(backend, shape, requests):
    lengths = [1] * requests
    for request in random.Random(requests).sample(range(requests), min(requests // 2, 2) or 1):
        lengths[request] = 8192
    Case(backend, shape, lengths).check(splits=(None, 1, 2, 7, 32))


@every_format
def test_lse_is_a_natural_log(backend, shape):
    case = Case(backend, shape, [8])
    case.q.zero_()
    for options in ({}, {"splits": 1}, {"splits": 4}, {"invariant": True}):
        _, lse = case.run(**options)
        assert ((lse - math.log(8)).abs() < 1e-3).all()


@pytest.mark.parametrize("format", ["bf16", "nvfp4"])
@pytest.mark.parametrize(("heads", "kv_heads"), [(7, 1), (9, 3), (10, 2), (12, 2)])
def test_groups_that_divide_no_tile(backend, format, heads, kv_heads):
    case = Case(backend, gqa(format, heads, kv_heads, 64), [300, 19], 19)
    case.q *= 4
    case.check(splits=(1, 3))


@pytest.mark.parametrize("head_major", [False, True], ids=["token_major", "head_major"])
def test_fused_and_interleaved_tensors(backend, head_major):
    case = Case(backend, gqa(), [70, 33], 3)
    packed = case.check()

    qkv = case.q.new_full((6, 12, 128), math.nan)
    case.q = qkv[:, :8].copy_(case.q)
    both = torch.stack([case.cache.k, case.cache.v], 1)  # [pages, 2, page, heads, dim]
    if head_major:
        both = both.transpose(2, 3).contiguous().transpose(2, 3)
    case.cache = latens.KVCache.wrap(both[:, 0], both[:, 1], format="bf16")
    wide = case.q.new_full((8, 6, 2, 128), math.nan)
    out = wide[:, :, 1].transpose(0, 1)
    case.table = torch.cat([case.table, case.table], 1)[:, : case.table.shape[1]]

    assert_same_bits(case.run(out=out), packed)
    assert_same_bits([out], packed[:1])
    assert wide[:, :, 0].isnan().all()


@every_format
def test_each_visible_key_counts_once(backend, shape):
    case = Case(backend, shape, [65, 200, 7, 129, 0], [1, 4, 7, 40, 1])
    case.q.zero_()
    counts = [
        n
        for keys, queries in zip(case.kv_lens, case.query_lens, strict=True)
        for n in range(keys - queries + 1, keys + 1)
    ]
    for splits in (None, 3):
        _, lse = case.run(splits=splits)
        assert (lse.exp().round() == int32(counts, case.device)[:, None]).all()


@every_format
def test_equal_values_come_out_unchanged(backend, shape):
    case = Case(backend, shape, [65, 1, 700], 2)
    case.v.fill_(1.5)  # every format holds it exactly: NVFP4 as 6 x 1/4
    case.write()
    for sharpness in (0, 1, 10):
        case.q.copy_(sharpness * case.gaussian(*case.q.shape))
        out, lse = case.check(splits=(1, 4))
        assert ((out[lse.isfinite()] - 1.5).abs() <= torch.finfo(out.dtype).eps).all()


@fp8
def test_long_fp8_sum_keeps_its_bits(backend, shape):
    case = Case(backend, shape, [shape.page])
    case.q.zero_()
    case.v.fill_(1)
    case.write()
    case.table = case.table[:, :1].repeat(1, 131_072 // shape.page)
    case.lens.fill_(131_072)
    out, lse = case.run(splits=1)
    assert (out == 1).all()
    assert ((lse - math.log(131_072)).abs() < 1e-3).all()


@fp8
@pytest.mark.parametrize("peak", [0, -1], ids=["first", "last"])
def test_small_fp8_probabilities_do_not_vanish(backend, shape, peak):
    case = Case(backend, shape, [16_385])
    case.q.zero_()
    case.k.zero_()
    case.v.fill_(1)
    case.q[..., -1], case.k[peak, :, -1], case.scale = 1, 8, 1.0
    case.write()
    for splits in (1, None):
        out, _ = case.check(splits=[splits])
        assert (out == 1).all()


@pytest.mark.parametrize("as_tensors", [False, True], ids=["floats", "tensors"])
@pytest.mark.parametrize("shape", [gqa("fp8"), gqa("nvfp4"), mla("fp8"), mla("nvfp4")], ids=str)
def test_scales_reach_every_entry_point(backend, shape, as_tensors):
    scales = [torch.tensor([x], device=backend.device) if as_tensors else x for x in (0.25, 4.0)]
    case = Case(backend, shape, [100, 20], scales=scales)
    for given, kept in zip([case.k, case.v], case.held(), strict=True):
        assert (kept - given).norm() < 0.12 * given.norm()
    case.check(splits=(1, 2))
    case.check(invariant=True)
    case.expected().check(*case.plan()(case.q, case.cache, scale=case.scale, **case.outputs()))


@every_format
def test_a_cache_of_zeros(backend, shape):
    case = Case(backend, shape, [40])
    case.k.zero_()
    case.v.zero_()
    case.write()
    out, _ = case.check()
    assert (out == 0).all()


@pytest.mark.parametrize("layout", [mla, gqa])
@pytest.mark.parametrize("dtype", [BF16, torch.float16], ids=["bfloat16", "float16"])
def test_subnormal_block_scales(backend, layout, dtype):
    case = Case(backend, layout("nvfp4", dtype=dtype), [100])
    cache = case.cache
    planes = [cache.data[..., 320:]] if case.shape.mla else [cache.k_block_scales, cache.v_block_scales]
    for plane in planes:
        plane.view(torch.uint8).random_(1, 8, generator=case.generator)
    case.q[..., : case.shape.value_dim] *= 64
    case.check(splits=(1, 2))
