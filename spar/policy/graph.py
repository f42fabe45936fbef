"""Feeding an ONNX graph: batches of any size, whichever inputs it has and however it lays them out."""

import math
from typing import NamedTuple

import numpy as np

from spar.arrays import Array
from spar.errors import BadInput, first_line
from spar.policy.noise import KEYS
from spar.policy.sandbox import Sandbox
from spar.policy.sessions import LocalSession, PolicyFault, Port, Session
from spar.policy.spec import Mapping, Parts, Spaces


def open_session(content: bytes, *, samples: bool = False, max_rows: int | None = None) -> Session:
    """In this process if the graph is sure to be cheap, and otherwise in a sandbox.

    A caller that already has the graph's `safe_batch_size` gives it as `max_rows`, which saves importing ONNX.
    """
    if samples or max_rows is None:
        import onnx

        from spar.policy.cost import safe_batch_size
        from spar.policy.sampling import with_keyed_randomness

        try:
            max_rows = safe_batch_size(content)
            content = with_keyed_randomness(onnx.load_from_string(content)).SerializeToString() if samples else content
        except Exception as error:
            raise BadInput(f"it is not an ONNX model that spar can run ({first_line(error)})") from None
    session = LocalSession(content, max_rows) if max_rows else Sandbox(content)
    session.inputs.pop(KEYS, None)
    return session


class Rows(NamedTuple):
    """All that a graph is fed, with a row for each observation."""

    observations: Array
    masks: Array | None
    states: Array
    keys: Array | None
    """The source of the graph's own randomness, if it samples."""

    def take(self, which: Array | slice) -> "Rows":
        return Rows._make(None if column is None else column[which] for column in self)


def split(rows: Array, parts: Parts) -> list[Array]:
    pieces, start = [], 0
    for _, shape in parts:
        pieces.append(rows[:, start : (start := start + math.prod(shape))].reshape(len(rows), *shape))
    return pieces


def inputs_of(observations: Array, mapping: Mapping, spaces: Spaces) -> dict[str, Array]:
    if not ((taken := _parts_taken(mapping, spaces)) or mapping.flattened):
        return {mapping.inputs[0]: observations}
    pieces = dict(zip(spaces.names, split(observations, spaces.parts), strict=True))
    if mapping.flattened:
        return {
            mapping.inputs[0]: np.hstack([pieces[name].reshape(len(observations), -1) for name in mapping.flattened])
        }
    return {name: pieces[key] for name, key in zip(mapping.inputs, taken, strict=True)}


def cells_of_inputs(mapping: Mapping, spaces: Spaces) -> dict[str, Array]:
    """For each number of each input, its position in the flattened observation."""
    places = np.arange(math.prod(spaces.observation_shape)).reshape(1, *spaces.observation_shape)
    return {name: own[0] for name, own in inputs_of(places, mapping, spaces).items()}


def _parts_taken(mapping: Mapping, spaces: Spaces) -> tuple[str, ...]:
    return mapping.taken or (spaces.names if len(mapping.inputs) == len(spaces.parts) else ())


