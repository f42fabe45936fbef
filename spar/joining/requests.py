"""Which episode each request belongs to, and when each episode is due to be final.

The rules compare a request with the one before it under the same id. So that they run on whole columns, a batch is laid
out by id: a row for what is remembered of the id, and then its new requests in order.
"""

from typing import NamedTuple, Self

import numpy as np

from spar.arrays import Array
from spar.columns import Table, cells, numbers, present, table_of
from spar.joining import endings
from spar.joining.clock import SECOND, nanoseconds
from spar.joining.endings import End
from spar.joining.hashing import hash_observations
from spar.joining.id_state import IdState
from spar.settings import Settings

MOST_STEPS = 100_000
"""The steps after which an episode with no horizon is cut off."""
FIRST_RECORD = ("episode_id", "unit", "context", "time", "split", "share", "window", "drawn")
"""What an episode takes from its first record."""
_FRAGMENT_TIME = 10 * SECOND


class Limits(NamedTuple):
    """In nanoseconds, but for the horizon."""

    horizon: int | None
    timeout: int
    window: int
    duration: int

    @classmethod
    def of(cls, settings: Settings) -> Self:
        server, horizon = settings.server, settings.task.horizon
        duration = server.episode_limit or (np.inf if horizon else 10 * server.episode_timeout)
        return cls(horizon, *map(nanoseconds, (server.episode_timeout, server.reward_window, duration)))


def before(column: Array) -> Array:
    """Each row's predecessor. The first row is always a remembered one, for which that means nothing."""
    return np.concatenate([column[:1], column[:-1]])


def last_where(marked: Array) -> Array:
    """For each row, the index of the last marked row up to it."""
    return np.maximum.accumulate(np.arange(len(marked)) * marked)


