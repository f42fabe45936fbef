"""Noticing that a stream of returns has fallen under a level: a CUSUM e-detector.

Each bet's wealth is M ← max(M, 1) × factor, so a healthy past is forgotten. While the mean return is at the level or
over it, no factor has a mean over 1, and the weighted sum of wealths grows by at most 1 an episode on average. So
it takes at least A episodes on average to reach A.
"""

import math
from collections.abc import Sequence

import numpy as np

from spar.arrays import Array
from spar.certification.stats.bounds import Betting, log_sum

_RUIN = -100.0
"""A log factor that restarts any bet that has not raised an alarm. It stands in for lower ones, such as −∞."""
_BETS = Betting(0.5)
_MANY, _STRIDE = 8192, 16
"""A long batch is looked at only after each few episodes. That can only lower the wealth, and is much quicker."""


class Detector:
    def __init__(
        self,
        level: float,
        return_range: tuple[float, float],
        false_alarm_episodes: float,
        log_wealth: Sequence[float] | None = None,
    ) -> None:
        self._level, self._top, self._width = level, return_range[1], return_range[1] - return_range[0]
        self._threshold = math.log(false_alarm_episodes)
        self.log_wealth = np.zeros(len(_BETS.log_weights)) if log_wealth is None else np.array(log_wealth)
        self.alarmed = False

    @property
    def suspicion(self) -> float:
        """How close the detector is to an alarm, from 0 to 1."""
        now = float(log_sum(self.log_wealth + _BETS.log_weights)) / self._threshold
        return 1.0 if self.alarmed else max(now, 0.0)

    def add(self, returns: Array, levels: Array | None = None) -> int | None:
        """If these returns raise the alarm, how many of them it took. Each may have a level of its own."""
        if self.alarmed or not len(returns):
            return None
        allowed = np.maximum(self._top - (self._level if levels is None else levels), 1e-12 * self._width)
        shortfalls, stride = np.maximum(self._top - returns, 0) / allowed, _STRIDE if len(returns) > _MANY else 1
        padded = np.append(shortfalls, np.ones(-len(returns) % stride)).reshape(-1, stride)
        sums = np.cumsum(np.maximum(_BETS.log_products(padded), _RUIN), axis=0)
        starts = np.vstack([-np.maximum(self.log_wealth, 0), sums[:-1]])
        paths = sums - np.minimum.accumulate(starts, axis=0)
        self.log_wealth = paths[-1].copy()
        near = np.flatnonzero(paths.max(axis=1) >= self._threshold)  # the weights add up to 1
        alarms = near[log_sum(paths[near] + _BETS.log_weights) >= self._threshold]
        self.alarmed = bool(len(alarms))
        return min((int(alarms[0]) + 1) * stride, len(returns)) if self.alarmed else None
