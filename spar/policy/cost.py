"""Bounding a graph's time and memory from its shapes, without running it.

A graph with no control flow, in which no tensor's size depends on the data, costs the same for every observation.
If that cost is small, it is safe to run in any process. Every other graph runs in a sandbox.
"""

import math
import sys
from contextlib import suppress

import onnx
import onnx.inliner

from spar.features import MAX_LENGTH
from spar.policy.classifiers import classes_of
from spar.policy.editing import attributes_of
from spar.policy.sampling import draws_random_numbers

_BATCH_SIZES = (4096, 1024, 256, 64, 16, 4, 1)
_MOST_OPERATIONS, _MOST_NUMBERS = 2 * 10**9, 2**25
"""For one batch: about a tenth of a second, and 128 MiB of float32."""
_SMALL_CONSTANT = 256
_PRODUCTS = ("Gemm", "MatMul", "MatMulInteger")
_RECURRENT = ("LSTM", "GRU", "RNN")
_LINEAR = frozenset(
    """Abs Add And ArgMax ArgMin Atan Atanh BatchNormalization Bernoulli Cast CastLike Ceil Celu Clip Concat Constant
    ConstantOfShape Cos CumSum DequantizeLinear Div Dropout DynamicQuantizeLinear Elu Equal Erf Exp Expand Flatten Floor
    Gather GatherElements GatherND Gelu GlobalAveragePool GlobalMaxPool Greater GreaterOrEqual HardSigmoid HardSwish
    Identity InstanceNormalization IsInf IsNaN LayerNormalization LeakyRelu Less LessOrEqual Log LogSoftmax Max Mean Min
    Mish Mod Mul Multinomial Neg Not OneHot Or Pad Pow PRelu QuantizeLinear RandomNormal RandomNormalLike RandomUniform
    RandomUniformLike Range Reciprocal ReduceL1 ReduceL2 ReduceLogSumExp ReduceMax ReduceMean ReduceMin ReduceProd
    ReduceSum ReduceSumSquare Relu Reshape Round Selu Shape Sigmoid Sign Sin Size Slice Softmax Softplus Softsign Split
    Sqrt Squeeze Sub Sum Tan Tanh Tile TopK Transpose Unsqueeze Where Xor""".split()  # noqa: SIM905
)
"""Operators whose work is in proportion to the size of their tensors."""
_PER_NUMBER, _PER_RANDOM_NUMBER = 10, 100


def safe_batch_size(graph: bytes) -> int:
    """The most rows that the graph is sure to answer quickly and in little memory. It may be 0."""
    with suppress(Exception):  # whatever ONNX cannot work out is not known to be safe
        outline = _outline(onnx.load_from_string(graph))
        return next((rows for rows in _BATCH_SIZES if _is_cheap(outline, rows)), 0)
    return 0


def _outline(model: onnx.ModelProto) -> onnx.ModelProto:
    """The graph without its weights, and without the shapes that it claims for its own tensors."""
    graph = model.graph
    large = [tensor for tensor in graph.initializer if math.prod(tensor.dims) > _SMALL_CONSTANT]
    stored = {tensor.name for tensor in graph.initializer}
    inputs = [port for port in graph.input if port.name not in stored]
    inputs += [onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims) for tensor in large]
    outputs = [onnx.helper.make_empty_tensor_value_info(port.name) for port in graph.output]
    small = [tensor for tensor in graph.initializer if math.prod(tensor.dims) <= _SMALL_CONSTANT]
    bare = onnx.helper.make_graph(graph.node, "outline", inputs, outputs, small)
    outline = onnx.helper.make_model(bare, opset_imports=model.opset_import, functions=model.functions)
    return onnx.inliner.inline_local_functions(outline) if model.functions else outline


def _is_cheap(outline: onnx.ModelProto, rows: int) -> bool:
    shapes = _shapes(outline, rows)
    operations = numbers = 0.0
    for node in outline.graph.node:
        inputs, outputs = ([shapes[name] for name in names if name] for names in (node.input, node.output))
        made = sum(map(math.prod, outputs)) * (_PER_RANDOM_NUMBER if draws_random_numbers(node) else 1)
        numbers += made
        operations += _PER_NUMBER * (made + sum(map(math.prod, inputs))) + _products(node, inputs, outputs[0])
    return operations <= _MOST_OPERATIONS and numbers <= _MOST_NUMBERS


