"""Rewards restated so that none is negative, which importance weights need.

After t steps, the declared ranges already guarantee some return whatever follows: the return's lower bound.
It never falls, and it ends at the episode's return. Weighting its rises is per-decision importance sampling
with a known minimum. With a reward range and a horizon, that is padding each episode to the horizon and
shifting its rewards. With neither, all of the rise comes at the end: whole-episode importance sampling.
"""

from dataclasses import dataclass

import numpy as np

from spar.arrays import Array
from spar.certification import outcomes
from spar.certification.off_policy.log import Log
from spar.certification.outcomes import Ending
from spar.rounding import without_rounding
from spar.task import Task

_UNBOUNDED = 1e100
"""Stands for an undeclared limit. Infinity would turn sums into NaN."""


@dataclass(frozen=True)
class ReturnBounds:
    least: Array
    """[episodes, steps + 1]: the lower bound on the return before each step, and at the end."""
    most: Array
    """The matching upper bound: the most that the episode could still score."""
    outcomes: Array
    """The outcomes of the policy that played the episodes."""


def return_bounds(log: Log, task: Task) -> ReturnBounds:
    low, high = task.declared_range
    worst, best = task.reward_range or (-_UNBOUNDED, _UNBOUNDED)
    steps = np.arange(log.taken.shape[1] + 1)
    logged = log.padded(without_rounding(log.rewards, (worst, best)), 0)
    missing = np.isnan(logged).any(axis=1)
    rewards = np.where(np.isnan(logged), worst, logged)
    earned = np.pad(np.cumsum(rewards * task.gamma ** steps[:-1], axis=1), ((0, 0), (1, 0)))

    # The discounted number of steps that may still come.
    if task.gamma < 1:
        to_come = (task.gamma**steps - (task.gamma**task.horizon if task.horizon else 0)) / (1 - task.gamma)
    else:
        to_come = task.horizon - steps if task.horizon else np.full(len(steps), _UNBOUNDED)
    least = earned + min(worst, 0) * to_come
    most = earned + max(best, 0) * to_come
    returns = np.where(log.complete, earned[:, -1], least[np.arange(len(log)), log.lengths])
    complete = log.complete & ~missing
    returns = np.where(complete, returns, np.clip(returns, low, high))

    result = outcomes.of_returns(np.where(log.faulted, low, returns), (low, high))
    result["bad"], result["context"], result["steps"] = log.bad | ~log.complete, log.contexts, log.lengths
    result["ending"][~complete] = Ending.INCOMPLETE
    result["ending"][log.faulted] = Ending.POLICY_FAULT
    strays = (log.taken & ((logged < worst) | (logged > best))).any(axis=1)
    result["ending"][strays] = Ending.REWARD_OUT_OF_RANGE

    over = steps >= np.maximum(log.lengths, 1)[:, None]
    least, most = (np.clip(np.where(over, returns[:, None], limit), low, high) for limit in (least, most))
    return ReturnBounds(least, most, result)


def own_outcomes(log: Log, task: Task) -> Array:
    """Evidence about the policy that played the episodes."""
    return np.concatenate([outcomes.NOTHING, *(return_bounds(part, task).outcomes for part in log.parts())])
