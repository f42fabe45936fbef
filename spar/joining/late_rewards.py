"""Which episode each late reward belongs to, or why it belongs to none."""

from enum import IntEnum
from typing import Any

import numpy as np
import pyarrow as pa

from spar.arrays import Array
from spar.columns import EMPTY, Table, cells, numbers, present, table_of
from spar.joining.hashing import grouped, hash_pairs, hash_texts
from spar.joining.id_state import IdState
from spar.joining.requests import Requests, before, last_where
from spar.joining.runs import Runs


class Fate(IntEnum):
    """The table of stray rewards holds these names, in lower case."""

    JOINED = 0
    TOO_LATE = 1
    UNMATCHED = 2
    DUPLICATE = 3
    NO_SUCH_STEP = 4
    CONFLICT = 5
    """Its event id has been counted, with another step or value."""
    PAST_HORIZON = 6


_NAMES = pa.array([fate.name.lower() for fate in Fate])


def strays(fates: Array, closed: Array, episode: Array, step: Array, **columns: Any) -> Table:
    """Rows for the table of stray rewards. A `step` of -1 is none."""
    named = {"fate": _NAMES.take(fates), "step": pa.array(step.astype(np.int64), mask=step < 0)}
    return pa.table(
        {"closed": closed, "started": episode} | named | {k: v for k, v in columns.items() if v is not None}
    )


