"""Following the experience log, and joining its records into episodes."""

import heapq
import math
import time
from collections import OrderedDict, deque
from collections.abc import Iterator
from dataclasses import dataclass, field
from itertools import islice
from operator import itemgetter
from pathlib import Path

import numpy as np

from spar.episodes import Episode
from spar.errors import BadInput
from spar.experience.segments import FORMAT, SEGMENT_SECONDS, Entry, parse


@dataclass(slots=True)
class _Open:
    version: int
    context: str | None
    heard_at: float
    steps: list[Entry] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    episode: Episode | None = None

    def close(self, last: Entry | None, whole: bool) -> None:
        """`last` is the record after the last step, if one came."""
        steps, final = self.steps, last.get("observation") if last else None
        self.episode = Episode(
            np.array([step["observation"] for step in steps], float),
            np.array([step["action"] for step in steps], float),
            np.array(self.rewards + [math.nan] * (len(steps) - len(self.rewards)), float),
            final_observation=None if final is None else np.array(final, float),
            terminated=last is not None and last.get("end") == "terminated",
            whole=whole,
            log_probs=np.array([step.get("log_prob") for step in steps], float),
            version=self.version,
            context=self.context,
            ended_at=self.heard_at,
        )
        self.steps, self.rewards = [], []


class ExperienceReader:
    """Yields each episode that starts at or after `since`, and with `version` if one is given, once, when it is over.

    An episode is over when its client ends it, when it passes `horizon`, or after `timeout` seconds of
    silence. Evidence must be `in_start_order`: the first to finish are no fair sample.
    """

    def __init__(
        self,
        folder: Path,
        timeout: float,
        *,
        since: float = 0,
        horizon: int | None = None,
        version: int | None = None,
        in_start_order: bool,
    ) -> None:
        self._folder, self._timeout, self._since, self._horizon = folder, timeout, since, horizon
        self._version, self._in_start_order = version, in_start_order
        self._open: OrderedDict[str, _Open] = OrderedDict()  # the longest silent first
        self._queue: deque[_Open] = deque()
        self._positions: dict[str, tuple[int, int]] = {}  # bytes and records read
        self._finished: set[str] = set()

    def poll(self) -> Iterator[Episode]:
        """The episodes that have come to an end since the last call. Read it to its end."""
        now = time.time()
        # An episode's steps may lie in the segments of several servers. Each was written before the next was
        # asked for, so up to the moment at which this read began, none is missing.
        segments = (self._entries(name, until=now) for name in self._segments())
        for entry in heapq.merge(*segments, key=itemgetter("time")):
            if "episode_id" in entry:
                self._expire(entry["time"])
                self._take(entry)
                yield from self._ready()
        self._expire(now)
        yield from self._ready()

    def _ready(self) -> Iterator[Episode]:
        while self._queue and (episode := self._queue[0].episode) is not None:
            self._queue.popleft()
            yield episode

    def _take(self, entry: Entry) -> None:
        key, step, end = entry["episode_id"], entry["step"], entry.get("end")
        if step == 0 and key in self._open:
            self._close(key)
            if entry.get("previous_reward") is not None:
                return None  # no new episode, but the rest of one that this server had not seen
        if step == 0 and entry["time"] >= self._since and self._version in (None, entry["version"]):
            self._open[key] = _Open(entry["version"], entry.get("context"), entry["time"])
            if self._in_start_order:
                self._queue.append(self._open[key])
        current = self._open.get(key)
        if current is None:
            return None
        current.heard_at = entry["time"]
        self._open.move_to_end(key)
        if step != len(current.steps):
            return self._close(key)
        if end == "fault":
            current.rewards = []
            return self._close(key)
        if step:
            reward = entry.get("previous_reward")
            current.rewards.append(math.nan if reward is None else reward)
        if end or step == self._horizon:
            return self._close(key, entry, whole=True)
        if entry["version"] != current.version:
            return self._close(key, entry)
        current.steps.append(entry)
        return None

    def _expire(self, now: float) -> None:
        while self._open and next(iter(self._open.values())).heard_at < now - self._timeout:
            self._close(next(iter(self._open)))

    def _close(self, key: str, last: Entry | None = None, whole: bool = False) -> None:
        current = self._open.pop(key)
        current.close(last, whole)
        if not self._in_start_order:
            self._queue.append(current)

    def _segments(self) -> list[str]:
        names = sorted({path.stem for path in self._folder.glob("[0-9]*-*.v*.*")} - self._finished)
        if any(not name.endswith(f".{FORMAT}") for name in names):
            raise BadInput(f"{self._folder} holds experience from a newer spar. Upgrade spar to read it.")
        return [name for name in names if _start(name) + SEGMENT_SECONDS >= self._since]

    def _entries(self, name: str, until: float) -> Iterator[Entry]:
        yield {"time": _start(name)}  # so that a merge opens the segment only when its time comes
        offset, count = self._positions.get(name, (0, 0))
        try:
            with (self._folder / f"{name}.jsonl").open("rb") as file:
                file.seek(offset)
                for entry in parse(file):
                    if entry["time"] > until:
                        return
                    self._positions[name] = file.tell(), (count := count + 1)
                    yield entry
        except FileNotFoundError:
            for entry in islice(self._compacted(name), count, None):
                if entry["time"] > until:
                    return
                self._positions[name] = 0, (count := count + 1)
                yield entry
            self._finished.add(name)

    def _compacted(self, name: str) -> Iterator[Entry]:
        import pyarrow.parquet as pq

        path = self._folder / f"{name}.parquet"
        if path.exists():
            for batch in pq.ParquetFile(path).iter_batches(4096):
                yield from batch.to_pylist()


def _start(name: str) -> float:
    return int(name.partition("-")[0]) / 1e9


def start_of_last(folder: Path, segments: int) -> float:
    """A time to read from, for those who want recent experience and not all of it."""
    starts = sorted({_start(path.name) for path in folder.glob("[0-9]*-*.v*.*")})
    return starts[-segments] if len(starts) > segments else 0.0
