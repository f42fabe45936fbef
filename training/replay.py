"""Replay: transitions of several steps, cut from episodes and never across them."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from spar.arrays import Array
from spar.episodes import Episode
from spar.policy import Spaces

LOOKAHEAD = 3
"""Rewards in each transition before it bootstraps."""
RECENT_STEPS = 20_000


class Batch(NamedTuple):
    observations: Tensor
    actions: Tensor
    rewards: Tensor
    discounts: Tensor
    """What the value of the next observation counts for: nothing after a terminal state."""
    next_observations: Tensor


class _Ring:
    def __init__(self, capacity: int, width: int) -> None:
        self.rows = np.empty((capacity, width), np.float32)
        self.added = 0

    def __len__(self) -> int:
        return min(self.added, len(self.rows))

    def add(self, rows: Array) -> None:
        rows = rows[-len(self.rows) :]
        self.rows[np.arange(self.added, self.added + len(rows)) % len(self.rows)] = rows
        self.added += len(rows)


class Replay:
    """Everything seen, up to a limit, and apart from it the most recent experience."""

    def __init__(self, spaces: Spaces, capacity: int, discount: float, rng: np.random.Generator) -> None:
        self._choices, self._discount, self._rng = spaces.choices, discount, rng
        self.observation_size = int(np.prod(spaces.observation_shape))
        self.action_size = spaces.choices or int(np.prod(spaces.action_shape))
        self._widths = [self.observation_size, self.action_size, 1, 1, self.observation_size]
        self._all = _Ring(capacity, sum(self._widths))
        self._recent = _Ring(min(capacity, RECENT_STEPS), sum(self._widths))

    def __len__(self) -> int:
        return len(self._all)

    def add(self, episode: Episode, *, offline: bool = False) -> int:
        """Returns how many transitions the episode gave."""
        if not len(episode):
            return 0
        rows = self._transitions(episode)
        self._all.add(rows)
        if not offline:
            self._recent.add(rows)
        return len(rows)

    def sample(self, size: int, offline_share: float) -> Batch:
        old = round(size * offline_share) if len(self._recent) else size
        draws = ((self._all, old), (self._recent, size - old))
        rows = np.concatenate([ring.rows[self._rng.integers(len(ring), size=count)] for ring, count in draws if count])
        rows = rows[self._rng.permutation(size)]
        observations, actions, rewards, discounts, following = torch.from_numpy(rows).split_with_sizes(self._widths, 1)
        return Batch(observations, actions, rewards[:, 0], discounts[:, 0], following)

    def observation_moments(self) -> tuple[Array, Array]:
        observations = self._all.rows[: len(self), : self.observation_size]
        return observations.mean(axis=0), observations.std(axis=0) + 1e-3

    def _transitions(self, episode: Episode) -> Array:
        steps = len(episode)
        states = episode.observations.reshape(steps, -1)
        final = states[-1:] if episode.final_observation is None else episode.final_observation.reshape(1, -1)
        states = np.concatenate([states, final])
        # With no observation after it, a last step that is not terminal has nothing to bootstrap from.
        usable = steps - (episode.final_observation is None and not episode.terminated)
        starts = np.arange(usable)
        ends = np.minimum(starts + LOOKAHEAD, usable)
        padded = np.concatenate([episode.rewards[:usable], np.zeros(LOOKAHEAD)])
        rewards = np.sum([self._discount**k * padded[k : k + usable] for k in range(LOOKAHEAD)], axis=0)
        discounts = self._discount ** (ends - starts) * ~((ends == steps) & episode.terminated)
        actions = episode.actions.reshape(steps, -1)[:usable]
        if self._choices:
            actions = actions == np.arange(self._choices)
        rows = np.column_stack([states[:usable], actions, rewards, discounts, states[ends]])
        return np.asarray(rows[np.isfinite(rewards)], np.float32)
