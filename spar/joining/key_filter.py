"""A Bloom filter for hashes, so that an id that is new costs no search on disk."""

import numpy as np

from spar.arrays import Array

_BITS_PER_KEY, _MOST_WORDS = 16, 2**21


class KeyFilter:
    """Each key sets three bits of one word. Its top bits choose the word, so sorted keys walk through memory."""

    def __init__(self, expected: int) -> None:
        size = min(2 ** max(2 * expected * _BITS_PER_KEY // 64, 2**14).bit_length(), _MOST_WORDS)
        self._words, self._shift = np.zeros(size, np.uint64), np.uint64(65 - size.bit_length())
        self.room = max(size * 64 // _BITS_PER_KEY * 2, 2 * expected)
        """How many more keys it takes before it should be made again."""

    def add(self, keys: Array) -> None:
        np.bitwise_or.at(self._words, *self._places(keys))
        self.room -= len(keys)

    def may_hold(self, keys: Array) -> Array:
        words, bits = self._places(keys)
        return np.asarray(self._words[words] & bits == bits)

    def _places(self, keys: Array) -> tuple[Array, Array]:
        hashes, one = keys.view(np.uint64), np.uint64(1)
        bits = one << (hashes & 63) | one << (hashes >> 6 & 63) | one << (hashes >> 12 & 63)
        return (hashes >> self._shift).view(np.int64), bits
