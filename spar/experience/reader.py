"""Following the experience log, and joining its records into episodes."""

import heapq
import math
import time
from collections import OrderedDict, deque
from collections.abc import Iterator
from itertools import chain, count, islice
from operator import attrgetter
from pathlib import Path

from spar.episodes import Episode
from spar.errors import BadInput
from spar.experience import segments
from spar.experience.joining import Joining
from spar.experience.segments import HEADERS, SEGMENT_SECONDS, Entry
from spar.experience.sharing import Mirror
from spar.settings import ServerSettings

_BULKY = ("observation", "action", "action_mask", "log_prob")


class ExperienceReader:
    """Yields each episode that starts at or after `since`, and with `version` if one is given, once, when it is over.

    An episode is over when its client ends it, when it passes `horizon`, or after the time-out. If it lacks a
    reward, it then waits out the reward window. Evidence must be `in_start_order`: the first to finish are no
    fair sample. With `rewards_only`, a step that waits takes a few bytes, however large its observation.
    """

    def __init__(
        self,
        folder: Path,
        settings: ServerSettings,
        *,
        since: float = 0,
        horizon: int | None = None,
        version: int | None = None,
        in_start_order: bool,
        rewards_only: bool = False,
        mirror: Mirror | None = None,
    ) -> None:
        self._mirror, self._skipped = mirror, _BULKY if rewards_only else ()
        self._folder, self._timeout, self._window = folder, settings.episode_timeout, settings.reward_window
        self._since, self._horizon, self._version, self._in_start_order = since, horizon, version, in_start_order
        self._unsettled: dict[str | None, Joining] = {}
        self._running: OrderedDict[Joining, None] = OrderedDict()  # the longest silent first
        self._waiting: list[tuple[float, int, Joining]] = []  # a heap, by the end of the reward window
        self._arrivals = count()
        self._queue: deque[Joining] = deque()
        self._positions: dict[str, tuple[int, int]] = {}  # bytes and records read
        self._finished: set[str] = set()

    def poll(self) -> Iterator[Episode]:
        """The episodes that have come to an end since the last call. Read it to its end."""
        now, then = self._mirror.fetch() if self._mirror else time.time(), 0.0
        # An episode's steps may lie in the segments of several servers. Each was written before the next was
        # asked for, so up to the moment at which this read began, none is missing.
        for entry in heapq.merge(*(self._entries(name, now) for name in self._segments()), key=attrgetter("time")):
            if entry.episode_id is not None:
                if entry.time > then:
                    self._expire(then := entry.time)
                    yield from self._ready()
                self._take(entry)
        self._expire(now)
        yield from self._ready()

    def held_back(self, most: int) -> tuple[list[Episode | None], bool]:
        """The latest `most` episodes queued behind an unfinished one (None if unfinished), and whether that is all."""
        latest = [joining.episode for joining in islice(reversed(self._queue), most)]
        return latest[::-1], len(self._queue) <= most

    def _ready(self) -> Iterator[Episode]:
        while self._queue and (episode := self._queue[0].episode) is not None:
            self._queue.popleft()
            yield episode

    def _take(self, entry: Entry) -> None:
        current = self._unsettled.get(entry.episode_id)
        if entry.late_reward is not None:
            if current:
                current.take_late_reward(entry)
        elif current and current.repeats(entry):
            current.steps[-1] = entry  # the client acts on the last answer that it gets
            current.retried |= entry.step == 0
        elif entry.step == 0:
            self._begin(entry, current)
        elif current is None:  # the rest of an episode whose start lies before what is read
            self._close(self._track(entry, wanted=False), None)
        elif not current.over:
            self._add_step(current, entry)
        elif not current.steps:
            current.heard_at = entry.time

    def _begin(self, entry: Entry, same_id: Joining | None) -> None:
        rest = False
        if same_id and not same_id.over:
            if entry.previous_reward is not None and same_id.one_step and self._horizon == 1:
                self._add_step(same_id, entry._replace(step=1, observation=None, end=None))
            else:
                # A first step that follows a reward is no new episode, but the rest of one that its server lost.
                rest = entry.previous_reward is not None
                self._close(same_id, None)
        wanted = entry.time >= self._since and self._version in (None, entry.version) and not rest
        current = self._track(entry, wanted)
        if wanted and self._in_start_order:
            self._queue.append(current)
        self._add_step(current, entry)

    def _track(self, entry: Entry, wanted: bool) -> Joining:
        current = Joining(entry, entry.time, wanted, earlier := self._unsettled.get(entry.episode_id))
        if earlier:
            waiting = not earlier.steps or len(earlier.unrewarded()) > (
                None in {e.step for e in earlier.events.values()}
            )
            current.earlier_owed_until = earlier.heard_at + self._window if waiting else earlier.earlier_owed_until
        self._unsettled[entry.episode_id] = current
        return current

    def _add_step(self, current: Joining, entry: Entry) -> None:
        current.heard_at, current.one_step = entry.time, False
        if entry.end == "fault":  # whatever else was lost, a fault is known
            current.faulted = True
            return self._close(current, entry._replace(end=None))
        if entry.step != len(current.steps):
            return self._close(current, entry._replace(observation=None, end=None))
        if entry.step:
            current.rewards.append(math.nan if entry.previous_reward is None else entry.previous_reward)
        current.complete = bool(entry.end) or entry.step == self._horizon
        if current.complete or entry.version != current.first.version:
            return self._close(current, entry)
        current.steps.append(current.first if self._skipped or not current.wanted else entry)
        if entry.step == 0 and (entry.anonymous or self._horizon == 1):
            current.one_step = self._horizon in (None, 1)
            return self._wait(current)
        self._running[current] = None
        return self._running.move_to_end(current)

    def _close(self, current: Joining, last: Entry | None) -> None:
        current.over, current.last = True, last
        self._running.pop(current, None)
        if current.faulted:
            self._report(current)  # no late reward can change it, though one may still come for an earlier step
        if current.owed and not (current.faulted and not current.steps):
            self._wait(current)
        else:
            self._settle(current)

    def _wait(self, current: Joining) -> None:
        heapq.heappush(self._waiting, (current.heard_at + self._window, next(self._arrivals), current))

    def _expire(self, now: float) -> None:
        while self._running and (silent := next(iter(self._running))).heard_at < now - self._timeout:
            self._close(silent, None)
        while self._waiting and self._waiting[0][0] < now:
            due, _, current = heapq.heappop(self._waiting)
            if current.settled or current in self._running:
                continue
            self._wait(current) if due < current.heard_at + self._window else self._settle(current)

    def _settle(self, current: Joining) -> None:
        name, earlier = current.first.episode_id, current.earlier
        if self._unsettled.get(name) is current:
            del self._unsettled[name]
            if earlier and not earlier.settled:
                self._unsettled[name] = earlier
        self._report(current)
        current.forget()

    def _report(self, current: Joining) -> None:
        if current.wanted and current.episode is None:
            current.episode = current.joined(self._horizon)
            if not self._in_start_order:
                self._queue.append(current)

    def _segments(self) -> list[str]:
        names = sorted(segments.names_among(path.name for path in self._folder.glob("*")) - self._finished)
        if any(name.rpartition(".")[2] not in HEADERS for name in names):
            raise BadInput(f"{self._folder} holds experience from a newer spar. Upgrade spar to read it.")
        return [name for name in names if segments.start_of(name) + SEGMENT_SECONDS >= self._since - self._window]

    def _entries(self, name: str, until: float) -> Iterator[Entry]:
        yield Entry(segments.start_of(name))  # so that a merge opens the segment only when its time comes
        offset, done = self._positions.get(name, (0, 0))
        try:
            with (self._folder / f"_{name}.log").open("rb") as file:
                file.seek(offset)
                for columns in segments.frames(file):
                    if columns["time"] > until:
                        return
                    self._positions[name] = file.tell(), (done := done + len(columns["episode_id"]))
                    yield from segments.entries(columns | dict.fromkeys(self._skipped))
        except FileNotFoundError:
            from spar.experience.parquet import groups

            path = self._folder / f"{name}.parquet"
            stored = (
                chain.from_iterable(map(segments.entries, groups(path, self._skipped))) if path.exists() else iter(())
            )
            for entry in islice(stored, done, None):
                if entry.time > until:
                    return
                self._positions[name] = 0, (done := done + 1)
                yield entry
            self._finished.add(name)