class Requests:
    """Each attribute has a row for each remembered id and each new request."""

    def __init__(self, records: Table, times: Array, sources: Array, known: IdState, limits: Limits) -> None:
        """`sources` has each row's index among the records, and -1 for the remembered row that begins each id."""
        self._records, self.sources, self._known, self._limits = records, sources, known, limits
        self.old = sources < 0
        self.new = ~self.old
        self.firsts = np.flatnonzero(self.old)
        self.time = self._laid(times, known.heard)
        self.step = self._laid(numbers(records, "step").astype(np.int32), known.step)
        self.version = self._laid(numbers(records, "version").astype(np.int32), known.version)
        self.end = self._laid(endings.codes(cells(records, "end"), len(records)), known.end)
        self.anonymous = self._laid(numbers(records, "anonymous", False), known.anonymous)
        self.reward = self._laid(numbers(records, "previous_reward", np.nan), np.nan)
        self.has_reward = ~np.isnan(self.reward)
        observations = cells(records, "observation") if (self.new & ~self.anonymous).any() else None
        hashes = np.zeros(len(records), np.int32) if observations is None else hash_observations(observations)
        self.observation_hash = self._laid(hashes, known.observation_hash)

    def match(self, rewarded: Array) -> None:
        """`rewarded` says after which rows a late reward came."""
        self._link(rewarded)
        self._divide()
        self._schedule()

    def remembered(self, values: Array) -> Array:
        """A column with these values in the remembered rows, and zero in the others."""
        column = np.zeros(len(self.old), values.dtype)
        column[self.firsts] = values
        return column

    def carried(self, where: Array, values: Array | int, remembered: Array) -> Array:
        """In each row, the value from the id's last row at which `where` holds, or else the remembered value."""
        column = np.where(where, values, 0).astype(remembered.dtype, copy=False)
        column[self.firsts] = remembered
        return column[last_where(where | self.old)] if column.any() else column

    def _laid(self, column: Array, remembered: Array | float) -> Array:
        laid = column[self.sources]
        laid[self.firsts] = remembered
        return np.asarray(laid)

    def _link(self, rewarded: Array) -> None:
        """How each request stands to the one before it."""
        horizon, timeout, window, _ = self._limits
        step, end, records, known = self.step, self.end, self._records, self._known
        retry = self._laid(numbers(records, "retry", False), False)
        distinct = self._laid(present(records, "retry"), False) & ~retry  # the client says that it is a new decision
        self.acts, self.faults = self.new & (end == End.NONE), self.new & (end == End.FAULT)
        self.single = (step == 0) & (self.anonymous | (horizon == 1))
        silence, previous = self.time - before(self.time), before(step)
        in_time = silence <= np.where(before(self.single), window, timeout)
        # The due time is what the settings said then, and a new id's is zero.
        in_time &= ~before(self.old) | (self.time <= before(self.remembered(known.due)))
        self.alive = self.new & (before(end) == End.NONE) & in_time
        same_step = self.new & (step == previous) & (before(self.time) > 0)
        same_request = same_step & (self.observation_hash == before(self.observation_hash))
        # The client acts on the last answer that it gets. One that has sent the reward is not retrying.
        self.repeats = self.alive & self.acts & same_request & ~distinct & (self.version == before(self.version))
        self.repeats &= (step > 0) | ~before(rewarded)
        ends_again = np.where(self.faults, same_request, same_step) & ~self.acts & (end == before(end))
        ends_again &= silence <= timeout
        self.faults_again = ends_again & distinct
        self.retried = (self.repeats & (step == 0)) | retry
        self.starts = self.new & (step == 0) & ~self.repeats & ~(ends_again & ~distinct)
        self.follows = self.alive & (step == previous + 1)
        # At a horizon of 1, a visit may bring the reward of the one before.
        self.hands_over = self.alive & self.starts & self.has_reward & (previous == 0) & (horizon == 1)
        # A first step that follows a reward is no new episode, but the rest of one that its server lost.
        self.start_lost = self.alive & self.starts & self.has_reward & ~self.hands_over
        self.goes_on = self.new & (step > previous) & (before(end) == End.NONE)
        resent = self.repeats | (ends_again & ~distinct) | (same_step & (step > 0) & (self.acts | self.faults))
        self.stranded = self.has_reward & ~self.follows & ~self.hands_over & ~resent
        """Rewards whose step is in no open episode. They are treated as late ones."""

    def _divide(self) -> None:
        """Where episodes begin and end. Steps that belong to no whole episode go into fragments."""
        horizon, _, _, duration = self._limits
        known, time, follows = self._known, self.time, self.follows
        chain = last_where(~(follows | self.repeats))
        began = np.where(self.old, self.remembered(known.episode), time)[chain]
        at_horizon = follows & (self.step == (horizon or -1))
        switched = follows & self.acts & (self.version != before(self.version))
        too_long = follows & self.acts & ((time - began > duration) | (self.step >= (horizon or MOST_STEPS)))
        headless = self.remembered(known.fragment) | (self.new & ~self.starts) | self.start_lost
        self.fragment = headless[chain] | (last_where(switched | too_long) > chain)
        was_fragment = before(self.fragment)
        parted = ~follows | switched | (self.fragment & ~was_fragment)
        if self.fragment.any():
            parted |= self.fragment & (time // _FRAGMENT_TIME != before(time) // _FRAGMENT_TIME)
        self.opens = self.starts | (self.acts & ~self.repeats & parted)
        self.closes = self.alive & (self.opens | ~self.acts)
        causes = {
            End.DECISION: self.hands_over | (self.starts & before(self.single)),
            End.HORIZON: at_horizon & (self.acts | self.faults) & ~was_fragment,
            End.FAULT: self.faults & ~self.starts,
            End.ABANDONED: ~follows,
            End.SWITCHED: switched,
            End.CUT_OFF: self.acts,
        }
        closings = np.flatnonzero(self.closes)
        self.ending = np.zeros(len(time), np.int8)
        """How this row ends the episode of the row before it."""
        self.ending[closings] = np.select([own[closings] for own in causes.values()], list(causes), self.end[closings])
        self.episode = self.carried(self.opens, time, known.episode)
        self.new_head = self.starts | (self.opens & ~self.goes_on)
        self.head = self.carried(self.new_head, np.where(self.fragment, 0, time), known.head)

    def _schedule(self) -> None:
        """An episode that lacks a reward waits out the window, so that a late penalty counts as surely as a click."""
        _, timeout, window, _ = self._limits
        known, time = self._known, self.time
        self.owed = self.carried(self.opens | (self.follows & ~self.has_reward), ~self.opens, known.owed)
        settled = (self.follows | self.hands_over) & self.has_reward & ~before(self.owed)
        settled |= (self.ending == End.FAULT) | before(self.fragment)
        self.closed_due = np.where(settled, time, np.maximum(time, np.where(self.follows, time, before(time)) + window))
        """When the episode that this row ends is final."""
        patience = np.where(self.single, window, np.where(self.fragment, timeout, max(timeout, window)))
        self.due = time + patience * self.acts
        self.due[self.firsts] = known.due
        self.closes_head = self.closes & ~before(self.fragment)
        running = (self.acts | self.starts) & ~self.fragment
        deadline = np.where(running, self.due, np.where(self.new_head, 0, self.closed_due))
        self.deadline = self.carried(running | self.new_head | self.closes_head, deadline, known.deadline)

    def agenda(self) -> Table:
        """Entries that say when episodes are due. One that `cancels` takes back an entry of an earlier batch."""
        stays = np.flatnonzero((self.acts | self.starts) & ~np.append(self.alive[1:], False))
        closed, moved = np.flatnonzero(self.closes), np.flatnonzero(self.alive & before(self.old)) - 1
        due = np.concatenate([self.due[stays], self.closed_due[closed], self.due[moved]])
        order = np.argsort(due)
        episodes = self.episode[np.concatenate([stays, closed - 1, moved])[order]]
        return table_of(due=due[order], episode=episodes, cancels=order >= len(stays) + len(closed))

    def steps(self, keys: Array) -> tuple[Table, Array]:
        """The requests by episode, and which of them begin an episode that is no fragment.

        A request that ends one episode and begins another is in both. `keys` has the hash of each record's id.
        """
        records = self._records
        places = np.full(2 * len(records), -1)
        own, closings = np.flatnonzero(self.acts | self.starts), np.flatnonzero(self.closes)
        places[2 * self.sources[closings]], places[2 * self.sources[own] + 1] = closings, own
        used = np.flatnonzero(places >= 0)
        rows, closing = places[used], used % 2 == 0
        order = np.argsort(self.episode[rows - closing], kind="stable")
        rows, closing = rows[order], closing[order]
        sources, follows, opens = self.sources[rows], self.follows[rows], self.opens[rows] & ~closing
        pays = (follows | self.hands_over[rows]) & ~opens
        acted, fragment = self.acts[rows] & ~closing, self.fragment[rows] & opens
        measured = pays | (opens & self.starts[rows] & ~self.has_reward[rows])
        table = table_of(
            episode=self.episode[rows - closing],
            step=self.step[rows - closing] + closing,
            ending=np.where(closing, self.ending[rows], self.end[rows]),
            observation=cells(records, "observation", sources, ~closing | (follows & ~self.faults[rows])),
            **{name: cells(records, name, sources, acted) for name in ("action", "action_mask", "log_prob")},
            previous_reward=cells(records, "previous_reward", sources, pays),
            metrics=cells(records, "metrics", sources, measured),
            **{name: cells(records, name, sources, opens) for name in FIRST_RECORD},
            key=keys[sources] * opens,
            version=self.version[rows] * opens,
            fragment=fragment,
            single=self.single[rows] & opens,
            retried=self.retried[rows] & ~opens,
            repeated_fault=self.faults_again[rows] & opens,
        )
        return table, opens & ~fragment
