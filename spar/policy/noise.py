"""Randomness that is a function of an episode's random seed and its step, so that a retry draws the same."""

import math
from collections.abc import Sequence
from typing import Protocol

import numpy as np

from spar.arrays import Array

KEYS, KEYS_PER_ROW, PRIME = "spar.random_keys", 5, 2**31 - 1
"""The input through which a graph that samples gets its randomness: for each row, whole numbers under the prime."""
_GOLDEN = np.uint64(0x9E3779B97F4A7C15)


class Noise(Protocol):
    """A source of random numbers, such as NumPy's generator. The first size is the batch."""

    def random(self, size: tuple[int, ...], /) -> Array: ...

    def standard_normal(self, size: tuple[int, ...], /) -> Array: ...


class KeyedNoise:
    """SplitMix64, whose outputs can be computed in any order. Each step has 2³² of them."""

    def __init__(self, seeds: Sequence[int] | Array, steps: Sequence[int] | Array) -> None:
        self._starts = np.array(seeds, np.uint64) + (np.array(steps, np.uint64) << 32) * _GOLDEN
        self._drawn = 0

    def random(self, size: tuple[int, ...], /) -> Array:
        first, self._drawn = self._drawn + 1, self._drawn + math.prod(size[1:])
        x = self._starts[:, None] + np.arange(first, self._drawn + 1, dtype=np.uint64) * _GOLDEN
        x = (x ^ (x >> 30)) * 0xBF58476D1CE4E5B9
        x = (x ^ (x >> 27)) * 0x94D049BB133111EB
        return np.reshape(((x ^ (x >> 31)) >> 11) * 2.0**-53, size)

    def standard_normal(self, size: tuple[int, ...], /) -> Array:
        pairs = self.random((*size, 2))
        return np.asarray(np.sqrt(-2 * np.log1p(-pairs[..., 0])) * np.cos(2 * np.pi * pairs[..., 1]))


def random_keys(noise: Noise, rows: int) -> Array:
    return (noise.random((rows, KEYS_PER_ROW)) * PRIME).astype(np.int64)
