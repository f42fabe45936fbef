"""Putting episodes back in the order that they began. Those that finish first are no fair sample."""

import numpy as np

from spar.arrays import Array


class StartOrder:
    def __init__(self, first: int | None) -> None:
        self.next = first
        """The number of the episode that is awaited. While that is not known, all are held."""
        self.numbers: Array = np.zeros(0, np.int64)
        self.held: Array | None = None

    def add(self, numbers: Array, items: Array) -> Array:
        """Returns the items that no earlier episode now holds back, in order."""
        if self.held is not None and len(self.held):
            numbers, items = np.append(self.numbers, numbers), np.concatenate([self.held, items])
        if (numbers[1:] < numbers[:-1]).any():
            order = np.argsort(numbers, kind="stable")
            numbers, items = numbers[order], items.take(order)
        count = 0
        if self.next is not None:
            passed = int(numbers.searchsorted(self.next))  # those that were given up on
            ready = int((numbers[passed:] - np.arange(len(numbers) - passed)).searchsorted(self.next, "right"))
            count, self.next = passed + ready, self.next + ready
        self.numbers, self.held = numbers[count:], items[count:]
        return items[:count]
