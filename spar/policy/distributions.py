"""The distribution of a policy's action, for a batch of observations."""

from dataclasses import dataclass
from functools import cached_property
from typing import Protocol

import numpy as np

from spar.arrays import Array


class Noise(Protocol):
    """A source of chance, such as NumPy's generator. The first size is the batch."""

    def random(self, size: tuple[int, ...], /) -> Array: ...

    def standard_normal(self, size: tuple[int, ...], /) -> Array: ...


class Distribution(Protocol):
    def mode(self) -> Array:
        """The action without exploration."""

    def sample(self, rng: Noise) -> Array: ...

    def log_prob(self, actions: Array) -> Array:
        """Of each row's action, exactly as it is served."""


@dataclass
class Gaussian:
    """Noise around a mean, then cut to the limits. With a scale of zero it is the mean alone."""

    mean: Array
    scale: float
    low: Array
    high: Array

    def mode(self) -> Array:
        return np.asarray(self._limited(self.mean), self.mean.dtype)

    def sample(self, rng: Noise) -> Array:
        """In float64 whatever the graph's type, because a rounded action would not have the stated density."""
        if not self.scale:
            return self.mode()
        return self._limited(self.mean + self.scale * rng.standard_normal(self.mean.shape))

    def log_prob(self, actions: Array) -> Array:
        """A density inside the limits, and at a limit the probability of the whole tail beyond it."""
        from scipy.special import log_ndtr

        z = (actions.astype(np.float64) - self.mean) / self.scale
        each = -0.5 * z**2 - np.log(self.scale * np.sqrt(2 * np.pi))
        rounded = actions.astype(np.float32)  # the precision of the limits, so that 0.4 in a table is at a limit of 0.4
        for at_limit, sign in ((rounded == self.low, 1), (rounded == self.high, -1)):
            each[at_limit] = log_ndtr(sign * z[at_limit])
        each[(rounded < self.low) | (rounded > self.high)] = -np.inf
        return np.asarray(each.sum(axis=tuple(range(1, each.ndim))))

    def _limited(self, actions: Array) -> Array:
        return np.asarray(np.minimum(np.maximum(actions, self.low), self.high))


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
