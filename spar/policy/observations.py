"""Observations as clients, simulators and tables give them, turned into the batches that a policy takes."""

import base64
import math
from collections.abc import Mapping, Sequence
from functools import cache
from itertools import chain
from typing import Any

import numpy as np

from spar.arrays import Array
from spar.errors import BadInput, listed
from spar.feature_types import TEXT, Feature
from spar.features import MAX_CHARACTERS, MAX_LENGTH, batch_of, column_from, lengths_of, objects
from spar.policy.masks import mask_key
from spar.policy.spec import Spaces


def observations_of(given: Sequence[Any], spaces: Spaces) -> Array:
    """Raises `BadInput` unless they have the right parts and shapes. Numbers outside features keep their type."""
    if spaces.features:
        return _features(given, spaces)
    if not (spaces.parts and isinstance(given[0], Mapping)):
        return numbers_of(given, spaces.observation_shape, "observation")
    _require_parts(given, spaces, set(spaces.names))
    pieces = [numbers_of([row[name] for row in given], shape, f"observation.{name}") for name, shape in spaces.parts]
    return np.concatenate([piece.reshape(len(given), -1) for piece in pieces], axis=1)


def numbers_of(given: Sequence[Any], shape: tuple[int, ...], name: str) -> Array:
    try:
        array = np.asarray([_image(row, shape) for row in given] if type(given[0]) is str and shape else given)
    except (ValueError, TypeError):
        array = np.zeros(0, object)
    if array.dtype.kind not in "fiub":
        raise BadInput(f"{name}: must be numbers of shape {list(shape)}, all finite")
    return _shaped(array, shape, name)


def fitted(array: Array, dtype: np.dtype[Any], name: str = "observation") -> Array:
    """In a type that must hold every number."""
    if array.dtype == dtype and dtype.itemsize < 8 and dtype.kind != "f":
        return array
    if np.count_nonzero(np.abs(array) <= _largest(dtype)) == array.size:  # a comparison with NaN is false
        if dtype.kind == "f":
            return array.astype(dtype, copy=False)
        with np.errstate(invalid="ignore"):
            if ((cast := array.astype(dtype)) == array).all():
                return cast
    raise BadInput(f"{name}: must hold only finite numbers that fit {dtype}")


def column_of(feature: Feature, given: Sequence[Any] | Array) -> Array:
    name = f"observation.{feature.name}"
    if not feature.ragged:
        return column_from(feature, _values(feature, given, name))
    if not all(isinstance(row, list | tuple) or np.ndim(row) for row in given):
        raise BadInput(f"{name}: must be a list")
    lengths = list(map(len, given))
    if not all(lengths):
        raise BadInput(f"{name}: is empty")
    if max(lengths) > MAX_LENGTH:
        raise BadInput(f"{name}: has {max(lengths):,} entries, over the limit of {MAX_LENGTH:,}")
    alike = all(type(row) is np.ndarray and row.shape[1:] == feature.shape for row in given)
    values = _values(feature, np.concatenate(given) if alike else [*chain.from_iterable(given)], f"each of {name}")
    values, end = values.reshape(-1, *([feature.size] if feature.shape else [])), 0
    return objects([values[end : (end := end + length)] for length in lengths])


def features_from(columns: dict[str, Array], spaces: Spaces) -> Array:
    """A batch, from a column for each feature. One that is missing or None in a row gets its fill."""
    first = next((own.name for own in spaces.features if own.ragged and own.fill is None), "")
    lengths = lengths_of(columns[first]) if first else None
    for feature in spaces.features:
        if feature.name not in columns and lengths is not None:
            columns[feature.name] = objects([np.full(n, feature.fill, feature.dtype) for n in lengths.tolist()])
        elif feature.name != first and (feature.fill is not None or feature.name in spaces.items):
            other = spaces.items[0] if feature.name in spaces.items else first
            if (lengths_of(columns[feature.name]) != lengths_of(columns[other])).any():
                raise BadInput(f"observation.{feature.name}: must be as long as {other}")
    return batch_of({own.name: columns[own.name] for own in spaces.features})


def _features(given: Sequence[Any], spaces: Spaces) -> Array:
    needed = [feature.name for feature in spaces.features if feature.fill is None]
    if len(needed) == 1:
        given = [row if isinstance(row, Mapping) else {needed[0]: row} for row in given]
    _require_parts(given, spaces, set(needed))
    sent = [feature for feature in spaces.features if any(feature.name in row for row in given)]
    if not all(feature.name in row for feature in sent if feature.fill is not None for row in given):
        return np.concatenate([_features([row], spaces) for row in given])
    return features_from({own.name: column_of(own, [row[own.name] for row in given]) for own in sent}, spaces)


def _require_parts(given: Sequence[Any], spaces: Spaces, needed: set[str]) -> None:
    for row in given:
        if (keys := row.keys() if isinstance(row, Mapping) else {}.keys()) != needed:
            missing, unknown = sorted(needed - keys), sorted(keys - {*spaces.names, *spaces.ignored, mask_key(keys)})
            if missing or unknown:
                fault = f"It lacks {', '.join(missing)}" if missing else f"There is no part {unknown[0][:64]}"
                raise BadInput(f"observation: must have the parts {listed(spaces.names)}. {fault[:300]}.")


def _values(feature: Feature, given: Sequence[Any] | Array, name: str) -> Array:
    if feature.dtype != TEXT:
        return fitted(numbers_of(given, feature.shape, name), np.dtype(feature.value_type), name)  # type: ignore[arg-type]
    texts = np.array(given, object)
    if not all(isinstance(text, str) for text in texts.flat):
        raise BadInput(f"{name}: must be text" + (f" of shape {list(feature.shape)}" if feature.shape else ""))
    if max(map(len, texts.flat), default=0) > MAX_CHARACTERS:
        raise BadInput(f"{name}: is over the limit of {MAX_CHARACTERS:,} characters")
    return _shaped(texts, feature.shape, name)


def _shaped(array: Array, shape: tuple[int, ...], name: str) -> Array:
    """A column's one value may come bare, or in a list."""
    if (own := array.shape[1:]) == shape:
        return array
    if {own, shape} == {(), (1,)} and name != "observation":
        return array.reshape(len(array), *shape)
    raise BadInput(f"{name}: has shape {list(own)}, and the policy takes {list(shape)}")


def _image(text: Any, shape: tuple[int, ...]) -> Any:
    """Bytes in base64, after their shape if that is to be checked: `84x84x3:AAEC…`."""
    if not isinstance(text, str):
        return text
    sizes, _, content = text.rpartition(":")
    pixels = np.frombuffer(base64.b64decode(content, validate=True), np.uint8)
    if len(shape) < 2 or (not sizes and pixels.size != math.prod(shape)):
        raise ValueError
    return pixels.reshape([int(size) for size in sizes.split("x")] if sizes else shape)


@cache
def _largest(dtype: np.dtype[Any]) -> np.float64:
    """Integers pass through float64, on their way here and into the log."""
    return np.float64(np.finfo(dtype).max if dtype.kind == "f" else 2**53 - 1)
