"""A workspace's joined experience, as its readers see it."""

from bisect import bisect_left
from collections.abc import Callable, Iterator, Sequence
from contextlib import closing, suppress
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq

from spar.columns import Table, concatenated, numbers
from spar.joining import packs
from spar.joining.checkpoint import EPISODES, Checkpoint
from spar.joining.clock import SECOND, Clock
from spar.joining.joiner import Joiner, Superseded
from spar.joining.tables import Footer, file_name
from spar.ledger import Ledger
from spar.ledger.lease import roles_held
from spar.ledger.notes import JOIN_TOPIC, JoinNote
from spar.settings import Settings
from spar.system.store import Store

RECENT_FILES = 48
"""How far back the latest episodes are looked for."""


class Joined:
    """It belongs to one thread. Readers see the tables as they were at the last `refresh` or `join`."""

    def __init__(self, ledger: Ledger, store: Store, folder: Path, settings: Settings) -> None:
        self._ledger, self.store, self._folder, self._settings = ledger, store, folder, settings
        self.checkpoint = Checkpoint.latest(ledger)
        self.shared = settings.storage.files is not None
        self._joiner: Joiner | None = None

    @property
    def clock(self) -> Clock:
        return Clock(self.checkpoint)

    @property
    def watched_from(self) -> int:
        """Episodes that were closed long before the table was first made are history, and raise no alarm."""
        return self.checkpoint.born - 3600 * SECOND

    def reached(self) -> int:
        """Every episode that was due by this time is in the table, as of the next `reload`."""
        health = self._joiner.health if self._joiner else self._ledger.read_note(JOIN_TOPIC, JoinNote)
        return int(health.reached * SECOND) if health else 0

    def join(self, seal: bool = False) -> bool:
        """Takes one step of the join. Returns whether it is still behind."""
        self.reload()
        joiner, self._joiner = self._joiner, None
        try:
            if joiner is None or joiner.committed is not self.checkpoint:
                joiner = Joiner(self._ledger, self.store, self._folder, self._settings, self.checkpoint)
            with closing(joiner):
                behind = joiner.step(seal)
        except (Superseded, FileNotFoundError):
            if not self.reload():
                raise
            return True
        self._joiner, self.checkpoint = joiner, joiner.committed
        return behind

    def refresh(self) -> bool:
        """While no controller is running, this takes a step of the join itself. Returns whether that is behind."""
        if "controller" not in roles_held(self._ledger):
            return self.join()
        self._joiner = None
        self.reload()
        return False

    def catch_up(self) -> "Joined":
        while self.refresh():
            pass
        return self

    def reload(self) -> bool:
        """Returns whether there was a newer checkpoint."""
        before, self.checkpoint = self.checkpoint, Checkpoint.latest(self._ledger, self.checkpoint)
        return self.checkpoint is not before

    def footer(self, table: str, number: int) -> Footer | None:
        """None for a file that has been deleted."""
        try:
            with self.store.opened(file_name(table, number)) as file:
                return Footer.of(pq.ParquetFile(file))
        except FileNotFoundError:
            return None

    def first_file(self, table: str, reached: Callable[[Footer], bool]) -> int:
        """The first file whose footer has `reached` something, or else the number of files. Old ones may be gone."""
        files = range(self.checkpoint.extents[table].files)
        return bisect_left(files, True, key=lambda number: bool((own := self.footer(table, number)) and reached(own)))

    def file_with(self, table: str, past: Callable[[Footer], bool]) -> int:
        """The last file that does not begin `past` something, or else the first that is left."""
        number = self.first_file(table, past)
        return number - 1 if number and self.footer(table, number - 1) else number

    def start_of(self, table: str, number: int) -> Footer:
        """The rows and steps before a file, or before the rows that are in no file yet."""
        extent = self.checkpoint.extents[table]
        return (number < extent.files and self.footer(table, number)) or Footer(extent.sealed, extent.sealed_steps, 0)

    def row_at(self, table: str, time: int) -> int:
        """No row before this one was closed at that time or later."""
        return self.start_of(table, self.first_file(table, lambda footer: footer.closed >= time)).rows

    def rate(self) -> float:
        """Episodes a second over the last day, or since the first if that is later. A burst is spread over an hour."""
        now = self.clock.now()
        cursor = Cursor(self, EPISODES, first := self.row_at(EPISODES, now - 86_400 * SECOND), ["started"])
        began = next((int(numbers(rows, "started")[0]) for rows in cursor.read(first + 1)), now)
        return (self.checkpoint.extents[EPISODES].rows - first) / max((now - began) / SECOND, 3600)

    def latest(self, steps: int, episodes: int, version: int | None = None, before: int | None = None) -> Table:
        """The latest rows that were closed `before` a time: about these `steps`, and at least these `episodes`."""
        extent, found = self.checkpoint.extents[EPISODES], list[Table]()
        last = extent.files if before is None else self.first_file(EPISODES, lambda footer: footer.closed >= before)
        for number in range(last, max(last - RECENT_FILES, -1), -1):
            if number < extent.files and self.footer(EPISODES, number) is None:
                break
            end = extent.rows if number == extent.files else self.start_of(EPISODES, number + 1).rows
            blocks = []
            for rows in Cursor(self, EPISODES, self.start_of(EPISODES, number).rows, file=number).read(end):
                wanted = ~numbers(rows, "fragment", False) & (numbers(rows, "closed") < (before or np.inf))
                blocks.append(rows.filter(wanted & (version is None or numbers(rows, "version") == version)))
            found[:0] = blocks
            if sum(numbers(rows, "steps").sum() for rows in found) >= steps and sum(map(len, found)) >= episodes:
                break
        rows = concatenated(found)
        count = max(int(np.searchsorted(np.cumsum(numbers(rows, "steps")[::-1]), steps)) + 1, episodes)
        return rows.slice(max(len(rows) - count, 0))


