"""The frozen part of a graph. It runs once for each observation, in onnxruntime, and replay keeps its output."""

from collections.abc import Iterable, Sequence
from functools import lru_cache
from typing import Any

import numpy as np
import onnx
from onnx import helper

from spar.arrays import Array
from spar.episodes import Episodes
from spar.policy.actions.composite import BARE
from spar.policy.editing import Builder, editable, producers_of, set_output
from spar.policy.graph import open_session
from spar.policy.graphs import graph_for
from spar.policy.probing import example_rows
from spar.policy.runner import Runner
from spar.policy.sampling import bodies, draws_random_numbers
from spar.policy.spec import Policy, Spec

_OUTPUT = "spar.encoded"


def upstream(graph: onnx.GraphProto, names: Iterable[str], stops: Iterable[str] = ()) -> set[str]:
    """These tensors and all that they are computed from, as far back as the `stops`."""
    producers, seen, waiting = producers_of(graph), {*names}, [*names]
    for name in stops:
        producers.pop(name, None)
    while waiting:
        if node := producers.get(waiting.pop()):
            inputs = {*node.input, *(name for body in bodies(node) for inner in body.node for name in inner.input)}
            waiting += inputs - seen
            seen |= inputs
    return seen - {""}


def pruned(model: onnx.ModelProto, outputs: Sequence[str]) -> bytes:
    """With only these outputs, and what they need. It still takes every input."""
    graph = model.graph
    needed, stored = upstream(graph, outputs), {tensor.name for tensor in graph.initializer}
    nodes = [node for node in graph.node if needed.intersection(node.output)]
    if any(map(draws_random_numbers, nodes)):
        raise ValueError("it samples before its last layers")
    inputs = [port for port in graph.input if port.name in needed or port.name not in stored]
    kept = [port for port in graph.output if port.name in outputs]
    smaller = helper.make_graph(nodes, "part", inputs, kept, [own for own in graph.initializer if own.name in needed])
    versions: dict[str, Any] = {"opset_imports": model.opset_import, "ir_version": model.ir_version}
    return bytes(helper.make_model(smaller, functions=model.functions, **versions).SerializeToString())


class Encoder:
    """Gives some of a policy's inner tensors, flattened and joined. A row on which the graph fails is NaN."""

    def __init__(self, policy: Policy) -> None:
        graph = graph_for(open_session(policy.graph), policy.spec, policy.spec.spaces)
        self.width: int = graph.run(example_rows(graph, policy.spec, policy.spec.spaces, blank=True))[0].shape[1]
        spaces = policy.spec.spaces.replace(action_shape=(self.width,))
        self.digest, self._runner = policy.digest, Runner(Policy(policy.graph, policy.spec.replace(spaces=spaces)))

    def __deepcopy__(self, _: object) -> "Encoder":
        return self

    def __call__(self, observations: Array, states: Array | None = None) -> tuple[Array, Array]:
        shaped = observations.reshape(-1, *self._runner.spec.spaces.observation_shape)
        distribution, faults, following = self._runner.advance(shaped, None, states)
        return np.where(faults[:, None], np.nan, distribution.mode()).astype(np.float32), following

    def of_episodes(self, episodes: Episodes) -> tuple[Array, Array]:
        """Of each step's observation, and of each final one. A recurrent graph sees each episode in order."""
        steps, finals = (np.zeros((count, self.width), np.float32) for count in (len(episodes.rewards), len(episodes)))
        states = np.zeros((len(episodes), self._runner.graph.state_size), np.float32)
        if not states.size:
            steps, _ = self(episodes.observations)
        for step in range(episodes.lengths.max(initial=0) if states.size else 0):
            rows = episodes.starts[going := episodes.lengths > step] + step
            steps[rows], states[going] = self(episodes.observations[rows], states[going])
        if (wanted := episodes.has_final & ~episodes.terminated).any():
            finals[wanted], _ = self(episodes.final_observations[wanted], states[wanted])
        return steps, finals


def encoder_of(policy: Policy, tensors: Sequence[str]) -> Encoder:
    """Versions that differ only after these tensors get the same one."""
    model, new, spec = editable(onnx.load_from_string(policy.graph)), Builder(_OUTPUT), policy.spec
    states = [target for _, target in spec.states]
    shape = (1, -1) if spec.batching == "unbatched" else (0, -1)
    joined = new.add("Concat", *(new.reshape(new.cast(name, np.float32), *shape) for name in tensors), axis=1)
    result = new.add("Reshape", joined, np.array(shape[spec.batching == "unbatched" :]), output=_OUTPUT)
    set_output(model, new, result, None, [])
    content = pruned(model, [result, *states])
    return _cached(content, spec.replace(spaces=BARE.observing(spec.spaces), output=_OUTPUT, output_kind="action"))


@lru_cache(2)
def _cached(graph: bytes, spec: Spec) -> Encoder:
    return Encoder(Policy(graph, spec))
