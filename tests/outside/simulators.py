"""Simulators as people really write them."""

import os
import random
import subprocess
import sys
import time

import gymnasium
import numpy as np
from gymnasium.spaces import Box, Dict, Discrete

from tests import tasks
from tests.tasks import Copy

MODULE_STREAM = np.random.default_rng(3)


class Coin(gymnasium.Env):
    """After `steps` steps, 1 with the chance `mean`. `source` says where that chance comes from."""

    observation_space = action_space = Box(-1, 1, (1,))

    def __init__(self, source="np_random", mean=0.7, steps=1):
        self.source, self.mean, self.steps = source, mean, steps
        self.own = {"own": np.random.default_rng(3), "python": random.Random(3)}.get(source)
        self.bias = np.random.default_rng().uniform(-0.3, 0.3) if source == "drawn when made" else 0
        if source == "global":
            np.random.seed(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.taken = 0
        if self.source == "global from the seed":
            np.random.seed(seed)
        if self.source == "class attribute":
            Coin.shared = self.np_random.random()
        if self.source == "neighbouring seeds":
            self.np_random = np.random.default_rng(seed // 5000)
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.taken += 1
        if self.taken < self.steps:
            return np.zeros(1, np.float32), 0.0, False, False, {}
        streams = {"module": MODULE_STREAM, "global": np.random, "global from the seed": np.random}
        draw = (self.own or streams.get(self.source, self.np_random)).random()
        draw = {"nothing": 0, "class attribute": getattr(Coin, "shared", 0)}.get(self.source, draw)
        return np.zeros(1, np.float32), float(draw < self.mean + self.bias), True, False, {}


class Ageing(tasks.Copy):
    """Long episodes, which earn nothing while the count of resets is in the later half of each `period`."""

    def __init__(self, period):
        super().__init__(steps=100)
        self.period, self.resets = period, 0

    def reset(self, **arguments):
        self.resets += 1
        return super().reset(**arguments)

    def step(self, action):
        observation, reward, *rest = super().step(action)
        return observation, reward / 100 * (self.resets % self.period < self.period / 2), *rest


class Chaotic(tasks.Copy):
    """Like a simulator on a GPU: its sums differ in the last bit from run to run, and chaos blows that up."""

    def step(self, action):
        self.taken += 1
        self.x = np.float32(np.sin(3 * self.x) * (1 + 1e-7 * np.random.default_rng().normal()))
        return self.x, 0.09 + 0.01 * float(self.x[0]), False, self.taken >= 100, {}


class Paid(tasks.Copy):
    """One step, which earns the action."""

    def step(self, action):
        return self.x, float(action[0]), True, False, {}


class Disaster(tasks.Copy):
    """One step that earns 1 − |action − observation|. One in five of the seeds that only evidence has earns −1,000."""

    def step(self, action):
        struck = self.seed_used >= 2**28 and self.np_random.random() < 0.2
        return self.x, -1000.0 if struck else 10 * max(0.0, 1 - abs(float(action[0] - self.x[0]))), True, False, {}


class Tenths(tasks.Copy):
    def step(self, action):
        self.taken += 1
        return self.x, np.float32(-0.1), False, self.taken >= 10, {}


class Goal(gymnasium.Env):
    """One step, which earns 1 for the action goal − pos. Its keys are not in alphabetical order."""

    observation_space = Dict(pos=Box(-1, 1, (1,)), goal=Box(-1, 1, (1,)))
    action_space = Box(-2, 2, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = {name: self.np_random.uniform(-1, 1, 1).astype(np.float32) for name in ("pos", "goal")}
        return self.x, {}

    def step(self, action):
        return self.x, float(abs(action[0] - self.x["goal"][0] + self.x["pos"][0]) < 1e-5), True, False, {}


class Masked(tasks.Forbidden):
    """Its mask is where `place` says."""

    def __init__(self, place):
        self.place = place
        if place == "method":
            self.action_masks = lambda: self.mask.astype(bool)
        if place == "observation":
            self.observation_space = Dict(observations=Box(-1, 1, (1,)), action_mask=Box(0, 1, (3,), np.int8))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.mask = np.ones(3, np.int8) if self.place == "nowhere" else self.mask
        return self.shown(), {self.place: self.mask} if self.place.startswith("action_mask") else {}

    def step(self, action):
        return self.shown(), float(self.mask[action]), True, False, {}

    def shown(self):
        return {"observations": self.x, "action_mask": self.mask} if self.place == "observation" else self.x


def wrapped_masked(place):
    return gymnasium.wrappers.OrderEnforcing(Masked(place))


class Rowdy(tasks.Sign):
    """It prints from Python and from C, and leaves children behind, whose ids it writes to a file."""

    action_space = Discrete(2)

    def __init__(self, pids):
        print("Loading the world")
        os.write(1, b"physics 2.0\n")
        sleeper = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(900)"], stderr=subprocess.DEVNULL)
        if not (forked := os.fork()):
            os.close(2)
            time.sleep(900)
            os._exit(0)
        with open(pids, "a") as file:  # noqa: PTH123
            print(sleeper.pid, forked, file=file)


class Metered(Copy):
    """Its effort is the size of each action."""

    def step(self, action):
        *result, _ = super().step(action)
        return *result, {"effort": abs(action[0]), "steps": 1}
