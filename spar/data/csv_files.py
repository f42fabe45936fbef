"""CSV as people save it. Arrow parses a regular file, and Python any that has blank, short or odd rows."""

import csv
import io
import re
from collections.abc import Callable, Collection
from contextlib import suppress
from functools import partial, reduce
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from spar.data.cells import Column, Table, is_string
from spar.data.roles import Wanted
from spar.errors import BadInput

_TITLE_LINES, _TAIL_BYTES = 20, 2**14
_SUMMARY = re.compile(r"\s*((grand )?totals?|sum|mean|average|avg):?\s*", re.IGNORECASE)
_NUMBER = re.compile(r"\s*-?\d+\.?\d*(e[-+]?\d+)?\s*", re.IGNORECASE)
_FLAGS = {"true", "false", "True", "False", "TRUE", "FALSE"}
_Cells = Callable[[int], Column]
"""Gives the column at a position."""


def read_csv(path: Path, wanted: Wanted, texts: Collection[str]) -> Table:
    """The roles in `texts` keep their cells as they are written."""
    with path.open(encoding="utf-8-sig") as file:
        lines = list(islice(file, _TITLE_LINES + 1))
    # The header is the first line that names the most of the required columns. It also shows the delimiter.
    header, delimiter, skipped = max(
        (
            (next(csv.reader([line], delimiter=mark), []), mark, number)
            for number, line in enumerate(lines[:_TITLE_LINES] or [""], 1)
            for mark in ",;\t"
        ),
        key=lambda reading: len(wanted.found(reading[0]).keys() & wanted.required),
    )
    places = wanted.places(header)
    first = next(csv.reader(lines[skipped : skipped + 1], delimiter=delimiter), [])
    types = {at: _type_of("".join(first[at : at + 1])) for own in places.values() for at in own}
    types |= {at: pa.string() for role in places.keys() & texts for at in places[role]}
    cells = _by_arrow(path, delimiter, skipped, len(header), types) or _by_python(
        path, delimiter, skipped, len(header), max(types)
    )
    if len(header) > 1 and all(name.startswith(" ") for name in header[1:]):
        cells = partial(_trimmed, cells)
    columns = {role: {header[at].strip(): cells(at) for at in own} for role, own in places.items()}
    unread = {name.strip(): partial(cells, at) for at, name in enumerate(header) if at not in types and name.strip()}
    return Table(path, columns, delimiter != ",", unread)


def _trimmed(cells: _Cells, at: int) -> Column:
    """In a file with a space after each delimiter, that space is no part of a text."""
    return pc.utf8_ltrim(column, " ") if is_string(column := cells(at)) else column


def _type_of(cell: str) -> Any:
    return pa.float64() if _NUMBER.fullmatch(cell) else pa.bool_() if cell in _FLAGS else pa.string()


def _by_arrow(path: Path, delimiter: str, skipped: int, width: int, types: dict[int, Any]) -> _Cells | None:
    def read(own: dict[int, Any]) -> Any:
        named = {str(at): kind for at, kind in own.items()}
        return pyarrow.csv.read_csv(
            path,
            pyarrow.csv.ReadOptions(skip_rows=skipped, column_names=list(map(str, range(width)))),
            pyarrow.csv.ParseOptions(delimiter=delimiter, newlines_in_values=True, ignore_empty_lines=width > 1),
            pyarrow.csv.ConvertOptions(column_types=named, include_columns=[*named], null_values=[""]),
        )

    with path.open("rb") as file, suppress(pa.ArrowException):
        file.seek(max(path.stat().st_size - _TAIL_BYTES, 0))
        tail = file.read().decode(errors="replace").strip().splitlines()[-5:]
        if not any(_SUMMARY.fullmatch(cell.strip('"')) for line in tail for cell in line.split(delimiter)):
            table = read(types)
            pa.default_memory_pool().release_unused()
            blanks = (
                pc.utf8_is_space(pc.utf8_rpad(own, 1)) if own.type == pa.string() else own.is_null()
                for own in table.columns
            )
            may_be_blank = all(own.null_count or own.type == pa.string() for own in table.columns)
            if not (may_be_blank and pc.any(reduce(pc.and_, blanks)).as_py()):
                return lambda at: (table if at in types else read({at: pa.string()}))[str(at)]
    return None


def _by_python(path: Path, delimiter: str, skipped: int, width: int, last: int) -> _Cells:
    lines = islice(io.StringIO(path.read_text(encoding="utf-8-sig")), skipped, None)
    rows = _without_blanks(list(csv.reader(lines, delimiter=delimiter, strict=True)), width)
    for label in (cell for row in rows[-5:] for cell in row if _SUMMARY.fullmatch(cell)):
        raise BadInput(f"{path} ends with a row marked {label.strip()!r}, which would count as data. Delete it.")
    for number, row in enumerate(rows, 1):
        if len(row) != width and (len(row) <= last or "".join(row[width:]).strip()):
            raise BadInput(
                f"{path}: row {number} has {len(row)} cells, and the header {width}. "
                "Write numbers as 1234.5, and put lists in quotes."
            )
    return lambda at: pa.chunked_array([["".join(row[at : at + 1]) for row in rows]], pa.string())


def _without_blanks(rows: list[list[str]], width: int) -> list[list[str]]:
    """In a table of one column, a blank line among the values is a missing value, unless every other line is blank."""
    filled = [at for at, row in enumerate(rows) if row == [""] or any(map(str.strip, row))]
    if width == 1 and len(set(np.diff(filled))) > 1:
        return [row or [""] for row in rows[filled[0] : filled[-1] + 1]]
    return [rows[at] for at in filled]
