"""Taking a graph's own choice or noise away, so that what is left has a gradient."""

import onnx

from spar.policy.editing import RESHAPING, attributes_of, producers_of

_CHOOSING, _NORMALISING = {"ArgMax", "Multinomial"}, {"Softmax", "LogSoftmax"}


def scores_behind(graph: onnx.GraphProto, output: str, discrete: bool) -> list[str]:
    """The tensors that take the output's place: for each choice in it, the logits that it was made from."""
    producers = producers_of(graph)

    def behind(name: str, scored: bool) -> list[str]:
        node = producers.get(name)
        if node is None:
            return [name]
        if node.op_type in _CHOOSING or (scored and node.op_type in _NORMALISING):
            return behind(node.input[0], True)
        if node.op_type in RESHAPING or node.op_type == "Concat" or (scored and node.op_type == "Log"):
            inputs = node.input[: None if node.op_type == "Concat" else 1]
            found = [tensor for own in inputs for tensor in behind(own, scored)]
            return [name] if found == inputs else found
        return [name]

    return behind(output, discrete)


def without_noise(graph: onnx.GraphProto) -> None:
    """Gaussian noise becomes zero."""
    for node in graph.node:
        if node.op_type == "RandomNormalLike" and not attributes_of(node).get("mean"):
            node.CopyFrom(onnx.helper.make_node("Sub", [node.input[0]] * 2, node.output))
