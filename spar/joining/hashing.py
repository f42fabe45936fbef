"""Hashes of whole columns. They are the same in every process, so they can be stored."""

from typing import Any

import numpy as np
import pyarrow as pa

from spar.arrays import Array, spans

_ODD, _SHIFT = np.uint64(0x9E3779B97F4A7C15), np.uint64(32)
_MASKS = np.array([2 ** (8 * size) - 1 for size in range(9)], np.uint64)


def hash_texts(texts: Any, seeds: Array | int) -> Array:
    """64 bits for each string of an Arrow array. With random seeds, nobody can choose two that collide."""
    offsets = np.frombuffer(texts.buffers()[1], np.int32, len(texts) + 1, 4 * texts.offset).astype(np.int64)
    content = b"".join([memoryview(texts.buffers()[2] or b"")[offsets[0] : offsets[-1]], bytes(8)])
    words = np.ndarray(len(content) - 7, "<u8", content, strides=(1,))  # one from each byte
    starts, left = offsets[:-1] - offsets[0], np.diff(offsets)
    hashes = _mixed(left.view(np.uint64) ^ np.asarray(seeds, np.int64).view(np.uint64))
    rows: Array | None = None  # all of them, until some have ended
    while len(left):
        word = words[starts] if left.min() >= 8 else words[starts] & _MASKS[np.minimum(left, 8)]
        if rows is None:
            hashes = _mixed(hashes ^ word)
        else:
            hashes[rows] = _mixed(hashes[rows] ^ word)
        starts, left = starts + 8, left - 8
        if left.min() <= 0:
            longer = np.flatnonzero(left > 0)
            rows, starts, left = longer if rows is None else rows[longer], starts[longer], left[longer]
    return _mixed(hashes).view(np.int64)


def hash_observations(lists: Any) -> Array:
    """32 bits for each observation in an Arrow array, and zero for a null."""
    hashes, given = np.zeros(len(lists), np.int32), lists.is_valid().to_numpy(zero_copy_only=False)
    if pa.types.is_struct(lists.type):
        rows = np.column_stack([_hash_values(own) for own in lists.filter(given).flatten()])
    else:
        rows = _hash_values(lists.flatten()).reshape(given.sum(), -1)
    weights = _mixed(np.arange(1, rows.shape[1] + 1, dtype=np.uint64)) | np.uint64(1)
    hashes[given] = (np.einsum("ij,j->i", rows ^ (rows >> _SHIFT), weights) >> _SHIFT).astype(np.int32)
    return hashes


def _hash_values(values: Any) -> Array:
    """64 bits for each number, text or list."""
    if pa.types.is_string(values.type):
        return hash_texts(values, 0).view(np.uint64)
    if not pa.types.is_list(values.type):
        return np.asarray(values.to_numpy(zero_copy_only=False).astype(float, copy=False).view(np.uint64))
    lengths, each = values.value_lengths().to_numpy().astype(int), _hash_values(values.flatten())
    placed = _mixed(each + spans(np.zeros_like(lengths), lengths).view(np.uint64))
    return np.add.reduceat(placed, np.cumsum(lengths) - lengths) if len(placed) else placed


def hash_pairs(values: Array, counts: Array) -> Array:
    """32 bits for each pair of a double and an integer."""
    return np.asarray(_mixed(values.view(np.uint64) + counts.astype(np.uint64)).astype(np.int32))


def _mixed(bits: Array) -> Array:
    bits = bits * _ODD
    bits ^= bits >> _SHIFT
    bits *= _ODD
    bits ^= bits >> _SHIFT
    return bits


def grouped(keys: Array) -> tuple[Array, Array, Array]:
    """The distinct keys in order; the rows by key, each key's in their own order; and which key each of those has."""
    order = np.argsort(keys)
    ordered = keys[order]
    new = np.ones(len(keys), bool)
    new[1:] = ordered[1:] != ordered[:-1]
    groups = np.cumsum(new) - 1
    # Two unstable sorts take a third of the time of one stable sort.
    return ordered[new], order if new.all() else np.sort(groups << 32 | order) & 0xFFFFFFFF, groups
