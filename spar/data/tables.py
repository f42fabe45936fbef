"""Reading named columns from a table: CSV as people save it, JSON lines or Parquet."""

import csv
import io
import re
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from spar.arrays import Array
from spar.errors import BadInput, first_line

MAX_TABLE_BYTES = 2**31
_TITLE_LINES = 20
_THOUSANDS_OR_DECIMAL = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}")
_SUMMARY = re.compile(r"\s*((grand )?totals?|sum|mean|average|avg):?\s*", re.IGNORECASE)
_TRUTH = {"true": "1", "false": "0", "yes": "1", "no": "0"}

Cells = Sequence[Any] | Array
Synonyms = Mapping[str, Sequence[str]]


class MissingColumns(BadInput):
    """The table is of another kind, or its columns have other names."""


@dataclass(frozen=True)
class Table:
    path: Path
    columns: dict[str, dict[str, Cells]]
    """For each role, the file's own columns that fill it."""
    decimal_comma: bool = False
    unread: Mapping[str, Callable[[], Cells]] = field(default_factory=dict)
    """The file's other columns."""

    def __len__(self) -> int:
        return next(len(cells) for own in self.columns.values() for cells in own.values())

    def numbers(self, role: str, *, may_be_missing: bool = False) -> Array:
        """Finite numbers, and NaN for empty cells where they are allowed."""
        return self._numbers(*self._only(role), may_be_missing)

    def arrays(self, role: str, shape: tuple[int, ...] | None = None) -> Array:
        """Finite numbers for each row, from lists or from several columns."""
        parts = [self._lists(*own) for own in self.columns[role].items()]
        values = parts[0] if len(parts) == 1 else np.column_stack([part.reshape(len(part), -1) for part in parts])
        if shape is not None and values[0].size != np.prod(shape):
            raise BadInput(
                f"{self.path}: each {role} must have the shape {list(shape)}, and has {values[0].size} numbers."
            )
        return values if shape is None else values.reshape(len(values), *shape)

    def layout(self, role: str) -> tuple[tuple[str, int], ...]:
        """The name and width of each column that `arrays` joins."""
        return tuple((name, _width(cells[0])) for name, cells in self.columns[role].items())

    def labels(self, role: str) -> list[str | None]:
        cells = self._only(role)[1]
        cells = cells.tolist() if isinstance(cells, np.ndarray) else cells
        return [None if cell is None else str(cell).strip() or None for cell in cells]

    def episodes(self, role: str) -> Array:
        """Each row's episode, counted from 0 in the order of their first rows."""
        if None in (labels := self.labels(role)):
            raise BadInput(f"{self.path}: {role} in row {labels.index(None) + 1} is missing.")
        numbers: dict[str | None, int] = {}
        return np.array([numbers.setdefault(label, len(numbers)) for label in labels])

    def _only(self, role: str) -> tuple[str, Cells]:
        if len(self.columns[role]) > 1:
            raise BadInput(f"{self.path}: {role} must be one column, not {', '.join(self.columns[role])[:200]}.")
        return next(iter(self.columns[role].items()))

    def _numbers(self, name: str, cells: Cells, may_be_missing: bool = False) -> Array:
        if self.decimal_comma and (commas := [cell for cell in cells if "," in cell]):
            if any("." in cell for cell in cells) or all(_THOUSANDS_OR_DECIMAL.fullmatch(c.strip()) for c in commas):
                raise BadInput(
                    f"{self.path}: spar cannot tell what the comma in {name} {commas[0]!r} means. Write 1234.5."
                )
            cells = [cell.replace(",", ".") for cell in cells]
        try:
            values = np.array(cells, np.float64).reshape(len(cells))
        except (TypeError, ValueError):
            values = np.array([self._number(name, row, cell) for row, cell in enumerate(cells)])
        return self._finite(name, values, np.isinf(values) if may_be_missing else ~np.isfinite(values))

    def _lists(self, name: str, cells: Cells) -> Array:
        text = isinstance(cells[0], str)
        if not (cells[0].lstrip().startswith("[") if text else np.ndim(cells[0])):
            return self._numbers(name, cells)[:, None]
        try:
            values = np.asarray(list(map(orjson.loads, cells)) if text else cells, np.float64)
        except (TypeError, ValueError):
            raise BadInput(
                f"{self.path}: each {name} must be a list such as [0.1, 2], and all of one length."
            ) from None
        return self._finite(name, values, ~np.isfinite(values))

    def _finite(self, name: str, values: Array, wrong: Array) -> Array:
        if wrong.any():
            raise BadInput(f"{self.path}: {name} in row {np.argwhere(wrong)[0, 0] + 1} is missing or not finite.")
        return values

    def _number(self, name: str, row: int, cell: Any) -> float:
        text = "" if cell is None else str(cell).strip().lower()
        try:
            return float(_TRUTH.get(text, text or "nan"))
        except ValueError:
            raise BadInput(
                f"{self.path}: {name} in row {row + 1} is {str(cell)[:40]!r}, which is not a number."
            ) from None


