"""Giving spar control of the randomness inside a graph.

onnxruntime starts each random operator from the same seed in every process, so workers would repeat each other's
draws. Each such operator is replaced by arithmetic that hashes a row's keys, which spar draws from the episode's seed.
"""

import math
from collections.abc import Iterator
from itertools import count
from typing import Any

import numpy as np
import onnx
import onnx.inliner
from onnx import TensorProto

from spar.policy.editing import Builder, attributes_of, editable
from spar.policy.noise import KEYS, KEYS_PER_ROW, PRIME


def draws_random_numbers(node: onnx.NodeProto) -> bool:
    training_dropout = node.op_type == "Dropout" and len(node.input) == 3
    return node.op_type.startswith(("Random", "Multinomial", "Bernoulli")) or training_dropout


def bodies(node: onnx.NodeProto) -> Iterator[onnx.GraphProto]:
    return (attribute.g for attribute in node.attribute if attribute.HasField("g"))


def with_keyed_randomness(model: onnx.ModelProto) -> onnx.ModelProto:
    """The same distribution of outputs, as a function of the inputs and of `KEYS`."""
    model = onnx.shape_inference.infer_shapes(editable(onnx.inliner.inline_local_functions(model)))
    model.graph.input.append(onnx.helper.make_tensor_value_info(KEYS, TensorProto.INT64, [None, KEYS_PER_ROW]))
    _rewrite(model.graph, {}, [], count())
    return model


def _rewrite(graph: onnx.GraphProto, types: dict[str, int], loops: list[str], numbers: Iterator[int]) -> None:
    """`loops` names the iteration counter of each enclosing loop, so that each iteration draws afresh."""
    types = types | {port.name: port.type.tensor_type.elem_type for port in (*graph.input, *graph.value_info)}
    types |= {port.name: port.type.tensor_type.elem_type for port in graph.output}
    types |= {tensor.name: tensor.data_type for tensor in graph.initializer}
    nodes = []
    for node in graph.node:
        for body in bodies(node) if node.op_type != "Scan" else ():  # a scan has no counter
            _rewrite(body, types, [*loops, body.input[0].name] if node.op_type == "Loop" else loops, numbers)
        if draws_random_numbers(node):
            nodes += _Draw(next(numbers), loops).replacing(node, _output_type(node, types))
        else:
            nodes.append(node)
    graph.ClearField("node")
    graph.node.extend(nodes)


def _output_type(node: onnx.NodeProto, types: dict[str, int]) -> int:
    usual = TensorProto.INT32 if node.op_type == "Multinomial" else TensorProto.FLOAT
    return int(attributes_of(node).get("dtype") or types.get(node.output[0]) or usual)


class _Draw(Builder):
    """The nodes that stand in for one random operator."""

    def __init__(self, number: int, loops: list[str]) -> None:
        super().__init__(f"spar.draw{number}")
        self._streams, self._loops = count(2 * number), loops

    def replacing(self, node: onnx.NodeProto, dtype: int) -> list[onnx.NodeProto]:
        given = attributes_of(node)
        shape = self.add("Shape", node.input[0]) if node.input else self.constant(np.array(given["shape"], np.int64))
        if node.op_type == "Multinomial":
            result = self._categories(node.input[0], shape, given.get("sample_size", 1))
        elif node.op_type == "Bernoulli":
            result = self.add("Less", self._uniform(shape), self._float(node.input[0]))
        elif node.op_type == "Dropout":
            result = self._dropped(node, shape)
        elif node.op_type.startswith("RandomNormal"):
            radius = self.add("Sqrt", self.add("Mul", self.add("Log", self._uniform(shape)), np.float32(-2)))
            cosine = self.add("Cos", self.add("Mul", self._uniform(shape), np.float32(2 * math.pi)))
            result = self._scaled(self.add("Mul", radius, cosine), given.get("scale", 1), given.get("mean", 0))
        else:
            low, high = given.get("low", 0), given.get("high", 1)
            result = self._scaled(self._uniform(shape), high - low, low)
        self.add("Cast", result, to=dtype, output=node.output[0])
        return self.nodes

    def _categories(self, logits: str, shape: str, samples: int) -> str:
        """The largest of the logits plus Gumbel noise has their softmax as its distribution."""
        rows, classes = (self.add("Gather", shape, np.array([axis])) for axis in (0, 1))
        uniform = self._uniform(self.add("Concat", rows, np.array([samples]), classes, axis=0))
        noise = self.add("Log", self.add("Neg", self.add("Log", uniform)))
        scores = self.add("Sub", self.add("Reshape", self._float(logits), np.array([0, 1, -1])), noise)
        return self.add("ArgMax", scores, axis=2, keepdims=0)

    def _dropped(self, node: onnx.NodeProto, shape: str) -> str:
        values, ratio, training = node.input
        ratio = self.add("Mul", self._float(ratio) if ratio else np.float32(0.5), self._float(training or np.False_))
        kept = self.add("Greater", self._uniform(shape), ratio, output="".join(node.output[1:]))
        scale = self.add("Div", self._float(kept), self.add("Sub", np.float32(1), ratio))
        return self.add("Mul", self._float(values), scale)

    def _uniform(self, shape: str) -> str:
        """Strictly between 0 and 1. The tensor's cells are shared evenly among the rows, in order."""
        ones = self.add("ConstantOfShape", shape, value=onnx.numpy_helper.from_array(np.ones(1, np.float32)))
        cells = self.add("Reshape", self.add("NonZero", self.add("Reshape", ones, np.array([-1]))), np.array([-1, 1]))
        size, rows = self.add("Size", ones), self.add("Gather", self.add("Shape", KEYS), np.int64(0))
        row = self.add("Div", self.add("Mul", cells, rows), size)
        x = self.add("Sub", cells, self.add("Div", self.add("Mul", row, size), rows))
        keys = [self.add("Gather", self.add("Gather", KEYS, np.int64(at), axis=1), row) for at in range(KEYS_PER_ROW)]
        for salt in (self.constant(np.int64(next(self._streams))), *self._loops):
            x = self._modulo(self.add("Add", self.add("Mul", x, keys[0]), salt))
        x = self._modulo(self.add("Add", x, keys[1]))
        for key in keys[2:]:
            x = self._modulo(self.add("Add", self.add("Mul", x, x), key))
        # The top 23 bits, so that float32 holds the result exactly and never rounds it to 1.
        uniform = self._scaled(self._float(self.add("Div", x, np.int64(2**8))), 2.0**-23, 2.0**-24)
        return self.add("Reshape", uniform, shape)

    def _modulo(self, x: str) -> str:
        return self.add("Sub", x, self.add("Mul", self.add("Div", x, np.int64(PRIME)), np.int64(PRIME)))

    def _scaled(self, x: str, factor: float, shift: float) -> str:
        return self.add("Add", self.add("Mul", x, np.float32(factor)), np.float32(shift))

    def _float(self, x: Any) -> str:
        return self.cast(x, np.float32)
