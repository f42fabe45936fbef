"""Making a policy of an ONNX file: finding its mapping, and checking that it fits the task."""

from pathlib import Path
from typing import Literal

import numpy as np
import onnx

from spar.arrays import Array
from spar.errors import BadInput, first_line
from spar.policy import Policy, Spaces, Spec
from spar.runner import Graph, PolicyFault
from spar.settings import PolicySettings

MAX_GRAPH_BYTES = 2**30
_ACTION_NAMES = ("action", "actions", "logits")
_EXPLORATIONS = {"action": ("gaussian",), "logits": ("epsilon_greedy", "softmax"), "index": ("epsilon_greedy",)}


def read_policy(path: Path, settings: PolicySettings, spaces: Spaces | None = None) -> Policy:
    """The policy in an ONNX file. Without `spaces`, the graph's own shapes stand for the task's."""
    if not path.is_file():
        raise BadInput(f"There is no policy file {path}.")
    if path.stat().st_size > MAX_GRAPH_BYTES:
        raise BadInput(f"{path} is over the limit of 1 GiB for a policy.")
    try:
        # Loading pulls in weights from a second file, so that the digest covers them.
        graph = onnx.load(path, format="protobuf").SerializeToString()
    except Exception as error:
        raise BadInput(f"{path} is not a readable ONNX model: {first_line(error)}") from None
    try:
        return make_policy(graph, settings, spaces)
    except (BadInput, PolicyFault) as error:
        raise BadInput(f"{path} cannot be used as a policy: {error}") from None


def make_policy(content: bytes, settings: PolicySettings, spaces: Spaces | None = None) -> Policy:
    graph = Graph(content)
    if len(graph.inputs) != 1:
        names = ", ".join(node.name for node in graph.inputs)
        raise BadInput(f"it must have one input, the observation, and has: {names or 'none'}.")
    (source,) = graph.inputs
    shape = _observation_shape(source.shape, spaces)
    dtype = _dtype(source.type)
    output = _output([node.name for node in graph.outputs], settings.output)
    sample = graph.run(source.name, output, np.zeros((2, *shape), dtype))
    kind = _output_kind(output, sample, spaces)
    if spaces is None:
        choices = sample.shape[1] if kind == "logits" else None
        action_shape = sample.shape[1:] if kind == "action" else ()
        spaces = Spaces(observation_shape=shape, action_shape=action_shape, choices=choices)
    _check_actions(kind, sample, spaces)
    policy = Policy(content, Spec(input=source.name, dtype=dtype, output=output, output_kind=kind, spaces=spaces))
    if settings.exploration == "none":
        return policy
    _check_exploration(settings, policy.spec)
    return policy.exploring(settings.exploration, settings.exploration_scale)


def _observation_shape(declared: list[int | str | None], spaces: Spaces | None) -> tuple[int, ...]:
    sizes = declared[1:]
    fixed = tuple(size for size in sizes if isinstance(size, int))
    if spaces is None:
        if len(fixed) < len(sizes):
            raise BadInput(f"its input {declared} must have a fixed size after the batch, or give --env.")
        return fixed
    wanted = spaces.observation_shape
    if len(sizes) != len(wanted) or any(
        isinstance(size, int) and size != expected for size, expected in zip(sizes, wanted, strict=True)
    ):
        raise BadInput(f"its input has shape {declared}, but the task's observations have shape {list(wanted)}.")
    return wanted


def _dtype(onnx_type: str) -> str:
    name = onnx_type.removeprefix("tensor(").removesuffix(")")
    name = {"float": "float32", "double": "float64"}.get(name, name)
    if not name.startswith(("float", "int", "uint")):
        raise BadInput(f"its input must be a tensor of numbers, not {onnx_type}.")
    return name


def _output(names: list[str], chosen: str | None) -> str:
    wanted = [chosen] if chosen else names if len(names) == 1 else _ACTION_NAMES
    found = [name for name in wanted if name in names]
    if not found:
        raise BadInput(
            f"it is not plain which output is the action: {', '.join(names)}. "
            "Name one with --output, or policy.output in spar.toml."
        )
    return found[0]


def _output_kind(name: str, sample: Array, spaces: Spaces | None) -> Literal["action", "logits", "index"]:
    if sample.dtype.kind in "iu":
        return "index"
    discrete = "logit" in name.lower() or (spaces is not None and spaces.choices is not None)
    if discrete and sample.ndim != 2:
        raise BadInput(f"its output {name} must hold a score for each discrete action.")
    return "logits" if discrete else "action"


def _check_actions(kind: str, sample: Array, spaces: Spaces) -> None:
    shape = sample.shape[1:]
    if kind == "action":
        fits, gives = shape == spaces.action_shape, f"actions of shape {list(shape)}"
    elif kind == "logits":
        fits, gives = shape == (spaces.choices,), f"scores for {shape[0]} discrete actions"
    else:
        fits, gives = shape in ((), (1,)) and spaces.action_shape == (), f"integers of shape {list(shape)}"
    if not fits:
        takes = f"actions of shape {list(spaces.action_shape)}"
        if spaces.choices:
            takes = f"one of {spaces.choices} discrete actions"
        raise BadInput(f"it gives {gives}, but the task takes {takes}.")


def _check_exploration(settings: PolicySettings, spec: Spec) -> None:
    allowed = _EXPLORATIONS[spec.output_kind]
    if settings.exploration not in allowed:
        raise BadInput(f"{settings.exploration} exploration does not fit its output; use {' or '.join(allowed)}.")
    if settings.exploration == "epsilon_greedy" and settings.exploration_scale > 1:
        raise BadInput("epsilon cannot be over 1.")
    if spec.output_kind == "index" and spec.spaces.choices is None:
        raise BadInput("exploration needs the number of actions: give --env, or a graph that outputs logits.")
