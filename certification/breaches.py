"""Returns and rewards outside their declared ranges, which the guarantee rests on."""

from typing import NamedTuple

import numpy as np

from spar.arrays import Array
from spar.certification.outcomes import Ending
from spar.errors import SimulatorFault
from spar.task import Task


class Outlier(NamedTuple):
    row: int
    value: float | None
    """The return, if that is under the minimum. Otherwise a step's reward is outside its range."""
    cause: str


class OutOfRange(SimulatorFault):
    """An episode that was not evidence has shown that a declared range is wrong."""

    def __init__(self, episode: str, outlier: Outlier) -> None:
        super().__init__(f"Void: {episode} {outlier.cause}. The bound holds only within the declared range.")
        self.episode, self.outlier = episode, outlier


def first_outlier(outcomes: Array, task: Task) -> Outlier | None:
    low, _ = task.declared_range
    under = outcomes["return"] < low
    for at in np.flatnonzero(under | (outcomes["ending"] == Ending.REWARD_OUT_OF_RANGE))[:1].tolist():
        if under[at]:
            return under_minimum(at, float(outcomes["return"][at]), low)
        return Outlier(at, None, "has a reward outside the declared range of rewards")
    return None


def under_minimum(row: int, value: float, low: float) -> Outlier:
    return Outlier(row, value, f"returned {value:.9g}, under the declared minimum of {low:.9g}")


def require_in_range(outcomes: Array, task: Task, episode: str) -> None:
    if outlier := first_outlier(outcomes, task):
        raise OutOfRange(episode, outlier)
