"""An untrained policy graph, for when the user brings none."""

from itertools import pairwise

import numpy as np
import onnx
from onnx import helper, numpy_helper

from spar.arrays import Array
from spar.policy.actions import action_space
from spar.policy.spec import Policy, Spaces

_DATA_LIMITS = "spar.least_in_data", "spar.most_in_data"


def initial_graph(spaces: Spaces, mean: Array, deviation: Array, hidden_size: int, rng: np.random.Generator) -> bytes:
    """A normaliser, two hidden layers, and logits or a tanh stretched over the action limits."""
    steps: list[tuple[str, list[Array]]] = [("Flatten", []), ("Sub", [mean]), ("Div", [deviation])]
    space = action_space(spaces)
    output, shape, outputs = space.name, space.output_shape, len(space.scale)
    for fan_in, fan_out in pairwise([len(mean), hidden_size, hidden_size, outputs]):
        weight = rng.uniform(-1, 1, (fan_in, fan_out)) / np.sqrt(fan_in)
        steps += [("Gemm", [weight, np.zeros(fan_out)]), ("Relu", [])]
    steps.pop()
    if spaces.low is not None and spaces.high is not None:
        low, high = np.array(spaces.low), np.array(spaces.high)
        if (high - low).max() < 1e6:
            steps += [("Tanh", []), ("Mul", [(high - low) / 2]), ("Add", [(high + low) / 2])]

    if len(shape) != 1:
        steps.append(("Reshape", [np.array([-1, *shape])]))

    names = ["observation", *(f"x{index}" for index in range(1, len(steps))), output]
    nodes, initializers = [], []
    for (source, target), (kind, operands) in zip(pairwise(names), steps, strict=True):
        tensors = [
            numpy_helper.from_array(operand.astype(np.int64 if kind == "Reshape" else np.float32), f"{target}.{index}")
            for index, operand in enumerate(operands)
        ]
        nodes.append(helper.make_node(kind, [source, *(tensor.name for tensor in tensors)], [target]))
        initializers += tensors
    first, last = (
        helper.make_tensor_value_info(name, onnx.TensorProto.FLOAT, ["batch", *sizes])
        for name, sizes in ((names[0], spaces.observation_shape), (output, shape))
    )
    graph = helper.make_graph(nodes, "policy", [first], [last], initializers)
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 18)], ir_version=9, producer_name="spar")
    return bytes(model.SerializeToString())


def within_the_data(policy: Policy, low: Array, high: Array) -> Policy:
    """A policy from `initial_graph`, with its actions clipped to the data set's range."""
    model, shape = onnx.load_from_string(policy.graph), policy.spec.spaces.action_shape
    graph, (least, most) = model.graph, _DATA_LIMITS
    graph.node[-1].output[0] = "unlimited"
    graph.node.append(helper.make_node("Max", ["unlimited", least], ["raised"]))
    graph.node.append(helper.make_node("Min", ["raised", most], [policy.spec.output]))
    for name, limit in zip(_DATA_LIMITS, (low, high), strict=True):
        graph.initializer.append(numpy_helper.from_array(limit.astype(np.float32).reshape(shape), name))
    return Policy(model.SerializeToString(), policy.spec)


def beyond_the_data(policy: Policy) -> Policy:
    """Widens the clip of `within_the_data` to the action limits. That is safe, because candidates are certified."""
    model, spaces = onnx.load_from_string(policy.graph), policy.spec.spaces
    limits = dict(zip(_DATA_LIMITS, (spaces.low, spaces.high), strict=True))
    if not (cuts := [tensor for tensor in model.graph.initializer if limits.get(tensor.name)]):
        return policy
    for tensor in cuts:
        limit = np.array(limits[tensor.name], np.float32).reshape(tensor.dims)
        tensor.CopyFrom(numpy_helper.from_array(limit, tensor.name))
    return Policy(model.SerializeToString(), policy.spec)
