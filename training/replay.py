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
from spar.training.onnx.encoder import Encoder

MOST_STEPS = 3_000_000
RECENT_STEPS = 20_000
_BLOCK_CELLS = 2**22


class Batch(NamedTuple):
    observations: Tensor
    """Where actions are discrete, the mask follows each."""
    actions: Tensor
    rewards: Tensor
    discounts: Tensor
    """What the value of the next observation counts for: nothing after a terminal state."""
    next_observations: Tensor


class Replay:
    """Both levels are rings in one tensor on the device, and sampling never reads a value on the host."""

    bootstraps = True

    def __init__(
        self,
        spaces: Spaces,
        config: Config,
        megabytes: float,
        device: torch.device = CPU,
        encoder: Encoder | None = None,
    ) -> None:
        """With an `encoder`, it keeps that one's outputs in place of observations."""
        self.encoder, self._examples = encoder, np.zeros(0)
        self._space, self._config, self.device = action_space(spaces), config, device
        self.observation_size = encoder.width if encoder else int(np.prod(spaces.observation_shape))
        self._mask_size = self._space.mask_size or 0
        seen = self.observation_size + self._mask_size
        self._widths = [seen, len(self._space.scale), 1, 1, seen if self.bootstraps else 1]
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
        if self.encoder:
            return self._examples[:count]
        indices = torch.randint(len(self), (count,), device=self.device)
        return self._rows[indices, : self.observation_size].numpy(force=True)

    def observation_moments(self) -> tuple[Array, Array]:
        deviation, mean = torch.std_mean(self._rows[: len(self), : self.observation_size], dim=0, correction=0)
        return mean.numpy(force=True), deviation.numpy(force=True) + 1e-3

    def action_scale(self) -> Array:
        """That of the action space, unless the limits are far wider than 1 and than the actions that are taken."""
        scale = self._space.scale
        if self._mask_size or not len(self):
            return scale
        actions = self._rows[: len(self), self._widths[0] : sum(self._widths[:2])]
        taken = 2 ** np.ceil(np.log2(2 * actions.square().mean(dim=0).sqrt().numpy(force=True) + 1e-30))
        return np.where(taken < scale / 4, np.clip(taken, np.minimum(scale, 1), scale), scale).astype(np.float32)

    def typical_reward(self) -> float:
        """The root mean square for one step, or 1 if all are zero."""
        rewards = self._rows[: len(self), sum(self._widths[:2])]
        return float(rewards.square().mean().sqrt()) / self._config.n_step or 1

    def _rows_seen(self, episodes: Episodes) -> tuple[Array, Array]:
        """For each step, and after each episode."""
        if not self.encoder:
            return episodes.observations.reshape(-1, self.observation_size), episodes.final_observations
        self._examples = episodes.observations[:256].copy() if len(self._examples) < 64 else self._examples
        return self.encoder.of_episodes(episodes)

    def _with_masks(self, rows: Array, masks: Array | None) -> Array:
        if not self._mask_size:
            return rows
        return np.column_stack([rows, np.ones((len(rows), self._mask_size), bool) if masks is None else masks])

    def _transitions(self, episodes: Episodes) -> Array:
        lengths, discount, n_step = episodes.lengths, self._config.discount, self._config.n_step
        states, finals = self._rows_seen(episodes)
        # With no observation after it, a last step that is not terminal has nothing to bootstrap from.
        # Nor has one after a masked step, because the last mask is not known.
        states, has_final = self._with_masks(states, episodes.masks), episodes.has_final.copy()
        if episodes.masks is not None:
            has_final[np.repeat(np.arange(len(lengths)), lengths)[~episodes.masks.all(axis=1)]] = False
        usable = np.maximum(lengths - (~has_final & ~episodes.terminated), 0)
        starts, owners = spans(episodes.starts, usable), np.repeat(np.arange(len(lengths)), usable)
        ends = np.minimum(starts + n_step, (episodes.starts + usable)[owners])
        padded = np.concatenate([episodes.rewards, np.zeros(n_step)])
        rewards = np.sum([discount**k * np.where(starts + k < ends, padded[starts + k], 0) for k in range(n_step)], 0)
        at_end = ends == (episodes.starts + lengths)[owners]
        discounts = discount ** (ends - starts) * ~(at_end & episodes.terminated[owners])
        following, final = states[ends - at_end], at_end & has_final[owners]
        following[final] = self._with_masks(finals[owners[final]].reshape(-1, self.observation_size), None)
        columns = states[starts], self._space.encode(episodes.actions[starts]), rewards, discounts, following
        with np.errstate(over="ignore"):
            rows = np.column_stack(columns).astype(np.float32)
        sound = np.isfinite(rows).all(axis=1)
        self.largest_reward = float(np.abs(rewards[sound]).max(initial=self.largest_reward))
        return np.asarray(rows[sound])
