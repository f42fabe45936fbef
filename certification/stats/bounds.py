"""Confidence bounds that hold at every sample size. They judge numbers, and know nothing of their source.

A bound is a set of bets against the hypothesis "the mean of x is at most m", for x ≥ 0. Under that
hypothesis each bet's factor has a mean of at most 1, so by Ville's inequality the weighted average of
their running products, the wealth, ever reaches 1/δ with probability at most δ.
"""

import math
from collections.abc import Callable
from typing import Protocol

import numpy as np

from spar.arrays import Array

_CELLS = 2**20
"""Factors held in memory at once."""


class Bound(Protocol):
    log_weights: Array
    """The log of each bet's weight. The weights add up to 1."""

    def log_factors(self, x: Array, m: Array) -> Array:
        """What each bet's wealth is multiplied by, along a new last axis. It must fall as m rises."""


class Bets:
    """Each stakes the share c of its wealth on each x: the factor is 1 + c(x/m − 1). They need no maximum."""

    def __init__(self, shares: Array, weights: Array) -> None:
        self._bets, self.log_weights = shares, np.log(weights)

    def log_factors(self, x: Array, m: Array) -> Array:
        with np.errstate(divide="ignore"):
            return np.asarray(np.log1p((x / m - 1)[..., None] * self._bets))

    def log_products(self, x: Array) -> Array:
        """The sum of `log_factors` for m = 1 over each short row of x, with one logarithm for a row."""
        products = np.ones((len(self._bets), len(x)))
        for column in x.T:
            products *= 1 + self._bets[:, None] * (column - 1)
        with np.errstate(divide="ignore"):
            return np.asarray(np.log(products).T)


class Betting(Bets):
    """Bets for when nothing is known but the level to clear.

    Steady returns want c = 1. The most erratic ones in [0, 1] are coin flips, whose best bet is
    (mean − m)/(1 − m). So the other bets are spaced logarithmically from the best bet on a coin that is
    5% over `level`, and a thin tail of smaller ones lets any gap at all be shown in the end.
    """

    def __init__(self, level: float) -> None:
        timid = float(np.clip(0.05 * level / max(1 - level, 1e-9), 1e-7, 0.05))
        main = np.geomspace(0.8, timid, math.ceil(math.log(0.8 / timid) / 0.4))
        tail = timid / 2.5 ** np.arange(1, 7)
        weights = [np.array([0.6]), np.full(len(main), 0.38 / len(main)), np.full(len(tail), 0.02 / len(tail))]
        super().__init__(np.concatenate([[1], main, tail]), np.concatenate(weights))


class Hoeffding:
    """One bet, sized so that after `episodes` the bound is exactly mean − √(ln(1/δ) / 2n). For x in [0, 1]."""

    log_weights = np.zeros(1)

    def __init__(self, delta: float, episodes: int) -> None:
        self._rate = math.sqrt(-8 * math.log(delta) / episodes)

    def log_factors(self, x: Array, m: Array) -> Array:
        return np.asarray(self._rate * (x - m) - self._rate**2 / 8)[..., None]


class MeanTest:
    """A running test that the mean of x is over m, at risk delta.

    x may have several columns, each with its own m. The test is then that at least one is over its m.
    """

    def __init__(self, bound: Bound, m: Array, delta: float, lasting: bool = True) -> None:
        """If it is `lasting`, the mean stays shown once the wealth has reached 1/δ, even if that falls again."""
        self.bound, self.m, self._lasting = bound, np.maximum(m, 1e-12), lasting
        self.threshold = -math.log(delta)
        self.start = np.tile(bound.log_weights - math.log(len(m)), len(m))
        self.count = 0
        self.shown_at: int | None = None
        """How many rows it took, once the wealth has reached 1/δ."""
        self.log_wealth = self.start

    def log_factors(self, x: Array, m: Array | None = None) -> Array:
        """[rows, bets]. A row of NaN is not about this mean, and leaves the wealth as it is."""
        factors = self.bound.log_factors(x, self.m if m is None else np.maximum(m, 1e-12))
        factors[np.isnan(x)] = 0
        return factors.reshape(len(x), len(self.start))

    @property
    def lead(self) -> float:
        """The logarithm of the wealth."""
        return float(log_sum(self.log_wealth))

    def add(self, x: Array) -> Array:
        """Returns whether the mean is shown after each row."""
        shown = np.full(len(x), self._lasting and self.shown_at is not None)
        if not shown.all():
            paths = self.log_wealth + np.cumsum(self.log_factors(x), axis=0)
            self.log_wealth = paths[-1].copy()
            # The sum of exponentials is costly, and cannot reach the threshold unless its largest term is near.
            near = np.flatnonzero(paths.max(axis=1) >= self.threshold - math.log(len(self.start)))
            shown[near] = log_sum(paths[near]) >= self.threshold
            if shown.any():
                self.shown_at = self.shown_at or self.count + int(shown.argmax()) + 1
                shown[shown.argmax() :] |= self._lasting
        self.count += len(x)
        return shown

    def largest_shift(self, x: Array, slope: Array, least: float, most: float) -> float:
        """The largest s in [least, most] for which these rows show a mean over m + s × slope, else `least`."""
        x = x[~np.isnan(x[:, 0])]
        counts: Array = np.ones(len(x))
        if x.shape[1] == 1:
            values, counts = np.unique(x, return_counts=True)
            x = values[:, None]
        size = max(1, _CELLS // len(self.start))

        def excess(shift: float) -> float:
            m, wealth = self.m + shift * slope, self.start
            for at in range(0, len(x), size):
                wealth = wealth + (counts[at : at + size, None] * self.log_factors(x[at : at + size], m)).sum(axis=0)
            return float(log_sum(wealth)) - self.threshold

        return largest_shown(lambda shift: excess(shift) >= 0, least, most)


def largest_shown(is_shown: Callable[[float], bool], least: float, most: float) -> float:
    """By bisection. It returns `least` or a value at which the test passed, so it errs on the safe side."""
    for _ in range(32):
        middle = (least + most) / 2
        least, most = (middle, most) if is_shown(middle) else (least, middle)
    return least


def log_sum(logs: Array) -> Array:
    """log Σ exp, over the last axis."""
    top = np.maximum(logs.max(axis=-1, keepdims=True), -1e300)
    return np.asarray(top[..., 0] + np.log(np.maximum(np.exp(logs - top).sum(axis=-1), 1e-300)))


def lower_bound(bound: Bound, x: Array, delta: float) -> float:
    """A lower confidence bound on the mean of x ≥ 0. It is at most 1."""
    return MeanTest(bound, np.zeros(1), delta).largest_shift(x[:, None], np.ones(1), 0, 1)


def upper_bound(bound: Bound, x: Array, delta: float) -> float:
    """An upper confidence bound on the mean of x ≤ 1. It is at least 0."""
    return 1 - lower_bound(bound, 1 - x, delta)
