"""Telling which part of the observation each of a graph's inputs takes, and what the observation then is."""

import math

from spar.errors import BadInput, listed
from spar.feature_types import TEXT, Feature
from spar.policy.asking import unclear
from spar.policy.sessions import Port
from spar.policy.spec import Mapping, Spaces
from spar.settings import PolicySettings

Names = tuple[str, ...]
_FILLS = {"attention_mask": 1, "token_type_ids": 0, "item_mask": 1, "mask": 1}
"""Inputs that a request may leave out, because spar never pads."""


def is_filled(name: str, port: Port) -> bool:
    return name in _FILLS and port.ragged


def parts_taken(
    inputs: list[str], ports: dict[str, Port], settings: PolicySettings, spaces: Spaces | None
) -> tuple[Names, Names, Names]:
    """The inputs in order; the part that each takes, unless they take all; the parts that a lone input takes joined."""
    keys = spaces.names if spaces else ()
    if spaces and spaces.parts and len(inputs) == 1 < len(keys):
        return tuple(inputs), *_of_one_input(inputs[0], ports[inputs[0]], settings.parts, spaces)
    if len(inputs) <= 1 and len(keys) <= 1:
        return tuple(inputs), keys if spaces and spaces.features else (), ()
    if not keys:
        if spaces and not settings.inputs and inputs != sorted(inputs) and not _are_features(inputs, ports, settings):
            orders = {"inputs": inputs}, {"inputs": sorted(inputs)}
            raise unclear("in which order its inputs take the task's flat observation", *orders)
        return tuple(inputs if settings.inputs else sorted(inputs)), (), ()
    matches = [
        [key] if key in inputs else [name for name in inputs if name.endswith(key) and name not in keys] for key in keys
    ]
    named = {key: names[0] for key, names in zip(keys, matches, strict=True) if len(names) == 1}
    if sorted(named.values()) != sorted(inputs):
        if len(inputs) != len(keys):
            strangers = listed([name for name in inputs if name not in named.values()])
            raise BadInput(f"it takes {strangers}, and the task's observations have only the parts {listed(keys)}.")
        if not settings.inputs or any(
            len(own) == 1 and own[0] != name for own, name in zip(matches, inputs, strict=False)
        ):
            guesses = [named.get(key, f"THE INPUT FOR {key}") for key in keys]
            raise unclear(
                f"which of its inputs, {', '.join(inputs)}, takes each part of the observation", {"inputs": guesses}
            )
        named = dict(zip(keys, inputs, strict=True))
    return tuple(named.values()), tuple(named) if len(named) < len(keys) or (spaces and spaces.features) else (), ()


def _of_one_input(name: str, port: Port, stated: Names, spaces: Spaces) -> tuple[Names, Names]:
    shapes, sizes = dict(spaces.parts), port.shape[1:]
    own, gymnasiums = spaces.names, tuple(key for key in spaces.gymnasium_order if key in shapes)
    if len({*stated}) < len(stated) or not {*stated} <= {*own}:
        raise BadInput(f"policy.parts must name parts of the observation, each once: {', '.join(own)}.")
    if not stated and sizes not in (spaces.observation_shape, (None,)):
        if name in own:
            return (name,), ()
        if fitting := [{"parts": [key]} for key in own if shapes[key] == sizes]:
            raise unclear("which part of the observation its one input takes", *fitting, usual=len(fitting) == 1)
    if len(stated) == 1:
        return stated, ()
    if not stated and gymnasiums not in ((), own):
        what = "in which order its one input takes the observation's parts. The first is FlattenObservation's"
        raise unclear(what, {"parts": gymnasiums}, {"parts": own}, usual=True)
    return (), () if stated == own else stated


def observed(
    ports: dict[str, Port], mapping: Mapping, settings: PolicySettings, spaces: Spaces | None
) -> tuple[Mapping, Spaces]:
    """The policy's observations. Of a simulator's, only the parts that it takes are kept."""
    ports = {name: ports[name] for name in mapping.inputs}
    if spaces is None:
        if _are_features(list(ports), ports, settings) or any(port.ragged for port in ports.values()):
            return _with_features(ports, mapping.replace(taken=mapping.inputs), settings, Spaces(observation_shape=()))
        return mapping, _numbers(ports, mapping, None)
    used = mapping.taken or mapping.flattened or spaces.names
    if spaces.negotiable and len(used) < len(spaces.names):
        spaces = _narrowed(spaces, used)
        if not spaces.features:
            flattened = () if mapping.flattened == spaces.names else mapping.flattened
            mapping = mapping.replace(taken=(), flattened=flattened)
    if spaces.negotiable and (spaces.features or _are_features(list(ports), ports, settings)):
        named = mapping.taken or spaces.names or ("observation",)
        return _with_features(ports, mapping.replace(taken=(*named, *mapping.inputs[len(named) :])), settings, spaces)
    if not spaces.features:
        if _are_features(list(ports), ports, settings):
            raise BadInput("it takes text or items, and the task's observations are numbers of a fixed shape.")
        return mapping, _numbers(ports, mapping, spaces)
    mapping, own = _with_features(ports, mapping, settings, spaces)
    for feature in own.features:
        wanted = next((other for other in spaces.features if other.name == feature.name), None)
        if wanted is None or feature.description != wanted.description:
            theirs = wanted.description if wanted else "no such part"
            raise BadInput(f"it takes {feature.name} as {feature.description}, and the task has {theirs}.")
    return mapping, spaces


