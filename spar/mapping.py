"""Telling what a graph's inputs and outputs are for: from the settings, and otherwise from their names and shapes."""

import json
import re
from collections.abc import Iterator

import numpy as np
import onnx

from spar.errors import BadInput
from spar.inference import Port, Session
from spar.policy import Mapping, Spaces
from spar.settings import PolicySettings

_ACTION_NAMES = (
    ("deterministic_continuous_actions", "deterministic_discrete_actions"),
    ("action", "actions"),
    ("logits",),
    ("continuous_actions", "discrete_actions"),
)
"""By preference. Two in one group are a hybrid action, of which spar cannot choose half."""
_NOT_ACTIONS = re.compile(r"value|log_?prob|log_?std|entropy")
_DIRECTIONS = re.compile(
    r"(?<![a-z])(ins?|outs?|input|output|next|new|prev|previous)(?![a-z])|(?<=^[hc])_?[0n]$|[^a-z0-9]"
)
_RANDOM = ("Random", "Multinomial", "Bernoulli")


def find_mapping(content: bytes, session: Session, settings: PolicySettings, spaces: Spaces | None) -> Mapping:
    _require_named(session, settings)
    model, ports = onnx.load_from_string(content), session.inputs
    states = settings.states or _namesakes(session)
    output = settings.output or _action(model, session, states)
    used, samples = _upstream(model, output)
    if used & states.keys():
        used, samples = _upstream(model, output, *states.values())
    states = {source: target for source, target in states.items() if source in used}
    mask = settings.mask or next((name for name in ports if re.search(r"action_?mask|^masks?$", name.lower())), None)
    rest = [name for name in ports if name in used and name not in (mask, *states)]
    if strays := [name for name in rest if name not in settings.inputs] if settings.inputs else []:
        raise BadInput(f"its action depends on {', '.join(strays)}, which policy.inputs, mask and states leave out.")
    if not settings.inputs and len(rest) > 1:
        _require_no_state(session, rest, output)
    inputs = settings.inputs or _ordered(rest or [name for name in ports if name != mask][:1], spaces)
    if not inputs:
        raise BadInput("it has no input for the observation.")
    dtype = np.result_type(*(ports[name].dtype for name in inputs))
    return Mapping(
        inputs=inputs,
        dtype=dtype.name,
        output=output,
        mask=mask,
        states=tuple(states.items()),
        batching="unbatched" if _lacks_a_batch(ports[inputs[0]], spaces) else "batched",
        samples=samples,
    )


def _unclear(what: str, **guesses: object) -> BadInput:
    error = BadInput(
        f"it is not plain {what}. Say so in spar.toml, which `spar init` reads if it is there and "
        f"`spar certify` takes with --settings. For example:"
    )
    error.add_note("[policy]")
    for name, guess in guesses.items():
        error.add_note(f"{name} = {json.dumps(guess, separators=(', ', ' = '), ensure_ascii=False)}")
    return error


def _require_named(session: Session, settings: PolicySettings) -> None:
    for side, ports, names in (
        ("input", session.inputs, [*settings.inputs, settings.mask, *settings.states]),
        ("output", session.outputs, [settings.output, *settings.states.values()]),
    ):
        for name in names:
            if name is not None and name not in ports:
                raise BadInput(f"it has no {side} {name}. Say which {side} is meant, of: {', '.join(ports)}.")


def _namesakes(session: Session) -> dict[str, str]:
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
        raise _unclear(f"which output is the action: {', '.join(names)}", output=(found or [*session.outputs])[0])
    return found[0]


def _require_no_state(session: Session, inputs: list[str], action: str) -> None:
    """An input that an output could be fed back into may be recurrent state, or part of the observation."""
    free = [name for name in session.outputs if name != action and not _NOT_ACTIONS.search(name.lower())]
    states = {}
    for name in (name for name in inputs[1:] if "obs" not in name.lower()):
        if fitting := [target for target in free if session.outputs[target].sized(1) == session.inputs[name].sized(1)]:
            states[name] = free.pop(free.index(fitting[0]))
    if states:
        rest = [name for name in inputs if name not in states]
        raise _unclear(f"whether {', '.join(states)} is recurrent state or observation", inputs=rest, states=states)


def _ordered(inputs: list[str], spaces: Spaces | None) -> tuple[str, ...]:
    """One input for each part of the task's observation, or with no parts known, all of them by name."""
    keys = [key for key, _ in spaces.parts] if spaces else []
    if len(inputs) <= 1 or not keys:
        return tuple(sorted(inputs))
    matches = [[key] if key in inputs else [name for name in inputs if name.endswith(key)] for key in keys]
    ordered = [names[0] for names in matches if len(names) == 1]
    if sorted(ordered) != sorted(inputs):
        raise _unclear(f"which inputs take the observation's {', '.join(keys)}, in that order", inputs=inputs)
    return tuple(ordered)


def _lacks_a_batch(port: Port, spaces: Spaces | None) -> bool:
    if spaces and not spaces.parts:
        return port.shape == spaces.observation_shape
    return len(port.shape) == 1 and port.shape[0] is not None and port.dtype.kind == "f"


def _upstream(model: onnx.ModelProto, *outputs: str) -> tuple[set[str], bool]:
    """The names that these outputs depend on, and whether chance has a part in them."""
    functions = {function.name: function for function in model.functions}

    def within(node: onnx.NodeProto) -> Iterator[onnx.NodeProto]:
        yield node
        called = [functions[node.op_type]] if node.op_type in functions else []
        for body in (*called, *(attribute.g for attribute in node.attribute)):
            for inner in body.node:
                yield from within(inner)

    producers = {name: node for node in model.graph.node for name in node.output}
    seen, waiting, samples = set(outputs), list(outputs), False
    while waiting:
        for node in within(producers[name]) if (name := waiting.pop()) in producers else ():
            training_dropout = node.op_type == "Dropout" and len(node.input) == 3
            samples |= node.op_type.startswith(_RANDOM) or training_dropout
            waiting += set(node.input) - seen
            seen.update(node.input)
    return seen, samples
