"""One long request whose MLA cache is spread over all ranks: a chunked prefill, then decode.

    torchrun --nproc-per-node 4 examples/context_parallel.py

It uses NCCL if each rank can have a GPU, and otherwise gloo on the CPU.
"""

import argparse
import os
from datetime import timedelta

import torch
import torch.distributed as dist

import latens
from latens.distributed import ContextParallel

PAGE, HEADS, SCALE = 64, 16, 192**-0.5


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--chunks", type=int, default=4, help="of the prompt")
    parser.add_argument("--chunk", type=int, default=128, help="tokens in each")
    parser.add_argument("--decode", type=int, default=8, help="tokens after the prompt")
    args = parser.parse_args()
    if "LOCAL_RANK" not in os.environ:
        parser.error("start it with torchrun")
    steps = [args.chunk] * args.chunks + [1] * args.decode
    if args.chunk < 1 or not steps:
        parser.error("--chunk must be positive, and so must --chunks or --decode")

    device = torch.device("cpu")
    if torch.cuda.device_count() >= int(os.environ["LOCAL_WORLD_SIZE"]):
        device = torch.device("cuda", int(os.environ["LOCAL_RANK"]))
        torch.cuda.set_device(device)
    dist.init_process_group("gloo" if device.type == "cpu" else "nccl", timeout=timedelta(seconds=60))
    ranks = ContextParallel()

    def paged(tokens: int) -> tuple[latens.MLACache, torch.Tensor]:
        pages = tokens // PAGE + 1
        table = torch.arange(pages, dtype=torch.int32, device=device)[None]
        return latens.MLACache(pages, PAGE, format="fp8", device=device), table

    shard, table = paged(ranks.held(sum(steps)))
    whole, whole_table = paged(sum(steps))  # only to check the result
    torch.manual_seed(0)  # a model would give every rank the same activations
    length, error = 0, 0.0
    for count in steps:
        positions = torch.arange(length, length + count, device=device)
        length += count
        kv_lens = torch.tensor([length], dtype=torch.int32, device=device)
        latent, rope = torch.randn(count, 576, device=device).tensor_split([512], 1)
        q = torch.randn(count, HEADS, 576, device=device, dtype=torch.bfloat16)

        shard.append(latent, rope, ranks.slots(shard, table, torch.zeros_like(positions), positions))
        out, _ = ranks.attention(q, shard, table, kv_lens, scale=SCALE)

        whole.append(latent, rope, positions)
        alone, _ = latens.attention(q, whole, whole_table, kv_lens, scale=SCALE, out_dtype=torch.float32)
        error = max(error, float((out - alone).norm() / alone.norm()))

    if dist.get_rank() == 0:
        share = f"rank 0 holds {ranks.held(length)} of {length} tokens"
        print(f"{dist.get_world_size()} ranks on {device.type}; {share}")
        print(f"Largest relative difference from one cache: {error:.2e}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
