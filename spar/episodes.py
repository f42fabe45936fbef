"""Episodes, wherever they came from: one at a time, or many as columns."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields, replace
from functools import cached_property
from typing import Any, overload

import numpy as np

from spar.arrays import Array, spans
from spar.errors import BadInput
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
    metrics: Mapping[str, float] = field(default_factory=dict)

    def __len__(self) -> int:
        return len(self.rewards)

    def total(self, task: Task) -> float:
        """The return, as the task defines it."""
        rewards = self.rewards[: task.horizon]
        return float(rewards @ task.gamma ** np.arange(len(rewards), dtype=np.float64))


_OF_STEPS = ("observations", "actions", "rewards", "log_probs", "masks")
_FLAGS = ("terminated", "complete", "faulted", "flagged")


@dataclass(frozen=True)
class Episodes(Sequence[Episode]):
    """`Episode`'s fields as columns. Those before `lengths` have a row for each step, and the rest for each episode."""

    observations: Array
    actions: Array
    rewards: Array
    log_probs: Array | None
    masks: Array | None
    lengths: Array
    final_observations: Array
    has_final: Array
    terminated: Array
    complete: Array
    faulted: Array
    flagged: Array
    versions: Array | None = None
    contexts: Array | None = None
    metrics: Mapping[str, Array] = field(default_factory=dict)
    """NaN where an episode's value is unknown."""

    @classmethod
    def of(cls, episodes: Sequence[Episode]) -> "Episodes":
        played = [episode for episode in episodes if len(episode)]
        if len({(episode.observations.shape[1:], episode.actions.shape[1:]) for episode in played}) > 1:
            raise BadInput("its episodes differ in the shape of their observations or actions.")

        def steps(name: str, absent: float = 0) -> Array | None:
            parts = [getattr(episode, name) for episode in played]
            if (given := next((part for part in parts if part is not None), None)) is None:
                return None
            blanks = (np.full((len(episode), *given.shape[1:]), absent, given.dtype) for episode in played)
            return np.concatenate([blank if part is None else part for part, blank in zip(parts, blanks, strict=True)])

        observations, actions, rewards = (np.zeros(0) if (own := steps(n)) is None else own for n in _OF_STEPS[:3])
        finals = np.zeros((len(episodes), *observations.shape[1:]), observations.dtype)
        has_final = np.array([len(e) > 0 and e.final_observation is not None for e in episodes], bool)
        for at in np.flatnonzero(has_final).tolist():
            finals[at] = episodes[at].final_observation
        names = {name for episode in episodes for name in episode.metrics}
        flags: dict[str, Any] = {flag: np.array([getattr(own, flag) for own in episodes], bool) for flag in _FLAGS}
        return cls(
            *(observations, actions, rewards, steps("log_probs", np.nan), steps("masks", True)),
            *(np.array(list(map(len, episodes)), int), finals, has_final),
            **flags,
            versions=np.array([episode.version or 0 for episode in episodes], int),
            contexts=np.array([episode.context for episode in episodes], object),
            metrics={name: np.array([episode.metrics.get(name, np.nan) for episode in episodes]) for name in names},
        )

    def __len__(self) -> int:
        return len(self.lengths)

    @overload
    def __getitem__(self, at: int) -> Episode: ...
    @overload
    def __getitem__(self, at: slice) -> "Episodes": ...
    def __getitem__(self, at: int | slice) -> "Episode | Episodes":
        if isinstance(at, slice):
            return self.take(np.arange(*at.indices(len(self))))
        own = slice(self.starts[at], self.starts[at] + self.lengths[at])
        steps: dict[str, Any] = {
            name: None if (column := getattr(self, name)) is None else column[own] for name in _OF_STEPS
        }
        rest: dict[str, Any] = {flag: bool(getattr(self, flag)[at]) for flag in _FLAGS}
        return Episode(
            final_observation=self.final_observations[at] if self.has_final[at] else None,
            version=None if self.versions is None else int(self.versions[at]),
            context=None if self.contexts is None else self.contexts[at],
            metrics={name: float(values[at]) for name, values in self.metrics.items()},
            **steps | rest,
        )

    @cached_property
    def starts(self) -> Array:
        return np.asarray(np.cumsum(self.lengths) - self.lengths)

    def take(self, which: Array, horizon: int | None = None) -> "Episodes":
        """These episodes, each with no more than `horizon` steps."""
        lengths = np.minimum(self.lengths[which], horizon) if horizon else self.lengths[which]
        steps = spans(self.starts[which], lengths)
        columns = {own.name: getattr(self, own.name) for own in fields(self) if own.name != "metrics"}
        taken = {name: own[steps if name in _OF_STEPS else which] for name, own in columns.items() if own is not None}
        return replace(self, **taken | {"lengths": lengths}, metrics={k: v[which] for k, v in self.metrics.items()})

    def totals(self, task: Task) -> Array:
        """The returns, as the task defines them."""
        return discounted_sums(self.rewards, self.lengths, task)


def discounted_sums(values: Array, lengths: Array, task: Task) -> Array:
    """For each episode, the discounted sum of a value for each of its steps up to the horizon."""
    if len(values) == len(lengths) and lengths.all():
        return values.astype(float)
    if task.gamma < 1 or (task.horizon and lengths.max(initial=0) > task.horizon):
        steps = spans(np.zeros_like(lengths), lengths)
        values = np.where(steps < (task.horizon or np.inf), values * task.gamma**steps, 0)
    return np.bincount(np.repeat(np.arange(len(lengths)), lengths), values, len(lengths))
