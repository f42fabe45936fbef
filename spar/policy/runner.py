"""The one piece of code that runs a policy: for the server, for rollouts and for off-policy evaluation."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from spar.arrays import Array
from spar.features import MAX_LENGTH
from spar.policy.actions import action_space
from spar.policy.actions.base import Distribution
from spar.policy.graph import Rows, open_session
from spar.policy.graphs import graph_for
from spar.policy.noise import Noise, random_keys
from spar.policy.probing import rows_are_independent
from spar.policy.sandbox import Overrun, Sandbox
from spar.policy.sessions import PolicyFault, Session
from spar.policy.spec import Policy, Spec

_LARGEST = np.float64(np.finfo(np.float32).max)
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
        self.dtype = np.dtype(spec.dtype)
        self.explores = spec.exploration != "none"
        self.overrun: str | None = None
        """How the graph overran its limits or crashed, once the runner has stopped running it."""
        self._deployed, self._interrupt = deployed, interrupt
        session = open_session(policy.graph, samples=spec.samples, max_rows=max_rows)
        if not isinstance(session, Sandbox) and _outgrows_its_bound(session, spec):
            session = open_session(policy.graph, samples=spec.samples, max_rows=0)
        self._session, self.sandboxed = session, isinstance(session, Sandbox)
        spaces, mapping = spec.spaces, spec
        if spec.samples and not rows_are_independent(session, spec, spaces):
            mapping = spec.replace(batching="row_by_row" if spec.batching == "batched" else spec.batching)
        self.graph = graph_for(session, mapping, spaces)
        self.actions, self._output_type = action_space(spaces, spec.output_kind), session.outputs[spec.output].dtype
        self._choose = self.actions.chooser(spec.exploration, spec.exploration_scale or 0.0, self._output_type)
        self._types = {name: session.inputs[name].dtype for name in spec.inputs}
        self._narrow = any(dtype.kind != "f" or dtype.itemsize < 4 for dtype in self._types.values())
        self._categories = [(name, at, frozenset(values)) for name, at, values in spec.categories]
        features = {own.name: own for own in spaces.features}
        pairs = zip(spec.taken, self._types.values(), strict=True) if features else ()
        self._recast = {key: dtype for key, dtype in pairs if not np.can_cast(features[key].value_type, dtype)}
        """The features that the graph takes in a narrower type than the task's."""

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
        masks, misfits = self.actions.allowed(observations, masks), self._misfits(observations)
        if misfits is None or not misfits.any():
            outputs, failed, states = self._run(Rows(self._typed(observations), masks, states, keys))
        else:
            rows, fitting = Rows(observations, masks, states, keys), np.flatnonzero(~misfits)
            (outputs, failed, _), states, rows = self._faulted(rows), states.copy(), rows.take(fitting)
            if len(fitting):
                outputs[fitting], failed[fitting], states[fitting] = self._run(
                    rows._replace(observations=self._typed(rows.observations))
                )
        distribution, unusable = self._choose(outputs, masks)
        return distribution, failed | unusable, states

    def outputs(self, observations: Array) -> Array:
        """The graph's own output at the start of an episode, or NaN where it fails. It must not sample."""
        states = np.zeros((len(observations), self.graph.state_size), np.float32)
        rows = Rows(self._typed(observations), self.actions.allowed(observations, None), states, None)
        outputs, failed, _ = self._run(rows)
        return np.where(failed[:, None], np.nan, outputs.reshape(len(failed), -1))

    def cause_of_fault(self, observation: Array) -> str | None:
        """For a batch of one: a value that the graph has never seen, or its error if it is quick to run again."""
        for name, at, known in self._categories:
            for value in {*self._cells(observation, name, at)[0]} - known:
                return f"{self._place(name, at)} is {value!r:.80}, which is not among its categories"
        try:
            if not (self.sandboxed or self.graph.state_size or self.spec.samples or np.any(self._misfits(observation))):
                self.graph.run(
                    Rows(self._typed(observation), self.actions.allowed(observation, None), np.zeros((1, 0)), None)
                )
        except PolicyFault as fault:
            return str(fault)
        return None

    def _typed(self, observations: Array) -> Array:
        if observations.dtype.names or self.spec.taken:  # each input then gets its own type
            return observations
        return np.ascontiguousarray(observations, self.dtype)

    def _misfits(self, observations: Array) -> Array | None:
        """The rows that the graph cannot take, such as 0.5 for an integer, or an unknown category. None for none."""
        found: list[Any] = []
        if observations.dtype.names:
            for name, dtype in self._recast.items():
                found.append([_unfit(np.asarray(value)[None], dtype)[0] for value in observations[name]])
        elif self._narrow or (observations.dtype != self.dtype and not np.abs(observations).max(initial=0) <= _LARGEST):
            found += [_unfit(rows, self._types[name]) for name, rows in self.graph.inputs_of(observations).items()]
        for name, at, known in self._categories:
            found.append([not known.issuperset(values) for values in self._cells(observations, name, at)])
        return np.any(found, axis=0) if found else None

    def _cells(self, observations: Array, name: str, at: int) -> list[list[Any]]:
        """Each row's values at a position of a feature, or of the vector."""
        if not name:
            return list(observations.reshape(len(observations), -1)[:, at : at + 1].tolist())
        feature = next(own for own in self.spec.spaces.features if own.name == name)
        if feature.single:
            return [[value] for value in observations[name].tolist()]
        return [value.ravel()[at :: feature.size].tolist() for value in observations[name]]

    def _place(self, name: str, at: int) -> str:
        for part, shape in self.spec.spaces.parts:
            if at < (size := math.prod(shape)):
                return f"observation.{part}" + f"[{at}]" * (size > 1)
            at -= size
        wide = any(own.shape for own in self.spec.spaces.features if own.name == name) or not name
        return "observation" + f".{name}" * bool(name) + f"[{at}]" * wide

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
        shape = (
            rows.masks.shape
            if rows.masks is not None and self.spec.spaces.items
            else (count, *self.actions.output_shape)
        )
        return np.zeros(shape, self._output_type), np.ones(count, bool), rows.states


def _joined(results: list[_Outputs]) -> _Outputs:
    outputs, faults, following = map(np.concatenate, zip(*results, strict=True))
    return outputs, faults, following


def _unfit(rows: Array, dtype: np.dtype[Any]) -> Array:
    if rows.dtype == dtype:
        return np.zeros(len(rows), bool)
    with np.errstate(over="ignore", invalid="ignore"):
        cast = rows.astype(dtype)
    return np.asarray((~np.isfinite(cast) if dtype.kind == "f" else cast != rows).reshape(len(rows), -1).any(axis=1))


def _outgrows_its_bound(session: Session, spec: Spec) -> bool:
    """A graph's cost is bounded for so many rows, and for a list of up to `MAX_LENGTH` in each."""
    if spec.scores_rows:
        return spec.batching != "batched" and session.max_rows < MAX_LENGTH
    ragged = any(session.inputs[name].ragged for name in spec.inputs)
    return ragged and math.prod(spec.spaces.observation_shape) > MAX_LENGTH
