"""How well a model predicts a text, and how far it is from another."""

import math
from array import array
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from latens._decoder.network import Network

WINDOW = 2048
ROWS = 128  # of logits at a time

# Gives a sequence's logits, as `logits_of` does.
Reader = Callable[[Sequence[int]], Iterator[Tensor]]


class Quality(NamedTuple):
    perplexity: float
    kl: float  # from the first network, in nats a token
    same_top: float  # the share of tokens where both like the same one best


def logits_of(network: Network, ids: Sequence[int]) -> Iterator[Tensor]:
    """Float32 [tokens, vocabulary], some rows at a time."""
    decoder = network.decoder(len(ids))
    for first in range(0, len(ids), ROWS):
        part = list(ids[first : first + ROWS])
        logits = torch.empty(len(part), network.config.vocabulary, dtype=torch.float32, device=network.device)
        decoder.feed(part, logits)
        yield logits


def windows_of(ids: "array[int]", start: list[int], context: int) -> list[Sequence[int]]:
    """Each begins with BOS, or else with the token before it, so that a token is predicted once."""
    step = min(WINDOW, context)
    firsts = range(0 if start else 1, len(ids), step)
    return [array("i", start or [ids[first - 1]]) + ids[first : first + step] for first in firsts]


def compare(
    networks: Sequence[Network],
    windows: Sequence[Sequence[int]],
    *,
    given: int = 1,
    advance: Callable[[int], object] = lambda tokens: None,
) -> list[Quality]:
    """Scores each window's tokens after the first `given`."""
    scores = compare_readers([partial(logits_of, network) for network in networks], windows, given, advance)
    if not all(math.isfinite(figure) for score in scores for figure in score):
        raise ValueError("the logits must be finite, got NaN or infinity")
    return scores


def compare_readers(
    readers: Sequence[Reader], windows: Sequence[Sequence[int]], given: int, advance: Callable[[int], object]
) -> list[Quality]:
    """Logits that are not finite give figures that are not."""
    sums = torch.zeros(len(readers), 3, dtype=torch.float64)
    for window in windows:
        streams = [read(window[:-1]) for read in readers]
        for first in range(0, len(window) - 1, ROWS):
            scored = slice(max(given - 1 - first, 0), None)
            targets = torch.tensor(window[first + 1 : first + 1 + ROWS])[scored]
            for index, stream in enumerate(streams):
                log_p = next(stream)[scored].log_softmax(-1)
                if index == 0:
                    reference, p, top = log_p, log_p.exp(), log_p.argmax(-1)
                terms = (
                    -log_p.gather(1, targets[:, None].to(log_p.device)).sum(),
                    (p * (reference - log_p)).sum(),
                    (top == log_p.argmax(-1)).sum(),
                )
                sums[index] += torch.stack(terms).cpu()
            advance(len(targets))
    means = (sums / sum(len(window) - given for window in windows)).tolist()
    return [Quality(math.exp(min(loss, 700)), max(kl, 0), same) for loss, kl, same in means]
