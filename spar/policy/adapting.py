"""Giving another tool's graph the one output that spar reads, and finding which actions it says that it has.

A graph that is edited records what was found, so reading it again changes nothing.
"""

import math
from typing import Any, NoReturn

import numpy as np
import onnx
from onnx import helper

from spar.errors import BadInput, listed
from spar.policy.actions.composite import BARE, branches, holding, kinds_for, leaves_of
from spar.policy.asking import unclear
from spar.policy.classifiers import Classifier, classifier_in, logarithm, logits_of, scores_of
from spar.policy.editing import Builder, constants_of, editable, opset_of, set_output, sizes_in, source_of
from spar.policy.spec import Spaces
from spar.record import Record
from spar.settings import PolicySettings

SHOWN = "spar.actions"
"""The key in a graph's metadata that holds `Shown`."""
_UNITY = ("continuous_actions", "discrete_actions")


class Shown(Record):
    """What a graph shows of its actions."""

    output: str | None = None
    actions: Spaces | None = None
    kinds: tuple[str, ...] = ()
    """For an action with parts: what the output holds for each."""


def adapted(
    model: onnx.ModelProto, settings: PolicySettings, spaces: Spaces | None, scored: bool
) -> tuple[Shown, bool]:
    """Edits the graph where it must, and says whether it did. Unless `scored`, only a classifier's label counts."""
    if recorded := next((entry.value for entry in model.metadata_props if entry.key == SHOWN), None):
        return Shown.model_validate_json(recorded), False
    for node in model.graph.node:  # by default it asks for a locale that most containers lack
        if node.op_type == "StringNormalizer" and not any(own.name == "locale" and own.s for own in node.attribute):
            node.attribute.append(helper.make_attribute("locale", "C.UTF-8"))
    stated, names = spaces or stated_actions(settings), [port.name for port in model.graph.output]
    shown: Shown | None
    if classifier := classifier_in(model):
        if spaces and not (spaces.n_actions or spaces.action_shape or spaces.items):  # any whole number is an action
            return Shown(output=classifier.label), False
        shown = _of_classifier(model, classifier if scored else classifier._replace(scores=None), settings, stated)
    elif outputs := settings.outputs or _outputs_of_parts(names, settings, stated):
        shown = _of_parts(model, outputs, stated, settings.output_kind == "probabilities")
    elif "discrete_action_output_shape" in names and len(sizes := _unity_branches(model)) > 1:
        return Shown(actions=branches(BARE, sizes)), False
    elif not (shown := _of_probabilities(model, settings, stated)):
        return Shown(), any(node.op_type == "StringNormalizer" for node in model.graph.node)
    record(model, shown)
    return shown, True


def record(model: onnx.ModelProto, shown: Shown) -> None:
    model.metadata_props.add(key=SHOWN, value=shown.model_dump_json(exclude_defaults=True))


def stated_actions(settings: PolicySettings) -> Spaces | None:
    if isinstance(settings.n_actions, tuple):
        return branches(BARE, settings.n_actions)
    return BARE.replace(n_actions=settings.n_actions) if settings.n_actions else None


def _builder(model: onnx.ModelProto) -> Builder:
    if (newer := editable(model)) is not model:
        model.CopyFrom(newer)
    return Builder("spar.adapted", opset_of(model))


def _of_classifier(model: onnx.ModelProto, found: Classifier, settings: PolicySettings, stated: Spaces | None) -> Shown:
    new, classes = _builder(model), found.classes
    for node in [node for node in model.graph.node if node.op_type == "ZipMap"]:
        model.graph.node.remove(node)
    if settings.output_kind == "items" or settings.items:
        if len(classes) != 2 or not found.scores:
            raise BadInput(
                "a classifier that scores items must have two classes, and a probability or a margin for each."
            )
        result = new.add("Identity", new.columns(scores_of(new, found), [1]), output="spar.scores")
        set_output(model, new, result, [None, 1], found.outputs)
        return Shown(output=result)
    actions = classes
    if stated:
        actions = stated.labels or tuple(range(stated.n_actions or 0))
        if isinstance(classes[0], str) and not stated.labels and len(classes) == settings.n_actions:
            actions = classes
        if strangers := [name for name in classes if name not in actions]:
            raise BadInput(f"it has the class {strangers[0]!r}, and the task takes {_described(stated)}.")
    result = new.add("Identity", logits_of(new, found, actions), output="spar.logits")
    set_output(model, new, result, [None, len(actions)], found.outputs)
    numbered = bool(stated) and actions == tuple(range(len(actions)))
    own = BARE.replace(n_actions=len(actions), labels=() if numbered else actions, other_labels=not stated)
    return Shown(output=result, actions=own)


def _described(spaces: Spaces) -> str:
    return f"one of {listed(map(repr, spaces.labels))}" if spaces.labels else spaces.describe_actions()


def _outputs_of_parts(names: list[str], settings: PolicySettings, stated: Spaces | None) -> tuple[str, ...]:
    """The output for each part of a `Dict` or a `Tuple`, unless one output has them all."""
    parts = stated.components if stated and stated.container != "array" else ()
    if all(any(name.endswith(kind) for name in names) for kind in _UNITY):
        unity = tuple(f"deterministic_{kind}" if f"deterministic_{kind}" in names else kind for kind in _UNITY)
        return unity[::-1] if parts and next(leaves_of(parts[0][1])).n_actions else unity
    if not parts or len(names) == 1 or settings.output:
        return ()
    matches = [[key] if key in names else [name for name in names if key in name.split("_")] for key, _ in parts]
    if all(len(own) == 1 for own in matches) and not parts[0][0].isdigit():
        return tuple(own[0] for own in matches)
    raise unclear(f"which output gives each of {', '.join(dict(parts))}", {"outputs": names[: len(parts)]})