class LateRewards:
    """Each attribute has a row for each reward, by id and then by time."""

    def __init__(
        self,
        records: Table,
        times: Array,
        keys: Array,
        requests: Requests,
        sources: Array,
        after: Array,
        horizon: int | None,
    ) -> None:
        """`sources` has each reward's index among the records, and `after` the row of `requests` that it follows."""
        self._records, self._requests, self._horizon = records, requests, horizon
        step, value = numbers(records, "step", -1)[sources], numbers(records, "late_reward", np.nan)[sources]
        placeable = np.ones(len(sources), bool)
        # Some clients send a zero with every first step.
        stranded = np.flatnonzero(requests.stranded & ((requests.step > 0) | (requests.reward != 0) | (horizon == 1)))
        if len(stranded):
            added = (
                requests.sources[stranded],
                stranded - 1,
                np.maximum(requests.step[stranded] - 1, 0),
                requests.reward[stranded],
                requests.goes_on[stranded] | (requests.starts[stranded] & (horizon == 1)),
            )
            columns = list(map(np.concatenate, zip((sources, after, step, value, placeable), added, strict=True)))
            sources, after, step, value, placeable = (own[np.lexsort(columns[:2])] for own in columns)
        self.sources, self._after, self._step, self._value = sources, after, step, value
        self._keys, self._time = keys[sources], times[sources]
        self._head = requests.head[after] * placeable
        self._refused = (present(records, "end") & present(records, "late_reward"))[sources]

    def match(self, known: IdState, events: Runs) -> None:
        requests, after, time = self._requests, self._after, self._time
        # When an id passes to a new episode, the earlier one may still be waiting for rewards.
        earlier = np.where(requests.closes_head, requests.closed_due, before(requests.deadline))
        overlaps = requests.new_head & (earlier > requests.time)
        self.shared_until = requests.carried(overlaps, earlier, known.shared_until)
        shared = time <= self.shared_until[after]
        duplicate, differs = self._seen_before(events, shared)
        past, taken = self._step >= (self._horizon or np.inf), requests.step[after] + (requests.end[after] == 0)
        causes = {
            Fate.CONFLICT: duplicate & differs,
            Fate.DUPLICATE: duplicate,
            Fate.UNMATCHED: self._head == 0,
            Fate.PAST_HORIZON: past & (self._step < taken),
            Fate.NO_SUCH_STEP: past,
            Fate.TOO_LATE: (time > requests.deadline[after]) | self._refused,
        }
        self.fates = np.select(list(causes.values()), list(causes), Fate.JOINED)
        fills_a_gap = self._count_lacking(known)
        self.owed_until = requests.carried(overlaps & (before(self.lacking) > 0), earlier, known.owed_until)
        self._doubtful = ~duplicate & ((time <= self.owed_until[after]) | (shared & ~fills_a_gap))

    def joined(self) -> Table:
        """Those that count, by episode."""
        rows = np.flatnonzero(self.fates == Fate.JOINED)
        rows = rows[grouped(self._head[rows])[1]]
        records, sources = self._records, self.sources[rows]
        return table_of(
            episode=self._head[rows],
            step=self._step[rows].astype(np.int32),
            value=self._value[rows],
            metrics=cells(records, "metrics", sources),
            unnamed=~present(records, "event_id")[sources],
            retried=numbers(records, "retry", False)[sources],
        )

    def doubts(self) -> Table:
        """The rewards that more than one episode under their id could have earned."""
        return table_of(key=self._keys[self._doubtful], time=self._time[self._doubtful])

    def strays(self, which: Array) -> Table:
        if not len(rows := np.flatnonzero(which)):
            return EMPTY
        rows = rows[np.argsort(self.sources[rows])]
        sent = {
            name: cells(self._records, name, self.sources[rows])
            for name in ("episode_id", "event_id", "metrics", "time")
        }
        return strays(
            self.fates[rows], self._time[rows], self._head[rows], self._step[rows], value=self._value[rows], **sent
        )

    def _seen_before(self, events: Runs, shared: Array) -> tuple[Array, Array]:
        """An `event_id` counts once for an episode, and once among the episodes that share an id at the time.

        Also returns whether each differs from the last event with its id.
        """
        duplicate, differs = np.zeros((2, len(self.sources)), bool)
        rows = np.flatnonzero(present(self._records, "event_id")[self.sources] & (self._head > 0))
        if not len(rows):
            return duplicate, differs
        keys, order, groups = grouped(
            hash_texts(cells(self._records, "event_id", self.sources[rows]), self._keys[rows])
        )
        rows, (found, stored) = rows[order], events.latest(keys)
        heads, earlier = self._head[rows], np.zeros(len(keys), np.int64)
        earlier[found] = numbers(stored, "head")
        first = np.diff(groups, prepend=-1) > 0
        earlier = np.where(first, earlier[groups], before(heads))
        duplicate[rows] = (earlier == heads) | ((earlier > 0) & shared[rows])
        contents, known = hash_pairs(self._value[rows], np.maximum(self._step[rows], 0)), np.zeros(len(keys), np.int32)
        known[found] = numbers(stored, "content")
        differs[rows] = contents != np.where(first, known[groups], before(contents))
        last = np.append(first[1:], True)
        events.add(table_of(key=keys, head=heads[last], content=contents[last]))
        return duplicate, differs

    def _count_lacking(self, known: IdState) -> Array:
        """Keeps count of each head's steps that lack a reward. Returns whether each reward went to such a step."""
        requests, rows = self._requests, np.flatnonzero(self.fates == Fate.JOINED)
        after, steps = self._after[rows], (self._step[rows] + 2).astype(np.int32)
        origin = last_where(requests.old | requests.new_head)
        self.rewarded_step = requests.remembered(known.rewarded_step)
        same_head = np.diff(origin[after], prepend=-1) == 0
        fresh = steps != np.where(same_head, before(steps), self.rewarded_step[origin[after]])
        self.rewarded_step[after] = steps
        self.rewarded_step = self.rewarded_step[last_where(requests.old | requests.new_head | (self.rewarded_step > 0))]
        in_head = ~requests.fragment & requests.acts & ~requests.repeats
        paid = requests.follows & requests.has_reward & ~before(requests.fragment)
        got = np.bincount(after[fresh], minlength=len(origin))
        changes = requests.remembered(known.lacking + 1) + in_head - paid - got
        total = np.cumsum(changes)
        self.lacking = total - (total - changes)[origin]
        # What a row still lacked before each of its rewards: the count after them all, plus those from this one on.
        later = np.cumsum(got)[after] - np.cumsum(fresh) + fresh
        fills_a_gap = np.zeros(len(self.fates), bool)
        fills_a_gap[rows] = fresh & (self.lacking[after] + later > 0)
        return fills_a_gap
