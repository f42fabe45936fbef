"""Making a policy of an ONNX file, and checking that it fits the task."""

import logging
import math
from pathlib import Path
from typing import Literal

import numpy as np
import onnx

from spar.arrays import Array
from spar.errors import BadInput, first_line
from spar.inference import Graph, PolicyFault, Port, Session
from spar.mapping import find_mapping
from spar.policy import Mapping, Parts, Policy, Spaces, Spec
from spar.settings import PolicySettings

log = logging.getLogger(__name__)
MAX_GRAPH_BYTES = 2**30
SAMPLES = "it samples inside its graph, so its actions have no propensity"
_EXPLORATIONS = {"action": ("gaussian",), "logits": ("epsilon_greedy", "softmax"), "index": ("epsilon_greedy",)}


def read_graph(path: Path) -> bytes:
    if not path.is_file():
        raise BadInput(f"There is no policy file {path}.")
    if path.stat().st_size > MAX_GRAPH_BYTES:
        raise BadInput(f"{path} is over the limit of 1 GiB for a policy.")
    try:
        # Loading pulls in weights from a second file, so that the digest covers them.
        return bytes(onnx.load(path, format="protobuf").SerializeToString())
    except Exception as error:
        raise BadInput(f"{path} is not a readable ONNX model: {first_line(error)}") from None


def read_policy(path: Path, settings: PolicySettings, spaces: Spaces | None = None) -> Policy:
    """The policy in an ONNX file. Without `spaces`, the graph's own shapes stand for the task's."""
    graph = read_graph(path)
    try:
        policy = make_policy(graph, settings, spaces)
    except (BadInput, PolicyFault) as error:
        refusal = BadInput(f"{path} cannot be used as a policy: {error}")
        refusal.__notes__ = getattr(error, "__notes__", [])
        raise refusal from None
    if policy.spec.samples:
        log.warning("%s: %s. `log_prob` will be null, and off-policy evaluation is ruled out.", path.name, SAMPLES)
    return policy


def make_policy(content: bytes, settings: PolicySettings, spaces: Spaces | None = None) -> Policy:
    session = Session(content)
    mapping = find_mapping(content, session, settings, spaces)
    shape, parts = _observation(session, mapping, spaces)
    if mapping.batching == "batched" and not _rows_are_apart(session, mapping, shape, parts):
        mapping = mapping.replace(batching="row_by_row")
    graph = Graph(session, mapping, parts)
    sample, _ = graph.run(np.zeros((2, *shape), mapping.dtype), None, np.zeros((2, graph.state_size), np.float32))
    kind = _output_kind(mapping, sample, spaces)
    masked = session.inputs[mapping.mask].sized(1)[-1] if mapping.mask else None
    if spaces is None:
        choices = sample.shape[1] if kind == "logits" else masked
        spaces = Spaces(observation_shape=shape, action_shape=sample.shape[1:] * (kind == "action"), choices=choices)
    _check_actions(kind, sample, spaces)
    spaces = _limited(spaces.replace(parts=parts), settings)
    policy = Policy(content, Spec(**mapping.model_dump(), output_kind=kind, spaces=spaces))
    if settings.exploration == "none":
        return policy
    _check_exploration(settings, policy.spec)
    return policy.exploring(settings.exploration, settings.exploration_scale)


def _observation(session: Session, mapping: Mapping, spaces: Spaces | None) -> tuple[tuple[int, ...], Parts]:
    """The shape of an observation. One with parts is a vector: all of them, flattened and joined."""
    ports = {name: session.inputs[name] for name in mapping.inputs}
    if spaces and len(spaces.parts) == len(ports):
        for (name, port), (_, wanted) in zip(ports.items(), spaces.parts, strict=True):
            _row_shape(name, port, mapping, wanted)
        return spaces.observation_shape, spaces.parts
    if len(ports) == 1:
        ((name, port),) = ports.items()
        known, parts = (spaces.observation_shape, spaces.parts) if spaces else (None, ())
        return _row_shape(name, port, mapping, known), parts
    parts = tuple((name, _row_shape(name, port, mapping, None)) for name, port in ports.items())
    shape = (sum(math.prod(sizes) for _, sizes in parts),)
    if spaces and (spaces.parts or shape != spaces.observation_shape):
        theirs = dict(spaces.parts) or list(spaces.observation_shape)
        raise BadInput(f"its inputs have shapes {dict(parts)}, but the task's observations have shape {theirs}.")
    return shape, parts


