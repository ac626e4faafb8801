"""Times each drop-in beside the native call that does its work: in a CUDA graph, and on the host when eager.

python examples/drop_in_speed.py
"""

import statistics
import time
from collections.abc import Callable, Iterator
from functools import partial

import torch

import latens
from latens.bench.timing import microseconds
from latens.compat import flash_attn, flash_mla, msa, vllm

GPU = torch.device("cuda")
Call = Callable[[], object]
Pair = tuple[str, Call, Call]  # a name, the native call and the drop-in


def gaussian(*shape: int) -> torch.Tensor:
    return torch.randn(shape, dtype=torch.bfloat16, device=GPU)


def batch_of(requests: int, length: int, page: int) -> tuple[torch.Tensor, torch.Tensor]:
    table = torch.randperm(requests * length // page, dtype=torch.int32, device=GPU).view(requests, -1)
    return table, table.new_full((requests,), length)


def chosen(rows: int, count: int, k: int) -> torch.Tensor:
    return torch.rand(rows, count, device=GPU).topk(k).indices.sort().values.int()


def mla_decodes(requests: int, length: int, heads: int) -> Iterator[Pair]:
    name, (table, lens) = f"{heads} heads, {requests} x {length}", batch_of(requests, length, 64)
    records, q = gaussian(table.numel(), 64, 1, 576), gaussian(requests, 1, heads, 576)
    operands = q[:, 0], latens.MLACache.wrap(records[:, :, 0], format="bf16")
    yield (
        f"flash_mla_with_kvcache, {name}",
        partial(latens.plan(*operands, table, lens), *operands, scale=576**-0.5),
        partial(
            flash_mla.flash_mla_with_kvcache, q, records, table, lens, 512, *flash_mla.get_mla_metadata()
        ),
    )
    out, lse = gaussian(requests, heads, 512), torch.empty(requests, heads, device=GPU)
    parts = *q[:, 0].tensor_split([512], 2), records[:, :, 0]
    yield (
        f"sm100_cutlass_mla_decode, {name}",
        partial(latens.attention, *operands, table, lens, scale=0.04),
        partial(vllm.sm100_cutlass_mla_decode, out, lse, *parts, lens, table, lens, 0.04, -1),
    )


def sparse_mla() -> Iterator[Pair]:
    (table, lens), q = batch_of(128, 8192, 64), gaussian(128, 1, 128, 576)
    cache, tokens = (
        latens.MLACache(table.numel(), 64, format="fp8_block", device=GPU),
        chosen(128, 8192, 2048),
    )
    cache.append(gaussian(2**20, 512), gaussian(2**20, 64), torch.arange(2**20, device=GPU))
    slots = (table.gather(1, tokens.long() // 64) * 64 + tokens % 64)[:, None]
    operands = q, cache.data[:, :, None], None, None, 512, *flash_mla.get_mla_metadata()
    yield (
        "flash_mla_with_kvcache, sparse, 128 heads, 128 x 2048",
        partial(latens.attention, q[:, 0], cache, table, lens, scale=576**-0.5, tokens=tokens),
        partial(flash_mla.flash_mla_with_kvcache, *operands, is_fp8_kvcache=True, indices=slots),
    )
    q, kv, tokens = gaussian(1024, 128, 576), gaussian(8192, 1, 576), chosen(1024, 8192, 2048)
    operands = q, latens.MLACache.wrap(kv.view(1, -1, 576), format="bf16"), *batch_of(1, 8192, 8192)
    native = partial(latens.attention, *operands, scale=0.04, causal=False, tokens=tokens)
    drop_in = partial(flash_mla.flash_mla_sparse_fwd, q, kv, tokens[:, None], 0.04)
    yield "flash_mla_sparse_fwd, 128 heads, 1024 x 2048", native, drop_in
    yield "flash_mla_sparse_fwd, without max_logits", native, partial(drop_in, return_max_logits=False)


def per_head() -> Iterator[Pair]:
    (table, lens), q = batch_of(64, 4096, 128), gaussian(64, 1, 64, 128)
    k, v = gaussian(2, table.numel(), 4, 128, 128)
    cache = latens.KVCache.wrap(k.transpose(1, 2), v.transpose(1, 2), format="bf16")
    native = partial(latens.attention, q[:, 0], cache, table, lens, scale=128**-0.5)
    drop_in = partial(
        flash_attn.flash_attn_with_kvcache, q, cache.k, cache.v, cache_seqlens=lens, block_table=table
    )
    yield "flash_attn_with_kvcache, 64 / 4 heads, 64 x 4096", native, drop_in
    yield (
        "flash_attn_with_kvcache, 64 / 4 heads, 8 x 4096",
        partial(latens.attention, q[:8, 0], cache, table[:8], lens[:8], scale=128**-0.5),
        partial(drop_in.func, q[:8], cache.k, cache.v, cache_seqlens=lens[:8], block_table=table[:8]),
    )
    plan = msa.fmha_sm100_plan(torch.ones_like(lens), lens, 64, 4, page_size=128, kv_block_num=16)
    blocks = chosen(64 * 4, 32, 16).view(64, 4, 16)
    drop_in = partial(msa.fmha_sm100, q[:, 0], k, v, plan, table.flatten(), blocks)
    yield "fmha_sm100, 64 / 4 heads, 64 x 16 blocks", partial(native, blocks=blocks), drop_in
    rows = gaussian(2, 64, 4096, 4, 128)
    drop_in = partial(flash_attn.flash_attn_with_kvcache, q, *rows, cache_seqlens=lens)
    yield (
        "flash_attn_with_kvcache, 64 x 4096, cache_leftpad",
        native,
        partial(drop_in, cache_leftpad=torch.zeros_like(lens)),
    )
    cache = latens.KVCache.wrap(*gaussian(2, table.numel(), 128, 4, 80), format="bf16")
    operands = gaussian(64, 1, 64, 72), *gaussian(2, table.numel(), 128, 4, 72)
    yield (
        "flash_attn_with_kvcache, 64 x 4096, head size 72 beside 80",
        partial(latens.attention, gaussian(64, 64, 80), cache, table, lens, scale=80**-0.5),
        partial(flash_attn.flash_attn_with_kvcache, *operands, cache_seqlens=lens, block_table=table),
    )
    starts = torch.tensor([0, 4096], dtype=torch.int32, device=GPU)
    operands = gaussian(4096, 32, 128), *gaussian(2, 4096, 8, 128), starts, starts
    yield (
        "flash_attn_varlen_func, 32 / 8 heads, 4096 causal",
        partial(latens.varlen_attention, *operands, scale=128**-0.5),
        partial(flash_attn.flash_attn_varlen_func, *operands, 4096, 4096, causal=True),
    )


def host_microseconds(call: Call, rounds: int = 9, count: int = 20) -> float:
    """Few enough calls are queued at a time that none waits for the GPU."""
    samples = []
    for _ in range(rounds):
        torch.cuda.synchronize()
        start = time.perf_counter()
        for _ in range(count):
            call()
        samples.append((time.perf_counter() - start) / count * 1e6)
    return statistics.median(samples)


@torch.inference_mode()
def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("This needs a GPU.")
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}; times in µs\n")
    print("| Drop-in | Graph: native | Drop-in | Change | Host: native | Drop-in |\n|" + "---|" * 6)
    decodes = [mla_decodes(*sizes) for sizes in [(128, 4096, 16), (128, 4096, 128), (1, 4096, 16)]]
    for pairs in *decodes, sparse_mla(), per_head():
        for name, *calls in pairs:
            native, drop_in = (microseconds([call], GPU) for call in calls)
            hosts = " | ".join(f"{host_microseconds(call):.1f}" for call in calls)
            print(f"| {name} | {native:.1f} | {drop_in:.1f} | {drop_in / native - 1:+.1%} | {hosts} |")
    q, cache = gaussian(128, 16, 576), latens.MLACache(8192, 64, device=GPU)
    plan = latens.plan(q, cache, *batch_of(128, 4096, 64))
    out, lse = plan(q, cache, scale=0.04)
    print("\nHost time")
    for name, call in {
        "A plan's call into `out` and `lse`": partial(plan, q, cache, scale=0.04, out=out, lse=lse),
        "One allocation by torch": partial(q.new_empty, out.shape),
        "One kernel by torch": lse.neg_,
    }.items():
        print(f"{name}: {host_microseconds(call):.1f}")


if __name__ == "__main__":
    main()
