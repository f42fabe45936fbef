"""The recent returns that the status and the page show, as means of neighbouring episodes."""

import numpy as np
from pydantic import BaseModel

from spar.arrays import Array

_POINTS, _MOST_PER_POINT, _RECENT_POINTS = 150, 256, 30


class Chart(BaseModel):
    points: list[float] = []
    per_point: int = 1
    open_sum: float = 0
    open_count: int = 0
    """The episodes that do not yet make a point."""

    @property
    def mean(self) -> float | None:
        recent = self.points[-_RECENT_POINTS:]
        count = len(recent) * self.per_point + self.open_count
        return (sum(recent) * self.per_point + self.open_sum) / count if count else None

    @property
    def latest(self) -> float | None:
        return self.open_sum / self.open_count if self.open_count else self.points[-1] if self.points else None

    def add(self, returns: Array) -> None:
        while self.per_point < _MOST_PER_POINT and len(self.points) + len(returns) // self.per_point > _POINTS:
            if len(self.points) % 2:
                self.open_sum += self.points.pop() * self.per_point
                self.open_count += self.per_point
            self.points, self.per_point = np.reshape(self.points, (-1, 2)).mean(axis=1).tolist(), 2 * self.per_point
        sums = np.bincount((self.open_count + np.arange(len(returns))) // self.per_point, returns, 1).astype(float)
        sums[0] += self.open_sum
        whole, self.open_count = divmod(self.open_count + len(returns), self.per_point)
        self.points = [*self.points, *(sums[:whole] / self.per_point).tolist()][-_POINTS:]
        self.open_sum = float(sums[whole:].sum())
