"""Logged episodes as columns."""

from collections.abc import Iterator
from dataclasses import dataclass, fields
from functools import cached_property

import numpy as np

from spar.arrays import Array
from spar.certification import outcomes
from spar.episodes import Episodes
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
    metrics: Array
    """[episodes, limited metrics]"""
    assumptions: tuple[str, ...] = ()
    """What an estimate from it assumes, beyond what every estimate does."""

    @classmethod
    def of(cls, episodes: Episodes, spec: Spec, terms: Terms) -> "Log":
        requirements, spaces, count = terms.requirements, spec.spaces, len(episodes)
        if terms.task.horizon and episodes.lengths.max(initial=0) > terms.task.horizon:
            episodes = episodes.take(np.arange(count), terms.task.horizon)
        steps, contexts = len(episodes.rewards), np.full(count, -1)
        if requirements.context_floors and episodes.contexts is not None:
            contexts = np.array(outcomes.context_numbers(episodes.contexts, requirements), int)
        bad = episodes.flagged | (episodes.terminated & (requirements.bad_event == "terminated"))
        metrics = [episodes.metrics[name] for name in requirements.limited_metrics]
        return cls(
            episodes.observations.reshape(steps, *spaces.observation_shape),
            episodes.actions.reshape(steps, *spaces.action_shape).astype(action_space(spaces, spec.output_kind).dtype),
            episodes.rewards,
            np.full(steps, np.nan) if episodes.log_probs is None else episodes.log_probs,
            np.ones((steps, 0), bool) if episodes.masks is None else episodes.masks,
            *(episodes.lengths, episodes.complete, episodes.faulted, bad, contexts),
            np.zeros(count, int) if episodes.versions is None else episodes.versions,
            np.reshape(metrics, (len(metrics), count)).T,
        )

    def __len__(self) -> int:
        return len(self.lengths)

    def __getitem__(self, episodes: slice) -> "Log":
        first, last, _ = episodes.indices(len(self))
        steps = slice(self._starts[first], self._starts[last])
        columns = (getattr(self, f.name)[steps if f.name in _STEP_COLUMNS else episodes] for f in fields(self)[:-1])
        return Log(*columns)

    def parts(self, cells: int = 2**15) -> Iterator["Log"]:
        """Splits the log into consecutive slices of episodes, each of about `cells` steps at most once padded."""
        first = 0
        while first < len(self):
            widths = np.maximum.accumulate(np.maximum(self.lengths[first : first + cells], 1))
            count = max(1, int((widths * np.arange(1, len(widths) + 1) <= cells).sum()))
            yield self if count == len(self) else self[first : first + count]
            first += count

    @cached_property
    def taken(self) -> Array:
        """[episodes, steps]: where a step was taken."""
        return np.asarray(np.arange(max(self.lengths.max(initial=0), 1)) < self.lengths[:, None])

    @cached_property
    def step_numbers(self) -> Array:
        return np.asarray(np.arange(len(self.rewards)) - np.repeat(self._starts[:-1], self.lengths))

    def under(self, runner: Runner, rows: Array | slice = _ALL) -> tuple[Distribution, Array]:
        """How a policy would have acted at these steps, and where it is at fault. Each question runs it only once."""
        if (key := (runner, np.arange(len(self.rewards))[rows].tobytes())) not in self._answers:
            self._answers[key] = self._under(runner, rows)
        return self._answers[key]

    def _under(self, runner: Runner, rows: Array | slice) -> tuple[Distribution, Array]:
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
    def _answers(self) -> dict[tuple[Runner, bytes], tuple[Distribution, Array]]:
        return {}

    @cached_property
    def _starts(self) -> Array:
        return np.concatenate([[0], np.cumsum(self.lengths)])
