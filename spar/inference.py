"""Feeding an ONNX graph: batches of any size, whichever inputs it has and however it lays them out."""

import math
from typing import Any, NamedTuple

import numpy as np
import onnxruntime

from spar.arrays import Array
from spar.errors import BadInput, SparError, first_line
from spar.policy import Mapping, Parts

_DTYPES = {"tensor(float)": np.dtype(np.float32)} | {
    f"tensor({name})": np.dtype(name)
    for name in ("bool", "float16", "double", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)))
}


class PolicyFault(SparError):
    """The graph raised an error."""


def split(rows: Array, parts: Parts) -> list[Array]:
    pieces, start = [], 0
    for _, shape in parts:
        pieces.append(rows[:, start : (start := start + math.prod(shape))].reshape(len(rows), *shape))
    return pieces


class Port(NamedTuple):
    """One of a graph's inputs or outputs. None is a size that the graph leaves open."""

    type: str
    shape: tuple[int | None, ...]

    @property
    def dtype(self) -> np.dtype[Any]:
        if self.type not in _DTYPES:
            raise BadInput(f"it must take and give tensors of ordinary numbers, not {self.type}.")
        return _DTYPES[self.type]

    def sized(self, rows: int) -> tuple[int, ...]:
        """The first open size is the batch, and any other is 1."""
        sizes = iter([rows])
        return tuple(next(sizes, 1) if size is None else size for size in self.shape)


class Session:
    """A graph on one thread."""

    def __init__(self, content: bytes) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.log_severity_level = 4  # its errors reach us as exceptions
        try:
            session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
        except Exception as error:
            raise BadInput(f"it is not an ONNX model that onnxruntime can load ({first_line(error)})") from None
        self.run = session.run
        self.inputs, self.outputs = (
            {
                node.name: Port(node.type, tuple(s if isinstance(s, int) and s > 0 else None for s in node.shape))
                for node in nodes
            }
            for nodes in (session.get_inputs(), session.get_outputs())
        )


class Graph:
    """Maps rows of observations, masks and states to rows of outputs and next states.

    A row's state is one vector: all of the graph's recurrent inputs, flattened and joined.
    """

    def __init__(self, session: Session, mapping: Mapping, parts: Parts) -> None:
        self.session, self._mapping, self._parts = session, mapping, parts
        self._outputs = [mapping.output, *(target for _, target in mapping.states)]
        self._idle = session.inputs.keys() - {*mapping.inputs, mapping.mask, *dict(mapping.states)}
        self._frozen = None if mapping.batching == "unbatched" else session.inputs[mapping.inputs[0]].shape[0]
        self._states = {name: self._layout(session.inputs[name]) for name, _ in mapping.states}
        self.state_size = sum(math.prod(shape) for _, shape in self._states.values())

    def run(self, observations: Array, masks: Array | None, states: Array) -> tuple[Array, Array]:
        count, together = len(observations), self._mapping.batching == "batched"
        step = (self._frozen or count) if together else 1
        if count == step == (self._frozen or step):
            return self._run(observations, masks, states)
        results = []
        for start in range(0, count, step):
            wanted = min(step, count - start)
            rows = start + np.arange(self._frozen or step) % wanted  # a frozen batch is filled with repeats
            chunk = self._run(observations[rows], None if masks is None else masks[rows], states[rows])
            results.append([part[:wanted] for part in chunk])
        outputs, following = map(np.concatenate, zip(*results, strict=True))
        return outputs, following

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

    def _run(self, observations: Array, masks: Array | None, states: Array) -> tuple[Array, Array]:
        count = len(observations)
        try:
            outputs, *following = self.session.run(self._outputs, self._feeds(observations, masks, states))
            states = self.gather(following, count) if following else states
        except Exception as error:
            raise PolicyFault(f"the graph failed ({first_line(error)})") from None
        if self._mapping.batching == "unbatched":
            outputs = np.asarray(outputs)[None]
        if not isinstance(outputs, np.ndarray) or outputs.shape[:1] != (count,):
            raise PolicyFault(f"its output {self._mapping.output} does not have one row for each observation.")
        return outputs, states

    def _feeds(self, observations: Array, masks: Array | None, states: Array) -> dict[str, Array]:
        mapping, ports, count = self._mapping, self.session.inputs, len(observations)
        if len(mapping.inputs) == len(self._parts):
            parts = zip(mapping.inputs, split(observations, self._parts), strict=True)
            feeds = {name: np.ascontiguousarray(part, ports[name].dtype) for name, part in parts}
        else:
            feeds = {mapping.inputs[0]: observations}
        if mapping.batching == "unbatched":
            feeds = {name: rows[0, ...] for name, rows in feeds.items()}
        if mapping.mask:
            shape, dtype = ports[mapping.mask].sized(count), ports[mapping.mask].dtype
            feeds[mapping.mask] = np.ones(shape, dtype) if masks is None else masks.astype(dtype).reshape(shape)
        if self._states:
            feeds |= {name: state.reshape(ports[name].sized(count)) for name, state in self.spread(states).items()}
        for name in self._idle:
            feeds[name] = np.zeros(ports[name].sized(count), ports[name].dtype)
        return feeds

    def _layout(self, port: Port) -> tuple[int, tuple[int, ...]]:
        """A recurrent input's batch axis, and its shape without it. Recurrent layers take [layers, batch, size]."""
        shape = port.sized(1)
        fitting = [axis for axis in (1, 0)[len(shape) < 3 :] if shape[axis : axis + 1] == (self._frozen or 1,)]
        if None not in port.shape and not fitting:
            return 0, shape
        axis = port.shape.index(None) if None in port.shape else fitting[0]
        return axis, shape[:axis] + shape[axis + 1 :]
