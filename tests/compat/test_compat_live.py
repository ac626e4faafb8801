"""A drop-in reads its page table and lengths on every call, however they were written."""

from functools import partial

import pytest
import torch

from latens.compat import flash_attn, flash_mla, msa, vllm
from support.cases import assert_same_bits, gqa, int32, mla
from support.drop_ins import by_request, case_on, check

KV_LENS = [700, 650, 130]

# Each gives a case, and a call on that case's tensors which keeps one metadata object.


def flash_mla_call(case):
    metadata, records = flash_mla.get_mla_metadata(), case.cache.data[:, :, None]
    return lambda: flash_mla.flash_mla_with_kvcache(
        by_request(case), records, case.table, case.lens, 512, *metadata
    )[0]


def dense_mla(device):
    case = case_on(device, mla(), KV_LENS)
    return case, flash_mla_call(case)


def fp8_mla(device):
    case = case_on(device, mla("fp8"), KV_LENS)
    q, metadata = case.q.to(torch.float8_e4m3fn), flash_mla.get_mla_metadata_dense_fp8(case.lens, 16, 1)
    case.q, operands = q.bfloat16(), (by_request(case, q), case.cache.data[:, :, None], case.table, case.lens)
    case.expected = partial(case.expected, eight_bits="p" * (device == "cuda"))
    return case, lambda: flash_mla.flash_mla_with_kvcache_fp8(*operands, 512, *metadata)[0]


def cutlass_mla(device):
    case = case_on(device, mla(), KV_LENS)
    operands = *case.q.tensor_split([512], 2), case.cache.data, case.lens, case.table, None, case.scale, -1
    return case, lambda: vllm.sm100_cutlass_mla_decode(*case.outputs().values(), *operands)


def with_kvcache(device):
    case = case_on(device, gqa(), KV_LENS)
    options = {"cache_seqlens": case.lens, "page_table": case.table, "scheduler_metadata": case.lens.clone()}
    return case, lambda: flash_attn.flash_attn_with_kvcache(
        by_request(case), case.cache.k, case.cache.v, **options
    )


def overwrite(case, table, kv_lens):
    """Through `data`, whose writes torch counts no more than a custom kernel's."""
    case.table.data.copy_(table)
    case.lens.data.copy_(int32(kv_lens, case.device))
    case.kv_lens, case.stored = kv_lens, case.lens.clone()
    case.find_slots()


def steps(case):
    """The first step; other pages with the same lengths; the same pages with other lengths; both."""
    table = case.table.clone()
    for order, kv_lens in (
        ([0, 1, 2], [650, 650, 130]),
        ([1, 0, 2], [650, 650, 130]),
        ([1, 0, 2], [3, 700, 0]),
        ([2, 0, 1], [129, 1, 650]),
    ):
        overwrite(case, table[order], kv_lens)
        yield case.expected()


def capture(call):
    """A graph's first call plans, and the later ones find its work list."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        outs = [call() for _ in range(2)]
    return graph, outs


every_decode = pytest.mark.parametrize("make", [dense_mla, fp8_mla, cutlass_mla, with_kvcache])


@every_decode
@pytest.mark.parametrize("inference", [False, True])
def test_eager_calls(device, make, inference):
    with torch.inference_mode(inference):
        case, call = make(device)
        for expected in steps(case):
            check(expected, out := call())
            assert_same_bits([call()], [out])


@every_decode
def test_two_graphs_with_one_metadata_object(gpu, make):
    case, call = make(gpu)
    call()
    first, second = capture(call), capture(call)
    for step, expected in enumerate(steps(case)):
        graph, outs = first if step == 2 else second
        graph.replay()
        for out in *outs, call():
            check(expected, out)


def test_lengths_that_change_within_a_graph(gpu):
    case, call = dense_mla(gpu)
    call()
    graph, outs = capture(lambda: (case.lens.sub_(60), call())[1])
    graph.replay()
    overwrite(case, case.table, [length - 120 for length in KV_LENS])
    check(case.expected(), outs[1])


def test_calls_of_other_shapes_with_one_metadata_object(device):
    metadata = flash_mla.get_mla_metadata()
    for heads, queries, causal in (
        (16, 1, True),
        (16, 2, True),
        (16, 2, False),
        (32, 1, False),
        (128, 1, False),
    ):
        case = case_on(device, mla(heads=heads), KV_LENS, queries)
        operands = by_request(case), case.cache.data[:, :, None], case.table, case.lens, 512
        check(case.expected(causal), flash_mla.flash_mla_with_kvcache(*operands, *metadata, causal=causal)[0])


def test_a_prefix_that_is_shared_and_then_is_not(device):
    """On a GPU, only a step of 256 MB looks for shared prefixes."""
    case = case_on(device, mla(), [1024] * 4 if device == "cpu" else [32768] * 8)
    call, own = flash_mla_call(case), case.table.clone()
    shared = own[:1].expand_as(own)
    for table in shared, own, shared:
        overwrite(case, table, case.kv_lens)
        check(case.expected(), call())


@pytest.mark.parametrize("sparse", [False, True])
@pytest.mark.parametrize("kv_lens", [[256, 256], [256, 256, 100]], ids=["even", "ragged"])
@torch.inference_mode()
def test_msa_reads_kv_indices(device, kv_lens, sparse):
    case = case_on(device, gqa("bf16", 32, 2, page=128), kv_lens)
    used = case.table < case.cache.num_pages
    plan = msa.fmha_sm100_plan(torch.ones_like(case.lens), case.lens, 32, 2, page_size=128, device=device)
    kv_indices, blocks = case.table[used], int32([[[0]] * 2] * len(kv_lens), device) if sparse else None
    operands = case.q, case.cache.k.transpose(1, 2), case.cache.v.transpose(1, 2), plan, kv_indices, blocks
    msa.fmha_sm100(*operands)
    graphs = [capture(lambda: msa.fmha_sm100(*operands)[0]) for _ in range(2 * (device != "cpu"))]
    overwrite(case, case.table[[1, 0, 2][: len(kv_lens)]], kv_lens)
    kv_indices.copy_(case.table[used])
    for graph, outs in reversed(graphs):
        graph.replay()
        check(case.expected(blocks=blocks), outs[1])
    check(case.expected(blocks=blocks), msa.fmha_sm100(*operands)[0])
