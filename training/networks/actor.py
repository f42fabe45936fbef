"""The actor: a policy's ONNX graph as a trainable network, and back.

Export writes the weights into the graph that they came from. So the normaliser and the output mapping
are never rewritten, and a candidate can always be mixed with the incumbent that it grew from.
"""

import numpy as np
import onnx
import torch
from onnx import numpy_helper
from torch import Tensor, nn

from spar.arrays import Array
from spar.errors import SparError
from spar.policy.runner import Runner
from spar.policy.spec import Policy
from spar.training.onnx.to_torch import Layer, clip, to_torch

CPU = torch.device("cpu")


class ExportMismatch(SparError):
    """The graph does not act as the network does."""


class Actor(nn.Module):
    """Maps flat observations to actions within their limits, or to probabilities of discrete actions."""

    def __init__(self, policy: Policy, device: torch.device = CPU) -> None:
        super().__init__()
        self.policy, self.device = policy, device
        stages = to_torch(policy, device)
        self.layers = [stage for stage in stages if isinstance(stage, Layer)]
        self._registered = nn.ModuleList(self.layers)
        head = stages.index(self.layers[-1])
        self._encoder, self._mapping = stages[:head], stages[head + 1 :]
        self.squashes = torch.tanh in self._mapping
        spaces = policy.spec.spaces
        self.discrete = policy.spec.output_kind != "action"
        self.scale = torch.from_numpy(action_scale(policy)).to(device)
        self._limits = None
        if spaces.low is not None and spaces.high is not None:
            self._limits = torch.tensor(spaces.low, device=device), torch.tensor(spaces.high, device=device)

    def forward(self, observations: Tensor) -> Tensor:
        return self.mapped(self.layers[-1](self.features(observations)))

    def features(self, observations: Tensor) -> Tensor:
        """What the head sees."""
        for stage in self._encoder:
            observations = stage(observations)
        return observations

    def mapped(self, outputs: Tensor) -> Tensor:
        """The head's outputs as actions."""
        for stage in self._mapping:
            outputs = stage(outputs)
        return outputs.softmax(dim=-1) if self.discrete else self.limited(outputs)

    def limited(self, actions: Tensor) -> Tensor:
        return clip(actions, *self._limits) if self._limits else actions

    def export(self, observations: Array) -> Policy:
        """The network as a policy, checked on these observations and on ones that saturate it."""
        model = onnx.load_from_string(self.policy.graph)
        weights = {name: value for layer in self.layers for name, value in layer.initializers().items()}
        for initializer in model.graph.initializer:
            if initializer.name in weights:
                initializer.CopyFrom(numpy_helper.from_array(weights[initializer.name], initializer.name))
        policy = Policy(model.SerializeToString(), self.policy.spec)
        self.check(policy, observations)
        return policy

    @torch.no_grad()
    def check(self, policy: Policy, observations: Array) -> None:
        observations = observations.reshape(-1, *policy.spec.spaces.observation_shape)
        if policy.spec.dtype.startswith("float"):
            observations = np.concatenate([observations, 10 * observations])
        distribution, faults = Runner(policy).distribution(observations)
        rows = torch.tensor(observations.reshape(len(observations), -1), device=self.device)
        served, ours = distribution.mode(), self(rows).numpy(force=True)
        if self.discrete:
            served, ours = ours[np.arange(len(ours)), served], ours.max(axis=1)
        tolerance = 1e-3 * (1 if self.discrete else self.scale.numpy(force=True))
        if faults.any() or not (np.abs(served.reshape(ours.shape) - ours) <= tolerance + 1e-4 * np.abs(ours)).all():
            raise ExportMismatch("the graph does not act as the network does")


def action_scale(policy: Policy) -> Array:
    """Half the width of the action limits, or 1 where there are none, so that noise and penalties suit any units."""
    spaces = policy.spec.spaces
    if spaces.low is None or spaces.high is None:
        return np.ones(spaces.n_actions or int(np.prod(spaces.action_shape)), np.float32)
    half = np.subtract(spaces.high, spaces.low) / 2
    return np.where((half > 0) & (half < 5e5), half, 1).astype(np.float32)