def _are_features(inputs: list[str], ports: dict[str, Port], settings: PolicySettings) -> bool:
    return settings.output_kind == "items" or bool(settings.items) or any(ports[n].dtype == object for n in inputs)


def _narrowed(spaces: Spaces, used: Names) -> Spaces:
    ignored, features = tuple(name for name in spaces.names if name not in used), spaces.features
    kept = tuple(own for own in features if own.name in used)
    if any(own.ragged or own.dtype == TEXT for own in kept):
        return spaces.replace(features=kept, ignored=ignored)
    parts = tuple((own.name, own.shape) for own in kept) or tuple(part for part in spaces.parts if part[0] in used)
    shape = (sum(math.prod(sizes) for _, sizes in parts),)
    return spaces.replace(observation_shape=shape, parts=parts, features=(), ignored=ignored)


def _with_features(
    ports: dict[str, Port], mapping: Mapping, settings: PolicySettings, spaces: Spaces
) -> tuple[Mapping, Spaces]:
    """The features are as the graph takes them. Its rows are items, unless they have an axis of their own."""
    named = dict(zip(mapping.inputs, mapping.taken, strict=True))
    items = [name for name in ports if name in settings.items or named[name] in spaces.items]
    items = items or [*ports] * (settings.output_kind == "items")
    rows = bool(items) and not any(ports[name].ragged for name in items)
    if items and not rows and not (settings.items or spaces.items):
        items = [name for name in items if ports[name].ragged]
    features = []
    for name, port in ports.items():
        shape = port.shape[1 + port.ragged :]
        if None in shape or not port.shape or (rows and port.ragged):
            raise BadInput(f"its input {name}, {_shown(port)}, may leave open only the batch and the size after that.")
        features.append(
            Feature(
                name=named[name],
                dtype=TEXT if port.dtype == object else port.dtype.name,
                shape=() if shape == (1,) else shape,
                ragged=port.ragged or (rows and name in items),
                fill=_FILLS[name] if is_filled(name, port) and len(ports) > 1 else None,
            )
        )
    own = {"features": tuple(features), "items": tuple(named[name] for name in items)}
    batching = "batched" if mapping.batching == "unbatched" else mapping.batching
    return mapping.replace(scores_rows=rows, batching=batching), spaces.replace(observation_shape=(), parts=(), **own)


def _numbers(ports: dict[str, Port], mapping: Mapping, spaces: Spaces | None) -> Spaces:
    """An observation with parts is a vector: all of them, flattened and joined."""
    if spaces and (mapping.taken or len(spaces.parts) == len(ports)):
        for (name, port), key in zip(ports.items(), mapping.taken or spaces.names, strict=True):
            _row_shape(name, port, mapping, dict(spaces.parts)[key])
        return spaces
    if len(ports) == 1:
        ((name, port),) = ports.items()
        if spaces and mapping.flattened:
            _row_shape(name, port, mapping, _narrowed(spaces, mapping.flattened).observation_shape)
            return spaces
        shape = _row_shape(name, port, mapping, spaces.observation_shape if spaces else None)
        return spaces or Spaces(observation_shape=shape)
    parts = tuple((name, _row_shape(name, port, mapping, None)) for name, port in ports.items())
    shape = (sum(math.prod(sizes) for _, sizes in parts),)
    if spaces and (spaces.parts or shape != spaces.observation_shape):
        theirs = dict(spaces.parts) or list(spaces.observation_shape)
        raise BadInput(f"its inputs have shapes {dict(parts)}, but the task's observations have shape {theirs}.")
    return (spaces or Spaces(observation_shape=shape)).replace(parts=parts)


def _row_shape(name: str, port: Port, mapping: Mapping, wanted: tuple[int, ...] | None) -> tuple[int, ...]:
    sizes = port.shape[mapping.batching != "unbatched" :]
    if wanted is None:
        if None in sizes or not port.shape:
            raise BadInput(f"its input {name}, {_shown(port)}, must have a fixed size after the batch, or give --env.")
        return tuple(size for size in sizes if size)
    fits = len(sizes) == len(wanted) and all(size in (None, other) for size, other in zip(sizes, wanted, strict=True))
    if not (fits or (sizes, wanted) == ((1,), ())) or not port.shape:
        raise BadInput(
            f"its input {name} has shape {_shown(port)}, but the task's observations have shape {list(wanted)}."
        )
    return wanted


def _shown(port: Port) -> list[int | str]:
    return [size or "any" for size in port.shape]
