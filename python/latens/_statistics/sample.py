"""The tokens on which a model is measured. They are the same at each start, and never a user's."""

import itertools
import random
from collections.abc import Sequence
from importlib import resources

_RUN = 16  # tokens at consecutive positions
_SHORT = 2048


def prose() -> str:
    return (resources.files(__package__) / "prose.txt").read_text("utf-8")


def token_ids(count: int, vocabulary: int, text: Sequence[int] = ()) -> list[int]:
    """From `text`, or else drawn by Zipf's law, as tokenizers number their tokens by frequency."""
    if text:
        return list(itertools.islice(itertools.cycle(text), count))
    # The first ids are bytes and special tokens, and the last may be padding.
    draw, low, high = random.Random(0), max(min(200, vocabulary // 8), 1), 0.9 * vocabulary
    return [min(int(low * (high / low) ** draw.random()), vocabulary - 1) for _ in range(count)]


def positions(count: int, context: int) -> list[int]:
    """Short runs from 0 on. They span the context, as RoPE makes a key's mean depend on its position.

    Half lie below 2,048 as in short requests, and the others evenly over the doublings above that.
    """

    def position_at(share: float) -> float:
        if context <= 2 * _SHORT:
            return share * context
        return 2 * share * _SHORT if share <= 0.5 else _SHORT * (context / _SHORT) ** (2 * share - 1)

    draw, runs = random.Random(0), -(-count // _RUN)
    found: list[int] = []
    for run in range(runs):
        # Runs at even distances would meet RoPE's fast channels at the same angles.
        first, end = position_at(run / runs), position_at((run + 1) / runs)
        start = max(int(first + draw.random() * max(end - first - _RUN, 0)), found[-1] + 1) if run else 0
        found += range(start, start + _RUN)
    return [min(position, context - 1) for position in found[:count]]
