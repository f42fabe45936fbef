"""Telling what a graph's inputs and outputs are for: from the settings, and otherwise from their names and shapes."""

import re
from collections import abc

import numpy as np
import onnx

from spar.errors import BadInput
from spar.policy.actions import kind_of_output
from spar.policy.asking import unclear
from spar.policy.editing import producers_of
from spar.policy.observing import is_filled, parts_taken
from spar.policy.sampling import bodies, draws_random_numbers
from spar.policy.sessions import Port, Session
from spar.policy.spec import Mapping, Spaces
from spar.settings import PolicySettings

_ACTION_NAMES = (
    ("deterministic_continuous_actions", "deterministic_discrete_actions"),
    ("action", "actions"),
    ("logits",),
    ("continuous_actions", "discrete_actions"),
)
"""Names of action outputs, most preferred first."""
_NOT_ACTIONS = re.compile(r"value|log_?prob|log_?std|entropy")
_DIRECTIONS = re.compile(
    r"(?<![a-z])(ins?|outs?|input|output|next|new|prev|previous)(?![a-z])|(?<=^[hc])_?[0n]$|[^a-z0-9]"
)


def find_mapping(model: onnx.ModelProto, session: Session, settings: PolicySettings, spaces: Spaces | None) -> Mapping:
    _require_named(session, settings)
    ports = session.inputs
    states = settings.states or _state_pairs(session)
    output = settings.output or _action(model, session, states)
    used, samples = _upstream(model, output)
    if used & states.keys():
        used, samples = _upstream(model, output, *states.values())
    states = {source: target for source, target in states.items() if source in used}
    mask = settings.mask or _mask(session, output, used, settings, spaces)
    rest = [name for name in ports if name in used and name not in (mask, *states)]
    if strays := [name for name in rest if name not in settings.inputs] if settings.inputs else []:
        raise BadInput(f"its action depends on {', '.join(strays)}, which policy.inputs, mask and states leave out.")
    if not settings.inputs and len(rest) > 1:
        _require_no_state(session, rest, output, spaces.names if spaces else ())
    observing = list(settings.inputs) or rest or [name for name in ports if name != mask][:1]
    if not observing:
        raise BadInput("it has no input for the observation.")
    filled = [
        name for name in observing if is_filled(name, ports[name]) and name not in (spaces.names if spaces else ())
    ]
    filled = filled if len(filled) < len(observing) else []
    inputs, taken, flattened = parts_taken([name for name in observing if name not in filled], ports, settings, spaces)
    inputs, taken = (*inputs, *filled), (*taken, *filled) if taken else ()
    dtype = np.result_type(*(ports[name].dtype for name in inputs))
    return Mapping(
        inputs=inputs,
        dtype=dtype.name,
        output=output,
        mask=mask,
        states=tuple(states.items()),
        batching="unbatched" if _lacks_a_batch(ports[inputs[0]], spaces) else "batched",
        samples=samples,
        flattened=flattened,
        taken=taken,
    )


def is_mask_name(name: str) -> bool:
    return bool(re.search(r"action_?mask|^masks?$", name.lower()))


def _mask(session: Session, output: str, used: set[str], settings: PolicySettings, spaces: Spaces | None) -> str | None:
    """A mask says that actions are discrete, so one that the action ignores counts only where that is known anyway."""
    takes_masks = kind_of_output(output, session.outputs[output].dtype, False, spaces).takes_masks
    masks = (name for name, port in session.inputs.items() if is_mask_name(name) and not port.ragged)
    masks = (name for name in masks if name not in settings.inputs)
    return next((name for name in masks if takes_masks or name in used), None)


def _require_named(session: Session, settings: PolicySettings) -> None:
    for side, ports, names in (
        ("input", session.inputs, [*settings.inputs, *settings.items, settings.mask, *settings.states]),
        ("output", session.outputs, [settings.output, *settings.states.values()]),
    ):
        for name in names:
            if name is not None and name not in ports:
                raise BadInput(f"it has no {side} {name}. Say which {side} is meant, of: {', '.join(ports)}.")


def _state_pairs(session: Session) -> dict[str, str]:
    """Pairs such as `recurrent_in` and `recurrent_out`, or `h0` and `hn`. A lone input is the observation."""
    targets = {_DIRECTIONS.sub("", name.lower()): name for name in session.outputs}
    stems = {name: _DIRECTIONS.sub("", name.lower()) for name in session.inputs}
    return {
        name: targets[stem]
        for name, stem in stems.items()
        if len(stems) > 1 and stem in targets and re.match(r"(?!obs|action)[a-z]", stem)
    }


def _action(model: onnx.ModelProto, session: Session, states: dict[str, str]) -> str:
    names: list[str] = [name for name in session.outputs if name not in states.values()]
    found = next((group for wanted in _ACTION_NAMES if (group := [name for name in wanted if name in names])), None)
    shapes = [session.outputs[name].shape for name in names]
    if len(names) == 1 or (not found and len(names) == 3 and shapes[1][1:] == (1,) and len(shapes[2]) == 1):
        return names[0]  # the three of an actor-critic: action, value and log-probability
    found = found or [
        name
        for name in names
        if not _NOT_ACTIONS.search(name.lower()) and _upstream(model, name)[0] & {*session.inputs}
    ]
    if len(found) != 1:
        choices = [{"output": name} for name in found or session.outputs]
        raise unclear(f"which output is the action: {', '.join(names)}", *choices)
    return found[0]


def _require_no_state(session: Session, inputs: list[str], action: str, parts: tuple[str, ...]) -> None:
    """An input that an output could be fed back into may be recurrent state, or part of the observation."""
    free = [name for name in session.outputs if name != action and not _NOT_ACTIONS.search(name.lower())]
    states = {}
    for name in (name for name in inputs[1:] if "obs" not in name.lower() and name not in parts):
        if fitting := [target for target in free if session.outputs[target].sized(1) == session.inputs[name].sized(1)]:
            states[name] = free.pop(free.index(fitting[0]))
    if states:
        rest = [name for name in inputs if name not in states]
        choices = {"inputs": rest, "states": states}, {"inputs": inputs}
        raise unclear(f"whether {', '.join(states)} is recurrent state or observation", *choices, usual=True)


def _lacks_a_batch(port: Port, spaces: Spaces | None) -> bool:
    if spaces and spaces.features:
        return False
    if spaces and not spaces.parts:
        return port.shape == spaces.observation_shape
    return len(port.shape) == 1 and port.shape[0] is not None and port.dtype.kind == "f"


def _upstream(model: onnx.ModelProto, *outputs: str) -> tuple[set[str], bool]:
    """The names that these outputs depend on, and whether any random operator feeds them."""
    functions = {function.name: function for function in model.functions}

    def within(node: onnx.NodeProto) -> abc.Iterator[onnx.NodeProto]:
        yield node
        called = [functions[node.op_type]] if node.op_type in functions else []
        for body in (*called, *bodies(node)):
            for inner in body.node:
                yield from within(inner)

    producers = producers_of(model.graph)
    seen, waiting, samples = set(outputs), list(outputs), False
    while waiting:
        for node in within(producers[name]) if (name := waiting.pop()) in producers else ():
            samples |= draws_random_numbers(node)
            waiting += set(node.input) - seen
            seen.update(node.input)
    return seen, samples
