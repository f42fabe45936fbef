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
from spar.scoring import UNBOUNDED, score, steps_to_come
from spar.task import Task


@dataclass(frozen=True)
class ReturnBounds:
    least: Array
    """[episodes, steps + 1]: the lower bound on the return before each step, and at the end."""
    most: Array
    """The matching upper bound: the most that the episode could still score."""
    outcomes: Array
    """The outcomes of the policy that played the episodes."""
    best: Array
    """The most that each can have returned."""


def return_bounds(log: Log, task: Task) -> ReturnBounds:
    low, high = task.declared_range
    worst, best = task.reward_range or (-UNBOUNDED, UNBOUNDED)
    scores = score(log.rewards, log.lengths, log.complete, log.faulted, task)
    known = log.complete & (scores.unknown == 0)
    # A known return stays as it was, so that one under the minimum shows.
    returns = np.where(known & ~log.faulted, scores.observed, scores.least)
    result = outcomes.of_returns(returns, (low, high), list(log.metrics.T))
    result["bad"], result["context"], result["steps"] = log.bad | ~log.complete, log.contexts, log.lengths
    result["ending"][~known] = Ending.INCOMPLETE
    result["ending"][log.faulted] = Ending.POLICY_FAULT
    result["ending"][scores.reward_under_minimum] = Ending.REWARD_OUT_OF_RANGE

    steps = np.arange(log.taken.shape[1] + 1)
    rewards = log.padded(np.clip(np.nan_to_num(log.rewards, nan=worst), worst, best), 0)
    earned = np.pad(np.cumsum(rewards * task.gamma ** steps[:-1], axis=1), ((0, 0), (1, 0)))
    least, most = (earned + reward * steps_to_come(steps, task) for reward in (min(worst, 0), max(best, 0)))
    over = steps >= np.maximum(log.lengths, 1)[:, None]
    least, most = (np.clip(np.where(over, returns[:, None], limit), low, high) for limit in (least, most))
    return ReturnBounds(least, most, result, scores.most)


def own_outcomes(log: Log, task: Task) -> Array:
    """Evidence about the policy that played the episodes."""
    return outcomes.with_columns(*(return_bounds(part, task).outcomes for part in log.parts()))
