"""The one rule for what an episode returned, when some of it may be unknown."""

from typing import NamedTuple

import numpy as np

from spar.arrays import Array
from spar.episodes import discounted_sums
from spar.rounding import without_rounding
from spar.task import Task

UNBOUNDED = 1e100
"""Stands for an undeclared limit. Infinity would turn sums into NaN."""


class Scores(NamedTuple):
    observed: Array
    """The sum of the known rewards, each capped at the top of their range."""
    least: Array
    most: Array
    """What the return can be, within its declared range. They are equal unless something is unknown."""
    unknown: Array
    """The number of steps whose reward is unknown."""
    under_minimum: Array
    """Whether every reward is known, and the return is under the declared minimum."""
    reward_under_minimum: Array


def score(rewards: Array, lengths: Array, complete: Array, faulted: Array, task: Task) -> Scores:
    """A reward of NaN is unknown, and so is the rest of an episode that is not complete. A fault scores the worst."""
    low, high = task.return_range or (-UNBOUNDED, UNBOUNDED)
    worst, best = task.reward_range or (-UNBOUNDED, UNBOUNDED)
    unknown = np.isnan(rewards)
    under = without_rounding(rewards, (worst, best)) < worst if task.reward_range else np.zeros_like(unknown)
    undiscounted = Task(horizon=task.horizon)

    def total(values: Array, how: Task = task) -> Array:
        return discounted_sums(values, lengths, how) if values.any() else np.zeros(len(lengths))

    observed, missing = total(np.where(unknown, 0, np.clip(rewards, -UNBOUNDED, best))), total(unknown)
    within = observed + total(np.where(under, worst - np.maximum(rewards, -UNBOUNDED), 0)) if under.any() else observed
    rest = 0 if complete.all() else np.where(complete, 0, steps_to_come(lengths, task))
    least = np.where(faulted, low, np.clip(within + worst * missing + min(worst, 0) * rest, low, high))
    most = np.where(faulted, low, np.clip(within + best * missing + max(best, 0) * rest, low, high))
    counts = total(unknown, undiscounted).astype(int)
    too_low = complete & (counts == 0) & (without_rounding(observed, (low, high)) < low)
    return Scores(observed, least, most, counts, too_low, total(under, undiscounted) > 0)


def steps_to_come(taken: Array, task: Task) -> Array:
    """The discounted number of steps that may follow this many."""
    if task.gamma < 1:
        return (task.gamma**taken - (task.gamma**task.horizon if task.horizon else 0)) / (1 - task.gamma)
    return task.horizon - taken if task.horizon else np.full(len(taken), UNBOUNDED)
