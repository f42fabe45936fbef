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
from spar.policy.actions import action_space
from spar.policy.runner import Runner
from spar.policy.spec import Policy
from spar.training.networks.heads import head_for
from spar.training.onnx.to_torch import Layer, to_torch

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
        self.space, self.head = action_space(policy.spec.spaces, policy.spec.output_kind), head_for(policy.spec, device)
        self.scale = torch.from_numpy(self.space.scale).to(device)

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
        return self.head.action(outputs)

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
        served, ours = self.head.comparable(distribution.mode(), self(rows).numpy(force=True))
        if faults.any() or not (np.abs(served - ours) <= 1e-3 * self.space.scale + 1e-4 * np.abs(ours)).all():
            raise ExportMismatch("the graph does not act as the network does")
