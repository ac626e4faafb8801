"""Small calls of every kernel family, for compute-sanitizer. Results are the other tests' concern.

    PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool memcheck python tests/sanitize.py [PART ...]

Without torch's cache each tensor is an allocation of its own, so a read past its end is seen.
"""

import sys
import tempfile
from pathlib import Path

import torch

import checkpoints
import latens
from cases import Backend
from fuzz import moved
from fuzz_calls import KINDS, Draw
from test_endurance import WORK

SEEDS = 60


def families(backend):
    for prepare in WORK.values():
        prepare(Backend(backend, "cuda"))()


def random_calls(backend, first=0):
    for seed in range(first, first + SEEDS):
        draw = Draw(seed, Backend(backend, "cuda"))
        (kind,) = draw.choices(list(KINDS), list(KINDS.values()))
        draw.room /= 4
        call = kind(draw)
        call.function(**moved(call.arguments, "cuda"))


def generation():
    with tempfile.TemporaryDirectory() as folder:
        path = checkpoints.write(Path(folder))
        for weights in "bf16", "nvfp4":
            list(latens.Model.load(path, weights, device="cuda").generate("Once upon", 3, seed=1))


PARTS = {
    "tuned": lambda: families("auto"),
    "portable": lambda: families("portable"),
    "random": lambda: random_calls("auto"),
    "random_portable": lambda: random_calls("portable", SEEDS),
    "generation": generation,
}

if __name__ == "__main__":
    for part in sys.argv[1:] or PARTS:
        PARTS[part]()
        torch.cuda.synchronize()
        print(part, "ran", flush=True)