def _shapes(outline: onnx.ModelProto, rows: int) -> dict[str, list[int]]:
    """The shape of every tensor whose size is known for a batch of this many rows."""
    model = onnx.ModelProto()
    model.CopyFrom(outline)
    shapes_in = [port.type.tensor_type.shape.dim for port in model.graph.input]
    batch_first = any(sizes[0].dim_value <= 0 for sizes in shapes_in if sizes)
    for sizes in shapes_in:
        ragged = len(sizes) > 1 and sizes[1].dim_value <= 0 and all(size.dim_value > 0 for size in sizes[2:])
        if ragged and (sizes[0].dim_value <= 0 or not batch_first):  # a list, and the runner allows none that is longer
            sizes[1].dim_value = max(MAX_LENGTH, rows)
        for size in [size for size in sizes if size.dim_value <= 0][:1]:
            size.dim_value = rows
    old = any(opset.version < 15 for opset in model.opset_import if not opset.domain)
    if old and not any(node.domain for node in model.graph.node):
        with suppress(RuntimeError):  # older operators do not pass computed shapes on
            for port in model.graph.output:
                port.type.tensor_type.SetInParent()
            model = onnx.version_converter.convert_version(model, 15)
    while True:
        model = onnx.shape_inference.infer_shapes(model, data_prop=True)
        if not _fill_in_classical(model.graph, shapes := _known_shapes(model.graph)):
            return shapes


def _fill_in_classical(graph: onnx.GraphProto, shapes: dict[str, list[int]]) -> bool:
    """Gives shapes to the outputs of classical operators, which ONNX leaves out. Returns whether there were any."""
    new: dict[str, list[int]] = {}
    for node in graph.node:
        if node.domain == "ai.onnx.ml" and not shapes.keys() >= {*node.output} and shapes.keys() >= {*node.input}:
            new |= dict(zip(node.output, _classical_shapes(node, [shapes[name] for name in node.input]), strict=False))
    ports = {port.name: port for port in (*graph.value_info, *graph.output)}
    for name in new.keys() - shapes.keys():
        port = ports.get(name) or graph.value_info.add(name=name)
        kind = port.type.tensor_type.elem_type or onnx.TensorProto.FLOAT
        port.type.CopyFrom(onnx.helper.make_tensor_type_proto(kind, new[name]))
    return bool(new.keys() - shapes.keys())


def _classical_shapes(node: onnx.NodeProto, inputs: list[list[int]]) -> list[list[int]]:
    given, shape = {own.name: own for own in node.attribute}, inputs[0]
    rows = shape[0] if len(shape) > 1 else 1
    if node.op_type in ("Scaler", "Normalizer", "Imputer", "Binarizer", "CategoryMapper", "LabelEncoder"):
        return [shape]
    if node.op_type in ("TreeEnsembleClassifier", "LinearClassifier"):
        return [[rows], [rows, len(classes_of(node))]]
    if node.op_type in ("TreeEnsembleRegressor", "LinearRegressor"):
        return [[rows, max((given[name].i for name in given.keys() & {"n_targets", "targets"}), default=1)]]
    if node.op_type == "ArrayFeatureExtractor":
        return [[*(shape[:-1] or [1]), math.prod(inputs[1])]]
    return []


def _known_shapes(graph: onnx.GraphProto) -> dict[str, list[int]]:
    shapes = {tensor.name: list(tensor.dims) for tensor in graph.initializer}
    for port in (*graph.input, *graph.value_info, *graph.output):
        sizes = port.type.tensor_type.shape.dim
        if port.type.tensor_type.HasField("shape") and all(s.HasField("dim_value") and s.dim_value >= 0 for s in sizes):
            shapes[port.name] = [size.dim_value for size in sizes]
    return shapes


def _products(node: onnx.NodeProto, inputs: list[list[int]], output: list[int]) -> float:
    """An upper bound on the node's multiplications, beyond those in proportion to its tensors."""
    kind, size = node.op_type, math.prod(output)
    if node.domain == "ai.onnx.ml":
        # A row meets each weight, or each node of a tree, at most once.
        whole_rows = kind.startswith(("Tree", "Linear")) and len(inputs[0]) == 2
        return float(math.prod(inputs[0][:1] if whole_rows else inputs[0]) * node.ByteSize() / (4 if whole_rows else 1))
    if node.domain not in ("", "ai.onnx"):
        return math.inf
    if kind in _LINEAR:
        return 0
    if kind in _PRODUCTS:
        return size * inputs[0][0 if attributes_of(node).get("transA") else -1]
    if kind == "Conv":
        return size * math.prod(inputs[1][1:])
    if kind in ("MaxPool", "AveragePool"):
        return size * math.prod(attributes_of(node)["kernel_shape"])
    if kind in _RECURRENT:
        return math.prod(inputs[0][:2]) * (math.prod(inputs[1]) + math.prod(inputs[2]))
    return math.inf


if __name__ == "__main__":
    print(safe_batch_size(sys.stdin.buffer.read()))
