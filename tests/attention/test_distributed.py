"""Context parallelism in real processes, which meet through a file and talk over loopback."""

import os
import subprocess
import sys
import time
from datetime import timedelta
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
import torch.multiprocessing

from latens.distributed import ContextParallel
from support.cases import Backend, Case, fill, gqa, int32, mla
from support.reference import held_positions

EXAMPLE = Path(__file__).parents[2] / "examples" / "context_parallel.py"
LOOPBACK = {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
# Decode, a chunk of a prefill, a whole one, no keys, no queries, and too few keys to reach every rank.
KV_LENS, QUERY_LENS = [300, 150, 21, 0, 9, 1], [1, 40, 21, 1, 0, 1]


def join(folder, rank, world, transport="gloo", seconds=120):
    os.environ.update(LOOPBACK)
    torch.set_num_threads(1)
    timeout = timedelta(seconds=seconds)
    dist.init_process_group(transport, f"file://{folder}/store", timeout, world, rank)


def shard_of(case, ranks):
    """This rank's cache and page table. The pages that it does not need are missing."""
    page = case.shape.page
    counts = [-(-ranks.held(length) // page) for length in case.kv_lens]
    assert [ranks.held(n) for n in case.kv_lens] == [
        len(held_positions(n, ranks.shard)) for n in case.kv_lens
    ]
    used = torch.arange(max(counts)) < torch.tensor(counts)[:, None]
    table = torch.full(used.shape, 2**31 - 1).masked_scatter(used, torch.arange(sum(counts)).flip(0))
    table, cache = table.to(case.device, torch.int32), fill(case.shape.cache(sum(counts) + 1, case.device))
    requests = torch.arange(len(counts), device=case.device).repeat_interleave(case.lens)
    positions = torch.cat([torch.arange(length, device=case.device) for length in case.kv_lens])
    dim = case.shape.value_dim
    parts = (case.v[:, 0], case.k[:, 0, dim:]) if case.shape.mla else (case.k, case.v)
    cache.append(*parts, ranks.slots(cache, table, requests, positions), method="nearest")
    return cache, table


def check_against_one_process(backend):
    rank, world = dist.get_rank(), dist.get_world_size()
    for shape, lens, interleave, names in [
        (mla("nvfp4", 8), (KV_LENS, QUERY_LENS), 1, ()),
        (gqa("bf16", 8, 2, 64), (KV_LENS, QUERY_LENS), 16, ("window", "softcap", "sinks")),
        (gqa("fp8", 3, 1, 64), ([40, 7], [5, 2]), 4, ("tree_mask",)),  # rows that do not divide evenly
        (mla("bf16", 4), ([3], 1), 64, ()),  # all but rank 0 have no page at all
    ]:
        case, ranks = Case(backend, shape, *lens), ContextParallel(interleave=interleave)
        options = case.options(*names)
        expected = case.expected(**options)
        operands = *shard_of(case, ranks), case.lens, case.starts
        out, lse = ranks.attention(case.q, *operands, scale=case.scale, **options)
        assert out.dtype == case.q.dtype
        expected.check(out, lse)
        if shape.heads % world == 0:
            q = case.q.chunk(world, 1)[rank]
            own = ranks.attention(q, *operands, scale=case.scale, split_heads=True, **options)
            assert torch.equal(own[0], out.chunk(world, 1)[rank])
            assert torch.equal(own[1], lse.chunk(world, 1)[rank])
        wide, _ = ranks.attention(case.q, *operands, scale=case.scale, out_dtype=torch.float32, **options)
        assert wide.dtype == torch.float32
        expected.check(wide, lse)


def matching_rank(rank, folder, world):
    join(folder, rank, world)
    check_against_one_process(Backend("cpu", "cpu"))
    dist.destroy_process_group()


def start(function, *args, world):
    """The ranks are forks of one process that has imported torch, which saves each of them doing so."""
    torch.multiprocessing.set_forkserver_preload(["torch", "latens"])
    return torch.multiprocessing.start_processes(function, args, world, join=False, start_method="forkserver")


@pytest.mark.parametrize("world", [2, 4])
def test_ranks_match_one_process(tmp_path, world):
    ranks = start(matching_rank, tmp_path, world, world=world)
    while not ranks.join():
        pass


def failing_rank(rank, folder, fate):
    join(folder, rank, 3)
    ranks = ContextParallel(dist.new_group(timeout=timedelta(seconds=3)))
    case = Case(Backend("cpu", "cpu"), gqa(), [50])
    operands = case.q, *shard_of(case, ranks), case.lens
    dist.barrier()
    if rank == 1:
        time.sleep(100 if fate == "stalls" else 0)
        os._exit(1)
    begin = time.monotonic()
    with pytest.raises(RuntimeError):
        ranks.attention(*operands, scale=1.0)
    (folder / f"seconds{rank}").write_text(str(time.monotonic() - begin))


@pytest.mark.parametrize("fate", ["dies", "stalls"])
def test_a_lost_rank_gives_the_others_an_error(tmp_path, fate):
    processes = start(failing_rank, tmp_path, fate, world=3).processes
    try:
        for rank in 0, 2:
            processes[rank].join(60)
            assert float((tmp_path / f"seconds{rank}").read_text()) < 10
    finally:
        for process in processes:
            process.kill()


@pytest.fixture
def alone(tmp_path, monkeypatch):
    def enter(transport):
        for name, value in LOOPBACK.items():
            monkeypatch.setenv(name, value)
        dist.init_process_group(transport, f"file://{tmp_path}/store", world_size=1, rank=0)

    yield enter
    dist.destroy_process_group()


def test_nccl_at_world_size_one(gpu, alone):
    alone("nccl")
    check_against_one_process(Backend("auto", gpu))


def test_bad_input_is_refused_by_name(alone):
    alone("gloo")
    with pytest.raises(ValueError, match="interleave must be at least 1, got 0"):
        ContextParallel(interleave=0)
    ranks, case = ContextParallel(), Case(Backend("cpu", "cpu"), gqa(), [50])
    with pytest.raises(ValueError, match=r"q must have shape \[T, H, D\], got \[8, 128\]"):
        ranks.attention(case.q[0], case.cache, *case.batch, scale=1.0)
    with pytest.raises(TypeError, match="cache must be an MLACache or a KVCache"):
        ranks.attention(case.q, None, *case.batch, scale=1.0)
    with pytest.raises(ValueError, match=r"kv_lens\[0\] must be from 0"):
        ranks.attention(case.q, case.cache, case.table, int32([5000], "cpu"), scale=1.0)
    assert ranks.slots(case.cache, case.table, torch.tensor([0]), torch.tensor([-1])).tolist() == [-1]


@pytest.mark.parametrize(("row", "position"), [(-1, 0), (2, 0), (1, 32)])
def test_a_token_outside_the_page_table_gets_no_slot(alone, device, monkeypatch, row, position):
    alone("gloo")
    operands = gqa().cache(4, device), int32([[0, 1], [3, 2]], device)
    requests, positions = int32([1, row, 99], device), int32([31, position, -1], device)
    if device == "cuda":
        assert ContextParallel().slots(*operands, requests, positions).tolist() == [47, -1, -1]
        monkeypatch.setenv("LATENS_CHECK", "1")
    with pytest.raises(ValueError, match=f"got position {position} of request {row}"):
        ContextParallel().slots(*operands, requests, positions)
    assert ContextParallel().slots(*operands, requests[[0, 2]], positions[[0, 2]]).tolist() == [47, -1]
    with pytest.raises(TypeError, match="positions must be int32 or int64"):
        ContextParallel().slots(*operands, requests, positions.float())


def test_the_example_under_torchrun():
    launch = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--local-addr=127.0.0.1"]
    launch += ["--rdzv-backend=c10d", "--rdzv-endpoint=127.0.0.1:0"]
    result = subprocess.run(
        [sys.executable, *launch, EXAMPLE, "--chunks=2", "--chunk=33", "--decode=3"],
        env=os.environ | LOOPBACK | {"CUDA_VISIBLE_DEVICES": ""},
        capture_output=True,
        text=True,
        check=False,
    )
    assert "2 ranks on cpu; rank 0 holds 35 of 69 tokens" in result.stdout, result.stderr
    assert float(result.stdout.split()[-1]) < 4e-3
