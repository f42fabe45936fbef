"""An ONNX graph as a torch network with the same weights.

Whatever torch cannot run is frozen, with all that comes before it. So is a large pretrained encoder.
"""

import math
from collections import Counter
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np
import onnx
import onnx.inliner
import torch
from torch import Tensor, nn

from spar.errors import SparError
from spar.policy.actions import action_space
from spar.policy.editing import attributes_of, constants_of, sizes_in
from spar.policy.graph import cells_of_inputs
from spar.policy.spec import Policy
from spar.training.onnx.encoder import Encoder, encoder_of, upstream
from spar.training.onnx.layers import Layer
from spar.training.onnx.operators import OPERATORS

_MOST_WEIGHTS = 10**6
"""Of a graph with convolutions or attention that has more, only the head trains."""


class CannotConvert(SparError):
    """The graph has no weights that spar can train."""


class Step(NamedTuple):
    run: Callable[..., Any]
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]


class Network(nn.Module):
    """Maps rows of flat observations, or of its `encoder`'s outputs, to a plain policy's actions or scores."""

    def __init__(self, policy: Policy, device: torch.device) -> None:
        super().__init__()
        model, spec = onnx.load_from_string(policy.graph), policy.spec
        model = onnx.inliner.inline_local_functions(model) if model.functions else model
        graph, arrays = model.graph, constants_of(model.graph)
        self.output = spec.output
        needed = upstream(graph, [self.output])
        nodes = [node for node in graph.node if needed.intersection(node.output) and node.output[0] not in arrays]
        weights, frozen = _weights(graph), _frozen(graph, nodes, policy, arrays)
        trained = [node for node in nodes if _is_layer(node, weights) and node.output[0] not in frozen]
        if not trained:
            unknown = [node.op_type for node in nodes if not _is_known(node)]
            raise CannotConvert(f"it has no layer{f' after its {unknown[-1]}' if unknown else ''} that can train")
        self.encoder: Encoder | None = None
        if frozen:
            cut = _cut(nodes, trained, set(arrays) | _computed_from(nodes, {*arrays, spec.mask or ""}))
            self.encoder, needed = encoder_of(policy, cut), upstream(graph, [self.output], cut)
            nodes = [node for node in nodes if needed.intersection(node.output) - {*cut}]
            cells = _cells_of(model, cut, self.encoder.width)
        else:
            ranks = {port.name: len(port.type.tensor_type.shape.dim) for port in graph.input}
            cells = cells_of_inputs(spec, spec.spaces)
            cells = {name: own[..., None] if ranks[name] == own.ndim + 2 else own for name, own in cells.items()}
        self.width = width = self.encoder.width if self.encoder else math.prod(spec.spaces.observation_shape)
        whole = all(np.array_equal(own, np.arange(width)) for own in cells.values())
        self._cells = {name: None if whole else torch.tensor(own, device=device) for name, own in cells.items()}
        self._constants: dict[str, Any] = {name: _tensor(own, device) for name, own in arrays.items() if name in needed}
        self._constants |= {"": None} | (
            {spec.mask: torch.ones(1, action_space(spec.spaces, spec.output_kind).mask_size or 1, device=device)}
            if spec.mask
            else {}
        )
        self._steps = self._compiled(nodes, trained, weights, device)
        self.layers = [step.run for step in self._steps if isinstance(step.run, Layer)]
        head = next(step for step in self._steps if step.run is self.layers[-1])
        self._head, self._before, self._after = (
            head,
            self._steps[: self._steps.index(head)],
            self._steps[self._steps.index(head) + 1 :],
        )
        self.squashes = any(step.run is torch.tanh for step in self._after)

    def forward(self, rows: Tensor) -> Tensor:
        return self.with_features(rows)[0]

    def with_features(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        values = self._run(self._steps, self._inputs(rows))
        return values[self.output].reshape(len(rows), -1), values[self._head.inputs[0]]

    def features(self, rows: Tensor) -> Tensor:
        """What the head sees."""
        return self._run(self._before, self._inputs(rows))[self._head.inputs[0]]

    @property
    def ends_in_its_head(self) -> bool:
        """Whether its output depends on the observation only through its last layer."""
        known = {*self._constants, *self._head.outputs, *(name for step in self._after for name in step.outputs)}
        return all(known.issuperset(step.inputs) for step in self._after)

    def mapped(self, outputs: Tensor) -> Tensor:
        """The graph's output, from its head's."""
        return self._run(self._after, {self._head.outputs[0]: outputs})[self.output].reshape(len(outputs), -1)

    def _inputs(self, rows: Tensor) -> dict[str, Tensor]:
        return {name: rows if cells is None else rows[:, cells] for name, cells in self._cells.items()}

    def _run(self, steps: Sequence[Step], values: dict[str, Tensor]) -> dict[str, Tensor]:
        values |= self._constants
        for run, inputs, outputs in steps:
            result = run(*map(values.__getitem__, inputs))
            if type(result) is tuple:
                values.update(zip(outputs, result, strict=True))
            else:
                values[outputs[0]] = result
        return values

    def _compiled(
        self, nodes: list[onnx.NodeProto], trained: list[onnx.NodeProto], weights: set[str], device: torch.device
    ) -> list[Step]:
        """What is computed from constants alone becomes a constant."""
        steps, constants, uses = list[Step](), self._constants, Counter(name for node in nodes for name in node.input)
        for node in nodes:
            given, inputs, outputs = attributes_of(node), tuple(node.input), tuple(node.output)
            last = steps[-1] if steps else Step(print, (), ("",))
            bias = next((name for name in inputs if name in weights and constants[name].ndim == 1), None)
            if any(node is own for own in trained):
                convolution = given if node.op_type == "Conv" else None
                layer = Layer(
                    inputs[1],
                    constants.pop(inputs[1]),
                    convolution is not None or bool(given.get("transB")),
                    convolution,
                )
                steps.append(
                    Step(
                        layer.with_bias(inputs[2], constants.pop(inputs[2])) if inputs[2:] else layer,
                        inputs[:1],
                        outputs,
                    )
                )
            elif (
                node.op_type == "Add"
                and bias
                and isinstance(last.run, Layer)
                and last.run.bias is None
                and last.outputs[0] in inputs
                and uses[last.outputs[0]] == 1
                and constants[bias].shape == last.run.weight.shape[:-1]
            ):
                steps[-1] = Step(last.run.with_bias(bias, constants.pop(bias)), last.inputs, outputs)
            else:
                given |= {"outputs": len(outputs)} if node.op_type == "Split" else {}
                step = Step(
                    partial(OPERATORS[node.op_type], **given) if given else OPERATORS[node.op_type], inputs, outputs
                )
                if constants.keys() >= {*inputs}:
                    constants |= {
                        name: _placed(own, device) for name, own in self._run([step], {}).items() if name in outputs
                    }
                else:
                    steps.append(step)
        return steps


def _tensor(array: Any, device: torch.device) -> Tensor:
    return _placed(torch.tensor(array), device)


def _placed(tensor: Tensor, device: torch.device) -> Tensor:
    """Whole numbers are sizes and indices, which are read on the host."""
    return tensor.to(device, torch.float32) if tensor.is_floating_point() else tensor


def _weights(graph: onnx.GraphProto) -> set[str]:
    """Export writes a weight back under its name, so one that is used twice cannot train."""
    uses = Counter(name for node in graph.node for name in node.input)
    return {own.name for own in graph.initializer if uses[own.name] == 1 and own.data_type == own.FLOAT and own.dims}


def _is_known(node: onnx.NodeProto) -> bool:
    return node.op_type in OPERATORS and not node.domain


def _is_layer(node: onnx.NodeProto, weights: set[str]) -> bool:
    given = attributes_of(node)
    plain = (given.get("alpha", 1), given.get("beta", 1), given.get("transA", 0)) == (1, 1, 0)
    return node.op_type in ("Gemm", "MatMul", "Conv") and plain and weights.issuperset(node.input[1:])


def _frozen(graph: onnx.GraphProto, nodes: list[onnx.NodeProto], policy: Policy, arrays: dict[str, Any]) -> set[str]:
    """The tensors that torch does not compute."""
    spec, weights = policy.spec, _weights(graph)
    ends = [name for node in nodes if not _is_known(node) for name in node.output]
    ends += [target for _, target in spec.states]
    layers = [node for node in nodes if _is_layer(node, weights)]
    pretrained = any(
        node.op_type == "Conv" or (node.op_type == "MatMul" and node.input[1] not in arrays) for node in nodes
    )
    if spec.spaces.features or (pretrained and sum(arrays[node.input[1]].size for node in layers) > _MOST_WEIGHTS):
        ends += [node.input[0] for node in layers[-1:]]
    return upstream(graph, ends)


def _computed_from(nodes: list[onnx.NodeProto], names: set[str]) -> set[str]:
    """With all that torch can compute from these alone."""
    for node in nodes:
        if _is_known(node) and names >= {*node.input} - {""}:
            names |= {*node.output}
    return names


def _cut(nodes: list[onnx.NodeProto], trained: list[onnx.NodeProto], constant: set[str]) -> list[str]:
    """The tensors that the trained layers, and all after them, take from the rest of the graph."""
    live, taken = {node.output[0] for node in trained}, list[str]()
    for node in nodes:
        if live.intersection((*node.input, *node.output)):
            taken += [name for name in node.input if name and name not in live and name not in constant]
            live |= {*node.output}
    return list(dict.fromkeys(taken))


def _cells_of(model: onnx.ModelProto, cut: list[str], width: int) -> dict[str, Any]:
    shapes = [sizes_in(model, name) or (width,) for name in cut]
    ends = np.cumsum([math.prod(shape) for shape in shapes])
    if ends[-1] != width:
        raise CannotConvert("the sizes of its frozen tensors are not known")
    return {
        name: np.arange(end - math.prod(shape), end).reshape(shape)
        for name, shape, end in zip(cut, shapes, ends, strict=True)
    }
