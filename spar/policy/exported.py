"""A policy as one ONNX graph that acts outside spar as it was certified: with its limits and its choice of action."""

from contextlib import suppress
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from spar.errors import BadInput
from spar.policy.editing import Builder, opset_of
from spar.policy.runner import action_limits
from spar.policy.sampling import bodies, draws_random_numbers
from spar.policy.spec import Policy, Spec
from spar.system.files import write_durably

EXPORTED, CERTIFIED = "policy.onnx", "certified.onnx"
"""In an exported folder: the graph to run, and the bytes that the digest covers."""
MASK = "action_mask"
_OLDEST_OPSET = 9


def save_exported(policy: Policy, folder: Path) -> None:
    write_durably(folder / CERTIFIED, policy.graph)
    Policy(exported(policy).SerializeToString(), policy.spec).save(folder)


def load_exported(folder: Path, digest: str) -> Policy:
    """The policy, provided that both graphs are what `save_exported` wrote. A folder may also hold the bare policy."""
    if not (folder / CERTIFIED).exists():
        return Policy.load(folder, digest)
    policy = Policy.load(folder, digest, CERTIFIED)
    if not (folder / EXPORTED).is_file() or (folder / EXPORTED).read_bytes() != exported(policy).SerializeToString():
        raise BadInput(f"{folder / EXPORTED} does not match its digest: it was changed or damaged.")
    return policy


def certified_graph(path: Path, model: onnx.ModelProto) -> bytes | None:
    """If this model is an untouched export, and its folder is whole, the graph that it was made from."""
    digest = next((entry.value for entry in model.metadata_props if entry.key == "spar.digest"), None)
    with suppress(BadInput):
        if digest and exported(policy := Policy.load(path.parent, digest, CERTIFIED)) == model:
            return policy.graph
    return None


def exploration_of(spec: Spec) -> str:
    """As `--exploration` takes it."""
    return "none" if spec.exploration == "none" else f"{spec.exploration}:{spec.exploration_scale:g}"


def needs_export(spec: Spec) -> bool:
    """Whether the bare graph's output could differ from the action."""
    limited = spec.spaces.low is not None or spec.spaces.high is not None
    return limited or spec.output_kind == "logits" or spec.batching == "row_by_row" or spec.exploration != "none"


def exported(policy: Policy) -> onnx.ModelProto:
    """Its outputs are the action without exploration, and any recurrent state. Where spar would refuse, it raises."""
    spec, model = policy.spec, onnx.load_from_string(policy.graph)
    if opset_of(model) < _OLDEST_OPSET:
        model = onnx.version_converter.convert_version(model, _OLDEST_OPSET)
    graph = model.graph
    ports = {port.name: port for port in graph.output}
    dtype = _output_type(model, spec.output)
    _drop_seeds(graph)
    new, name = Builder("spar.export"), spec.output
    if spec.output_kind == "index":
        action = ports[name]
    else:
        _rename(graph, name, raw := "spar.raw_output")
        if spec.output_kind == "action":
            new.add("Cast", _limited(new, raw, spec, dtype), to=dtype, output=name)
            action = helper.make_tensor_value_info(name, dtype, _batch(spec, *spec.spaces.action_shape))
        else:
            _rename(graph, "action", "spar.own_action")
            new.add("Identity", _best(new, raw, spec, _mask(new, model, spec)), output="action")
            action = helper.make_tensor_value_info("action", TensorProto.INT64, _batch(spec))
    graph.node.extend(new.nodes)
    outputs = [action, *(ports[target] for _, target in spec.states if target != name)]
    graph.ClearField("output")
    graph.output.extend(outputs)
    if spec.batching == "row_by_row":  # its rows sway each other, so it must be given one at a time
        for port in (port for port in graph.input if port.name in spec.inputs):
            port.type.tensor_type.shape.dim[0].dim_value = port.type.tensor_type.shape.dim[0].dim_value or 1
    facts = {"spar.digest": policy.digest, "spar.exploration": exploration_of(spec)}
    helper.set_model_props(model, {entry.key: entry.value for entry in model.metadata_props} | facts)
    return model


