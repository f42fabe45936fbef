"""Following the segments of the experience log, and merging their records in the order of the joiner's clock."""

import logging
import os
import time
from collections import deque
from collections.abc import Callable, Iterable
from operator import attrgetter
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from spar.arrays import Array
from spar.columns import Table, concatenated, numbers, taken
from spar.errors import BadInput, first_line
from spar.experience.parquet import next_group
from spar.experience.segments import HEADERS, Start, names_among
from spar.experience.sharing import Mirror
from spar.joining.checkpoint import Bookmark
from spar.joining.clock import SECOND, Clock
from spar.system.store import Store

log = logging.getLogger(__name__)
_BATCH_RECORDS, _BATCH_BYTES = 70_000, 2**23
_FEWEST_COUNTED = 200
"""Opening a segment costs as much as this many records, so a batch takes a bounded number of small ones."""
_COARSEST_MTIME = 2
"""For this many seconds after a folder has changed, it can change again and show the same time."""


class _Group(NamedTuple):
    offset: int
    before: int
    records: Table
    times: Array


class _Segment:
    def __init__(self, name: str, bookmark: Bookmark, clock: Clock) -> None:
        self.name, self._start, self._clock = name, Start.of(name), clock
        self._offset, self._read, self._joined = bookmark
        self._groups: deque[_Group] = deque()
        self._parquet: Any = None
        self.finished = False
        began = self._start.steady + clock.offset(self._start.boot, self._start.wall, self._start.steady)
        self.frontier = min(began, clock.now())
        """No record that has not been read is earlier than this."""

    @property
    def bookmark(self) -> Bookmark:
        offset, before = self._groups[0][:2] if self._groups else (self._offset, self._read)
        return Bookmark(offset, before, self._joined)

    @property
    def done(self) -> bool:
        return self.finished and not self._groups

    def read(self, folder: Path, store: Store, may_appear: bool) -> Table | None:
        """Reads ahead by one group of records, if there is one."""
        offset = self._offset
        try:
            with (folder / f"_{self.name}.log").open("rb") as file:
                file.seek(offset)
                records, self._offset = next_group(file), file.tell()
        except FileNotFoundError:
            records = self._from_parquet(store, may_appear)
        if records is not None:
            self._groups.append(_Group(offset, self._read, records, times := self._times(records)))
            self._read, self.frontier = self._read + len(records), int(times[-1])
        return records

    def take(self, until: int) -> Iterable[tuple[Table, Array]]:
        while self._groups:
            _, before, records, times = self._groups[0]
            start = min(self._joined - before, len(times))
            if (end := max(int(times.searchsorted(until, "right")), start)) > start:
                self._joined = before + end
                yield records.slice(start, end - start), times[start:end]
            if end < len(times):
                return
            self._groups.popleft()

    def _from_parquet(self, store: Store, may_appear: bool) -> Table | None:
        try:
            content = None if self._parquet else store.get(f"experience/{self.name}.parquet")
        except FileNotFoundError:
            self.finished = not may_appear
            return None
        try:
            self._parquet, before = self._parquet or pq.ParquetFile(pa.BufferReader(content)), 0
            for at in range(self._parquet.num_row_groups):
                if (before := before + (rows := self._parquet.metadata.row_group(at).num_rows)) > self._read:
                    group = self._parquet.read_row_group(at, _used(self._parquet.metadata.row_group(at)), False)
                    if at == self._parquet.num_row_groups - 1:
                        self.finished, self._parquet = True, None
                    return group.slice(rows - (before - self._read))
        except (pa.ArrowException, OSError) as error:
            log.error("The rest of the segment %s is damaged, and is not joined: %s", self.name, first_line(error))
        self.finished, self._parquet = True, None
        return None

    def _times(self, records: Table) -> Array:
        wall = numbers(records, "time", 0.0)
        steady = ((numbers(records, "steady", 0.0) if self._start.boot else wall) * SECOND).astype(np.int64)
        offset = self._clock.offset(self._start.boot, int(wall[-1] * SECOND), int(steady[-1]))
        # Whatever its time says, a record was written before the next, and before it was read.
        return np.maximum(
            np.minimum.accumulate(np.minimum(steady + offset, self._clock.now())[::-1])[::-1], self.frontier
        )


def _used(group: Any) -> list[str]:
    """The columns of a row group that are not all null."""
    columns = map(group.column, range(group.num_columns))
    used = (own for own in columns if not own.is_stats_set or own.statistics.null_count < own.num_values)
    return list(dict.fromkeys(own.path_in_schema.partition(".")[0] for own in used))


