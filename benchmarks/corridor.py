"""The SPaR paper's corridor: a sparse reward, behind steps at which all actions but one are fatal."""

from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from spar.arrays import Array
from spar.data.loading import write_d4rl
from spar.episodes import Episode
from spar.task import Task

CELLS, CHOICES = 6, 3
PAYOUTS = (0.6, 0.9, 0.0)
"""The chance of a reward of 1 behind each door of the last cell."""
TASK = Task(env="benchmarks.corridor:Corridor", horizon=CELLS, return_range=(0, 1))


class Corridor(gymnasium.Env[Array, int]):
    observation_space = gymnasium.spaces.Box(0, 1, (CELLS,))
    action_space = gymnasium.spaces.Discrete(CHOICES)  # type: ignore[assignment]

    def reset(self, *, seed: int | None = None, options: Any = None) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        self._cell = 0
        return self._seen(), {}

    def step(self, action: int) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        if self._cell == CELLS - 1:
            return self._seen(), float(self.np_random.random() < PAYOUTS[action]), True, False, {}
        fell = action != self._cell % CHOICES
        self._cell += 1
        return self._seen(), 0.0, bool(fell), False, {}

    def _seen(self) -> Array:
        return np.asarray(np.arange(CELLS) == self._cell, np.float32)


def write_dataset(path: Path) -> None:
    """Of a walker that errs once in fifty steps, and always takes the first door."""
    env, rng, episodes = Corridor(), np.random.default_rng(0), []
    for seed in range(2000):
        (observation, _), steps, over = env.reset(seed=seed), [], False
        while not over:
            cell = int(observation.argmax())
            action = 0 if cell == CELLS - 1 else (cell + (rng.random() < 0.02)) % CHOICES
            following, reward, over, _, _ = env.step(action)
            steps.append((observation, action, reward))
            observation = following
        observations, actions, rewards = map(np.array, zip(*steps, strict=True))
        episodes.append(Episode(observations, actions, rewards, observation, terminated=True))
    write_d4rl(path, episodes)
