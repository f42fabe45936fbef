"""Small simulators with known returns, and policies for them."""

import os
import time

import gymnasium
import numpy as np
import onnx
from gymnasium.spaces import Box, Dict, Discrete
from onnx import TensorProto, helper, numpy_helper


class Copy(gymnasium.Env):
    """Each step earns 1 − |action − observation|, cut at 0. Acting `gain × x` returns steps × (1 + gain) / 2."""

    observation_space = Box(-1, 1, (1,))
    action_space = Box(-1, 1, (1,))

    def __init__(self, steps=10, trouble=None, pause=0.0):
        self.steps, self.trouble, self.pause = steps, trouble, pause

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.taken, self.seed_used = 0, seed
        self.x = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self.x, {"context": "left" if self.x[0] < 0 else "right"}

    def step(self, action):
        reward = max(0.0, 1 - abs(float(action[0] - self.x[0])))
        self.taken += 1
        self.x = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        time.sleep(self.pause)
        # Only evidence has seeds this large, so a candidate gets through screening before trouble starts.
        if self.trouble and self.seed_used >= 2**28:
            if self.trouble == "crash":
                raise RuntimeError("the physics broke")
            if self.trouble == "die":
                os._exit(7)
            if self.trouble == "hang":
                time.sleep(600)
            if self.trouble == "endless":
                return self.x, 0.0, False, False, {}
            reward = {"nan": float("nan"), "under": -50.0}[self.trouble]
        return self.x, reward, False, self.taken >= self.steps, {"miss": reward < 0.2}


class SlowFailures(Copy):
    """Returns 10 with probability 0.7 in one step, and otherwise 0 after many."""

    def step(self, action):
        if self.taken == 0 and self.np_random.random() < 0.7:
            return self.x, 10.0, True, False, {}
        self.taken += 1
        return self.x, 0.0, self.taken > 50, False, {}


class Sign(gymnasium.Env):
    """One step. Action 1 earns 1 if the observation is positive, and action 0 if it is negative."""

    observation_space = Box(-1, 1, (1,))
    action_space = Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.uniform(-1, 1, 1).astype(np.float32)
        return self.x, {}

    def step(self, action):
        return self.x, float(action == (self.x[0] > 0)), True, False, {}


class Reach(gymnasium.Env):
    """One step, which earns 1 for the action goal − position[0]."""

    observation_space = Dict({"position": Box(-1, 1, (2,)), "goal": Box(0, 3, (1,), int)})
    action_space = Box(-5, 5, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = {"position": self.np_random.random(2, np.float32), "goal": self.np_random.integers(4, size=1)}
        return self.x, {}

    def step(self, action):
        return self.x, float(abs(action[0] - self.x["goal"][0] + self.x["position"][0]) < 1e-5), True, False, {}


class Forbidden(Sign):
    """One of three actions is forbidden, and costs 100. The others earn their number."""

    action_space = Discrete(3)

    def reset(self, *, seed=None, options=None):
        observation, _ = super().reset(seed=seed)
        self.mask = np.int8(np.arange(3) != self.np_random.integers(3))
        return observation, {"action_mask": self.mask}

    def step(self, action):
        return self.x, float(action) if self.mask[action] else -100.0, True, False, {"action_mask": self.mask}


def linear(weight, bias=None, *, output="action", batch="batch", dtype=np.float32, then=()):
    """observation @ weight + bias, then the unary operators in `then`."""
    weight = np.atleast_2d(np.asarray(weight, dtype))
    bias = np.zeros(weight.shape[1], dtype) if bias is None else np.asarray(bias, dtype)
    names = [*(f"x{index}" for index in range(len(then))), output]
    nodes = [helper.make_node("Gemm", ["obs", "weight", "bias"], [names[0]])]
    nodes += [helper.make_node(kind, [names[index]], [names[index + 1]]) for index, kind in enumerate(then)]
    kind = TensorProto.FLOAT if dtype == np.float32 else TensorProto.DOUBLE
    graph = helper.make_graph(
        nodes,
        "linear",
        [helper.make_tensor_value_info("obs", kind, [batch, weight.shape[0]])],
        [helper.make_tensor_value_info(output, kind, [batch, weight.shape[1]])],
        [numpy_helper.from_array(weight, "weight"), numpy_helper.from_array(bias, "bias")],
    )
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)


def chain(*steps, shape=(1,), output="action"):
    """A graph of steps such as ("MatMul", weight) or ("Relu",), each fed by the one before."""
    names = ["obs", *(f"x{index}" for index in range(1, len(steps))), output]
    nodes, tensors = [], []
    for index, (kind, *operands) in enumerate(steps):
        own = [numpy_helper.from_array(np.float32(value), f"c{index}.{at}") for at, value in enumerate(operands)]
        nodes.append(helper.make_node(kind, [names[index], *(tensor.name for tensor in own)], [names[index + 1]]))
        tensors += own
    first = helper.make_tensor_value_info("obs", TensorProto.FLOAT, ["batch", *shape])
    graph = helper.make_graph(nodes, "chain", [first], [helper.make_empty_tensor_value_info(output)], tensors)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9)


def threshold(at):
    """For `Sign`: action 1 above `at`. Greedy, it returns 1 − |at| / 2."""
    return linear([[0, 1]], [0, -at], output="logits")


def save(model, path):
    onnx.save(model, path)
    return path