class LogReader:
    def __init__(
        self,
        store: Store,
        folder: Path,
        shared: bool,
        clock: Clock,
        bookmarks: dict[str, Bookmark],
        unjoined: Callable[[list[str]], list[str]],
    ) -> None:
        """`folder` has the open segments, or copies if the store is `shared`. `unjoined` filters segments' names."""
        self._store, self._folder, self._clock, self._unjoined = store, folder, clock, unjoined
        self._mirror = Mirror(store, folder) if shared else None
        self._bookmarks, self._listed = dict(bookmarks), set[str]()
        self._known: set[str] | None = None
        self._waiting: list[_Segment] = []
        """Segments that have not been opened, the earliest last."""
        self._open: list[_Segment] = []
        self._files: set[str] = set()
        self._changed, self._changed_at, self._listed_at = 0, 0.0, 0.0

    @property
    def bookmarks(self) -> dict[str, Bookmark]:
        return self._bookmarks | {own.name: own.bookmark for own in self._open if own.bookmark.joined}

    def read(self, until: int) -> tuple[Table, Array, int]:
        """The next records in order, their times, and the time up to which no other is left: at most `until`.

        An episode's steps may lie in the segments of several servers. Each was written before the next was asked
        for, so none is missing up to a moment before this read began.
        """
        self._discover()
        unread, rows, size = list(self._open), 0, 0
        while (segment := min(unread + self._waiting[-1:], key=attrgetter("frontier"), default=None)) is not None:
            if segment.frontier > until or rows >= _BATCH_RECORDS or size >= _BATCH_BYTES:
                until = min(until, segment.frontier)
                break
            if segment not in unread:
                self._open.append(self._waiting.pop())
                unread.append(segment)
            if (
                segment.finished
                or (group := segment.read(self._folder, self._store, segment.name in self._listed)) is None
            ):
                unread.remove(segment)
            else:
                rows, size = rows + max(len(group), _FEWEST_COUNTED), size + group.get_total_buffer_size()
        pieces = [piece for segment in self._open for piece in segment.take(until)]
        times = np.concatenate([np.zeros(0, np.int64), *(own for _, own in pieces)])
        order = np.argsort(times, kind="stable")
        return taken(concatenated(records for records, _ in pieces).combine_chunks(), order), times[order], until

    def take_done(self) -> list[str]:
        """The segments that have been joined to their ends since the last call."""
        names = [segment.name for segment in self._open if segment.done]
        self._open = [segment for segment in self._open if not segment.done]
        for name in names:
            self._bookmarks.pop(name, None)
        return names

    def forget(self, names: Iterable[str]) -> None:
        """Call it once a checkpoint says that they are done."""
        for name in names if self._mirror else ():
            assert self._mirror
            self._mirror.forget(name)

    def _discover(self) -> None:
        if self._mirror:
            self._listed = self._mirror.fetch()
            files = self._store.names("experience") if self._known is None else []
            names = names_among(files) | self._listed
        else:
            names = names_among(self._new_files())
        new = sorted((names | self._bookmarks.keys()) - (self._known or set()))
        if any(name.rpartition(".")[2] not in HEADERS for name in new):
            raise BadInput(f"{self._folder} holds experience from a newer spar. Upgrade spar to read it.")
        self._known = self._known or set()
        self._known.update(new)
        if new:
            unjoined = self._unjoined(new)
            self.forget(self._listed.intersection(new).difference(unjoined))
            # The latest first, as the first segment that is seen of a machine sets its clock.
            self._waiting += [
                _Segment(name, self._bookmarks.get(name, Bookmark()), self._clock) for name in unjoined[::-1]
            ]
            self._waiting.sort(key=attrgetter("frontier"), reverse=True)

    def _new_files(self) -> set[str]:
        """The folder is listed only when it has changed, so a long history costs nothing while it has not."""
        if not self._folder.exists():
            return set()
        if (changed := self._folder.stat().st_mtime_ns) != self._changed:
            self._changed, self._changed_at = changed, time.monotonic()
        elif self._listed_at > self._changed_at + _COARSEST_MTIME:
            return set()
        self._listed_at = time.monotonic()
        self._files |= (new := set(os.listdir(self._folder)) - self._files)  # noqa: PTH208  (it is ten times as fast)
        return new
