"""Replay in two levels: everything up to a limit, and apart from it the most recent experience.

A transition spans several steps of one episode, and never crosses into the next.
"""

from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from spar.arrays import Array, spans
from spar.episodes import Episodes
from spar.policy.actions import action_space
from spar.policy.spec import Spaces
from spar.training.config import Config
from spar.training.networks.actor import CPU

MOST_STEPS = 3_000_000
RECENT_STEPS = 20_000
_BLOCK_CELLS = 2**22


class Batch(NamedTuple):
    observations: Tensor
    actions: Tensor
    rewards: Tensor
    discounts: Tensor
    """What the value of the next observation counts for: nothing after a terminal state."""
    next_observations: Tensor


class Replay:
    """Both levels are rings in one tensor on the device, and sampling never reads a value on the host."""

    def __init__(self, spaces: Spaces, config: Config, megabytes: float, device: torch.device = CPU) -> None:
        self._space, self._config, self.device = action_space(spaces), config, device
        self.observation_size = int(np.prod(spaces.observation_shape))
        self._widths = [self.observation_size, len(self._space.scale), 1, 1, self.observation_size]
        rows = max(2, int(megabytes * 2**20 / (4 * sum(self._widths))))
        recent = min(RECENT_STEPS, rows // 2)
        self._capacities, self._added = (min(MOST_STEPS, rows - recent), recent), [0, 0]
        self._rows = torch.empty(sum(self._capacities), sum(self._widths), device=device)
        self._sizes = torch.zeros(2, dtype=torch.int64, device=device)
        self._levels: dict[tuple[int, ...], Tensor] = {}
        self.largest_reward = 0.0

    def __len__(self) -> int:
        return min(self._added[0], self._capacities[0])

    @property
    def recent(self) -> int:
        return min(self._added[1], self._capacities[1])

    @property
    def capacity(self) -> int:
        return self._capacities[0]

    def add(self, episodes: Episodes, *, recent: bool = True) -> int:
        """Returns how many transitions they gave. They are converted in blocks, which bounds the memory for that."""
        blocks = episodes.starts // max(_BLOCK_CELLS // sum(self._widths), 1)
        firsts = np.flatnonzero(np.diff(blocks, prepend=-1)).tolist()
        parts = [episodes] if len(firsts) < 2 else (episodes[a:b] for a, b in pairwise([*firsts, len(episodes)]))
        return sum(self._add(self._transitions(part), recent) for part in parts if len(part.rewards))

    def _add(self, transitions: Array, recent: bool) -> int:
        rows = torch.from_numpy(transitions).to(self.device)
        for level in range(1 + recent):
            kept = rows[-self._capacities[level] :]
            indices = (self._added[level] + torch.arange(len(kept), device=self.device)) % self._capacities[level]
            self._rows[indices + level * self.capacity] = kept
            self._added[level] += len(kept)
        self._sizes.copy_(torch.tensor([len(self), self.recent]))
        return len(rows)

    def sample(self, size: int, recent_rows: tuple[int, ...]) -> Batch:
        """Batches of `size`, one after another, each with its number of rows from the recent level."""
        key = (size, *recent_rows)
        if key not in self._levels:
            self._levels[key] = torch.cat([torch.arange(size) < count for count in recent_rows]).long().to(self.device)
        levels = self._levels[key]
        indices = torch.randint(2**62, levels.shape, device=self.device) % self._sizes[levels] + levels * self.capacity
        rows = self._rows.index_select(0, indices)
        observations, actions, rewards, discounts, following = rows.split_with_sizes(self._widths, 1)
        return Batch(observations, actions, rewards[:, 0], discounts[:, 0], following)

    def observations(self, count: int) -> Array:
        indices = torch.randint(len(self), (count,), device=self.device)
        return self._rows[indices, : self.observation_size].numpy(force=True)

    def observation_moments(self) -> tuple[Array, Array]:
        deviation, mean = torch.std_mean(self._rows[: len(self), : self.observation_size], dim=0, correction=0)
        return mean.numpy(force=True), deviation.numpy(force=True) + 1e-3

    def typical_reward(self) -> float:
        """The root mean square for one step, or 1 if all are zero."""
        rewards = self._rows[: len(self), sum(self._widths[:2])]
        return float(rewards.square().mean().sqrt()) / self._config.n_step or 1

    def _transitions(self, episodes: Episodes) -> Array:
        lengths, discount, n_step = episodes.lengths, self._config.discount, self._config.n_step
        states = episodes.observations.reshape(-1, self.observation_size)
        # With no observation after it, a last step that is not terminal has nothing to bootstrap from.
        usable = np.maximum(lengths - (~episodes.has_final & ~episodes.terminated), 0)
        starts, owners = spans(episodes.starts, usable), np.repeat(np.arange(len(lengths)), usable)
        ends = np.minimum(starts + n_step, (episodes.starts + usable)[owners])
        padded = np.concatenate([episodes.rewards, np.zeros(n_step)])
        rewards = np.sum([discount**k * np.where(starts + k < ends, padded[starts + k], 0) for k in range(n_step)], 0)
        at_end = ends == (episodes.starts + lengths)[owners]
        discounts = discount ** (ends - starts) * ~(at_end & episodes.terminated[owners])
        following, final = states[ends - at_end], at_end & episodes.has_final[owners]
        following[final] = episodes.final_observations[owners[final]].reshape(-1, self.observation_size)
        columns = states[starts], self._space.encode(episodes.actions[starts]), rewards, discounts, following
        with np.errstate(over="ignore"):
            rows = np.column_stack(columns).astype(np.float32)
        sound = np.isfinite(rows).all(axis=1)
        self.largest_reward = float(np.abs(rewards[sound]).max(initial=self.largest_reward))
        return np.asarray(rows[sound])
