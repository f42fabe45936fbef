"""One episode, wherever it came from."""

from dataclasses import dataclass

import numpy as np

from spar.arrays import Array
from spar.task import Task


@dataclass(frozen=True, slots=True)
class Episode:
    observations: Array
    """The observation at which each action was taken."""
    actions: Array
    rewards: Array
    """NaN where a reward never came."""
    final_observation: Array | None = None
    terminated: bool = False
    """Whether it reached a terminal state, as opposed to running out of time."""
    complete: bool = True
    """False if it was cut off, abandoned, or passed from one version to another."""
    faulted: bool = False
    """Whether it ended because the policy gave no usable action."""
    log_probs: Array | None = None
    masks: Array | None = None
    """The discrete actions that were allowed at each step, if any step had a mask."""
    version: int | None = None
    context: str | None = None
    flagged: bool = False
    """Whether its source reported the declared bad event, or a live client never said how it ended."""
    ended_at: float = 0.0
    id: str | None = None

    def __len__(self) -> int:
        return len(self.rewards)

    def total(self, task: Task) -> float:
        """The return, as the task defines it."""
        rewards = self.rewards[: task.horizon]
        if len(rewards) == 1:  # a fast path for bandits, whose episodes arrive by the million
            return float(rewards[0])
        return float(rewards @ task.gamma ** np.arange(len(rewards), dtype=np.float64))
