"""Making a policy of an ONNX file, and checking that it fits the task."""

import logging
import math
from pathlib import Path

import numpy as np
import onnx

from spar.arrays import Array
from spar.errors import BadInput, first_line
from spar.policy.actions import action_space
from spar.policy.actions.composite import Composite
from spar.policy.adapting import adapted
from spar.policy.asking import unclear
from spar.policy.categories import Cell, categories_in
from spar.policy.classifiers import classifier_in
from spar.policy.exported import certified_graph
from spar.policy.graph import cells_of_inputs, open_session
from spar.policy.graphs import graph_for
from spar.policy.mapping import find_mapping, is_mask_name
from spar.policy.masks import mask_key
from spar.policy.observing import observed
from spar.policy.outputs import Output, actions_for
from spar.policy.probing import LENGTH, example_rows, rows_are_independent
from spar.policy.sessions import PolicyFault, Session
from spar.policy.spec import Mapping, Policy, Spaces, Spec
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
    try:
        return _made(content, settings, spaces, scored=True)
    except (BadInput, PolicyFault):
        if not (b"ai.onnx.ml" in content and classifier_in(_parsed(content))):
            raise
    return _made(content, settings, spaces, scored=False)  # some have a score for each pair of classes, or only one


def _parsed(content: bytes) -> onnx.ModelProto:
    try:
        return onnx.load_from_string(content)
    except Exception as error:
        raise BadInput(f"it is not an ONNX model that spar can run ({first_line(error)})") from None


def _made(content: bytes, settings: PolicySettings, spaces: Spaces | None, scored: bool) -> Policy:
    shown, edited = adapted(model := _parsed(content), settings, spaces, scored)
    content, settings = (
        model.SerializeToString() if edited else content,
        settings.replace(output=shown.output or settings.output),
    )
    session = open_session(content)
    spaces = spaces and _without_mask(spaces, session, settings)
    mapping = find_mapping(model, session, settings, spaces)
    session = open_session(content, samples=True) if mapping.samples else session
    mapping, seen = observed(session.inputs, mapping, settings, spaces)
    mapping = mapping.replace(categories=categories_in(model, _cells(mapping, seen)))
    seen = seen.replace(items=seen.items or _scored_lists(session, mapping, seen))
    sample = _sample_output(session, mapping, seen)
    # Whether a sampling graph's values hold in a batch depends on how spar supplies its draws, so its runner checks.
    if mapping.batching == "batched" and not rows_are_independent(session, mapping, seen, only_shapes=mapping.samples):
        mapping = mapping.replace(batching="row_by_row")
    mask_size = session.inputs[mapping.mask].sized(1)[-1] if mapping.mask else None
    actions, chunk_steps = actions_for(model, Output(mapping.output, sample, mask_size, shown), settings, seen, spaces)
    if isinstance(actions, Composite) and actions.switches and settings.output_kind is None:
        _require_log_odds(session, mapping, seen, actions.switches)
    if (chunk_steps or mapping.scores_rows) and mapping.states:
        raise BadInput("spar cannot serve a recurrent policy that gives chunks, or that scores an item in each row.")
    if mapping.scores_rows and mapping.samples:
        raise BadInput(f"{SAMPLES}. A graph that scores an item in each row must be deterministic.")
    limits = settings.action_low, settings.action_high
    spaces = actions.spaces if limits == (None, None) else actions.narrowed(*limits)
    fields = mapping.replace(chunk_steps=chunk_steps).model_dump()
    policy = Policy(content, Spec(**fields, output_kind=actions.output_kind, spaces=spaces))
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


def _cells(mapping: Mapping, spaces: Spaces) -> dict[str, list[Cell]]:
    if spaces.features:
        sizes = {own.name: own.size for own in spaces.features}
        return {
            name: [(key, at) for at in range(sizes[key])]
            for name, key in zip(mapping.inputs, mapping.taken, strict=True)
        }
    inputs = cells_of_inputs(mapping, spaces)
    return {name: [("", at) for at in own.ravel().tolist()] for name, own in inputs.items()}


def _scored_lists(session: Session, mapping: Mapping, spaces: Spaces) -> tuple[str, ...]:
    """The features that are lists, if the graph gives a number for each of their entries."""
    lists = tuple(own.name for own in spaces.features if own.ragged)
    try:
        scored = lists and all(_sample_output(session, mapping, spaces, n)[0].size == n for n in (LENGTH, LENGTH + 2))
    except PolicyFault as fault:
        raise BadInput(
            f"{', '.join(lists)} must have a fixed size, or give --env: with {LENGTH} entries, {fault}"
        ) from None
    return lists if scored else ()


def _require_log_odds(session: Session, mapping: Mapping, spaces: Spaces, switches: list[int]) -> None:
    """Probabilities that were taken for log-odds would turn every switch on."""
    graph = graph_for(session, mapping, spaces)
    rows = example_rows(graph, mapping, spaces)
    if mapping.dtype.startswith("float") and not (spaces.features or mapping.categories):
        rows = rows._replace(observations=(20 * rows.observations - 10).astype(mapping.dtype))
    scores = graph.run(rows)[0].reshape(len(rows.observations), -1)[:, switches]
    if ((scores >= 0) & (scores <= 1)).all() and (scores % 1).any():
        kinds = ({"output_kind": own} for own in ("probabilities", "logits"))
        raise unclear("whether it gives each switch a probability or log-odds", *kinds)


def _sample_output(session: Session, mapping: Mapping, spaces: Spaces, length: int = LENGTH) -> Array:
    """The output for a blank observation. Raises unless the same input gives the same output."""
    graph = graph_for(
        session, mapping.replace(batching="row_by_row") if mapping.batching == "batched" else mapping, spaces
    )
    outputs, _ = graph.run(example_rows(graph, mapping, spaces, blank=True, length=length))
    if outputs.dtype == object:
        raise BadInput("its output is text, and spar cannot find its classes. Export it with its probabilities.")
    if not np.array_equal(outputs[0], outputs[1], equal_nan=True):
        raise BadInput("it draws random numbers in a way that spar cannot control, such as inside a Scan.")
    return outputs
