"""Simulators as people really write them."""

import os
import random
import subprocess
import sys
import time

import gymnasium
import numpy as np
from gymnasium import spaces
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


class Shelf(gymnasium.Env):
    """The reward is 1 for putting first the item with the largest first feature, times the user's number."""

    def __init__(self, size=None):
        items = spaces.Sequence(spaces.Box(0, 1, (2,)), stack=True)
        self.observation_space = spaces.Dict(items=items, user=spaces.Box(-1, 1, (1,)), note=spaces.Text(9))
        self.action_space = spaces.MultiDiscrete([5] * size) if size else spaces.Discrete(5)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.items, self.user = (
            self.np_random.random((self.np_random.integers(2, 6), 2)),
            self.np_random.choice([-1.0, 1], 1),
        )
        return {"items": self.items, "user": self.user, "note": "unread"}, {}

    def step(self, action):
        assert self.action_space.contains(action)
        return (
            {"items": self.items[:0], "user": self.user, "note": ""},
            float(np.ravel(action)[0] == (self.user * self.items[:, 0]).argmax()),
            True,
            False,
            {},
        )


class Panel(gymnasium.Env):
    """For three steps, each number of the action should follow one of the observation: by its sign, or closely."""

    observation_space = spaces.Box(-1, 1, (2,))

    def __init__(self, kind):
        self.action_space = {
            "branches": spaces.MultiDiscrete([2, 2], start=[-1, 5]),
            "switches": spaces.MultiBinary(2),
            "start": spaces.Discrete(2, start=3),
            "dict": spaces.Dict([("move", spaces.Box(-1, 1, (1,))), ("fire", spaces.Discrete(2))]),
            "tuple": spaces.Tuple([spaces.Box(-1, 1, (1,)), spaces.MultiDiscrete([2])]),
            "chunks": spaces.Box(-1, 1, (2,)),
        }[kind]
        self.kind = kind

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x, self.steps = self.np_random.uniform(-1, 1, 2).astype("f"), 0
        return self.x, {}

    def step(self, action):
        assert self.action_space.contains(action), action
        self.steps += 1
        return self.x, self.score(self.kind, self.x, action) / 3, self.steps == 3, False, {}

    @staticmethod
    def score(kind, x, action):
        if kind in ("dict", "tuple"):
            move, fire = (action["move"], action["fire"]) if kind == "dict" else action
            return float(max(1 - abs(move[0] - x[0]), 0) + (np.ravel(fire)[0] == (x[1] > 0))) / 2
        if kind == "chunks":
            return float(np.maximum(1 - np.abs(action - x), 0).mean())
        first = {"branches": [-1, 5], "switches": [0, 0], "start": [3]}[kind]
        return float((np.subtract(action, first) == (x[: len(first)] > 0)).mean())


def panels(kind, mode):
    return gymnasium.vector.SyncVectorEnv([lambda: Panel(kind)] * 8, autoreset_mode=mode)


class Privileged(gymnasium.Env):
    observation_space = spaces.Dict(state=spaces.Box(0, 1, (1,)), truth=spaces.Box(0, 1, (3,)))
    action_space = spaces.Box(0, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.seen = {"state": self.np_random.random(1, "f"), "truth": self.np_random.random(3, "f")}
        return self.seen, {}

    def step(self, action):
        return self.seen, float(1 - abs(action[0] - self.seen["state"][0])), True, False, {}


class Lanes(gymnasium.vector.VectorEnv):
    """Half of the episodes end at once with 1, and half after 20 steps with 0. `flaw` names what it does wrong."""

    single_observation_space, single_action_space = spaces.Box(0, 1, (1,)), spaces.Box(-1, 1, (1,))

    def __init__(self, mode="SameStep", copies=64, flaw=None, tensors=False, seed=0):
        self.num_envs, self.flaw, self.metadata, self.rng = (
            copies,
            flaw,
            {"autoreset_mode": mode},
            np.random.default_rng(seed),
        )
        self.observation_space, self.action_space = spaces.Box(0, 1, (copies, 1)), spaces.Box(-1, 1, (copies, 1))
        self.left, self.lucky, self.array = np.zeros(copies), np.zeros(copies, bool), np.asarray
        if tensors:
            import torch

            self.array = torch.as_tensor

    def reset(self, *, seed=None, options=None):
        if seed is not None and self.flaw != "deaf":
            self.rng = np.random.default_rng(0 if self.flaw == "constant" else seed)
        self._begin(options["reset_mask"] if options else np.ones(self.num_envs, bool))
        return self.array(self.seen), {}

    def step(self, actions):
        assert type(actions) is type(self.array(self.seen))
        mode, waiting = self.metadata["autoreset_mode"], self.left == 0
        assert mode == "NextStep" or not waiting.any()
        self.left -= 1
        done, rewards = self.left == 0, 1.0 * ((self.left == 0) & self.lucky)
        info = {"final_info": {"won": rewards, "_won": done}} if mode == "SameStep" else {"won": rewards, "_won": done}
        self._begin(done if mode == "SameStep" else waiting)
        return *map(self.array, (self.seen, rewards, done, done & False)), info

    def _begin(self, which):
        lucky = self.rng.random(1 if self.flaw == "shared" else self.num_envs) < 0.5
        self.lucky = np.where(
            which, np.arange(self.num_envs) < self.num_envs / 2 if self.flaw == "terrains" else lucky, self.lucky
        )
        self.left, self.seen = (
            np.where(which, np.where(self.lucky, 1, 20), self.left),
            self.rng.random((self.num_envs, 1), "f"),
        )


class Weather(gymnasium.vector.VectorEnv):
    """One draw for all copies shows at the last step: in the reward of a positive action, or in a crash."""

    num_envs, single_observation_space, single_action_space = 256, spaces.Box(0, 1, (1,)), spaces.Box(-1, 1, (1,))
    observation_space, action_space = spaces.Box(0, 1, (256, 1)), spaces.Box(-1, 1, (256, 1))

    def __init__(self, shows, steps=100):
        self.shows, self.steps, self.metadata = shows, steps, {}

    def reset(self, *, seed=None, options=None):
        self.rng, self.left = np.random.default_rng(seed), self.steps
        self.stormy = self.rng.random() < 0.5
        return np.ones((256, 1)), {}

    def step(self, actions):
        self.left -= 1
        done, felt = np.full(256, not self.left), (actions[:, 0] > 0) & (self.shows == "reward")
        rewards = done * np.where(felt, self.stormy, self.rng.random(256) < 0.45)
        return np.ones((256, 1)), rewards, done, done & False, {"crash": done * self.stormy * (self.shows == "info")}


def listed_infos():
    return gymnasium.wrappers.vector.DictInfoToList(gymnasium.make_vec("CartPole-v1", 4, "sync"))
