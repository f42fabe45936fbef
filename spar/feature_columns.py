"""Batches of features as Arrow structs, in which each feature has its own type."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from spar.arrays import Array
from spar.columns import matrix, nested
from spar.feature_types import TEXT
from spar.features import batch_of, objects

Layout = Sequence[tuple[str, str, Sequence[int], bool]]
"""Each feature's name, type and shape, and whether it is ragged."""


def arrow_column(dtype: str, shape: Sequence[int], ragged: bool, values: Any, lengths: Array | None) -> Any:
    """`values` are those of all rows in turn."""
    column = pa.array(values, pa.string() if dtype == TEXT else pa.from_numpy_dtype(np.dtype(dtype)))
    if shape:
        column = nested(column, np.full(len(column) // math.prod(shape), math.prod(shape)))
    return nested(column, lengths) if ragged and lengths is not None else column


def observations_in(column: Any) -> Array:
    """The rows of a column of observations, with zeros for a null. With features, a null takes another row's."""
    if not pa.types.is_struct(column.type):
        return matrix(column)
    if column.null_count:
        given = column.is_valid().to_numpy(zero_copy_only=False)
        column = column.take(np.where(given, np.arange(len(column)), given.argmax()))
    return batch_of({name: _cells(own) for name, own in zip(column.type.names, column.flatten(), strict=True)})


def _cells(column: Any) -> Array:
    if not (pa.types.is_list(column.type) and pa.types.is_list(column.type.value_type)):
        return np.asarray(column.to_numpy(zero_copy_only=False))
    return objects(np.split(matrix(column.flatten()), np.cumsum(column.value_lengths().to_numpy()))[:-1])
