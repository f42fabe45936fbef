"""Arrow tables in which a column that holds nothing is left out, and their columns as NumPy arrays."""

from collections.abc import Iterable
from typing import Any, TypeAlias

import numpy as np
import pyarrow as pa

from spar.arrays import Array

Table: TypeAlias = Any
"""A `pyarrow.Table`."""
EMPTY: Table = pa.table({})


def table_of(**columns: Any) -> Table:
    """After the first, columns of nulls are left out, and so are integers and flags that are all zero."""

    def holds_something(column: Any) -> bool:
        if isinstance(column, np.ndarray):
            return column.dtype.kind == "f" or bool(column.any())
        return column is not None and column.null_count < len(column)

    return pa.table({name: own for at, (name, own) in enumerate(columns.items()) if not at or holds_something(own)})


def concatenated(tables: Iterable[Table]) -> Table:
    given = [table for table in tables if len(table)]
    return pa.concat_tables(given, promote_options="permissive") if len(given) > 1 else given[0] if given else EMPTY


def conformed(table: Table, schema: Any) -> Table:
    """With all of the schema's columns, and no others."""
    columns = [table[own.name] if own.name in table.schema.names else pa.nulls(len(table), own.type) for own in schema]
    return pa.Table.from_arrays(columns, schema=schema)


def taken(table: Table, rows: Array) -> Table:
    """A run of neighbouring rows is not copied."""
    if not len(rows):
        return EMPTY
    return table.slice(rows[0], len(rows)) if _is_range(rows) else table.take(rows)


def cells(table: Table, name: str, rows: Array | None = None, where: Array | None = None) -> Any:
    """A column as one Arrow array, or None if it holds nothing: its `rows`, and null except `where`."""
    if name not in table.schema.names or (column := table[name]).null_count == len(column):
        return None
    if where is not None and not where.all():
        if not where.any():
            return None
        column = column.take(pa.array(np.arange(len(column)) if rows is None else rows, mask=~where))
    elif rows is not None:
        column = column.slice(rows[0], len(rows)) if len(rows) and _is_range(rows) else column.take(rows)
    return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()


def numbers(table: Table, name: str, absent: Any = 0) -> Array:
    """A column of numbers or flags, with `absent` for a null."""
    if (column := cells(table, name)) is None:
        return np.full(len(table), absent)
    return np.asarray((column.fill_null(absent) if column.null_count else column).to_numpy(zero_copy_only=False))


def present(table: Table, name: str) -> Array:
    column = cells(table, name)
    return np.zeros(len(table), bool) if column is None else column.is_valid().to_numpy(zero_copy_only=False)


def nested(values: Any, lengths: Array, null: Array | None = None) -> Any:
    """Lists that take the values in turn."""
    mask = pa.array(null) if null is not None and null.any() else None
    return None if values is None else pa.ListArray.from_arrays(offsets_of(lengths), values, mask=mask)


def offsets_of(lengths: Array) -> Array:
    offsets = np.zeros(len(lengths) + 1, np.int32)
    np.cumsum(lengths, out=offsets[1:])
    return offsets


def matrix(lists: Any, absent: Any = 0) -> Array:
    """Lists of one length as rows, with `absent` throughout for a null."""
    values = lists.flatten().to_numpy(zero_copy_only=False)
    given = values.reshape(len(lists) - lists.null_count, -1 if len(values) else 0)
    if not lists.null_count:
        return np.asarray(given)
    result = np.full((len(lists), given.shape[1]), absent, given.dtype)
    result[lists.is_valid().to_numpy(zero_copy_only=False)] = given
    return result


def entries(maps: Any) -> tuple[Array, Any, Array]:
    """Of an array of maps from text to number: each entry's row, its key and its value."""
    lists = maps.view(pa.list_(pa.struct([maps.type.key_field, maps.type.item_field])))
    keys, values = lists.flatten().flatten()
    return lists.value_parent_indices().to_numpy(), keys, values.to_numpy()


def _is_range(rows: Array) -> bool:
    return bool(rows[-1] - rows[0] == len(rows) - 1 and (rows[1:] > rows[:-1]).all())