@dataclass(frozen=True)
class _Wanted:
    path: Path
    required: Collection[str]
    optional: Collection[str]
    mapping: Mapping[str, str]
    synonyms: Synonyms

    def found(self, header: list[str]) -> dict[str, list[int]]:
        names = list(map(_plain, header))
        places = {role: self._indices(role, names) for role in (*self.required, *self.optional)}
        # A column that the user has mapped does not also take the role that its name suggests, unless that is required.
        taken = {at for role in self.mapping for at in places.get(role, ())}
        stated = {*self.mapping, *self.required}
        return {role: own for role, own in places.items() if own and (role in stated or taken.isdisjoint(own))}

    def places(self, header: list[str]) -> dict[str, list[int]]:
        places, names = self.found(header), list(map(_plain, header))
        if missing := [self.mapping.get(role, role) for role in {*self.required, *self.mapping} - places.keys()]:
            raise MissingColumns(
                f"{self.path} lacks the column {', '.join(sorted(missing))}. It has: {', '.join(header)[:200]}. "
                "Map names with --column ROLE=NAME."
            )
        for position in (position for own in places.values() for position in own if names.count(names[position]) > 1):
            raise BadInput(f"{self.path} has more than one column {header[position]}.")
        return places

    def _indices(self, role: str, names: list[str]) -> list[int]:
        if role in self.mapping:
            groups = [
                [at for at, name in enumerate(names) if name == wanted or fnmatchcase(name, wanted)]
                for wanted in map(_plain, self.mapping[role].split(","))
            ]
            for found in ([re.fullmatch(r"(.*?)(\d+)\]?", names[at]) for at in group] for group in groups):
                numbers = [int(match[2]) for match in found if match and found[0] and match[1] == found[0][1]]
                if len(numbers) == len(found) and numbers != sorted(numbers):
                    raise BadInput(f"{self.path}: the numbered columns of {role} are out of order. List them by name.")
            return [at for group in groups for at in group] if all(groups) else []
        for wanted in map(_plain, (role, *self.synonyms.get(role, ()))):
            if wanted in names:
                return [names.index(wanted)]
            numbered = (re.fullmatch(rf"{re.escape(wanted)}[_.\[]?(\d+)\]?", name) for name in names)
            if parts := sorted((int(match[1]), at) for at, match in enumerate(numbered) if match):
                return [at for _, at in parts]
        return []


def read_table(
    path: Path,
    required: Collection[str],
    optional: Collection[str] = (),
    mapping: Mapping[str, str] | None = None,
    synonyms: Synonyms | None = None,
) -> Table:
    """The columns with these roles, in any letter case, or else numbered ones such as `action_0`, `action_1`.

    `mapping` gives a role the file's own names instead: several with commas between them, and `*` for any text.
    """
    wanted = _Wanted(path, required, optional, mapping or {}, synonyms or {})
    for role in wanted.mapping.keys() - {*required, *optional}:
        raise BadInput(f"No column has the role {role}. The roles are: {', '.join([*required, *optional])}.")
    if not path.is_file():
        raise BadInput(f"There is no table {path}.")
    if path.stat().st_size > MAX_TABLE_BYTES:
        raise BadInput(f"{path} is over the limit of 2 GiB for a table.")
    try:
        typed = path.suffix.lower() in (".parquet", ".pq", ".jsonl", ".ndjson", ".json")
        table = _read_typed(path, wanted) if typed else _read_csv(path, wanted)
    except BadInput:
        raise
    except UnicodeDecodeError:
        raise BadInput(f"{path} is not UTF-8 text. Save it as CSV in UTF-8, or as .parquet.") from None
    except (OSError, ValueError, csv.Error) as error:
        raise BadInput(f"{path} cannot be read as a table: {first_line(error)}") from None
    if not len(table):
        raise BadInput(f"{path} has no rows.")
    return table