def _of_parts(model: onnx.ModelProto, outputs: tuple[str, ...], stated: Spaces | None, probable: bool) -> Shown:
    """The outputs are joined into one."""
    new, ports = _builder(model), {port.name: port for port in model.graph.output}
    if stated and len(stated.components) != len(outputs):
        raise BadInput(
            f"its action has the parts {', '.join(outputs)}, and the task takes {stated.describe_actions()}."
        )
    parts, kinds, pieces = {}, list[str](), []
    for at, name in enumerate(outputs):
        if name not in ports or (shape := sizes_in(model, name)) is None:
            raise BadInput(f"it has no output {name} of a fixed size. Its outputs are: {', '.join(ports)}.")
        dtype, size = helper.tensor_dtype_to_np_dtype(ports[name].type.tensor_type.elem_type), math.prod(shape)
        part = stated.components[at][1] if stated else _part_shown(model, name, dtype, shape)
        parts[name.removeprefix("deterministic_")] = part
        kinds += (own := kinds_for(part, dtype, size))
        widths = (leaf.n_actions if kind == "logits" else None for kind, leaf in zip(own, leaves_of(part), strict=True))
        if size != sum(
            width or math.prod(leaf.action_shape) for width, leaf in zip(widths, leaves_of(part), strict=True)
        ):
            raise BadInput(f"its output {name} gives {size} numbers, and the task takes {part.describe_actions()}.")
        if {*own} == {"switch"} and (probable or _is_sigmoid(model, name)):
            name = _log_odds(new, name)
        elif {*own} == {"logits"} and probable:
            name = logarithm(new, name)
        pieces.append((new.cast(new.reshape(name, -1, size), np.float32), size))
    result = new.add("Concat", *(piece for piece, _ in pieces), axis=1, output="spar.action")
    set_output(model, new, result, [None, sum(size for _, size in pieces)], ())
    actions = BARE.replace(**actions_of(stated)) if stated else holding(BARE, parts)
    return Shown(output=result, actions=actions, kinds=tuple(kinds))


def actions_of(spaces: Spaces) -> dict[str, Any]:
    """The fields that say which discrete actions and parts there are."""
    return {
        name: getattr(spaces, name)
        for name in ("action_shape", "n_actions", "labels", "other_labels", "components", "container")
    }


def _part_shown(model: onnx.ModelProto, name: str, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Spaces:
    if name.endswith(_UNITY[1]):
        return branches(BARE, _unity_branches(model) or [choices_behind(model, name) or _unknown(name)])
    if dtype.kind == "f":
        return BARE.replace(n_actions=math.prod(shape)) if "logit" in name.lower() else BARE.replace(action_shape=shape)
    return BARE.replace(n_actions=choices_behind(model, name) or _unknown(name))


def _unknown(output: str) -> NoReturn:
    raise BadInput(
        f"spar cannot tell how many actions its output {output} chooses among. Give --env, or export logits."
    )


def choices_behind(model: onnx.ModelProto, output: str) -> int | None:
    """How many scores an index is the best of."""
    node = source_of(model.graph, output)
    sizes = sizes_in(model, node.input[0]) if node and node.op_type == "ArgMax" else None
    return sizes[0] if sizes and len(sizes) == 1 else None


def _unity_branches(model: onnx.ModelProto) -> list[int]:
    """Older exports state only the sum of the sizes, and join a tensor of log-probabilities for each branch."""
    constants, joining = constants_of(model.graph), source_of(model.graph, _UNITY[1])
    source = source_of(model.graph, name := "discrete_action_output_shape")
    holders = (
        name,
        *(source.output if source else ()),
        *(n.input[0] for n in model.graph.node if name in n.output and n.input),
    )
    stated: list[int] = next((constants[own].ravel().astype(int).tolist() for own in holders if own in constants), [])
    if joining is None or len(joining.input) <= len(stated) or joining.op_type != "Concat":
        return stated
    if not all(sizes := [sizes_in(model, part) for part in joining.input]):
        raise unclear("how many actions each of its branches has", {"n_actions": [3] * len(sizes)})
    return [math.prod(own or ()) for own in sizes]


def _of_probabilities(model: onnx.ModelProto, settings: PolicySettings, stated: Spaces | None) -> Shown | None:
    names = [port.name for port in model.graph.output]
    name = settings.output or (names[0] if len(names) == 1 else next((own for own in names if "prob" in own), ""))
    switches = bool(stated and stated.components) and all(leaf.n_actions == 2 for leaf in leaves_of(stated or BARE))
    if settings.output_kind != "probabilities" and not (switches and _is_sigmoid(model, name)):
        return None
    if name not in names:
        raise unclear("which output holds the probabilities", *({"output": own} for own in names))
    new = _builder(model)
    one_each = switches and stated and sizes_in(model, name) == (len(stated.components),)
    logits = _log_odds(new, name) if one_each else logarithm(new, name)
    shape = next(port for port in model.graph.output if port.name == name).type.tensor_type.shape.dim
    result = new.add("Identity", logits, output="spar.logits")
    set_output(model, new, result, [size.dim_value or None for size in shape], (name,))
    return Shown(output=result)


def _is_sigmoid(model: onnx.ModelProto, name: str) -> bool:
    return bool((source := source_of(model.graph, name)) and source.op_type == "Sigmoid")


def _log_odds(new: Builder, chances: str) -> str:
    return new.add(
        "Sub", logarithm(new, chances), logarithm(new, new.add("Sub", np.float32(1), new.cast(chances, np.float32)))
    )
