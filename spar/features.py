"""Observations that are not one array of numbers: named features, of which some are text or vary in length.

A batch of them is a NumPy structured array. A single number has its own type there. Any other value is an object: a
string, a flat array, or for a list of arrays a matrix with a row for each.
"""

import math
import zlib
from collections.abc import Iterator, Sequence
from functools import lru_cache
from typing import Any

import numpy as np

from spar.arrays import Array
from spar.feature_types import Feature

MAX_LENGTH, MAX_CHARACTERS = 4096, 65_536
"""The most items or tokens in a feature, and the longest text."""
_BUCKETS = 16


def column_from(feature: Feature, values: Array) -> Array:
    """Rows of one length, as a column of a batch."""
    if feature.single:
        return values.reshape(len(values))
    return objects(values.reshape(len(values), -1, *([feature.size] if feature.ragged and feature.shape else [])))


def objects(values: Sequence[Any] | Array) -> Array:
    return np.fromiter(values, object, len(values))


def batch_of(columns: dict[str, Array]) -> Array:
    batch = np.empty(len(next(iter(columns.values()))), _type_of(*((name, own.dtype) for name, own in columns.items())))
    for name, column in columns.items():
        batch[name] = column
    return batch


@lru_cache(16)
def _type_of(*fields: tuple[str, np.dtype[Any]]) -> np.dtype[Any]:
    return np.dtype(list(fields))


def lengths_of(column: Array) -> Array:
    return np.fromiter(map(len, column), int, len(column))


def hashes_of(batch: Array) -> Iterator[int]:
    """Equal for equal observations."""

    def key(value: Any) -> Any:
        return value if type(value) is not np.ndarray else (*value.flat,) if value.dtype == object else value.tobytes()

    return (hash(tuple(map(key, row))) for row in batch.tolist())


def as_vectors(observations: Array) -> Array:
    """A row of numbers for any observation. For features it is a summary of fixed width, which suits a rough model."""
    if not observations.dtype.names:
        return observations.reshape(len(observations), math.prod(observations.shape[1:]))
    columns = (observations[name] for name in observations.dtype.names)
    return np.column_stack(
        [np.reshape(list(map(_summary, own)), (-1, _BUCKETS)) if own.dtype == object else own for own in columns]
    ).astype(float)


def _summary(value: Any) -> Array:
    values = np.asarray(value)
    if values.dtype.kind in "UO":
        return np.bincount([zlib.crc32(str(text).encode()) % _BUCKETS for text in values.flat], None, _BUCKETS)
    values = values.mean(axis=0) if values.ndim > 1 else values
    return np.bincount(np.arange(values.size) % _BUCKETS, values.ravel(), _BUCKETS)