class Graph:
    """Maps rows of observations, masks and states to rows of outputs and next states.

    A row's state is one vector: all of the graph's recurrent inputs, flattened and joined.
    """

    def __init__(self, session: Session, mapping: Mapping, spaces: Spaces) -> None:
        self.session, self._mapping, self._spaces = session, mapping, spaces
        self._taken = _parts_taken(mapping, spaces)
        self._outputs = [mapping.output, *(target for _, target in mapping.states)]
        self._unused_inputs = session.inputs.keys() - {*mapping.inputs, mapping.mask, *dict(mapping.states)}
        self._fixed_batch = None if mapping.batching == "unbatched" else session.inputs[mapping.inputs[0]].shape[0]
        self._states = {name: self._layout(session.inputs[name]) for name, _ in mapping.states}
        self.state_size = sum(math.prod(shape) for _, shape in self._states.values())

    def run(self, rows: Rows) -> tuple[Array, Array]:
        count, together = len(rows.observations), self._mapping.batching == "batched"
        step = (self._fixed_batch or count) if together else 1
        if count == step == (self._fixed_batch or step):
            return self._run(rows)
        results = []
        for start in range(0, count, step):
            wanted = min(step, count - start)
            filled = rows.take(start + np.arange(self._fixed_batch or step) % wanted)  # repeats pad a fixed-size batch
            chunk = self._run(filled)
            results.append([part[:wanted] for part in chunk])
        outputs, following = map(np.concatenate, zip(*results, strict=True))
        return outputs, following

    def inputs_of(self, observations: Array) -> dict[str, Array]:
        """The rows that each of the observation's inputs takes, in whatever type they have."""
        return inputs_of(observations, self._mapping, self._spaces)

    def spread(self, states: Array) -> dict[str, Array]:
        """Rows of states as the graph's own recurrent inputs."""
        parts = split(states, tuple((name, shape) for name, (_, shape) in self._states.items()))
        return {
            name: np.ascontiguousarray(np.moveaxis(part, 0, axis), self.session.inputs[name].dtype)
            for (name, (axis, _)), part in zip(self._states.items(), parts, strict=True)
        }

    def gather(self, tensors: list[Array], count: int) -> Array:
        """The inverse of `spread`."""
        rows = [
            np.moveaxis(tensor.reshape(*shape[:axis], count, *shape[axis:]), axis, 0).reshape(count, -1)
            for (axis, shape), tensor in zip(self._states.values(), tensors, strict=True)
        ]
        return np.concatenate(rows, axis=1, dtype=np.float32)

    def _run(self, rows: Rows) -> tuple[Array, Array]:
        count = len(rows.observations)
        try:
            outputs, *following = self.session.run(self._outputs, self._feeds(*rows), count)
            states = self.gather(following, count) if following else rows.states
        except ValueError as error:
            raise PolicyFault(f"its mask or its recurrent state has the wrong shape ({first_line(error)})") from None
        if self._mapping.batching == "unbatched":
            outputs = np.asarray(outputs)[None]
        if not isinstance(outputs, np.ndarray) or outputs.shape[:1] != (count,):
            raise PolicyFault(f"its output {self._mapping.output} does not have one row for each observation.")
        return outputs, states

    def _feeds(self, observations: Array, masks: Array | None, states: Array, keys: Array | None) -> dict[str, Array]:
        mapping, ports, count = self._mapping, self.session.inputs, len(observations)
        feeds = self.inputs_of(observations)
        if self._taken or observations.ndim == 1:
            feeds = {name: self._for_port(name, rows) for name, rows in feeds.items()}
        if mapping.batching == "unbatched":
            feeds = {name: rows[0, ...] for name, rows in feeds.items()}
        if mapping.mask:
            shape, dtype = ports[mapping.mask].sized(count), ports[mapping.mask].dtype
            feeds[mapping.mask] = np.ones(shape, dtype) if masks is None else masks.astype(dtype).reshape(shape)
        if self._states:
            feeds |= {name: state.reshape(ports[name].sized(count)) for name, state in self.spread(states).items()}
        if keys is not None:
            feeds[KEYS] = keys
        for name in self._unused_inputs:
            feeds[name] = np.zeros(ports[name].sized(count), ports[name].dtype)
        return feeds

    def _for_port(self, name: str, rows: Array) -> Array:
        """A column of single values is a matrix to some graphs."""
        port = self.session.inputs[name]
        rows = np.ascontiguousarray(rows, port.dtype)
        return rows[..., None] if rows.ndim == len(port.shape) - 1 and port.shape[-1] == 1 else rows

    def _layout(self, port: Port) -> tuple[int, tuple[int, ...]]:
        """A recurrent input's batch axis, and its shape without it. Recurrent layers take [layers, batch, size]."""
        shape = port.sized(1)
        fitting = [axis for axis in (1, 0)[len(shape) < 3 :] if shape[axis : axis + 1] == (self._fixed_batch or 1,)]
        if None not in port.shape and not fitting:
            return 0, shape
        axis = port.shape.index(None) if None in port.shape else fitting[0]
        return axis, shape[:axis] + shape[axis + 1 :]
