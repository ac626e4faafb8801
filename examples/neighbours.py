"""Varies one size at a time around the benchmark's rows, and marks the shapes that fall behind.

python examples/neighbours.py [WORD]    # only the series whose names have WORD
"""

import sys
from collections.abc import Iterable, Iterator

import torch

from latens import bench

CLIFF = 0.8  # of the rate of the slower neighbour
TOKENS = 2**19
Series = tuple[str, dict[int, str]]


def vary(pattern: str, values: Iterable[int], total: int = TOKENS) -> Series:
    """`{0}` takes each value, and `{1}` what is left of `total`."""
    return pattern.format("N", "M"), {value: pattern.format(value, total // value) for value in values}


def series() -> Iterator[Series]:
    for kind, total in ("mla-nvfp4", TOKENS), ("mla-bf16", TOKENS // 2), ("gqa-bf16", TOKENS // 4):
        yield vary(kind + "-{0}x{1}", [1, 3, 7, 23, 67, 100, 133, 201, 265, 397, 531, 1001], total)
        yield vary(kind + "-37x{0}", [257, 701, 1500, 3001, 4096, 4097, 9001])
        yield vary(kind + "-p{0}-64x4096", [1, 2, 3, 4, 8, 12, 16, 24, 48, 64, 100, 256])
    for kind in "mla-nvfp4", "mla-fp8", "mla-bf16":
        yield vary(kind + "-h{0}-64x4096", [1, 7, 9, 16, 17, 20, 32, 33, 48, 64, 65, 96, 128, 129])
    for kind in "gqa-bf16", "gqa-nvfp4":
        yield vary(kind + "-h{0}-32x4096", [8, 24, 56, 72, 128, 136, 264])
        yield vary(kind + "-q{0}-32x4096", [1, 2, 3, 5, 8, 9, 17, 33])
        yield vary(kind + "-h{0}-kv{0}-{1}x4096", [1, 3, 5, 12, 28, 40, 71], 284)
    yield vary("gqa-nvfp4-p{0}-64x4096", [1, 3, 8, 12, 16, 24, 64, 100])
    for kind in "gqa-bf16", "gqa-nvfp4":
        yield vary(kind + "-d{0}-32x4096", [64, 80, 96, 128, 160, 256])
    yield vary("prefill-{1}x{0}", [127, 300, 513, 1000, 1024, 1025, 2500, 4099], 2**14)
    yield vary("prefill-h{0}-2x4096", [8, 24, 32, 40, 56, 64])
    for kind in "chunk", "chunk-nvfp4":
        yield vary(kind + "-q{0}", [33, 100, 257, 500, 545, 1000, 2049])
        yield vary(kind + "-p{0}", [1, 3, 8, 16, 24, 100, 256])
    for kind in "nvfp4", "fp8":
        yield vary(kind + "-{0}x11008x4096", [1, 2, 8, 9, 16, 17, 33, 64, 65, 129, 257, 513, 1000])


def main(word: str = "") -> None:
    if not torch.cuda.is_available():
        raise SystemExit("This needs a GPU.")
    gpu = torch.device("cuda")
    limits = bench.timing.limits(gpu)
    print(f"{torch.cuda.get_device_name()}. N: µs (share of the card's limit), and ! for a cliff")
    for title, names in series():
        if word not in title:
            continue
        suites = bench.select(list(names.values()), gpu)
        rows = [suite.measure(name, gpu, peers=False) for name, suite in suites.items()]
        bench.set_shares(rows, limits)
        shares = [row.share for row in rows]
        cells = []
        for i, (value, row, share) in enumerate(zip(names, rows, shares, strict=True)):
            slower = min(shares[j] for j in (i - 1, i + 1) if 0 <= j < len(rows))
            cells.append(f"{value}: {row.us:.0f} ({share:.0%}){'!' * (share < CLIFF * slower)}")
        print(title, *cells, sep="  ")


if __name__ == "__main__":
    main(*sys.argv[1:])
