"""Rows on disk that are found by an integer key: a log-structured merge tree, read and written a column at a time."""

from collections.abc import Callable, Iterator
from itertools import chain, pairwise

import numpy as np

from spar.arrays import Array, spans
from spar.columns import Table, concatenated, taken
from spar.joining.checkpoint import Part, Run
from spar.joining.key_filter import KeyFilter
from spar.joining.packs import Packs

LEAST, MOST = -(2**63), 2**63 - 1
_FAN_OUT, _SMALLEST_BYTES, _PART_BYTES = 5, 2**15, 2**22


def keys_of(table: Table) -> Array:
    return np.asarray(table.column(0).to_numpy()) if len(table) else np.zeros(0, np.int64)


def by_key(table: Table) -> Table:
    """Rows with one key stay in their order."""
    return taken(table, np.argsort(keys_of(table), kind="stable"))


class Runs:
    def __init__(
        self,
        packs: Packs,
        runs: list[Run],
        largest_run: int,
        mark: Callable[[Table], int] = lambda table: 0,
        latest_only: bool = False,
    ) -> None:
        """Runs are merged up to `largest_run` bytes. `mark` sums a part up, and `latest_only` keeps one row a key."""
        self.runs = list(runs)
        self._packs, self._largest_run, self._mark, self._latest_only = packs, largest_run, mark, latest_only
        self._unwritten: list[Table] = []
        self._filter: KeyFilter | None = None

    @property
    def parts(self) -> list[Part]:
        return [part for run in self.runs for part in run]

    @property
    def empty(self) -> bool:
        return not self.runs and not self._unwritten

    @property
    def size(self) -> int:
        return sum(part.size for part in self.parts) + sum(table.nbytes for table in self._unwritten)

    def add(self, table: Table) -> None:
        """Its first column is the key, by which it must be sorted."""
        if len(table):
            self._unwritten.append(table)
            if self._filter:
                self._filter.add(keys_of(table))

    def rows(self, keys: Array) -> Table:
        """All rows with these keys, which are sorted and distinct. A key's rows are in the order that they came."""
        return by_key(
            concatenated(taken(table, spans(starts, counts)) for table, _, starts, counts in self._found(keys))
        )

    def sizes(self, keys: Array) -> Array:
        """About how many bytes each key's rows take."""
        sizes = np.zeros(len(keys))
        for table, which, _, counts in self._found(keys):
            sizes[which] += counts * (table.nbytes / len(table))
        return sizes

    def latest(self, keys: Array) -> tuple[Array, Table]:
        """Which of these keys, which are hashes, have a row, and the latest row of each."""
        if self._filter is None or self._filter.room < 0:
            self._filter = KeyFilter(sum(part.rows for part in self.parts))
            for table in self._slices(LEAST, MOST, self.runs):
                self._filter.add(keys_of(table))
        missing, found, tables = np.flatnonzero(self._filter.may_hold(keys)), [np.zeros(0, int)], []
        for run in (*([table] for table in reversed(self._unwritten)), *reversed(self.runs)):
            wanted, hits = keys[missing], [np.zeros(0, int)]
            for table, which in self._overlapping(run, wanted):
                own = keys_of(table)
                rows = np.searchsorted(own, wanted[which])
                if len(hit := np.flatnonzero(own[rows] == wanted[which])):
                    tables.append(table.take(rows[hit]))
                    hits.append(hit + which.start)
            found.append(missing[hit := np.concatenate(hits)])
            missing = np.delete(missing, hit) if len(hit) else missing
        return np.concatenate(found), concatenated(tables)

    def between(self, low: int, high: int, runs: list[Run] | None = None) -> Table:
        """The rows with keys from `low` to `high`, both included, in order."""
        return by_key(concatenated(self._slices(low, high, self.runs if runs is None else runs)))

    def reach(self, low: int, high: int, rows: int) -> int:
        """The highest key up to `high` that leaves about this many rows from `low` on."""
        while sum(counts := [len(table) for table in self._slices(low, high, self.runs)]) > 2 * rows:
            share = max(rows // len(counts), 1)
            ends = [
                int(keys_of(table)[share - 1]) for table in self._slices(low, high, self.runs) if len(table) > share
            ]
            if not ends or min(ends) == high:
                break
            high = min(ends)
        return high

    def clear(self) -> None:
        self.runs, self._unwritten = [], []

    def drop(self, dead: Callable[[Part], bool]) -> None:
        self.runs = [kept for run in self.runs if (kept := [part for part in run if not dead(part)])]

    def flush(self, least: int = LEAST) -> None:
        """Writes what was added as one run, together with the last few if they are no larger. Lower keys may go."""
        self.drop(lambda part: part.high < least)
        if size := sum(table.nbytes for table in self._slices(least, MOST, [])):
            merged: list[Run] = []
            while self.runs:
                sizes = [sum(part.size for part in run) for run in self.runs[1 - _FAN_OUT :]]
                alike = len(sizes) == _FAN_OUT - 1 and max(sizes) <= 2 * max(size, _SMALLEST_BYTES)
                if not alike or size + sum(sizes) > self._largest_run:
                    break
                self.runs, merged = self.runs[: 1 - _FAN_OUT], self.runs[1 - _FAN_OUT :] + merged
                size += sum(sizes)
            ranges = pairwise([least, *self._boundaries(merged, least, size // _PART_BYTES), MOST + 1])
            tables = (self._thinned(self.between(low, end - 1, merged)) for low, end in ranges)
            self.runs.append([self._packs.write(table, self._mark(table)) for table in tables if len(table)])
        self._unwritten = []

    def _thinned(self, table: Table) -> Table:
        keys = keys_of(table)
        return taken(table, np.flatnonzero(np.append(keys[1:] != keys[:-1], len(keys)))) if self._latest_only else table

    def _boundaries(self, runs: list[Run], least: int, count: int) -> list[int]:
        """Keys that split a merge evenly, so that it holds only a part in memory at a time."""
        if not count:
            return []
        samples = np.sort(np.concatenate([keys_of(table)[::256].copy() for table in self._slices(least, MOST, runs)]))
        return sorted({int(samples[len(samples) * (at + 1) // (count + 1)]) for at in range(count)})

    def _slices(self, low: int, high: int, runs: list[Run]) -> Iterator[Table]:
        parts = (part for run in runs for part in run if part.low <= high and part.high >= low)
        for table in chain(map(self._packs.read, parts), self._unwritten):
            keys = keys_of(table)
            if (start := int(np.searchsorted(keys, low))) < (end := int(np.searchsorted(keys, high, "right"))):
                yield table.slice(start, end - start)

    def _found(self, keys: Array) -> Iterator[tuple[Table, slice, Array, Array]]:
        for table, which in self._overlapping([*self.parts, *self._unwritten], keys):
            own = keys_of(table)
            starts = np.searchsorted(own, keys[which])
            yield table, which, starts, np.searchsorted(own, keys[which], "right") - starts

    def _overlapping(self, parts: list[Part | Table], keys: Array) -> Iterator[tuple[Table, slice]]:
        """Each part that may have some of these keys, with the keys that lie in its range."""
        for part in parts:
            low, high = (part.low, part.high) if isinstance(part, Part) else keys_of(part)[[0, -1]]
            if (start := int(keys.searchsorted(low))) < (end := int(keys.searchsorted(high, "right"))):
                yield self._packs.read(part) if isinstance(part, Part) else part, slice(start, end)
