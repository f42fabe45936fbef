"""Reading and adding the nodes of an ONNX graph."""

from collections.abc import Collection, Iterable, Sequence
from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import helper, numpy_helper

from spar.arrays import Array

RESHAPING = frozenset({"Identity", "Cast", "Reshape", "Flatten", "Squeeze", "Unsqueeze"})


def opset_of(model: onnx.ModelProto) -> int:
    return max((opset.version for opset in model.opset_import if opset.domain in ("", "ai.onnx")), default=0)


def editable(model: onnx.ModelProto) -> onnx.ModelProto:
    """The nodes that spar adds need opset 9. Tree libraries declare an older one, but use nothing that changed."""
    if any(node.domain == "ai.onnx.ml" for node in model.graph.node):
        for opset in [own for own in model.opset_import if own.domain in ("", "ai.onnx")] or [
            model.opset_import.add(domain="")
        ]:
            opset.version = max(opset.version, 9)
    return model if opset_of(model) >= 9 else onnx.version_converter.convert_version(model, 9)


def attributes_of(node: onnx.NodeProto) -> dict[str, Any]:
    return {attribute.name: helper.get_attribute_value(attribute) for attribute in node.attribute}


def constants_of(graph: onnx.GraphProto) -> dict[str, Array]:
    """The initializers, and the outputs of `Constant` nodes that hold dense numbers."""
    constants = {tensor.name: numpy_helper.to_array(tensor) for tensor in graph.initializer}
    for node in (node for node in graph.node if node.op_type == "Constant"):
        for name, value in attributes_of(node).items():
            if name == "value":
                constants[node.output[0]] = numpy_helper.to_array(value)
            elif name.startswith(("value_float", "value_int")):
                constants[node.output[0]] = np.array(value, np.float32 if "float" in name else np.int64)
    return constants


def producers_of(graph: onnx.GraphProto) -> dict[str, onnx.NodeProto]:
    return {name: node for node in graph.node for name in node.output}


def source_of(graph: onnx.GraphProto, name: str) -> onnx.NodeProto | None:
    """The node that computes a tensor, behind any that only cast or reshape it."""
    producers = producers_of(graph)
    while (node := producers.get(name)) and node.op_type in RESHAPING:
        name = node.input[0]
    return node


def texts(values: Iterable[int | bytes]) -> tuple[Any, ...]:
    """An attribute's list, with its bytes as text."""
    return tuple(value.decode() if isinstance(value, bytes) else value for value in values)


def sizes_in(model: onnx.ModelProto, name: str) -> tuple[int, ...] | None:
    """A tensor's sizes after the batch, if ONNX can work them out."""
    graph = onnx.shape_inference.infer_shapes(model).graph
    shapes = (own.type.tensor_type.shape.dim for own in (*graph.output, *graph.value_info) if own.name == name)
    sizes = tuple(size.dim_value for size in next(shapes, ()))
    return sizes[1:] if sizes and all(sizes[1:]) else None


def set_output(
    model: onnx.ModelProto, new: "Builder", result: str, shape: list[Any] | None, without: Collection[str]
) -> None:
    """Adds the nodes, and makes their result the first output. It is of float32, and replaces those `without`."""
    graph = model.graph
    graph.node.extend(new.nodes)
    kept = [port for port in graph.output if port.name not in without]
    graph.ClearField("output")
    graph.output.extend([helper.make_tensor_value_info(result, onnx.TensorProto.FLOAT, shape), *kept])


class Builder:
    """Collects new nodes, and names their outputs."""

    def __init__(self, prefix: str, opset: int = 9) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self._prefix, self._opset = prefix, opset

    def add(self, operator: str, *inputs: str | Array | np.generic, output: str = "", **attributes: Any) -> str:
        """Each input is a tensor's name or a constant. Returns the name of the node's output."""
        names = [given if isinstance(given, str) else self.constant(given) for given in inputs]
        output = output or f"{self._prefix}.{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, names, [output], **attributes))
        return output

    def cast(self, x: str | np.generic, dtype: DTypeLike) -> str:
        return self.add("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def reshape(self, x: str, *shape: int) -> str:
        return self.add("Reshape", x, np.array(shape, np.int64))

    def columns(self, x: str, which: Sequence[int]) -> str:
        return self.add("Gather", x, np.array(which, np.int64), axis=1)

    def row_max(self, x: str) -> str:
        return self.add("ReduceMax", x, np.array([1])) if self._opset >= 18 else self.add("ReduceMax", x, axes=[1])

    def top(self, x: str, count: int) -> tuple[str, str]:
        """The largest values of each row, and their indices."""
        values = self.add("TopK", x, np.array([count])) if self._opset >= 10 else self.add("TopK", x, k=count)
        self.nodes[-1].output.append(f"{values}.indices")
        return values, f"{values}.indices"

    def zero_if_finite(self, values: str, dtype: DTypeLike) -> str:
        """If any value is not finite, the look-up is out of bounds, and the runtime raises an error that names it."""
        total = self.cast(self.add("ReduceSum", self.add("Sub", values, values), keepdims=0), np.float32)
        wrong = self.cast(self.add("IsNaN", total), np.int64)
        return self.add("Gather", np.zeros(1, dtype), wrong, name=f"the_policy_gave_no_finite_action_{len(self.nodes)}")

    def constant(self, value: Array | np.generic) -> str:
        return self.add("Constant", value=numpy_helper.from_array(np.asarray(value)))
