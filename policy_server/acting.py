"""Answering the steps of episodes, each with the version that it started with."""

import secrets
from collections.abc import Sequence
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from policy_server import metrics
from policy_server.deployment import Deployment
from policy_server.inputs import masks_for, observations_for
from policy_server.memory import Kept, Memory
from policy_server.messages import Rejection
from policy_server.metrics import Metrics
from policy_server.noise import KeyedNoise
from policy_server.places import Admitted, Places
from policy_server.routing import Routing
from spar.arrays import Array
from spar.experience import ExperienceWriter
from spar.runner import Runner

Row = tuple[Any, ...]
"""The fields of `Act`, in their order."""
Answer = tuple[Any, ...]
"""The fields of `Action`, in their order."""


class _Decided(NamedTuple):
    """For the rows that one version answers."""

    version: int
    runner: Runner
    rows: Sequence[Row]
    ids: Sequence[str]
    admitted: Sequence[Admitted]
    observations: Array
    masks: Array | None
    actions: Array
    log_probs: list[float | None]
    states: Array


class Acting:
    def __init__(self, deployment: Deployment, places: Places, experience: ExperienceWriter, counted: Metrics) -> None:
        self._deployment, self._places, self._experience, self._counts = deployment, places, experience, counted.counts
        self._memory, self._routing = Memory(), Routing(deployment)
        self._names = map(f"{secrets.token_hex(8)}-{{:x}}".format, count())

    def act(self, rows: list[Row], alone: bool) -> list[Answer]:
        """All rows or none. Unless they are `alone` in one request, a rejection leaves no trace."""
        given, sent_ids, steps, rewards, echoes, *_ = zip(*rows, strict=True)
        routing = self._routing.refreshed()
        incumbent = routing.view.incumbent
        observations = observations_for(incumbent.runner, given)
        flat = observations.reshape(len(rows), -1)
        fingerprints = map(hash, flat.view(f"V{flat.nbytes // len(rows)}").ravel().tolist())
        ids = [name or next(self._names) for name in sent_ids] if None in sent_ids else sent_ids
        try:
            asked = zip(ids, steps, rewards, echoes, fingerprints, strict=True)
            admitted = self._places.admit(asked, incumbent.version, routing.choose)
            if len(routing.chosen) == 1:
                return self._commit(self._decide(incumbent.version, rows, ids, admitted, observations, alone))
            return self._by_version(rows, ids, admitted, alone)
        except Exception:
            self._places.undo()
            raise

    def _by_version(self, rows: list[Row], ids: Sequence[str], admitted: list[Admitted], alone: bool) -> list[Answer]:
        groups: dict[int, list[int]] = {}
        for row, (_, _, version, _) in enumerate(admitted):
            groups.setdefault(version, []).append(row)
        results = []
        for version, group in groups.items():
            own, names = [rows[row] for row in group], [ids[row] for row in group]
            try:
                observations = observations_for(self._routing.chosen[version].runner, [row[0] for row in own])
                results.append(self._decide(version, own, names, [admitted[row] for row in group], observations, alone))
            except Rejection as rejection:
                rejection.row = None if rejection.row is None else group[rejection.row]
                raise
        answers = {decided.version: iter(self._commit(decided)) for decided in results}
        return [next(answers[version]) for _, _, version, _ in admitted]

    def _decide(
        self,
        version: int,
        rows: Sequence[Row],
        ids: Sequence[str],
        admitted: Sequence[Admitted],
        observations: Array,
        alone: bool,
    ) -> _Decided:
        runner = self._routing.chosen[version].runner
        masks = masks_for(runner, [row[6] for row in rows])
        states = self._states(runner, rows, admitted) if runner.spec.states else None
        distribution, faults, states = runner.advance(observations, masks, states)
        self._counts[metrics.INFERENCES] += 1
        if np.count_nonzero(faults):
            row = int(faults.argmax())
            if alone:
                self._counts[metrics.FAULTS] += 1
                self._log(episode_id=[ids[row]], step=admitted[row][1], version=version, end="fault")
            raise Rejection(422, f"Version {version} gives no finite, allowed action for this observation.", row)
        if runner.explores:
            seeds, steps, *_ = zip(*admitted, strict=True)
            actions = distribution.sample(KeyedNoise(seeds, steps))
            log_probs = distribution.log_prob(actions).tolist()
        else:
            actions, log_probs = distribution.mode(), [None] * len(rows)
        return _Decided(version, runner, rows, ids, admitted, observations, masks, actions, log_probs, states)

    def _states(self, runner: Runner, rows: Sequence[Row], admitted: Sequence[Admitted]) -> Array:
        if len({seed for seed, *_ in admitted}) < len(admitted):
            raise Rejection(422, "A recurrent policy takes one step of an episode at a time.")
        states: list[Array] = []
        try:
            for row, (seed, step, version, _) in zip(rows, admitted, strict=True):
                states.append(self._memory.state(seed, step, version, runner.graph.state_size, row[7], row[4]))
        except Rejection as rejection:
            rejection.row = len(states)
            raise
        return np.array(states)

    def _commit(self, decided: _Decided) -> list[Answer]:
        version, runner, rows, ids, admitted, observations, masks, actions, log_probs, states = decided
        _, steps, versions, retries = zip(*admitted, strict=True)
        if runner.spec.states or runner.spec.samples:
            retries = self._remember(decided)
        _, sent_ids, _, rewards, _, contexts, *_ = zip(*rows, strict=True)
        columns: dict[str, Any] = {
            "episode_id": ids,
            "step": steps,
            "observation": observations,
            "action": actions,
            "action_mask": masks,
            "log_prob": log_probs if runner.explores else None,
            "previous_reward": rewards,
            "context": contexts if any(contexts) else None,
            "anonymous": [name is None for name in sent_ids] if None in sent_ids else None,
        }
        if True in retries:
            new = [row for row, retry in enumerate(retries) if not retry]
            columns = {
                name: column[new] if isinstance(column, np.ndarray) else column and [column[row] for row in new]
                for name, column in columns.items()
            }
        if columns["episode_id"]:
            self._log(version=version, **columns)
        self._counts[metrics.ACTIONS] += len(rows)
        following = states.tolist() if runner.spec.states else [None] * len(rows)
        return list(zip(actions.tolist(), versions, ids, steps, log_probs, following, strict=True))

    def _remember(self, decided: _Decided) -> tuple[bool, ...]:
        """Such a policy cannot work an answer out again. Returns the rows that got one from memory."""
        recalled = []
        for row, (seed, step, version, _) in enumerate(decided.admitted):
            if kept := self._memory.answer(seed, step, version):
                decided.actions[row], decided.states[row], decided.log_probs[row] = kept[2:]
            else:
                action, state = np.array(decided.actions[row]), decided.states[row].copy()
                self._memory.keep(seed, Kept(step, version, action, state, decided.log_probs[row]))
            recalled.append(kept is not None)
        return tuple(recalled)

    def _log(self, **columns: Any) -> None:
        if not self._experience.append(**columns):
            self._counts[metrics.LOST] += len(columns["episode_id"])
