"""Evidence from a vector environment, whose copies might share their luck within a round.

It comes in blocks of several rounds, which are compared with each other. Their episodes then count in turn, so that no
verdict rests on one round.
"""

from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from spar.arrays import Array
from spar.certification.outcomes import NOTHING
from spar.certification.stats.rounds import require_independent_copies
from spar.simulation.seeds import EVIDENCE, seed_of

ROUNDS, _MOST_COMPARED = 10, 1000


class Vector(NamedTuple):
    copies: int
    """Zero for a plain environment."""
    seeded_apart: bool
    """Whether each copy is a plain environment with a seed of its own."""


class Blocks:
    def __init__(self, vector: Vector, first: int, episodes: range, policies: int) -> None:
        self._first, self._episodes, self._policies = first, episodes, policies
        self._rounds = ROUNDS if first >= EVIDENCE.start and not vector.seeded_apart else 1  # screening is no evidence
        size = self._rounds * vector.copies
        self._starts = range(episodes.start - episodes.start % size, episodes.stop if episodes else 0, size)
        self._played, self._done = list[Array](), 0

    def requests(self) -> Iterator[dict[str, Any]]:
        numbers = (self._first + start + at for start in self._starts for at in range(self._rounds))
        return ({"do": "play", "seeds": [seed_of(number)]} for number in numbers)

    def add(self, outcomes: Array) -> Array:
        """Takes a round of each policy. Returns the wanted episodes of each, once their block is whole."""
        if not len(outcomes):
            return NOTHING
        self._played = [*self._played[-_MOST_COMPARED:], outcomes.reshape(self._policies, -1)]
        self._done += 1
        if self._done % self._rounds:
            return NOTHING
        block, number = np.stack(self._played[-self._rounds :], axis=2), self._done // self._rounds - 1
        if self._rounds > 1 and (number + 1) & number == 0:  # after 1, 2, 4 … blocks
            require_independent_copies(_watched(np.stack(self._played, axis=1)))
        start = self._starts[number]
        return block.reshape(self._policies, -1)[
            :, max(self._episodes.start - start, 0) : self._episodes.stop - start
        ].ravel()


def _watched(outcomes: Array) -> Iterator[Array]:
    """All that a verdict can rest on, as [rounds, copies]."""
    for name in outcomes.dtype.names or ():
        yield from (own := np.nan_to_num(outcomes[name].astype(float)))
        yield from np.diff(own, axis=0)
