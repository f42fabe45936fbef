"""Reading named columns from a table: CSV as people save it, JSON lines or Parquet."""

import csv
import io
import re
from collections.abc import Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import orjson

from spar.arrays import Array
from spar.errors import BadInput, first_line

MAX_TABLE_BYTES = 2**31
_TITLE_LINES = 20
_THOUSANDS_OR_DECIMAL = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}")
_TRUTH = {"true": "1", "false": "0", "yes": "1", "no": "0"}


@dataclass(frozen=True)
class Table:
    path: Path
    columns: dict[str, list[Any]]
    decimal_comma: bool = False

    def __len__(self) -> int:
        return len(next(iter(self.columns.values())))

    def numbers(self, name: str, *, may_be_missing: bool = False) -> Array:
        """Finite numbers, and NaN for empty cells where they are allowed."""
        cells = self.columns[name]
        if self.decimal_comma and (commas := [cell for cell in cells if "," in cell]):
            if any("." in cell for cell in cells) or all(_THOUSANDS_OR_DECIMAL.fullmatch(c.strip()) for c in commas):
                raise BadInput(
                    f"{self.path}: it is not plain what the comma in {name} {commas[0]!r} means. Write 1234.5."
                )
            cells = [cell.replace(",", ".") for cell in cells]
        try:
            values = np.array(cells, np.float64).reshape(len(cells))
        except (TypeError, ValueError):
            values = np.array([self._number(name, row, cell) for row, cell in enumerate(cells)])
        for row in np.flatnonzero(np.isinf(values) if may_be_missing else ~np.isfinite(values))[:1]:
            raise BadInput(f"{self.path}: {name} in row {row + 1} is missing or not finite.")
        return values

    def arrays(self, name: str, shape: tuple[int, ...]) -> Array:
        """A column of lists, each with enough finite numbers to fill `shape`."""
        cells = self.columns[name]
        try:
            values = np.array([orjson.loads(cell) if isinstance(cell, str) else cell for cell in cells], np.float64)
            values = values.reshape(len(cells), *shape)
        except (TypeError, ValueError):
            raise BadInput(
                f"{self.path}: each {name} must be a list such as [0.1, 2] of shape {list(shape)}."
            ) from None
        for row in np.argwhere(~np.isfinite(values))[:1, 0]:
            raise BadInput(f"{self.path}: {name} in row {row + 1} is missing or not finite.")
        return values

    def labels(self, name: str) -> list[str | None]:
        return [None if cell is None else str(cell).strip() or None for cell in self.columns[name]]

    def _number(self, name: str, row: int, cell: Any) -> float:
        text = "" if cell is None else str(cell).strip().lower()
        try:
            return float(_TRUTH.get(text, text or "nan"))
        except ValueError:
            raise BadInput(
                f"{self.path}: {name} in row {row + 1} is {str(cell)[:40]!r}, which is not a number."
            ) from None


def read_table(path: Path, required: Collection[str], optional: Collection[str] = ()) -> Table:
    """Names match in any letter case. Other columns are ignored."""
    if not path.is_file():
        raise BadInput(f"There is no table {path}.")
    if path.stat().st_size > MAX_TABLE_BYTES:
        raise BadInput(f"{path} is over the limit of 2 GiB for a table.")
    try:
        if path.suffix.lower() in (".parquet", ".pq", ".jsonl", ".ndjson"):
            table = _read_typed(path, required, optional)
        else:
            table = _read_csv(path, required, optional)
    except BadInput:
        raise
    except UnicodeDecodeError:
        raise BadInput(f"{path} is not UTF-8 text. Save it as CSV in UTF-8, or as .parquet.") from None
    except (OSError, ValueError, csv.Error) as error:
        raise BadInput(f"{path} cannot be read as a table: {first_line(error)}") from None
    if not len(table):
        raise BadInput(f"{path} has no rows.")
    return table


def _places(path: Path, header: list[str], required: Collection[str], optional: Collection[str]) -> dict[str, int]:
    names = [_plain(name) for name in header]
    if missing := [name for name in required if _plain(name) not in names]:
        raise BadInput(f"{path} lacks the column {', '.join(missing)}. It has: {', '.join(header)[:200]}.")
    places = {name: names.index(_plain(name)) for name in (*required, *optional) if _plain(name) in names}
    for name in places:
        if names.count(_plain(name)) > 1:
            raise BadInput(f"{path} has more than one column {name}.")
    return places


def _plain(name: str) -> str:
    return name.strip().lower().replace(" ", "_")


def _read_typed(path: Path, required: Collection[str], optional: Collection[str]) -> Table:
    import pyarrow.json
    import pyarrow.parquet

    typed = pyarrow.json.read_json(path) if "json" in path.suffix.lower() else pyarrow.parquet.read_table(path)
    places = _places(path, typed.column_names, required, optional)
    return Table(path, {name: typed.column(place).to_pylist() for name, place in places.items()})


def _read_csv(path: Path, required: Collection[str], optional: Collection[str]) -> Table:
    text = io.StringIO(path.read_text(encoding="utf-8-sig"))
    wanted = set(map(_plain, required))
    # The header is the first line that names the most of the required columns. It also shows the delimiter.
    lines = [(text.readline(), text.tell()) for _ in range(_TITLE_LINES)]
    header, delimiter, body = max(
        ((next(csv.reader([line], delimiter=mark), []), mark, end) for line, end in lines for mark in ",;\t"),
        key=lambda reading: len(wanted & set(map(_plain, reading[0]))),
    )
    places = _places(path, header, required, optional)
    text.seek(body)
    # A lone "" is how a table of one column holds a missing value, so that is no blank row.
    rows = [row for row in csv.reader(text, delimiter=delimiter, strict=True) if row == [""] or "".join(row).strip()]
    for number, row in enumerate(rows, 1):
        if len(row) != len(header) and (len(row) <= max(places.values()) or "".join(row[len(header) :]).strip()):
            raise BadInput(
                f"{path}: row {number} has {len(row)} cells, and the header {len(header)}. "
                "Write numbers as 1234.5, and put lists in quotes."
            )
    return Table(path, {name: [row[place] for row in rows] for name, place in places.items()}, delimiter != ",")
