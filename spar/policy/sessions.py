"""An ONNX graph, loaded by onnxruntime in this process."""

from typing import Any, NamedTuple, Protocol

import numpy as np

from spar.arrays import Array
from spar.errors import BadInput, SparError, first_line

_DTYPES = {"tensor(float)": np.dtype(np.float32), "tensor(string)": np.dtype(object)} | {
    f"tensor({name})": np.dtype(name)
    for name in ("bool", "float16", "double", *(f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)))
}


class PolicyFault(SparError):
    """The graph raised an error, or overran its limit on time or memory."""


class Port(NamedTuple):
    """One of a graph's inputs or outputs. None is a size that the graph leaves open."""

    type: str
    shape: tuple[int | None, ...]

    @property
    def dtype(self) -> np.dtype[Any]:
        if self.type not in _DTYPES:
            raise BadInput(f"it must take and give tensors of ordinary numbers or text, not {self.type}.")
        return _DTYPES[self.type]

    @property
    def ragged(self) -> bool:
        """Whether the size after the batch is open, and no later one."""
        return self.shape[1:2] == (None,) and None not in self.shape[2:]

    def sized(self, rows: int) -> tuple[int, ...]:
        """The first open size is the batch, and any other is 1."""
        sizes = iter([rows])
        return tuple(next(sizes, 1) if size is None else size for size in self.shape)


class Session(Protocol):
    inputs: dict[str, Port]
    outputs: dict[str, Port]
    max_rows: int
    """The largest batch that stays within the limits on time and memory."""

    def run(self, outputs: list[str], feeds: dict[str, Array], rows: int) -> list[Array]:
        """Raises `PolicyFault` if the graph fails."""


class LocalSession:
    """Runs on the calling thread."""

    def __init__(self, content: bytes, max_rows: int = 1) -> None:
        import onnxruntime

        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.log_severity_level = 4  # its errors reach us as exceptions
        try:
            session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
        except Exception as error:
            raise BadInput(f"it is not an ONNX model that onnxruntime can load ({first_line(error)})") from None
        self._run, self.max_rows = session.run, max_rows
        self.inputs, self.outputs = _ports(session.get_inputs()), _ports(session.get_outputs())

    def run(self, outputs: list[str], feeds: dict[str, Array], rows: int) -> list[Array]:
        try:
            results: list[Array] = self._run(outputs, feeds)
        except Exception as error:
            raise PolicyFault(f"the graph failed ({first_line(error)})") from None
        return results


def _ports(nodes: list[Any]) -> dict[str, Port]:
    return {n.name: Port(n.type, tuple(s if isinstance(s, int) and s > 0 else None for s in n.shape)) for n in nodes}
