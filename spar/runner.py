"""The one piece of code that runs a policy: for the server, for rollouts and for off-policy evaluation."""

import numpy as np
import onnxruntime

from spar.arrays import Array
from spar.distributions import Distribution, EpsilonGreedy, Gaussian, Softmax
from spar.errors import BadInput, SparError, first_line
from spar.policy import Policy


class PolicyFault(SparError):
    """The graph raised an error."""


class Graph:
    """An ONNX graph on one thread, for batches of any size."""

    def __init__(self, content: bytes) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = options.inter_op_num_threads = 1
        options.log_severity_level = 4  # its errors reach us as exceptions
        try:
            self._session = onnxruntime.InferenceSession(content, options, providers=["CPUExecutionProvider"])
        except Exception as error:
            raise BadInput(f"it is not an ONNX model that onnxruntime can load ({first_line(error)})") from None
        self.inputs = self._session.get_inputs()
        self.outputs = self._session.get_outputs()
        first = self.inputs[0].shape[0] if self.inputs and self.inputs[0].shape else None
        self._frozen_batch = first if isinstance(first, int) and first > 0 else None

    def run(self, source: str, output: str, batch: Array) -> Array:
        size = self._frozen_batch
        if size is None or size == len(batch):
            return self._run(source, output, batch)
        padded = batch[np.arange(len(batch) + -len(batch) % size) % len(batch)]
        parts = [self._run(source, output, padded[at : at + size]) for at in range(0, len(padded), size)]
        return np.concatenate(parts)[: len(batch)]

    def _run(self, source: str, output: str, batch: Array) -> Array:
        try:
            (result,) = self._session.run([output], {source: batch})
        except Exception as error:
            raise PolicyFault(f"the graph failed ({first_line(error)})") from None
        if not isinstance(result, np.ndarray) or result.shape[:1] != batch.shape[:1]:
            raise PolicyFault(f"its output {output} does not have one row for each observation.")
        return result


class Runner:
    def __init__(self, policy: Policy) -> None:
        self.spec = spec = policy.spec
        self.dtype = np.dtype(spec.dtype)
        self.explores = spec.exploration != "none"
        self._graph = Graph(policy.graph)
        spaces = spec.spaces
        shapes = {"action": spaces.action_shape, "logits": (spaces.choices or 0,), "index": ()}
        self._output_shape = shapes[spec.output_kind]
        self._low, self._high = (
            np.array(unlimited, np.float32)
            if limit is None
            else np.array(limit, np.float32).reshape(spaces.action_shape)
            for limit, unlimited in ((spaces.low, -np.inf), (spaces.high, np.inf))
        )

    def distribution(self, observations: Array) -> tuple[Distribution, Array]:
        """How the policy acts on each observation, and a mask of the rows on which it is at fault."""
        outputs, faults = self._outputs(np.ascontiguousarray(observations, self.dtype))
        spec, scale = self.spec, self.spec.exploration_scale or 0.0
        if spec.output_kind == "action":
            return Gaussian(outputs, scale, self._low, self._high), faults
        if spec.exploration == "softmax":
            return Softmax(outputs, scale), faults
        best = outputs.argmax(axis=1) if spec.output_kind == "logits" else outputs
        return EpsilonGreedy(best, scale, spec.spaces.choices or 1), faults

    def _outputs(self, observations: Array) -> tuple[Array, Array]:
        count = len(observations)
        try:
            outputs = self._graph.run(self.spec.input, self.spec.output, observations)
            outputs = outputs.reshape(count, *self._output_shape)
        except (PolicyFault, ValueError):
            if count <= 1:
                dtype = np.int64 if self.spec.output_kind == "index" else np.float32
                return np.zeros((count, *self._output_shape), dtype), np.ones(count, bool)
            # One row's fault is no other row's.
            halves = zip(*map(self._outputs, np.array_split(observations, 2)), strict=True)
            outputs, faults = map(np.concatenate, halves)
            return outputs, faults
        if self.spec.output_kind == "index":
            sound = (outputs >= 0) & (outputs < (self.spec.spaces.choices or np.inf))
        else:
            sound = np.isfinite(outputs)
        if sound.all():
            return outputs, np.zeros(count, bool)
        return np.where(sound, outputs, 0), np.asarray(~sound.reshape(count, -1).all(axis=1))
