"""A policy as one ONNX graph that acts outside spar as it was certified: with its limits and its choice of action."""

from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from onnx import TensorProto, helper, numpy_helper

from spar.errors import BadInput
from spar.policy.actions import action_space
from spar.policy.adapting import SHOWN
from spar.policy.editing import Builder, editable, opset_of
from spar.policy.sampling import bodies, draws_random_numbers
from spar.policy.spec import Policy, Spec
from spar.system.files import write_durably

EXPORTED, CERTIFIED = "policy.onnx", "certified.onnx"
"""In an exported folder: the graph to run, and the bytes that the digest covers."""
MASK = "action_mask"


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
    """If this model is an untouched export, and its folder is intact, the graph that it was made from."""
    digest = next((entry.value for entry in model.metadata_props if entry.key == "spar.digest"), None)
    with suppress(BadInput):
        if digest and exported(policy := Policy.load(path.parent, digest, CERTIFIED)) == model:
            return policy.graph
    return None


def exploration_of(spec: Spec) -> str:
    """The policy's exploration, in the form that `--exploration` takes."""
    return "none" if spec.exploration == "none" else f"{spec.exploration}:{spec.exploration_scale:g}"


def needs_export(policy: Policy) -> bool:
    """Whether the bare graph could act otherwise than the policy that was certified."""
    spec, model = policy.spec, onnx.load_from_string(policy.graph)
    space = action_space(spec.spaces, spec.output_kind)
    name, _ = space.served_output(spec.output, _output_type(model, spec.output), explores=False)
    return (
        bool(spec.spaces.low or spec.chunk_steps)
        or name != spec.output
        or spec.batching == "row_by_row"
        or spec.exploration != "none"
    )


def exported(policy: Policy) -> onnx.ModelProto:
    """Its outputs are the action without exploration, and any recurrent state. Where spar would refuse, it raises."""
    spec, model = policy.spec, editable(onnx.load_from_string(policy.graph))
    graph = model.graph
    ports = {port.name: port for port in graph.output}
    actions, dtype = action_space(spec.spaces, spec.output_kind), _output_type(model, spec.output)
    new = Builder("spar.export", opset_of(model))
    name, served = actions.served_output(spec.output, dtype, explores=False)
    _drop_seeds(graph)
    action = ports[spec.output]
    scores = raw = "spar.raw_output"
    if spec.scores_rows:
        scores = new.reshape(raw, 1, -1)
    elif spec.chunk_steps:
        scores = new.columns(raw, range(spec.chunk_steps))
    if result := actions.export(new, scores, dtype, partial(_mask, new, model, spec)):
        _rename(graph, spec.output, raw)
        _rename(graph, name, "spar.namesake")
        shape = [
            *[-1] * (spec.batching != "unbatched"),
            *[spec.chunk_steps] * bool(spec.chunk_steps),
            *spec.spaces.action_shape,
        ]
        new.add("Reshape", result, np.array(shape, np.int64), output=name)
        sizes = ["batch" if size < 0 else size for size in shape]
        action = helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(served), sizes)
    graph.node.extend(new.nodes)
    outputs = [action, *(ports[target] for _, target in spec.states if target != name)]
    graph.ClearField("output")
    graph.output.extend(outputs)
    if (
        spec.batching == "row_by_row" and not spec.scores_rows
    ):  # its rows affect each other, so it must be given one at a time
        for port in (port for port in graph.input if port.name in spec.inputs):
            port.type.tensor_type.shape.dim[0].dim_value = port.type.tensor_type.shape.dim[0].dim_value or 1
    facts = {"spar.digest": policy.digest, "spar.exploration": exploration_of(spec)}
    helper.set_model_props(model, {own.key: own.value for own in model.metadata_props if own.key != SHOWN} | facts)
    return model


def _output_type(model: onnx.ModelProto, name: str) -> np.dtype[Any]:
    def declared(graph: onnx.GraphProto) -> int:
        return int(next(port.type.tensor_type.elem_type for port in graph.output if port.name == name))

    code = declared(model.graph) or declared(onnx.shape_inference.infer_shapes(model).graph) or TensorProto.FLOAT
    return helper.tensor_dtype_to_np_dtype(code)


def _mask(new: Builder, model: onnx.ModelProto, spec: Spec) -> str:
    """The graph's own mask input, or a new one that may be left out."""
    graph, n_actions = model.graph, action_space(spec.spaces).mask_size or 0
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
