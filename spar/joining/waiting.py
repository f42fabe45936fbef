"""What waits on disk: open episodes, and what is needed to match records to them."""

from itertools import takewhile
from typing import Any

import numpy as np

from spar.arrays import Array
from spar.columns import numbers
from spar.joining.checkpoint import Run
from spar.joining.id_state import needed_until
from spar.joining.packs import Packs
from spar.joining.runs import MOST, Runs, keys_of

REMEMBERED_IDS = 10_000_000
"""Beyond the open episodes, at least this many ids and event ids are remembered."""
_MIB = 2**20
_CLOSING_EPISODES, _CLOSING_BYTES = 50_000, 16 * _MIB


class Waiting:
    def __init__(self, packs: Packs, runs: dict[str, list[Run]]) -> None:
        self.all: dict[str, Runs] = {}

        def opened(name: str, largest_run: int, **options: Any) -> Runs:
            return self.all.setdefault(name, Runs(packs, runs.get(name, []), largest_run * _MIB, **options))

        self.ids = opened("ids", 256, mark=needed_until, latest_only=True)
        """An `IdState` by the hash of its id."""
        self.events = opened("events", 128, mark=lambda own: int(numbers(own, "head").max()), latest_only=True)
        """The episode that each event id went to."""
        self.steps, self.rewards = opened("steps", 32), opened("rewards", 32)
        """By episode."""
        self.doubts = opened("doubts", 32, mark=lambda own: int(numbers(own, "time").max()))
        """By the hash of an id: the times of rewards that several of its episodes could have earned."""
        self.agenda = opened("agenda", 8, mark=lambda own: int(numbers(own, "episode").min()))
        """Episodes by the time at which they are due."""
        self.segments = opened("segments", 32, latest_only=True)
        """The hashes of the segments that have been joined to their ends."""

    def due(self, after: int, until: int) -> tuple[Array, Array, int]:
        """The next episodes that are due, in the order that they began; their due times; and the time reached."""
        until = self.agenda.reach(after + 1, until, _CLOSING_EPISODES)
        entries = self.agenda.between(after + 1, until)
        due, episodes = keys_of(entries), numbers(entries, "episode")
        order = np.argsort(episodes, kind="stable")
        due, episodes = due[order], episodes[order]
        if (cancels := numbers(entries, "cancels", False)[order]).any():
            firsts = np.flatnonzero(np.append(True, (due[1:] != due[:-1]) | (episodes[1:] != episodes[:-1])))
            stand = firsts[np.add.reduceat(1 - 2 * cancels, firsts) > 0]
            due, episodes = due[stand], episodes[stand]
        if (sizes := self.steps.sizes(episodes)).sum() > _CLOSING_BYTES:
            order = np.argsort(due)
            until = int(due[order[np.searchsorted(np.cumsum(sizes[order]), _CLOSING_BYTES).clip(max=len(due) - 1)]])
        return episodes[due <= until], due[due <= until], until

    def flush(self, closed: int) -> None:
        """Writes what is new, and lets go of what no open episode needs."""
        self.agenda.flush(closed + 1)
        oldest = min((part.mark for part in self.agenda.parts), default=MOST)
        self.steps.flush(oldest)
        self.rewards.flush(oldest)
        self.doubts.drop(lambda part: part.mark < oldest)
        for runs, needed_from in ((self.ids, closed), (self.events, oldest)):
            spent = list(takewhile(lambda run: max(part.mark for part in run) < needed_from, runs.runs))  # noqa: B023
            rows = [sum(part.rows for part in run) for run in spent]
            while sum(rows[1:]) >= REMEMBERED_IDS:
                del runs.runs[0], rows[0]
        for runs in (self.ids, self.events, self.doubts, self.segments):
            runs.flush()
