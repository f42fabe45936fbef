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
from spar.training.onnx.to_torch import Network
from spar.training.plain import plain_policy

CPU = torch.device("cpu")


class ExportMismatch(SparError):
    """The graph does not act as the network does."""


class Actor(nn.Module):
    """Maps rows of replay to a plain policy's actions within their limits, or to probabilities of discrete ones."""

    def __init__(self, policy: Policy, device: torch.device = CPU) -> None:
        super().__init__()
        self.policy, self.plain, self.device = policy, plain_policy(policy), device
        spec = self.plain.spec
        self.space, self.head = action_space(spec.spaces, spec.output_kind), head_for(spec, device)
        self.network = Network(self.plain, device)
        self.layers, self.encoder = self.network.layers, self.network.encoder
        self._registered = nn.ModuleList(self.layers)
        self.scale = torch.from_numpy(self.space.scale).to(device)

    def forward(self, rows: Tensor) -> Tensor:
        rows, masks = self.split(rows)
        return self.head.action(self.network(rows), masks)

    def split(self, rows: Tensor) -> tuple[Tensor, Tensor | None]:
        """What the network sees, and the mask that may follow it."""
        width = self.network.width
        return (rows, None) if rows.shape[1] == width else (rows[:, :width], rows[:, width:])

    def rows_for(self, observations: Array) -> Tensor:
        """As replay holds them, but for their masks."""
        rows = self.encoder(observations)[0] if self.encoder else observations.reshape(len(observations), -1)
        return torch.tensor(rows, dtype=torch.float32, device=self.device)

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
        """The observations are those of the plain policy."""
        spec = self.plain.spec
        observations = observations.reshape(-1, *spec.spaces.observation_shape)
        if spec.dtype.startswith("float") and not (spec.spaces.features or spec.categories):
            observations = np.concatenate([observations, 10 * observations])
        outputs = torch.tensor(Runner(plain_policy(policy)).outputs(observations), dtype=torch.float32)
        served, ours = self.head.action(outputs.to(self.device)), self(self.rows_for(observations))
        if not ((served - ours).abs() <= self.head.tolerance + 1e-4 * ours.abs()).all():
            raise ExportMismatch("the graph does not act as the network does")
