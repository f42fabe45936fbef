"""Reading an ONNX multilayer perceptron as a chain of torch operations."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import numpy as np
import onnx
import torch
from torch import Tensor, nn
from torch.nn import functional

from spar.arrays import Array
from spar.errors import SparError
from spar.policy.editing import attributes_of, constants_of
from spar.policy.graph import split
from spar.policy.spec import Policy

Stage = Callable[[Tensor], Tensor]

_RESHAPES = ("Identity", "Flatten", "Reshape", "Cast")
"""These are no-ops on flat float32 rows. If one does more, the check after conversion catches it."""
_UNARY: dict[str, Stage] = {
    "Relu": torch.relu,
    "Tanh": torch.tanh,
    "Sigmoid": torch.sigmoid,
    "Softplus": functional.softplus,
}
_BINARY: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "Add": torch.add,
    "Sub": torch.sub,
    "Mul": torch.mul,
    "Div": torch.div,
    "Min": lambda x, top: clip(x, None, top),
    "Max": lambda x, bottom: clip(x, bottom, None),
}


class CannotConvert(SparError):
    """The graph is not a chain of operations that spar can follow."""


class Layer(nn.Module):
    """A `Gemm`, or a `MatMul` with its `Add`. It may have a LoRA adapter: W + up · down."""

    def __init__(self, name: str, weight: Tensor, transposed: bool) -> None:
        super().__init__()
        self._name, self._transposed, self._bias_name = name, transposed, ""
        self.weight = nn.Parameter(weight if transposed else weight.T.contiguous())
        self.bias: nn.Parameter | None = None
        self.adapter: nn.ParameterList | None = None

    def with_bias(self, name: str, bias: Tensor) -> "Layer":
        self._bias_name, self.bias = name, nn.Parameter(bias)
        return self

    def merged(self) -> Tensor:
        return self.weight if self.adapter is None else torch.addmm(self.weight, *self.adapter)

    def forward(self, x: Tensor) -> Tensor:
        return functional.linear(x, self.merged(), self.bias)

    def initializers(self) -> dict[str, Array]:
        tensors = {self._name: self.merged() if self._transposed else self.merged().T, self._bias_name: self.bias}
        return {name: tensor.numpy(force=True) for name, tensor in tensors.items() if tensor is not None}


class _Clip(torch.autograd.Function):
    """Beyond a limit, only a gradient that leads back passes.

    With none, an action at its limit could never leave it. With all, the weights behind it would grow without end.
    """

    @staticmethod
    def forward(context: Any, x: Tensor, low: Tensor | None, high: Tensor | None) -> Tensor:
        clipped = x.clamp(low, high)
        context.excess = x - clipped
        return clipped

    @staticmethod
    def backward(context: Any, gradient: Tensor) -> tuple[Tensor, None, None]:
        return gradient * (gradient * context.excess >= 0), None, None


def clip(x: Tensor, low: Tensor | None, high: Tensor | None) -> Tensor:
    return _Clip.apply(x, low, high) if x.requires_grad else x.clamp(low, high)  # type: ignore[no-untyped-call]


def to_torch(policy: Policy, device: torch.device) -> list[Stage]:
    graph = onnx.load_from_string(policy.graph).graph
    uses = Counter(name for node in graph.node for name in node.input)
    constants = constants_of(graph)
    # Export writes a weight back under its name, so one that is used twice cannot train.
    weights = {t.name for t in graph.initializer if uses[t.name] == 1 and t.data_type == t.FLOAT}

    stages: list[Stage] = []
    if order := policy.spec.flattened:
        parts = policy.spec.spaces.parts
        numbers = np.arange(policy.spec.spaces.observation_shape[0])
        cells = dict(zip(dict(parts), split(numbers[None], parts), strict=True))
        columns = torch.tensor(np.concatenate([cells[name].ravel() for name in order]), device=device)
        stages.append(lambda x: x[:, columns])
    for node, names in _chain(graph, policy, set(constants)):
        if node.op_type in _RESHAPES:
            continue
        operands = [torch.tensor(constants[name], device=device).float() for name in names]
        attributes = attributes_of(node)
        last = stages[-1] if stages else None
        if node.op_type in ("Gemm", "MatMul") and weights.issuperset(names):
            layer = Layer(names[0], operands[0], transposed=bool(attributes.get("transB")))
            stages.append(layer.with_bias(names[1], operands[1]) if len(names) > 1 else layer)
        elif node.op_type == "Add" and isinstance(last, Layer) and last.bias is None and names[0] in weights:
            last.with_bias(names[0], operands[0])
        else:
            stages.append(_fixed(node.op_type, [operand.flatten() for operand in operands], attributes))
    if not any(isinstance(stage, Layer) for stage in stages):
        raise CannotConvert("it has no linear layer")
    return stages


def _chain(graph: onnx.GraphProto, policy: Policy, constants: set[str]) -> list[tuple[onnx.NodeProto, list[str]]]:
    """The nodes from the observation to the action, each with the names of its constant operands."""
    producers = {name: node for node in graph.node for name in node.output}
    chain: list[tuple[onnx.NodeProto, list[str]]] = []
    if len(policy.spec.inputs) > 1 or policy.spec.states:
        raise CannotConvert("it has several inputs")
    name = policy.spec.output
    while name != policy.spec.inputs[0]:
        node = producers.get(name)
        inputs = list(node.input) if node else []
        if node and node.op_type in ("Add", "Mul") and inputs[0] in constants:
            inputs.reverse()
        if node is None or not inputs or not constants.issuperset(inputs[1:]):
            raise CannotConvert(f"its {node.op_type if node else 'output'} is not a step in a plain chain")
        name = inputs[0]
        chain.insert(0, (node, inputs[1:]))
    return chain


def _fixed(kind: str, operands: list[Tensor], attributes: dict[str, Any]) -> Stage:
    match kind, operands:
        case "Clip", [low, high]:
            return lambda x: clip(x, low, high)
        case "Elu", []:
            return lambda x: functional.elu(x, attributes.get("alpha", 1.0))
        case "LeakyRelu", []:
            return lambda x: functional.leaky_relu(x, attributes.get("alpha", 0.01))
        case _, [operand] if kind in _BINARY:
            return lambda x: _BINARY[kind](x, operand)
        case _, [] if kind in _UNARY:
            return _UNARY[kind]
    raise CannotConvert(f"it has a {kind} that spar cannot train through")
