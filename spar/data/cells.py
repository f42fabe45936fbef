"""A table's columns by their roles, and their cells as numbers, lists or text."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, TypeAlias

import numpy as np
import orjson
import pyarrow as pa
import pyarrow.compute as pc

from spar.arrays import Array
from spar.errors import BadInput, listed

Column: TypeAlias = Any
"""A `pyarrow.ChunkedArray`."""
_THOUSANDS_OR_DECIMAL = re.compile(r"-?[1-9]\d{0,2}[.,]\d{3}")
_LIKE_A_NUMBER = r"(?i)^\s*([-+]?[\d.,]*(e[-+]?\d+)?|true|false|yes|no|nan?|-?inf|\[[^\"]*)\s*$"
_TRUTH = {"true": "1", "false": "0", "yes": "1", "no": "0"}


@dataclass(frozen=True)
class Table:
    path: Path
    columns: dict[str, dict[str, Column]]
    """For each role, the file's own columns that fill it."""
    decimal_comma: bool = False
    unread: Mapping[str, Callable[[], Column]] = field(default_factory=dict)
    """The file's other columns."""

    def __len__(self) -> int:
        return next(len(cells) for own in self.columns.values() for cells in own.values())

    def numbers(self, role: str, *, may_be_missing: bool = False) -> Array:
        """Finite numbers, and NaN for empty cells where they are allowed."""
        return self.numbers_in(*self.only(role), may_be_missing)

    def arrays(self, role: str, shape: tuple[int, ...] | None = None) -> Array:
        """Finite numbers for each row, from lists or from several columns."""
        own = self.columns[role]
        if len(own) > 1 and all(column.type == pa.float64() and not column.null_count for column in own.values()):
            values = _side_by_side(own)
            for row, at in () if np.isfinite(values).all() else np.argwhere(~np.isfinite(values))[:1]:
                raise BadInput(f"{self.path}: {[*own][at]} in row {row + 1} is missing or not finite.")
        else:
            parts = [self.arrays_in(*column) for column in own.items()]
            values = parts[0] if len(parts) == 1 else np.column_stack([part.reshape(len(part), -1) for part in parts])
        if shape is not None and values[0].size != np.prod(shape):
            raise BadInput(
                f"{self.path}: each {role} must have the shape {list(shape)}, and has {values[0].size} numbers."
            )
        return values if shape is None else values.reshape(len(values), *shape)

    def layout(self, role: str) -> tuple[tuple[str, int], ...]:
        """The name and width of each column that `arrays` joins."""
        return tuple((name, int(np.size(self.values_in(name, own[:1])[0]))) for name, own in self.columns[role].items())

    def labels(self, role: str) -> list[str | None]:
        return [None if cell is None else str(cell).strip() or None for cell in self.only(role)[1].to_pylist()]

    def episodes(self, role: str) -> Array:
        """Each row's episode, counted from 0 in the order of their first rows."""
        column = self.only(role)[1]
        if is_string(column):
            column = pc.utf8_trim_whitespace(column)
            column = pc.if_else(pc.equal(column, ""), None, column)
        if column.null_count:
            raise BadInput(f"{self.path}: {role} in row {pc.index(column.is_null(), True).as_py() + 1} is missing.")
        return np.asarray(column.combine_chunks().dictionary_encode().indices, int)

    def only(self, role: str) -> tuple[str, Column]:
        if len(self.columns[role]) > 1:
            raise BadInput(f"{self.path}: {role} must be one column, not {listed(self.columns[role])}.")
        return next(iter(self.columns[role].items()))

    def values_in(self, name: str, column: Column, *, lists: bool = True) -> list[Any]:
        """As Python's values. With `lists`, a column of texts such as `[1, 2]` gives those lists."""
        cells: list[Any] = column.to_pylist()
        if not (lists and isinstance(cells[0], str) and cells[0].lstrip().startswith("[")):
            return cells
        for row, cell in enumerate(cells):
            try:
                cells[row] = orjson.loads(cell)
            except ValueError:
                raise BadInput(f"{self.path}: {name} in row {row + 1} must be a list such as [0.1, 2].") from None
        return cells

    def numbers_in(self, name: str, column: Column, may_be_missing: bool = False) -> Array:
        values = (
            column.to_numpy().astype(float, copy=False)
            if is_number(column) and not column.null_count
            else self._parsed(name, column.to_pylist())
        )
        return self._finite(name, values, np.isinf(values) if may_be_missing else ~np.isfinite(values))

    def arrays_in(self, name: str, column: Column) -> Array:
        if not holds_lists(column):
            return self.numbers_in(name, column)[:, None]
        cells = self.values_in(name, column) if is_string(column) else as_array(column.combine_chunks())
        try:
            values = np.asarray(
                cells.tolist() if isinstance(cells, np.ndarray) and cells.dtype == object else cells, float
            )
        except (TypeError, ValueError):
            raise BadInput(
                f"{self.path}: each {name} must be a list such as [0.1, 2], and all of one length."
            ) from None
        return self._finite(name, values, ~np.isfinite(values))

    def _parsed(self, name: str, cells: Sequence[Any]) -> Array:
        texts = [cell for cell in cells if isinstance(cell, str)] if self.decimal_comma else []
        if commas := [cell for cell in texts if "," in cell]:
            if any("." in cell for cell in texts) or all(_THOUSANDS_OR_DECIMAL.fullmatch(c.strip()) for c in commas):
                raise BadInput(
                    f"{self.path}: spar cannot tell what the comma in {name} {commas[0]!r} means. Write 1234.5."
                )
            cells = [cell.replace(",", ".") for cell in cells]
        try:
            return np.array(cells, np.float64).reshape(len(cells))
        except (TypeError, ValueError):
            return np.array([self._number(name, row, cell) for row, cell in enumerate(cells)])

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


def is_string(column: Column) -> bool:
    return bool(pa.types.is_string(column.type) or pa.types.is_large_string(column.type))


def is_number(column: Column) -> bool:
    return bool(pa.types.is_floating(kind := column.type) or pa.types.is_integer(kind) or pa.types.is_boolean(kind))


def holds_lists(column: Column) -> bool:
    first = column[0].as_py()
    return first.lstrip().startswith("[") if isinstance(first, str) else isinstance(first, list)


def holds_text(column: Column) -> bool:
    """Whether most of its cells are words. A few among numbers are mistakes, and are refused as such."""
    if not is_string(column):
        return "string" in str(column.type)
    return bool((pc.mean(pc.match_substring_regex(column[:10_000], _LIKE_A_NUMBER)).as_py() or 0) <= 0.5)


def _side_by_side(columns: dict[str, Column]) -> Array:
    """A block at a time, so that the transposing stays within the cache."""
    table, row = pa.table(columns), 0
    values = np.empty(table.shape)
    for batch in table.to_batches(2**12):
        values[row : (row := row + len(batch))] = batch.to_tensor(row_major=False).to_numpy()
    return values


def as_array(column: Any) -> Array:
    """An Arrow array. Whatever is not numbers, or lists of numbers of one length, stays Python's objects."""
    values, shape = column, [len(column)]
    while (
        pa.types.is_list(values.type) or pa.types.is_large_list(values.type) or pa.types.is_fixed_size_list(values.type)
    ):
        lengths = pc.list_value_length(values).unique().to_pylist()
        if len(lengths) != 1 or lengths[0] is None:
            break
        values, shape = values.flatten(), [*shape, lengths[0]]
    if not values.null_count and is_number(values):
        return np.asarray(values.to_numpy(zero_copy_only=False).reshape(shape))
    return np.fromiter(column.to_pylist(), object, len(column))
