"""A version's own level: its mean live return, with the rhythm of the day if it has one.

A level errs low and only ever rises. It is lowered by making a new one, once a drop has been looked into.
"""

import math
from collections.abc import Callable

import numpy as np
from pydantic import BaseModel

from spar.arrays import Array
from spar.joining.clock import SECOND

_DAY, _SLOTS, _HARMONICS = 86_400 * SECOND, 48, 3
_REFIT, _MEMORY_DAYS, _PLAIN_RHYTHM = _DAY // 4, 7, 30
"""A rhythm counts only if it explains this much, as a χ² on six degrees of freedom."""
_FIRST_LOOK, _SHORTEST_BLOCK, _LONGEST_STRIDE, _ERRORS = 20, 100, 2**15, 3


class Sums(BaseModel):
    count: int = 0
    total: float = 0
    squares: float = 0

    def add(self, values: Array) -> None:
        self.count, self.total = self.count + len(values), self.total + float(values.sum())
        self.squares += float(np.square(values).sum())  # BLAS would wake threads that then spin

    @property
    def mean(self) -> float:
        return self.total / max(self.count, 1)

    @property
    def scatter(self) -> float:
        return max(self.squares - self.total * self.mean, 0)


class Rhythm(BaseModel):
    """How returns depart from their daily mean, as the first harmonics of the day."""

    counts: list[float] = [0] * _SLOTS
    totals: list[float] = [0] * _SLOTS
    fit_at: int = 0
    mean: float = 0
    waves: list[float] = []

    def at(self, times: Array, level: float) -> Array | float:
        """It scales with a level that is positive."""
        if not self.waves:
            return 0
        grid = np.linspace(0, 1, 4 * _SLOTS + 1)
        scale = level / self.mean if min(level, self.mean) > 0 else 1
        return np.asarray(scale * np.interp(times % _DAY / _DAY, grid, _waves(grid) @ self.waves))

    def learn(self, values: Array, times: Array, variance: float) -> bool:
        """Returns whether it has just found a rhythm. The first fit is after a whole day."""
        slots, had = times % _DAY * _SLOTS // _DAY, bool(self.waves)
        counts, totals = (
            self.counts + np.bincount(slots, None, _SLOTS),
            self.totals + np.bincount(slots, values, _SLOTS),
        )
        self.fit_at = self.fit_at or int(times[0]) + _DAY
        if times[-1] >= self.fit_at:
            self._fit(counts, totals, variance)
            self.fit_at, kept = int(times[-1]) + _REFIT, 0.5 ** (_REFIT / _DAY / _MEMORY_DAYS)
            counts, totals = kept * counts, kept * totals
        self.counts, self.totals = counts.tolist(), totals.tolist()
        return bool(self.waves) and not had

    def _fit(self, counts: Array, totals: Array, variance: float) -> None:
        mean, inputs = (
            totals.sum() / counts.sum(),
            np.column_stack([np.ones(_SLOTS), _waves((np.arange(_SLOTS) + 0.5) / _SLOTS)]),
        )
        # The ridge keeps the waves small through hours that have no traffic.
        ridge = np.diag([0, *[1e-3 * counts.sum()] * 2 * _HARMONICS])
        fitted = np.linalg.solve(inputs.T * counts @ inputs + ridge, inputs.T @ totals)
        plain = counts @ (inputs @ fitted - mean) ** 2 > _PLAIN_RHYTHM * variance
        self.mean, self.waves = float(fitted[0]), fitted[1:].tolist() if plain else []


class Level(BaseModel):
    value: float | None = None
    ceiling: float | None = None
    """What the last whole block of episodes showed the mean to be under."""
    seen: int = 0
    block: Sums = Sums()
    pooled_count: int = 0
    pooled_scatter: float = 0
    """The spread within earlier blocks, which knows of falls that are too rare to be in this one."""
    rhythm: Rhythm = Rhythm()

    @property
    def stride(self) -> int:
        """How many episodes it may take in at once, without missing a look."""
        return min(max(self.seen // 10, self.block.count, _FIRST_LOOK), _LONGEST_STRIDE)

    def expected(self, times: Array) -> Array:
        return (
            np.full(len(times), -np.inf)
            if self.value is None
            else np.full(len(times), self.value) + self.rhythm.at(times, self.value)
        )

    def afresh(self) -> "Level":
        return self.model_copy(update={"value": None, "ceiling": None, "seen": 0, "block": Sums()}, deep=True)

    def learn(self, values: Array, times: Array, low: float, slack: Callable[[float], float]) -> None:
        before, block = self.block.count, self.block
        block.add(values - self.rhythm.at(times, self.block.mean if self.value is None else self.value))
        self.seen += len(values)
        variance = (self.pooled_scatter + block.scatter) / (self.pooled_count + block.count)
        # One imagined bad episode keeps a short run of luck from setting a level that is too high.
        fall = min(block.mean - low, max(abs(block.mean), 4 * math.sqrt(variance)))
        error = _ERRORS * math.sqrt((variance + fall**2 / (self.pooled_count + block.count)) / block.count)
        whole = block.count >= _SHORTEST_BLOCK and error <= slack(block.mean)
        doubled = (block.count // _FIRST_LOOK).bit_length() > (before // _FIRST_LOOK).bit_length()
        if whole or (doubled and self.ceiling is None):
            self.value = max(block.mean - error, -math.inf if self.value is None else self.value)
        if whole:
            self.pooled_count, self.pooled_scatter = (
                self.pooled_count + block.count,
                self.pooled_scatter + block.scatter,
            )
            self.ceiling, self.block = block.mean + error, Sums()
        if self.rhythm.learn(values, times, variance) and self.value is not None:
            self.value, self.block = self.rhythm.mean - slack(self.rhythm.mean), Sums()


def _waves(phases: Array) -> Array:
    angles = 2 * np.pi * phases[:, None] * np.arange(1, _HARMONICS + 1)
    return np.column_stack([np.cos(angles), np.sin(angles)])
