"""Small calls of every kernel family, for compute-sanitizer. Results are the other tests' concern.

    PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool memcheck python tests/sanitize.py [GLOB ...]

Without torch's cache each tensor is an allocation of its own, so a read past its end is seen.
"""

import fnmatch
import sys
import tempfile
from functools import partial
from pathlib import Path

import torch

import latens
from fuzz import moved
from support import checkpoints, prefix_cases, sparse_cases
from support.cases import Backend, Case
from support.fuzz_calls import KINDS, projected_mla
from support.fuzz_draw import Draw
from support.workloads import WORK

SEEDS = 100


def family(name, backend):
    WORK[name](Backend(backend, "cuda"))()


def random_call(seed, backend):
    """`mla` has no kernel of its own, and cuBLAS crashes racecheck and writes where initcheck cannot see."""
    draw = Draw(seed, Backend(backend, "cuda"))
    kinds = {kind: weight for kind, weight in KINDS.items() if kind is not projected_mla}
    (kind,) = draw.choices(list(kinds), list(kinds.values()))
    draw.room /= 4
    call = kind(draw)
    call.function(**moved(call.arguments, "cuda"))


def generation(weights):
    with tempfile.TemporaryDirectory() as folder:
        path = checkpoints.write(Path(folder), "qwen3", hidden_size=512, intermediate_size=1024)
        list(latens.Model.load(path, weights, device="cuda").generate("Once upon", 3, seed=1))


def inverted():
    shape, block_size, k = sparse_cases.INVERTED[0]
    case = Case(Backend("auto", "cuda"), shape, [2700, 900], [2100, 1])
    case.run(**sparse_cases.draw(case, k, block_size))


def groups():
    prefix_cases.sharing(Backend("auto", "cuda"), prefix_cases.SHAPES[1]).run()


PARTS = {"auto-inverted": inverted, "auto-groups": groups}
PARTS |= {f"auto-generate-{weights}": partial(generation, weights) for weights in ("bf16", "nvfp4")}
for backend in "auto", "portable":
    PARTS |= {f"{backend}-family-{name}": partial(family, name, backend) for name in WORK}
    PARTS |= {f"{backend}-seed-{seed}": partial(random_call, seed, backend) for seed in range(SEEDS)}

if __name__ == "__main__":
    for glob in sys.argv[1:] or ["*"]:
        for name in fnmatch.filter(PARTS, glob):
            print(name, flush=True)
            PARTS[name]()
            torch.cuda.synchronize()
    print("All ran")
