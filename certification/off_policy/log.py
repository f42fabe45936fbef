"""Logged episodes as columns."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np

from spar.arrays import Array
from spar.certification import outcomes
from spar.episodes import Episode
from spar.policy.actions import action_space
from spar.policy.actions.base import Distribution
from spar.policy.runner import Runner
from spar.policy.spec import Spec
from spar.task import Terms

_STEP_COLUMNS = ("observations", "actions", "rewards", "log_probs", "masks")
_ALL = slice(None)


@dataclass(frozen=True)
class Log:
    """Episodes in start order, cut to the horizon. Fields before `lengths` are per step, and the rest per episode."""

    observations: Array
    actions: Array
    rewards: Array
    log_probs: Array
    masks: Array
    """The action masks. The array has zero width if no step had a mask."""
    lengths: Array
    complete: Array
    faulted: Array
    """Whether the policy that played the episode gave no usable action."""
    bad: Array
    contexts: Array
    versions: Array

    @classmethod
    def of(cls, episodes: Sequence[Episode], spec: Spec, terms: Terms) -> "Log":
        def steps(name: str, *shape: int) -> Array:
            parts = [getattr(episode, name)[: terms.task.horizon].reshape(-1, *shape) for episode in episodes]
            return np.concatenate([np.zeros((0, *shape)), *parts])

        space = action_space((spaces := spec.spaces), spec.output_kind)
        actions = steps("actions", *spaces.action_shape)
        masks = np.ones((len(actions), 0), bool)
        if space.mask_size and any(episode.masks is not None for episode in episodes):
            given = [np.ones((len(e), space.mask_size), bool) if e.masks is None else e.masks for e in episodes]
            masks = np.concatenate([mask[: terms.task.horizon] for mask in given])
        return cls(
            steps("observations", *spaces.observation_shape),
            actions.astype(space.dtype),
            steps("rewards"),
            steps("log_probs"),
            masks,
            np.array([len(episode.rewards[: terms.task.horizon]) for episode in episodes], int),
            np.array([episode.complete for episode in episodes], bool),
            np.array([episode.faulted for episode in episodes], bool),
            np.array([outcomes.is_bad(episode, terms.requirements) for episode in episodes], bool),
            np.array(outcomes.context_numbers([episode.context for episode in episodes], terms.requirements), int),
            np.array([episode.version or 0 for episode in episodes], int),
        )

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, episodes: slice) -> "Log":
        first, last, _ = episodes.indices(len(self))
        steps = slice(self._starts[first], self._starts[last])
        return Log(*(getattr(self, f.name)[steps if f.name in _STEP_COLUMNS else episodes] for f in fields(self)))

    def parts(self, cells: int = 2**15) -> Iterator["Log"]:
        """Splits the log into consecutive slices of episodes, each of about `cells` steps at most once padded."""
        first = 0
        while first < len(self):
            widths = np.maximum.accumulate(np.maximum(self.lengths[first : first + cells], 1))
            count = max(1, int((widths * np.arange(1, len(widths) + 1) <= cells).sum()))
            yield self[first : first + count]
            first += count

    @cached_property
    def taken(self) -> Array:
        """[episodes, steps]: where a step was taken."""
        return np.asarray(np.arange(max(self.lengths.max(initial=0), 1)) < self.lengths[:, None])

    @cached_property
    def step_numbers(self) -> Array:
        return np.asarray(np.arange(len(self.rewards)) - np.repeat(self._starts[:-1], self.lengths))

    def under(self, runner: Runner, rows: Array | slice = _ALL) -> tuple[Distribution, Array]:
        """How a policy would have acted at these steps, and where it is at fault."""
        states = np.zeros((len(self.rewards), runner.graph.state_size), np.float32)

        def advance(at: Array | slice) -> tuple[Distribution, Array, Array]:
            return runner.advance(self.observations[at], self.masks[at] if self.masks.size else None, states[at])

        for step in range(1, self.lengths.max(initial=0) if states.size else 0):
            following = self._starts[:-1][self.lengths > step] + step
            states[following] = advance(following - 1)[2]
        return advance(rows)[:2]

    def padded(self, column: Array, fill: float) -> Array:
        table = np.full(self.taken.shape, fill, np.float64)
        table[self.taken] = column
        return table

    @cached_property
    def _starts(self) -> Array:
        return np.concatenate([[0], np.cumsum(self.lengths)])
