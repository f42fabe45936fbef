"""Telling what a graph's inputs and outputs are for: from the settings, and otherwise from their names and shapes."""

import json
import re
from collections import abc

import numpy as np
import onnx

from spar.errors import BadInput
from spar.policy.actions import kind_of_output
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


def find_mapping(content: bytes, session: Session, settings: PolicySettings, spaces: Spaces | None) -> Mapping:
    _require_named(session, settings)
    if all(any(name.endswith(f"{kind}_actions") for name in session.outputs) for kind in ("continuous", "discrete")):
        raise BadInput("its action has both continuous and discrete parts, which spar cannot serve.")
    model, ports = onnx.load_from_string(content), session.inputs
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
        _require_no_state(session, rest, output)
    observing = list(settings.inputs) or rest or [name for name in ports if name != mask][:1]
    inputs = _ordered(observing, spaces, stated=bool(settings.inputs))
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
        flattened=_flattened(settings.parts, spaces) if spaces and len(inputs) == 1 < len(spaces.parts) else (),
    )


def is_mask_name(name: str) -> bool:
    return bool(re.search(r"action_?mask|^masks?$", name.lower()))


def _mask(session: Session, output: str, used: set[str], settings: PolicySettings, spaces: Spaces | None) -> str | None:
    """A mask says that actions are discrete, so one that the action ignores counts only where that is known anyway."""
    takes_masks = kind_of_output(output, session.outputs[output].dtype, False, spaces).takes_masks
    masks = (name for name in session.inputs if is_mask_name(name) and name not in settings.inputs)
    return next((name for name in masks if takes_masks or name in used), None)


def _unclear(what: str, *choices: abc.Mapping[str, object], usual: bool = False) -> BadInput:
    """An error that lists the settings to choose from. All are commented out, except the first if it is `usual`."""
    error = BadInput(
        f"spar cannot tell {what}. Say so in spar.toml, which `spar init` reads if it is there and "
        f"`spar certify` takes with --settings. Keep one of these choices, without a # before it:"
    )
    error.add_note("[policy]")
    for at, choice in enumerate(choices):
        if at:
            error.add_note("## or")
        for name, value in choice.items():
            line = f"{name} = {json.dumps(value, separators=(', ', ' = '), ensure_ascii=False)}"
            error.add_note(line if usual and not at else f"# {line}")
    return error


def _require_named(session: Session, settings: PolicySettings) -> None:
    for side, ports, names in (
        ("input", session.inputs, [*settings.inputs, settings.mask, *settings.states]),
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
        raise _unclear(f"which output is the action: {', '.join(names)}", *choices)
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
        choices = {"inputs": rest, "states": states}, {"inputs": inputs}
        raise _unclear(f"whether {', '.join(states)} is recurrent state or observation", *choices, usual=True)


def _ordered(inputs: list[str], spaces: Spaces | None, stated: bool) -> tuple[str, ...]:
    """The input for each part of the task's observation. Names decide wherever they match."""
    keys = [key for key, _ in spaces.parts] if spaces else []
    if len(inputs) <= 1 or not keys:
        if spaces and not stated and inputs != sorted(inputs):
            orders = {"inputs": inputs}, {"inputs": sorted(inputs)}
            raise _unclear("in which order its inputs take the task's flat observation", *orders)
        return tuple(inputs if stated else sorted(inputs))
    matches = [[key] if key in inputs else [name for name in inputs if name.endswith(key)] for key in keys]
    ordered = [names[0] for names in matches if len(names) == 1]
    if sorted(ordered) == sorted(inputs):
        return tuple(ordered)
    if stated and all(len(names) != 1 or names[0] == name for names, name in zip(matches, inputs, strict=False)):
        return tuple(inputs)
    guesses = [names[0] if len(names) == 1 else f"THE INPUT FOR {k}" for k, names in zip(keys, matches, strict=True)]
    raise _unclear(f"which of its inputs, {', '.join(inputs)}, takes each part of the observation", {"inputs": guesses})


def _flattened(stated: tuple[str, ...], spaces: Spaces) -> tuple[str, ...]:
    """The order in which one flat input takes the parts, or nothing if that is their own."""
    own = tuple(key for key, _ in spaces.parts)
    gymnasiums = tuple(key for key in spaces.gymnasium_order if key in own)
    if stated and sorted(stated) != sorted(own):
        raise BadInput(f"policy.parts must name each part of the observation once: {', '.join(own)}.")
    if not stated and gymnasiums not in ((), own):
        what = "in which order its one input takes the observation's parts. The first is FlattenObservation's"
        raise _unclear(what, {"parts": gymnasiums}, {"parts": own}, usual=True)
    return () if stated == own else stated


def _lacks_a_batch(port: Port, spaces: Spaces | None) -> bool:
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

    producers = {name: node for node in model.graph.node for name in node.output}
    seen, waiting, samples = set(outputs), list(outputs), False
    while waiting:
        for node in within(producers[name]) if (name := waiting.pop()) in producers else ():
            samples |= draws_random_numbers(node)
            waiting += set(node.input) - seen
            seen.update(node.input)
    return seen, samples