def _row_shape(name: str, port: Port, mapping: Mapping, wanted: tuple[int, ...] | None) -> tuple[int, ...]:
    sizes, shown = port.shape[mapping.batching != "unbatched" :], [size or "any" for size in port.shape]
    if wanted is None:
        if None in sizes or not port.shape:
            raise BadInput(f"its input {name}, {shown}, must have a fixed size after the batch, or give --env.")
        return tuple(size for size in sizes if size)
    fits = len(sizes) == len(wanted) and all(size in (None, other) for size, other in zip(sizes, wanted, strict=True))
    if not fits or not port.shape:
        raise BadInput(f"its input {name} has shape {shown}, but the task's observations have shape {list(wanted)}.")
    return wanted


def _rows_are_apart(session: Session, mapping: Mapping, shape: tuple[int, ...], parts: Parts) -> bool:
    """Whether a batch gives what its rows give alone. If not, one client's request would sway another's action."""
    together, alone = (Graph(session, mapping.replace(batching=how), parts) for how in ("batched", "row_by_row"))
    rng, whole = np.random.default_rng(0), any(session.inputs[name].dtype.kind != "f" for name in mapping.inputs)
    observations = (rng.integers(2, size=(5, *shape)) if whole else rng.random((5, *shape))).astype(mapping.dtype)
    states = rng.random((5, together.state_size), np.float32)
    try:
        results = [graph.run(observations, None, states) for graph in (together, alone)]
    except PolicyFault:
        return False
    return all(
        one.shape == other.shape and (mapping.samples or np.allclose(one, other, 1e-3, 1e-4, equal_nan=True))
        for one, other in zip(*results, strict=True)
    )


def _output_kind(mapping: Mapping, sample: Array, spaces: Spaces | None) -> Literal["action", "logits", "index"]:
    if sample.dtype.kind in "iu":
        return "index"
    discrete = "logit" in mapping.output.lower() or mapping.mask or (spaces is not None and spaces.choices is not None)
    if discrete and sample.ndim != 2:
        raise BadInput(f"its output {mapping.output} must hold a score for each discrete action.")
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


def _limited(spaces: Spaces, settings: PolicySettings) -> Spaces:
    """Declared limits narrow the task's own."""
    if settings.action_low is None and settings.action_high is None:
        return spaces
    size, widest = math.prod(spaces.action_shape), float(np.finfo(np.float32).max)
    if not spaces.action_shape or any(
        np.size(x or 0) not in (1, size) for x in (settings.action_low, settings.action_high)
    ):
        raise BadInput(f"policy.action_low and action_high need continuous actions, and one number or {size} each.")
    low, high = (
        pick(np.full(size, own or edge), edge if declared is None else declared).astype(np.float32)
        for pick, own, declared, edge in (
            (np.maximum, spaces.low, settings.action_low, -widest),
            (np.minimum, spaces.high, settings.action_high, widest),
        )
    )
    if (low >= high).any():
        raise BadInput("policy.action_low and action_high leave no room for an action.")
    return spaces.replace(low=tuple(low.tolist()), high=tuple(high.tolist()))


def _check_exploration(settings: PolicySettings, spec: Spec) -> None:
    allowed = _EXPLORATIONS[spec.output_kind]
    if spec.samples:
        raise BadInput(f"{SAMPLES}. To add exploration, export its deterministic action or its logits.")
    if settings.exploration not in allowed:
        raise BadInput(f"{settings.exploration} exploration does not fit its output; use {' or '.join(allowed)}.")
    if settings.exploration == "epsilon_greedy" and settings.exploration_scale > 1:
        raise BadInput("epsilon cannot be over 1.")
    if spec.output_kind == "index" and spec.spaces.choices is None:
        raise BadInput("exploration needs the number of actions: give --env, or a graph that outputs logits.")