def _output_type(model: onnx.ModelProto, name: str) -> int:
    def declared(graph: onnx.GraphProto) -> int:
        return int(next(port.type.tensor_type.elem_type for port in graph.output if port.name == name))

    return declared(model.graph) or declared(onnx.shape_inference.infer_shapes(model).graph) or TensorProto.FLOAT


def _batch(spec: Spec, *shape: int) -> list[Any]:
    return [*shape] if spec.batching == "unbatched" else ["batch", *shape]


def _limited(new: Builder, raw: str, spec: Spec, dtype: int) -> str:
    """Only operators that mean the same in every opset are used, here and below."""
    values, kind = _widened(new, raw, dtype)
    action = new.add("Add", values, _zero_if_finite(new, values, kind))
    low, high = action_limits(spec.spaces, helper.tensor_dtype_to_np_dtype(dtype))
    return new.add("Min", new.add("Max", action, low.astype(kind)), high.astype(kind))


def _best(new: Builder, raw: str, spec: Spec, mask: str) -> str:
    allowed = new.add("Cast", mask, to=TensorProto.BOOL)
    scores = new.add("Cast", raw, to=TensorProto.DOUBLE)
    zero = _zero_if_finite(new, new.add("Where", allowed, scores, np.float64(0)), np.float64)
    scores = new.add("Add", new.add("Where", allowed, scores, np.float64(-np.inf)), zero)
    best = new.add("ArgMax", new.add("Reshape", scores, np.array([-1, spec.spaces.n_actions])), axis=1, keepdims=0)
    return new.add("Gather", best, np.int64(0)) if spec.batching == "unbatched" else best


def _widened(new: Builder, raw: str, dtype: int) -> tuple[str, type[np.floating[Any]]]:
    return (
        (raw, np.float64) if dtype == TensorProto.DOUBLE else (new.add("Cast", raw, to=TensorProto.FLOAT), np.float32)
    )


def _zero_if_finite(new: Builder, values: str, kind: type[np.floating[Any]]) -> str:
    """Otherwise the look-up is out of bounds, and the runtime raises an error that names this node."""
    total = new.add("ReduceSum", new.add("Sub", values, values), keepdims=0)
    wrong = new.add("Cast", new.add("IsNaN", new.add("Cast", total, to=TensorProto.FLOAT)), to=TensorProto.INT64)
    return new.add("Gather", np.zeros(1, kind), wrong, name="the_policy_gave_no_finite_action")


def _mask(new: Builder, model: onnx.ModelProto, spec: Spec) -> str:
    """The graph's own mask input, or a new one that may be left out."""
    graph, n_actions = model.graph, spec.spaces.n_actions or 1
    if spec.mask:
        return new.add("Reshape", spec.mask, np.array([-1, n_actions]))
    if MASK in (port.name for port in graph.input):  # a part of the observation
        return MASK
    _rename(graph, MASK, "spar.own_mask")
    model.ir_version = max(model.ir_version, 4)  # from which an input may have a default
    graph.input.append(helper.make_tensor_value_info(MASK, TensorProto.BOOL, ["masks", n_actions]))
    graph.initializer.append(numpy_helper.from_array(np.ones((1, n_actions), bool), MASK))
    return MASK


def _rename(graph: onnx.GraphProto, old: str, new: str) -> None:
    for item in (*graph.value_info, *graph.initializer):
        item.name = new if item.name == old else item.name
    for node in graph.node:
        for names in (node.input, node.output):
            if old in names:
                names[:] = [new if name == old else name for name in names]
        for body in bodies(node):
            _rename(body, old, new)
            for port in (*body.input, *body.output):
                port.name = new if port.name == old else port.name


def _drop_seeds(graph: onnx.GraphProto) -> None:
    """With a `seed`, every robot that loads the graph would draw the same numbers."""
    for node in graph.node:
        for seed in [a for a in node.attribute if a.name == "seed" and draws_random_numbers(node)]:
            node.attribute.remove(seed)
        for body in bodies(node):
            _drop_seeds(body)
