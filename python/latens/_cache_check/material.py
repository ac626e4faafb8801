"""What the model reads: prose, and passages of it in which codes are hidden and then asked for."""

import random
from collections.abc import Iterator, Sequence
from itertools import cycle, islice
from typing import NamedTuple

from latens._decoder.text import Text

_OWNERS = ("harbour", "garden", "library", "tower", "market", "bridge", "station", "forest")


class Passage(NamedTuple):
    ids: list[int]
    answers: list[range]  # where in `ids` each code is repeated


class _Statement(NamedTuple):
    ids: list[int]
    code: range  # its place in `ids`


def hide_codes(text: Text, ids: Sequence[int], codes: int, context: int) -> list[Passage]:
    """Passages of `context` tokens, filled from `ids`. They are the same in every run."""
    draw, filler = random.Random(0), cycle(ids)
    passages: list[Passage] = []
    while codes:
        statements = [_state(text, owner, draw) for owner in draw.sample(_OWNERS, min(codes, len(_OWNERS)))]
        # Each comes twice, and half of a passage is left to the filler.
        while (needed := 4 * sum(len(statement.ids) for statement in statements)) > context:
            if len(statements) == 1:
                raise ValueError(
                    f"a hidden code needs a context of {needed}, got {context}; --codes 0 hides none"
                )
            statements.pop()
        passages.append(_passage(text.start, statements, filler, context, draw))
        codes -= len(statements)
    return passages


def _state(text: Text, owner: str, draw: random.Random) -> _Statement:
    lead = f"\nThe secret code of the {owner} is"
    told = f"{lead} {draw.randrange(10**5, 10**6)}"
    return _Statement(list(text.plain(f"{told}.\n")), range(len(text.plain(lead)), len(text.plain(told))))


def _passage(
    start: list[int], statements: list[_Statement], filler: Iterator[int], context: int, draw: random.Random
) -> Passage:
    ids, room = list(start), context - len(start) - 2 * sum(len(statement.ids) for statement in statements)
    gap = 3 * room // (4 * len(statements))  # the last quarter holds no code, so that each is distant
    for statement in statements:
        ids += [*islice(filler, gap), *statement.ids]
    ids += islice(filler, room - gap * len(statements))
    answers = []
    for statement in draw.sample(statements, len(statements)):  # in their own order, position would be a hint
        answers.append(range(len(ids) + statement.code.start, len(ids) + statement.code.stop))
        ids += statement.ids
    return Passage(ids, answers)