class Cursor:
    """Reads a table's rows in the order that they were closed. `row` is its position, which a reader may store."""

    def __init__(
        self, joined: Joined, table: str, row: int = 0, columns: Sequence[str] | None = None, file: int | None = None
    ) -> None:
        self._joined, self._table, self.row, self._columns, self._file = joined, table, row, columns, file
        self._seed = joined.checkpoint.seed
        self.skipped = False
        """Whether it has passed over rows that were deleted, or has started again on a table that was made anew."""

    def read(self, end: int | None = None) -> Iterator[Table]:
        """Blocks of the rows that are there now. The position is past each block when that is yielded."""
        joined = self._joined
        while True:
            if self._seed != joined.checkpoint.seed:
                self.skipped |= self.row > 0
                self._seed, self.row, self._file = joined.checkpoint.seed, 0, None
            extent = joined.checkpoint.extents[self._table]
            if self.row >= (stop := min(extent.rows, extent.rows if end is None else end)):
                return
            for first, rows in self._sealed() if self.row < extent.sealed else self._tail():
                if (rows := rows.slice(self.row - first, max(stop - self.row, 0))).num_rows:
                    self.row += len(rows)
                    yield rows

    def _tail(self) -> Iterator[tuple[int, Table]]:
        for part in (
            part for run in self._joined.checkpoint.runs[self._table] for part in run if part.high >= self.row
        ):
            try:
                rows = packs.fetch(self._joined.store, part, self._joined.shared)
            except FileNotFoundError:  # it has been merged or sealed meanwhile
                if not self._joined.reload():
                    raise
                return
            yield part.low, rows.select([name for name in rows.schema.names if name in (self._columns or [name])])

    def _sealed(self) -> Iterator[tuple[int, Table]]:
        joined, table = self._joined, self._table
        if self._file is None:
            self._file = joined.file_with(table, lambda footer: footer.rows > self.row)
        while self._file < joined.checkpoint.extents[table].files:
            with suppress(FileNotFoundError), joined.store.opened(file_name(table, self._file)) as stream:
                file = pq.ParquetFile(stream)
                if (first := Footer.of(file).rows) > self.row:
                    self.row, self.skipped = first, True
                for group in range(file.num_row_groups):
                    if first + (count := file.metadata.row_group(group).num_rows) > self.row:
                        yield first, file.read_row_group(group, self._columns, use_threads=False)
                    first += count
                self._file += 1
                return
            self._file = max(self._file + 1, joined.first_file(table, lambda footer: True))
        self.row, self.skipped = joined.checkpoint.extents[table].sealed, True
