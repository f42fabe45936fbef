"""The one piece of code that runs a policy: for the server, for rollouts and for off-policy evaluation."""

from collections.abc import Callable, Iterator

import numpy as np

from spar.arrays import Array
from spar.policy.actions import action_space
from spar.policy.actions.base import Distribution, Noise
from spar.policy.graph import Graph, Rows, open_session, split
from spar.policy.noise import KEYS_PER_ROW, PRIME
from spar.policy.sandbox import Overrun, Sandbox
from spar.policy.sessions import PolicyFault, Session
from spar.policy.spec import Mapping, Parts, Policy

_LARGEST_FLOAT32 = np.float64(np.finfo(np.float32).max)
_Outputs = tuple[Array, Array, Array]
"""For each row: the graph's output, whether it is a fault, and the next state."""


class Runner:
    def __init__(
        self,
        policy: Policy,
        *,
        deployed: bool = False,
        interrupt: Callable[[], None] = lambda: None,
        max_rows: int | None = None,
    ) -> None:
        """`interrupt` is called between the batches of a long run, and may raise to end it.

        Unless the policy is `deployed`, one overrun makes it a fault on every later row. Each overrun takes seconds.
        """
        self.spec = spec = policy.spec
        self.dtype, self.parts = np.dtype(spec.dtype), spec.spaces.parts
        self.explores = spec.exploration != "none"
        self.overrun: str | None = None
        """How the graph overran its limits or crashed, once the runner has stopped running it."""
        self._deployed, self._interrupt = deployed, interrupt
        self._session = session = open_session(policy.graph, samples=spec.samples, max_rows=max_rows)
        self.sandboxed = isinstance(session, Sandbox)
        spaces, mapping = spec.spaces, spec
        if spec.samples and not rows_are_independent(session, spec, spaces.observation_shape, spaces.parts):
            mapping = spec.replace(batching="row_by_row" if spec.batching == "batched" else spec.batching)
        self.graph = Graph(session, mapping, spaces.parts)
        self.actions, self._output_type = action_space(spaces, spec.output_kind), session.outputs[spec.output].dtype
        self._choose = self.actions.chooser(spec.exploration, spec.exploration_scale or 0.0, self._output_type)
        self._types = [session.inputs[name].dtype for name in spec.inputs]
        self._narrow = any(dtype.kind != "f" or dtype.itemsize < 4 for dtype in self._types)

    def distribution(self, observations: Array, masks: Array | None = None) -> tuple[Distribution, Array]:
        """As `advance`, at the start of an episode."""
        return self.advance(observations, masks)[:2]

    def advance(
        self, observations: Array, masks: Array | None = None, states: Array | None = None, noise: Noise | None = None
    ) -> tuple[Distribution, Array, Array]:
        """How the policy acts on each observation, on which rows it is at fault, and each row's next state.

        `masks` says which discrete actions are allowed. A policy that is not recurrent has states of no width. One
        that samples inside its graph draws from `noise`, or else from the operating system's entropy.
        """
        count = len(observations)
        if states is None:
            states = np.zeros((count, self.graph.state_size), np.float32)
        keys = random_keys(noise or np.random.default_rng(), count) if self.spec.samples else None
        masks, misfits = masks if self.actions.takes_masks else None, None
        converted = observations.dtype != self.dtype
        if self._narrow or (converted and not np.abs(observations).max(initial=0) <= _LARGEST_FLOAT32):
            misfits = self.misfits(observations)
            observations = np.where(misfits.reshape(-1, *[1] * (observations.ndim - 1)), 0, observations)
        outputs, failed, states = self._run(Rows(np.ascontiguousarray(observations, self.dtype), masks, states, keys))
        distribution, unusable = self._choose(outputs, masks)
        return distribution, failed | unusable if misfits is None else failed | unusable | misfits, states

    def misfits(self, observations: Array) -> Array:
        """The rows that the graph's inputs cannot hold, such as 0.5 for an integer or 100,000 for float16."""
        misfits = np.zeros(len(observations), bool)
        pieces = split(observations, self.parts) if len(self._types) > 1 else [observations]
        for piece, dtype in zip(pieces, self._types, strict=True):
            if piece.dtype != dtype:
                with np.errstate(over="ignore", invalid="ignore"):
                    cast = piece.astype(dtype)
                wrong = ~np.isfinite(cast) if dtype.kind == "f" else cast != piece
                misfits |= wrong.reshape(len(piece), -1).any(axis=1)
        return misfits

    def _run(self, rows: Rows) -> _Outputs:
        count, results, start = len(rows.observations), [], 0
        if count <= self._session.max_rows:
            return self._run_batch(rows)
        while start < count:
            self._interrupt()
            size = count if self.overrun else self._session.max_rows
            results.append(self._run_batch(rows.take(slice(start, start := start + size))))
        return _joined(results)

    def _run_batch(self, rows: Rows) -> _Outputs:
        count = len(rows.observations)
        if self.overrun:
            return self._faulted(rows)
        try:
            outputs, following = self.graph.run(rows)
            outputs = outputs.reshape(count, *self.actions.output_shape)
        except (PolicyFault, ValueError) as fault:
            if count > 1:  # split the batch, so that only the faulty rows fail
                size = 1 if isinstance(fault, Overrun) else (count + 1) // 2
                return _joined([self._run(rows.take(slice(at, at + size))) for at in self._steps(count, size)])
            if isinstance(fault, Overrun) and not self._deployed:
                self.overrun = str(fault)
            return self._faulted(rows)
        return outputs, np.zeros(count, bool), following

    def _steps(self, count: int, size: int) -> Iterator[int]:
        for start in range(0, count, size):
            self._interrupt()
            yield start

    def _faulted(self, rows: Rows) -> _Outputs:
        count = len(rows.observations)
        return np.zeros((count, *self.actions.output_shape), self._output_type), np.ones(count, bool), rows.states


def _joined(results: list[_Outputs]) -> _Outputs:
    outputs, faults, following = map(np.concatenate, zip(*results, strict=True))
    return outputs, faults, following


def random_keys(noise: Noise, rows: int) -> Array:
    return (noise.random((rows, KEYS_PER_ROW)) * PRIME).astype(np.int64)


def example_rows(graph: Graph, mapping: Mapping, shape: tuple[int, ...]) -> Rows:
    """Random inputs for probing a graph. There are many, because discrete actions can agree by chance."""
    rng, count = np.random.default_rng(0), min(max(graph.session.max_rows, 2), 64)
    integer = any(graph.session.inputs[name].dtype.kind != "f" for name in mapping.inputs)
    observations = rng.integers(2, size=(count, *shape)) if integer else rng.random((count, *shape))
    states, keys = rng.random((count, graph.state_size), np.float32), random_keys(rng, count)
    return Rows(observations.astype(mapping.dtype), None, states, keys if mapping.samples else None)


def rows_are_independent(
    session: Session, mapping: Mapping, shape: tuple[int, ...], parts: Parts, *, only_shapes: bool = False
) -> bool:
    """Whether a batch gives what its rows give alone. If not, one client's request would change another's action."""
    together, alone = (Graph(session, mapping.replace(batching=how), parts) for how in ("batched", "row_by_row"))
    rows = example_rows(together, mapping, shape)
    try:
        results = [graph.run(rows) for graph in (together, alone)]
    except PolicyFault:
        return False
    return all(
        one.shape == other.shape and (only_shapes or np.allclose(one, other, 1e-3, 1e-4, equal_nan=True))
        for one, other in zip(*results, strict=True)
    )
