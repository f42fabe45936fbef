"""Reading and adding the nodes of an ONNX graph."""

from typing import Any

import numpy as np
import onnx
from numpy.typing import DTypeLike
from onnx import helper, numpy_helper

from spar.arrays import Array


def opset_of(model: onnx.ModelProto) -> int:
    return max((opset.version for opset in model.opset_import if opset.domain in ("", "ai.onnx")), default=0)


def editable(model: onnx.ModelProto) -> onnx.ModelProto:
    """The nodes that spar adds need opset 9."""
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


class Builder:
    """Collects new nodes, and names their outputs."""

    def __init__(self, prefix: str) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self._prefix = prefix

    def add(self, operator: str, *inputs: str | Array | np.generic, output: str = "", **attributes: Any) -> str:
        """Each input is a tensor's name or a constant. Returns the name of the node's output."""
        names = [given if isinstance(given, str) else self.constant(given) for given in inputs]
        output = output or f"{self._prefix}.{len(self.nodes)}"
        self.nodes.append(helper.make_node(operator, names, [output], **attributes))
        return output

    def cast(self, x: str | np.generic, dtype: DTypeLike) -> str:
        return self.add("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def zero_if_finite(self, values: str, dtype: DTypeLike) -> str:
        """If any value is not finite, the look-up is out of bounds, and the runtime raises an error that names it."""
        total = self.cast(self.add("ReduceSum", self.add("Sub", values, values), keepdims=0), np.float32)
        wrong = self.cast(self.add("IsNaN", total), np.int64)
        return self.add("Gather", np.zeros(1, dtype), wrong, name=f"the_policy_gave_no_finite_action_{len(self.nodes)}")

    def constant(self, value: Array | np.generic) -> str:
        return self.add("Constant", value=numpy_helper.from_array(np.asarray(value)))
