"""Making a policy of an ONNX file, and checking that it fits the task."""

import logging
import math
from pathlib import Path

import numpy as np
import onnx

from spar.arrays import Array
from spar.errors import BadInput, first_line
from spar.policy.actions import action_space, kind_of_output
from spar.policy.exported import certified_graph
from spar.policy.graph import Graph, open_session
from spar.policy.mapping import find_mapping, is_mask_name
from spar.policy.masks import mask_key
from spar.policy.runner import example_rows, rows_are_independent
from spar.policy.sessions import PolicyFault, Port, Session
from spar.policy.spec import Mapping, Parts, Policy, Spaces, Spec
from spar.settings import PolicySettings

log = logging.getLogger(__name__)
MAX_GRAPH_BYTES = 2**30
SAMPLES = "it samples inside its graph, so its actions have no propensity"


def read_graph(path: Path) -> bytes:
    if not path.is_file():
        raise BadInput(f"There is no policy file {path}.")
    try:
        _require_small(path, path)
        model = onnx.load(path, format="protobuf", load_external_data=False)
        entries = (entry for tensor in model.graph.initializer for entry in tensor.external_data)
        _require_small(path, path, *{path.parent / entry.value for entry in entries if entry.key == "location"})
        onnx.load_external_data_for_model(model, str(path.parent))  # so that the digest covers those weights
    except BadInput:
        raise
    except Exception as error:
        raise BadInput(f"{path} is not a readable ONNX model: {first_line(error)}") from None
    return certified_graph(path, model) or bytes(model.SerializeToString())


def _require_small(path: Path, *files: Path) -> None:
    if sum(file.stat().st_size for file in files) > MAX_GRAPH_BYTES:
        raise BadInput(f"{path} is over the limit of 1 GiB for a policy.")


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
    session = open_session(content)
    spaces = spaces and _without_mask(spaces, session, settings)
    mapping = find_mapping(content, session, settings, spaces)
    session = open_session(content, samples=True) if mapping.samples else session
    shape, parts = _observation(session, mapping, spaces)
    sample = _sample_output(Graph(session, mapping.replace(batching=_alone(mapping)), parts), mapping, shape)
    # Whether a sampling graph's values hold in a batch depends on how spar supplies its draws, so its runner checks.
    batched = mapping.batching == "batched"
    if batched and not rows_are_independent(session, mapping, shape, parts, only_shapes=mapping.samples):
        mapping = mapping.replace(batching="row_by_row")
    kind = kind_of_output(mapping.output, sample.dtype, bool(mapping.mask), spaces)
    mask_size = session.inputs[mapping.mask].sized(1)[-1] if mapping.mask else None
    actions = kind(spaces or kind.of_output(Spaces(observation_shape=shape), sample.shape[1:], mask_size))
    actions.check_output(sample.shape[1:], mask_size)
    limits = settings.action_low, settings.action_high
    spaces = actions.spaces if limits == (None, None) else actions.narrowed(*limits)
    spaces = spaces.replace(parts=parts, gymnasium_order=())
    policy = Policy(content, Spec(**mapping.model_dump(), output_kind=kind.name, spaces=spaces))
    if settings.exploration == "none":
        return policy
    if mapping.samples:
        raise BadInput(f"{SAMPLES}. To add exploration, export its deterministic action or its logits.")
    actions.check_exploration(settings.exploration, settings.exploration_scale)
    return policy.exploring(settings.exploration, settings.exploration_scale)


def _without_mask(spaces: Spaces, session: Session, settings: PolicySettings) -> Spaces:
    """A mask in a `Dict` is no part of the observation, unless the graph takes it as one."""
    key = mask_key(dict(spaces.parts)) if action_space(spaces).takes_masks else None
    sizes = [math.prod(port.sized(1)) for name, port in session.inputs.items() if not is_mask_name(name)]
    if key is None or key in settings.inputs or spaces.observation_shape[0] in sizes:
        return spaces
    parts = tuple(part for part in spaces.parts if part[0] != key)
    return spaces.replace(parts=parts, observation_shape=(sum(math.prod(shape) for _, shape in parts),))


def _alone(mapping: Mapping) -> str:
    return "row_by_row" if mapping.batching == "batched" else mapping.batching


def _sample_output(graph: Graph, mapping: Mapping, shape: tuple[int, ...]) -> Array:
    """The output for an observation of zeros. Raises unless the same input gives the same output."""
    rows = example_rows(graph, mapping, shape).take(np.zeros(2, int))
    rows = rows._replace(observations=np.zeros_like(rows.observations), states=np.zeros_like(rows.states))
    outputs, _ = graph.run(rows)
    if not np.array_equal(outputs[0], outputs[1], equal_nan=True):
        raise BadInput("it draws random numbers in a way that spar cannot control, such as inside a Scan.")
    return outputs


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
