"""Graphs that take features, that score items, or that give a chunk of actions."""

import math
from collections.abc import Iterable

import numpy as np

from spar.arrays import Array
from spar.features import lengths_of
from spar.policy.graph import Graph, Rows
from spar.policy.sessions import PolicyFault, Session
from spar.policy.spec import Mapping, Spaces


def graph_for(session: Session, mapping: Mapping, spaces: Spaces) -> Graph:
    if mapping.scores_rows:
        return ItemGraph(session, mapping, spaces)
    graph = (FeatureGraph if spaces.features else Graph)(session, mapping, spaces)
    return ChunkGraph(graph, mapping, spaces) if mapping.chunk_steps else graph


class FeatureGraph(Graph):
    """Rows run together only if their lists are equally long. Nothing is padded, so no row can affect another."""

    def __init__(self, session: Session, mapping: Mapping, spaces: Spaces) -> None:
        super().__init__(session, mapping, spaces)
        features = {feature.name: feature for feature in spaces.features}
        self._features = {name: features[key] for name, key in zip(mapping.inputs, mapping.taken, strict=True)}
        self._ragged = [feature.name for feature in self._features.values() if feature.ragged]

    def run(self, rows: Rows) -> tuple[Array, Array]:
        groups: dict[tuple[int, ...], list[int]] = {}
        for at, lengths in enumerate(zip(*(map(len, rows.observations[name]) for name in self._ragged), strict=True)):
            groups.setdefault(lengths, []).append(at)
        if len(groups) <= 1 and not self._spaces.items:
            return super().run(rows)
        results = [self._run_alike(rows if len(groups) == 1 else rows.take(np.array(own))) for own in groups.values()]
        outputs, states = map(np.concatenate, zip(*results, strict=True))
        order = np.argsort([at for own in groups.values() for at in own])
        return outputs[order], states[order]

    def inputs_of(self, observations: Array) -> dict[str, Array]:
        return {
            name: observations[own.name]
            if own.single
            else np.stack(observations[own.name].tolist()).reshape(len(observations), *[-1] * own.ragged, *own.shape)
            for name, own in self._features.items()
        }

    def _run_alike(self, rows: Rows) -> tuple[Array, Array]:
        outputs, states = super().run(rows)
        if not self._spaces.items or rows.masks is None:
            return outputs, states
        return _padded(outputs, rows.masks), states


class ItemGraph(FeatureGraph):
    """The graph scores one item in each row. The features of the request itself are repeated for each item."""

    def __init__(self, session: Session, mapping: Mapping, spaces: Spaces) -> None:
        super().__init__(session, mapping, spaces)
        self._fixed_batch = session.inputs[next(n for n, own in self._features.items() if own.ragged)].shape[0]

    def run(self, rows: Rows) -> tuple[Array, Array]:
        assert rows.masks is not None
        count, apart = len(rows.observations), self._mapping.batching != "batched"
        requests: Iterable[Rows] = (rows.take(slice(at, at + 1)) for at in range(count)) if apart else [rows]
        return _padded(np.concatenate([self._scores(own.observations) for own in requests]), rows.masks), rows.states

    def inputs_of(self, observations: Array) -> dict[str, Array]:
        counts, inputs = lengths_of(observations[self._spaces.items[0]]), {}
        for name, own in self._features.items():
            values = observations[own.name] if own.single else np.concatenate(observations[own.name].tolist())
            values = values.reshape(-1, *own.shape)
            inputs[name] = values if own.ragged or self._is_shared(name) else np.repeat(values, counts, axis=0)
        return inputs

    def _is_shared(self, name: str) -> bool:
        """Whether the graph itself repeats that input."""
        return self.session.inputs[name].shape[0] == 1 and not self._fixed_batch

    def _scores(self, observations: Array) -> Array:
        inputs = {name: self._for_port(name, rows) for name, rows in self.inputs_of(observations).items()}
        count, scores = max(map(len, inputs.values())), []
        step = self._fixed_batch or (self.session.max_rows if self._mapping.batching == "batched" else count)
        for start in range(0, count, step):
            wanted = min(step, count - start)
            which = start + np.arange(step) % wanted if self._fixed_batch else slice(start, start + step)
            feeds = {name: rows if self._is_shared(name) else rows[which] for name, rows in inputs.items()}
            for name in self._unused_inputs:
                feeds[name] = np.zeros(self.session.inputs[name].sized(wanted), self.session.inputs[name].dtype)
            (output,) = self.session.run(self._outputs, feeds, wanted)
            if not isinstance(output, np.ndarray) or output.size != (self._fixed_batch or wanted):
                raise PolicyFault(f"its output {self._mapping.output} does not have one score for each item.")
            scores.append(output.ravel()[:wanted])
        return np.concatenate(scores)


class ChunkGraph(Graph):
    """Plays a chunk one step at a time. Its state is the number of actions that are left, and then those actions."""

    def __init__(self, graph: Graph, mapping: Mapping, spaces: Spaces) -> None:
        super().__init__(graph.session, mapping, spaces)
        self._graph, self._steps, self.inputs_of = graph, mapping.chunk_steps, graph.inputs_of  # type: ignore[method-assign]
        self.state_size = 1 + self._steps * math.prod(spaces.action_shape)

    def run(self, rows: Rows) -> tuple[Array, Array]:
        count, left = len(rows.states), rows.states[:, 0]
        chunks = rows.states[:, 1:].reshape(count, self._steps, -1).copy()
        if len(due := np.flatnonzero(left < 1)):
            outputs, _ = self._graph.run(rows.take(due))
            with np.errstate(over="ignore"):
                chunks[due] = outputs[:, : self._steps].reshape(len(due), self._steps, -1)
        sound = np.isfinite(chunks).reshape(count, -1).all(axis=1, keepdims=True)
        following = np.column_stack(
            [np.where(left < 1, self._steps, left) - 1, np.roll(chunks, -1, 1).reshape(count, -1)]
        )
        return np.where(sound, chunks[:, 0], np.nan), np.where(sound, following, 0).astype(np.float32)


def _padded(scores: Array, masks: Array) -> Array:
    if scores.size != np.count_nonzero(masks):
        raise PolicyFault("its output does not have one score for each item.")
    if scores.size == masks.size:
        return scores.reshape(masks.shape)
    padded = np.zeros(masks.shape, scores.dtype)
    padded[masks] = scores.ravel()
    return padded
