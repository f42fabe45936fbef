"""Proving that a graph always gives a finite action, by bounding the magnitude of each of its tensors.

A fault scores its whole episode as the worst, which takes back the rewards before it. Per-decision weights credit
those rewards at once, so they would overrate a candidate that faults in states which the log rarely reaches.
"""

from contextlib import suppress

import numpy as np
import onnx

from spar.arrays import Array
from spar.policy.actions import action_space
from spar.policy.cost import safe_batch_size
from spar.policy.editing import attributes_of, constants_of
from spar.policy.spec import Policy

LARGEST_OBSERVATION = 1e9
_LARGEST = 1e36
_SATURATING = frozenset({"Tanh", "Sigmoid", "HardSigmoid", "Softsign", "Softmax", "Erf", "Sin", "Cos", "Sign"})
_NOT_GROWING = frozenset(
    """Abs AveragePool Celu Clip Concat Elu Expand Flatten Gelu GlobalAveragePool GlobalMaxPool HardSwish Identity
    LeakyRelu Max MaxPool Min Mish Neg ReduceMax ReduceMean ReduceMin Relu Reshape Selu Slice Softplus Split Squeeze
    Transpose Unsqueeze""".split()  # noqa: SIM905
)


def never_faults(policy: Policy) -> bool:
    """For observations up to `LARGEST_OBSERVATION`. False means only that it could not be shown."""
    spec, model = policy.spec, onnx.load_from_string(policy.graph)
    usable = action_space(spec.spaces, spec.output_kind).finite_is_usable
    narrow = any(port.type.tensor_type.elem_type == onnx.TensorProto.FLOAT16 for port in model.graph.input)
    if narrow or spec.stateful or spec.spaces.features or not usable or not safe_batch_size(policy.graph):
        return False
    constants = constants_of(model.graph)
    bounds = {port.name: LARGEST_OBSERVATION for port in model.graph.input}
    bounds |= {name: float(np.abs(values.astype(float)).max(initial=0)) for name, values in constants.items()}
    for node in model.graph.node:
        if node.op_type != "Constant":
            bound = np.inf
            with suppress(KeyError):
                bound = _bound(node, bounds, constants)
            bounds |= dict.fromkeys(node.output, bound if bound <= _LARGEST else np.inf)
    return bounds[spec.output] <= _LARGEST


def _bound(node: onnx.NodeProto, bounds: dict[str, float], constants: dict[str, Array]) -> float:
    """Raises `KeyError` where an operand that must be constant is not."""
    kind, given, names = node.op_type, attributes_of(node), [name for name in node.input if name]
    if kind in ("Clip", "Min", "Max"):  # an infinite limit is no limit
        names = [name for name in names if not (name in constants and bounds[name] >= _LARGEST)]
    sizes = [bounds[name] for name in names]
    if not all(size <= _LARGEST for size in sizes):
        return np.inf
    factor = max(2.0, *(abs(given.get(name, 0)) for name in ("alpha", "beta", "gamma")))
    match kind:
        case _ if kind in _SATURATING:
            return 1
        case _ if kind in _NOT_GROWING:
            return factor * (max(sizes) + 1)
        case "Shape":
            return 2**31
        case "Cast" if given["to"] in (onnx.TensorProto.FLOAT, onnx.TensorProto.DOUBLE):
            return sizes[0]
        case "Gather" if names[1] in constants:
            return sizes[0]
        case "Add" | "Sub" | "Sum":
            return sum(sizes)
        case "Mul":
            return sizes[0] * sizes[1]
        case "Div" if (smallest := np.abs(constants[names[1]]).min()) > 0:
            return sizes[0] / float(smallest)
        case "Gemm" | "MatMul" | "Conv":
            weights = np.abs(constants[names[1]].astype(float))
            by_output = weights if kind == "Conv" or given.get("transB") else np.moveaxis(weights, -1, 0)
            gain = weights.sum() if weights.ndim < 2 else by_output.reshape(len(by_output), -1).sum(axis=1).max()
            return factor * (sizes[0] * float(gain) + sum(sizes[2:]))
        case "LayerNormalization" if sizes[0] < 1e15 and given.get("epsilon", 1) > 0:
            return 1e4 * sizes[1] + sum(sizes[2:])
    return np.inf
