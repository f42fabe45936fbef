"""The actor: a policy's ONNX graph as a trainable network, and back.

Export writes the weights into the graph that they came from. So the normaliser and the output mapping
are never rewritten, and a candidate can always be mixed with the incumbent that it grew from.
"""

from collections.abc import Callable

import numpy as np
import onnx
import torch
from onnx import numpy_helper
from torch import Tensor, nn
from torch.nn import functional

from spar.arrays import Array
from spar.errors import BadInput, SparError
from spar.policy import Policy
from spar.runner import Runner

Stage = Callable[[Tensor], Tensor]

_UNARY: dict[str, Stage] = {
    "Relu": torch.relu,
    "Tanh": torch.tanh,
    "Sigmoid": torch.sigmoid,
    "Flatten": lambda x: x,
    "Identity": lambda x: x,
}
_BINARY: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Add": torch.add,
    "Sub": torch.sub,
    "Mul": torch.mul,
    "Div": torch.div,
}


class ExportMismatch(SparError):
    """The exported graph does not act as the network does."""


class Layer(nn.Module):
    """One `Gemm`, with an optional LoRA adapter: W + up · down."""

    def __init__(self, names: list[str], weight: Tensor, bias: Tensor, transposed: bool) -> None:
        super().__init__()
        self._names, self._transposed = names, transposed
        self.weight = nn.Parameter(weight if transposed else weight.T.contiguous())
        self.bias = nn.Parameter(bias)
        self.adapter: nn.ParameterList | None = None

    def merged(self) -> Tensor:
        return self.weight if self.adapter is None else torch.addmm(self.weight, *self.adapter)

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.merged(), self.bias)

    def initializers(self) -> dict[str, Array]:
        weight = self.merged() if self._transposed else self.merged().T
        return {name: value.detach().numpy() for name, value in zip(self._names, (weight, self.bias), strict=True)}


class Actor(nn.Module):
    """Maps flat observations to actions within their limits, or to probabilities of discrete actions."""

    def __init__(self, policy: Policy) -> None:
        super().__init__()
        self.policy = policy
        self._stages = _lift(policy)
        self.layers = [stage for stage in self._stages if isinstance(stage, Layer)]
        self._registered = nn.ModuleList(self.layers)
        spaces = policy.spec.spaces
        self._limits = None
        if spaces.low is not None and spaces.high is not None:
            self._limits = torch.tensor(spaces.low), torch.tensor(spaces.high)
        if not self.layers:
            raise BadInput("The trainer cannot train this policy: its graph has no Gemm layer.")

    def forward(self, observations: Tensor) -> Tensor:
        x = observations
        for stage in self._stages:
            x = stage(x)
        if self.policy.spec.output_kind == "logits":
            return x.softmax(dim=1)
        return self.limited(x)

    def limited(self, actions: Tensor) -> Tensor:
        return _clip(actions, *self._limits) if self._limits else actions

    def export(self, observations: Array) -> Policy:
        """The network as a policy, checked on these observations and on ones that saturate it."""
        model = onnx.load_from_string(self.policy.graph)
        weights = {name: value for layer in self.layers for name, value in layer.initializers().items()}
        for initializer in model.graph.initializer:
            if initializer.name in weights:
                initializer.CopyFrom(numpy_helper.from_array(weights[initializer.name], initializer.name))
        policy = Policy(model.SerializeToString(), self.policy.spec)
        self.check(policy, np.concatenate([observations, 10 * observations]))
        return policy

    @torch.no_grad()
    def check(self, policy: Policy, observations: Array) -> None:
        shaped = observations.reshape(-1, *policy.spec.spaces.observation_shape)
        distribution, faults = Runner(policy).distribution(shaped)
        served, ours = distribution.mode(), self(torch.from_numpy(observations)).numpy()
        if policy.spec.output_kind == "logits":
            served, ours = ours[np.arange(len(ours)), served], ours.max(axis=1)
        if faults.any() or not np.allclose(served.reshape(ours.shape), ours, rtol=1e-3, atol=1e-3):
            raise ExportMismatch("The exported graph does not act as the network does.")


def _clip(x: Tensor, low: Tensor, high: Tensor) -> Tensor:
    """Clips, yet passes the gradient on: otherwise an action at its limit could never leave it."""
    clipped = x.detach().clamp(low, high)
    return clipped + (x - x.detach()) if x.requires_grad else clipped


def _lift(policy: Policy) -> list[Stage]:
    graph = onnx.load_from_string(policy.graph).graph
    weights = {tensor.name: tensor for tensor in graph.initializer}
    constants = weights | {node.output[0]: node.attribute[0].t for node in graph.node if node.op_type == "Constant"}
    producers = {name: node for node in graph.node for name in node.output}
    stages: list[Stage] = []
    name = policy.spec.output
    while name != policy.spec.input:
        node = producers.get(name)
        stage = None
        if node and all(other in constants for other in node.input[1:]):
            operands = [torch.tensor(numpy_helper.to_array(constants[other])) for other in node.input[1:]]
            if all(operand.dtype == torch.float32 for operand in operands):
                stage = _stage(node, operands, trainable=all(other in weights for other in node.input[1:]))
        if node is None or stage is None:
            raise BadInput(
                "The trainer can train a float32 multilayer perceptron, and this policy's graph has "
                f"a {node.op_type if node else 'constant output'} that it cannot follow. "
                "Run with --no-train, and submit candidates yourself."
            )
        stages.insert(0, stage)
        name = node.input[0]
    return stages


def _stage(node: onnx.NodeProto, operands: list[Tensor], trainable: bool) -> Stage | None:
    attributes = {attribute.name: onnx.helper.get_attribute_value(attribute) for attribute in node.attribute}
    match node.op_type, operands:
        case "Gemm", [weight, bias] if trainable and attributes.get("alpha", 1) == attributes.get("beta", 1) == 1:
            return Layer(list(node.input[1:]), weight, bias, transposed=bool(attributes.get("transB")))
        case "Clip", [low, high]:
            return lambda x: _clip(x, low, high)
        case "Elu", []:
            return lambda x: functional.elu(x, attributes.get("alpha", 1.0))
        case kind, [operand] if kind in _BINARY:
            return lambda x: _BINARY[kind](x, operand.flatten())
        case kind, []:
            return _UNARY.get(kind)
    return None
