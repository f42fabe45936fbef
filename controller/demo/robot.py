"""The demo's stand-in for a user's robot: a Hopper that asks the server for every action."""

from pathlib import Path
from typing import NamedTuple

import numpy as np

from spar.client import Client
from spar.simulation import seeds
from spar.simulation.environment import make_env
from spar.task import Task

HOPPER = Task(env="Hopper-v5").with_preset()
STARTER = Path(__file__).with_name("hopper.onnx")
"""A mediocre policy, which `benchmarks/demo_policy.py` makes."""


class Played(NamedTuple):
    version: int
    total: float
    steps: int


class Robot:
    def __init__(self, client: Client, seed: int) -> None:
        self._client, self._env = client, make_env(HOPPER, Path.cwd())
        self._rng = np.random.default_rng([3, seed])

    def play(self) -> Played:
        observation, _ = self._env.reset(seed=int(self._rng.integers(len(seeds.TRAINING))))
        reply, total = self._client.start(observation), 0.0
        while True:
            observation, reward, terminated, truncated, _ = self._env.step(np.array(reply.action))
            total += float(reward)
            if terminated or truncated:
                self._client.end(reply, observation, float(reward), terminated=bool(terminated))
                return Played(reply.version, total, reply.step + 1)
            reply = self._client.step(reply, observation, float(reward))
