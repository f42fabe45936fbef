"""A short task whose true returns are known, and a cheap simulator whose failures take longest."""

from dataclasses import dataclass
from typing import Any, Literal

import gymnasium
import numpy as np
from onnx import TensorProto, helper, numpy_helper

from spar.arrays import Array
from spar.certification.off_policy import Log
from spar.policy.loading import make_policy
from spar.policy.runner import Runner
from spar.policy.spec import Policy, Spaces
from spar.settings import PolicySettings
from spar.task import Task


@dataclass(frozen=True)
class Steering:
    """Steer a point towards 0 against noise. A step earns exp(−2x²), or a click with that probability."""

    actions: Literal["discrete", "gaussian"]
    horizon: int = 4
    clicks: bool = False
    falls: bool = False
    """Rewards are lowered by 1, and an episode ends when |x| > 1: so the worst episodes are the short ones."""

    @property
    def task(self) -> Task:
        low, high = (-1, 0) if self.falls else (0, 1)
        limits = self.horizon * low, self.horizon * high
        return Task(horizon=self.horizon, return_range=limits, reward_range=(low, high))

    def policy(self, gain: float) -> Policy:
        """It pushes against x, and the more surely the larger the gain."""
        if self.actions == "discrete":
            return linear_policy([2 * gain, 0, -2 * gain], PolicySettings(exploration="softmax", exploration_scale=1))
        return linear_policy([-gain / 2], PolicySettings(exploration="gaussian", exploration_scale=0.5))

    def play(self, policy: Policy, count: int, rng: np.random.Generator) -> Log:
        runner, x, going = Runner(policy), rng.uniform(-1, 1, count), np.ones(count, bool)
        steps = []
        for _ in range(self.horizon):
            observations = x.astype(np.float32)[:, None]
            distribution, _ = runner.distribution(observations)
            actions = distribution.sample(rng)
            x = x + 0.5 * (actions - 1 if self.actions == "discrete" else actions[:, 0]) + rng.normal(0, 0.15, count)
            rewards = np.exp(-2 * x**2)
            rewards = (rng.random(count) < rewards if self.clicks else rewards) - float(self.falls)
            steps.append((observations, actions, rewards, distribution.log_prob(actions), going))
            going = going & ~(self.falls & (np.abs(x) > 1))
        observations, actions, rewards, log_probs, taken = (np.stack(part, axis=1) for part in zip(*steps, strict=True))
        return Log(
            observations[taken],
            actions[taken],
            rewards[taken],
            log_probs[taken],
            masks=np.ones((taken.sum(), 0), bool),
            lengths=taken.sum(axis=1),
            complete=np.ones(count, bool),
            faulted=np.zeros(count, bool),
            bad=~going,
            contexts=np.full(count, -1),
            versions=np.zeros(count, int),
            metrics=np.zeros((count, 0)),
        )

    def truth(self, policy: Policy) -> tuple[float, float]:
        """The mean of two million of its own episodes, and that mean's standard error."""
        log = self.play(policy, 2_000_000, np.random.default_rng(12345))
        returns = log.padded(log.rewards, 0).sum(axis=1)
        return float(returns.mean()), float(returns.std() / np.sqrt(len(returns)))


def linear_policy(weights: list[float], settings: PolicySettings) -> Policy:
    """One number in. One weight gives an action within ±2, and several give logits."""
    output = "action" if len(weights) == 1 else "logits"
    graph = helper.make_graph(
        [helper.make_node("MatMul", ["x", "w"], [output])],
        "linear",
        [helper.make_tensor_value_info("x", TensorProto.FLOAT, ["batch", 1])],
        [helper.make_tensor_value_info(output, TensorProto.FLOAT, ["batch", len(weights)])],
        [numpy_helper.from_array(np.array([weights], np.float32), "w")],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)
    limited = Spaces(observation_shape=(1,), action_shape=(1,), low=(-2,), high=(2,))
    return make_policy(model.SerializeToString(), settings, limited if output == "action" else None)


class SlowFailures(gymnasium.Env[Array, Array]):
    """With probability 0.7 it returns 1 in one step, and otherwise 0 in four."""

    observation_space = action_space = gymnasium.spaces.Box(-2, 2, (1,))

    def reset(self, *, seed: int | None = None, options: dict[str, Any] | None = None) -> tuple[Array, dict[str, Any]]:
        super().reset(seed=seed)
        self._wins, self._steps = self.np_random.random() < 0.7, 0
        return np.zeros(1, np.float32), {}

    def step(self, action: Array) -> tuple[Array, float, bool, bool, dict[str, Any]]:
        self._steps += 1
        return np.zeros(1, np.float32), float(self._wins), self._wins or self._steps == 4, False, {}
