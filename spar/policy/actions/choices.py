"""Distributions over one choice among several."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from spar.arrays import Array
from spar.policy.actions.base import Distribution
from spar.policy.noise import Noise


@dataclass
class EpsilonGreedy:
    """The best action, or with probability epsilon any allowed action. With epsilon zero it is greedy."""

    best: Array
    epsilon: float
    n_actions: int
    masks: Array | None = None

    def mode(self) -> Array:
        return self.best

    def sample(self, rng: Noise) -> Array:
        if not self.epsilon:
            return self.best
        whether, which = rng.random((len(self.best), 2)).T
        other = (which * self._allowed).astype(np.int64)
        if self.masks is not None:
            other = (self.masks.cumsum(axis=1) > other[:, None]).argmax(axis=1)
        return np.where(whether < self.epsilon, other, self.best)

    def log_prob(self, actions: Array) -> Array:
        chances = self.epsilon / self._allowed + (1 - self.epsilon) * (actions == self.best)
        if self.masks is not None:
            chances *= self.masks[np.arange(len(actions)), actions]
        with np.errstate(divide="ignore"):
            return np.asarray(np.log(chances))

    @property
    def _allowed(self) -> Array | int:
        return self.n_actions if self.masks is None else np.asarray(self.masks.sum(axis=1))


@dataclass
class Softmax:
    """An action that is not allowed has a logit of minus infinity."""

    logits: Array
    temperature: float

    def mode(self) -> Array:
        return np.asarray(self.logits.argmax(axis=1))

    def sample(self, rng: Noise) -> Array:
        below = np.exp(self._log_probs).cumsum(axis=1)
        return np.asarray((below > rng.random((len(below), 1)) * below[:, -1:]).argmax(axis=1))

    def log_prob(self, actions: Array) -> Array:
        return np.asarray(self._log_probs[np.arange(len(actions)), actions])

    @cached_property
    def _log_probs(self) -> Array:
        scaled = self.logits.astype(np.float64) / self.temperature
        scaled -= scaled.max(axis=1, keepdims=True)
        return np.asarray(scaled - np.log(np.exp(scaled).sum(axis=1, keepdims=True)))


class Labels:
    """The whole numbers that stand for the choices, where those are not their positions."""

    def __init__(self, values: Array) -> None:
        self.values, self._order = values, np.argsort(values)

    def positions(self, actions: Array) -> Array:
        """−1 for an action that is none of them."""
        found = self._order[np.minimum(np.searchsorted(self.values, actions, sorter=self._order), len(self.values) - 1)]
        return np.where(self.values[found] == actions, found, -1)


@dataclass
class Labelled:
    by_position: Distribution
    labels: Labels

    def mode(self) -> Array:
        return np.asarray(self.labels.values[self.by_position.mode()])

    def sample(self, rng: Noise) -> Array:
        return np.asarray(self.labels.values[self.by_position.sample(rng)])

    def log_prob(self, actions: Array) -> Array:
        positions = self.labels.positions(actions)
        return np.where(positions < 0, -np.inf, self.by_position.log_prob(np.maximum(positions, 0)))