def as_array(column: Any) -> Array:
    """An Arrow array. Whatever is not numbers, or lists of numbers of one length, stays Python's objects."""
    import pyarrow.compute
    from pyarrow import types

    values, shape = column, [len(column)]
    while types.is_list(values.type) or types.is_large_list(values.type) or types.is_fixed_size_list(values.type):
        lengths = pyarrow.compute.list_value_length(values).unique().to_pylist()
        if len(lengths) != 1 or lengths[0] is None:
            break
        values, shape = values.flatten(), [*shape, lengths[0]]
    kind = values.type
    if not values.null_count and (types.is_floating(kind) or types.is_integer(kind) or types.is_boolean(kind)):
        return np.asarray(values.to_numpy(zero_copy_only=False).reshape(shape))
    return np.fromiter(column.to_pylist(), object, len(column))


def _width(cell: Any) -> int:
    return int(np.size(orjson.loads(cell) if isinstance(cell, str) and cell.lstrip().startswith("[") else cell))


def _plain(name: str) -> str:
    return name.strip().lower().replace(" ", "_")


def _read_typed(path: Path, wanted: _Wanted) -> Table:
    import pyarrow.json
    import pyarrow.parquet

    typed = pyarrow.json.read_json(path) if "json" in path.suffix.lower() else pyarrow.parquet.ParquetFile(path).read()
    header = typed.column_names

    def cells(position: int) -> Cells:
        array = as_array(typed.column(position).combine_chunks())
        return array.tolist() if array.dtype == object else array

    places = wanted.places(header)
    columns = {role: {header[at]: cells(at) for at in own} for role, own in places.items()}
    return Table(path, columns, unread=_unread(header, places, cells))


def _unread(
    header: list[str], places: dict[str, list[int]], cells: Callable[[int], Cells]
) -> dict[str, Callable[[], Cells]]:
    read = {at for own in places.values() for at in own}
    return {name.strip(): partial(cells, at) for at, name in enumerate(header) if at not in read and name.strip()}


def _without_blanks(rows: list[list[str]], width: int) -> list[list[str]]:
    """In a table of one column, a blank line among the values is a missing value, unless every other line is blank."""
    filled = [at for at, row in enumerate(rows) if row == [""] or any(map(str.strip, row))]
    if width == 1 and len(set(np.diff(filled))) > 1:
        return [row or [""] for row in rows[filled[0] : filled[-1] + 1]]
    return [rows[at] for at in filled]


def _read_csv(path: Path, wanted: _Wanted) -> Table:
    text = io.StringIO(path.read_text(encoding="utf-8-sig"))
    # The header is the first line that names the most of the required columns. It also shows the delimiter.
    lines = [(text.readline(), text.tell()) for _ in range(_TITLE_LINES)]
    header, delimiter, body = max(
        ((next(csv.reader([line], delimiter=mark), []), mark, end) for line, end in lines for mark in ",;\t"),
        key=lambda reading: len(wanted.found(reading[0]).keys() & wanted.required),
    )
    places = wanted.places(header)
    text.seek(body)
    rows = _without_blanks(list(csv.reader(text, delimiter=delimiter, strict=True)), len(header))
    for label in (cell for row in rows[-5:] for cell in row if _SUMMARY.fullmatch(cell)):
        raise BadInput(f"{path} ends with a row marked {label.strip()!r}, which would count as data. Delete it.")
    last = max(map(max, places.values()))
    for number, row in enumerate(rows, 1):
        if len(row) != len(header) and (len(row) <= last or "".join(row[len(header) :]).strip()):
            raise BadInput(
                f"{path}: row {number} has {len(row)} cells, and the header {len(header)}. "
                "Write numbers as 1234.5, and put lists in quotes."
            )
    columns: dict[str, dict[str, Cells]] = {
        role: {header[at].strip(): [row[at] for row in rows] for at in own} for role, own in places.items()
    }
    unread = _unread(header, places, lambda at: ["".join(row[at : at + 1]) for row in rows])
    return Table(path, columns, delimiter != ",", unread)
