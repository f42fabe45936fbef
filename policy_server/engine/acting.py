"""Answering the steps of episodes, each with the version that it started with.

A batch is admitted, run and committed. Admission draws each new episode's version, once: whatever the policy then
does with that step counts for that version.
"""

import secrets
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import accumulate, count, islice, pairwise, repeat
from typing import Any

import numpy as np

from spar.arrays import Array
from spar.experience import ExperienceWriter
from spar.features import hashes_of
from spar.policy.noise import KeyedNoise
from spar.policy.runner import Runner
from spar.policy_server.engine.counters import ACTIONS, FAULTS, INFERENCES, LOST, Counts
from spar.policy_server.engine.deployment import Deployment, Withdrawn
from spar.policy_server.engine.episode_table import Admitted, Before, EpisodeTable
from spar.policy_server.engine.inputs import masks_for, observations_for
from spar.policy_server.engine.routing import Coin, Routing
from spar.policy_server.engine.state_cache import CachedState, StateCache
from spar.policy_server.engine.steps import Answer, Invalid, Rejection, Row, Step, TryAgain

_NO_COIN = None, None, None, None
Result = list[Answer] | Exception
"""The answers to one request, or the error that refused it."""


@dataclass(slots=True)
class _Group:
    """The rows of a batch that one version answers."""

    version: int
    runner: Runner
    positions: Sequence[int]
    rows: Sequence[Row]
    ids: Sequence[str]
    admitted: Sequence[Admitted]
    observations: Array
    masks: Array | None
    mask_hashes: Sequence[int]
    coins: Sequence[Coin | None] | None = None
    states: Array | None = None
    sent: Sequence[tuple[Any, ...]] = ()
    """The columns of `rows`, if they are at hand."""

    def take(self, which: list[int], version: int | None = None, runner: Runner | None = None) -> "_Group":
        columns = (self.positions, self.rows, self.ids, self.admitted, self.observations, self.masks, self.mask_hashes)
        taken = (_take(column, which) for column in (*columns, self.coins, self.states))
        return _Group(version or self.version, runner or self.runner, *taken)


_Actions = tuple[Array, list[float | None], Array, Array]
"""A group's actions, their log-probabilities, its next states, and the rows at which the policy is at fault."""


@dataclass(slots=True)
class Batch:
    """Admitted requests. Their rows are numbered together, and each request has a range of those positions."""

    requests: list[int]
    """Each request's index in the list that was passed to `admit`."""
    spans: list[tuple[int, int]]
    groups: list[_Group]
    before: list[Before]
    apart: bool = False
    """Whether it reaches another version than the incumbent that may be slow, and so must run on a separate thread."""


class Acting:
    def __init__(
        self, deployment: Deployment, episodes: EpisodeTable, experience: ExperienceWriter, counts: Counts
    ) -> None:
        self._deployment, self._episodes, self._experience, self._counts = deployment, episodes, experience, counts
        self._cache, self.routing = StateCache(), Routing(deployment)
        self._names = map(f"{secrets.token_hex(8)}-%x".__mod__, count())
        self._lock = threading.Lock()  # a canary's batches are committed from a thread of their own

    def admit(self, requests: list[list[Row]]) -> list[Batch]:
        """Admits all requests or none, leaving no trace of a rejection. A slow canary gets a batch of its own."""
        rows = requests[0] if len(requests) == 1 else [row for own in requests for row in own]
        given, sent_ids, steps, rewards, sent_versions, _, allowed, _, _, _ = sent = tuple(zip(*rows, strict=True))
        routing = self.routing.refreshed(rows)
        incumbent = routing.view.incumbent
        observations, masks = observations_for(incumbent.runner, given), masks_for(incumbent.runner, allowed, given)
        mask_hashes = [0] * len(rows) if masks is None else _mask_hashes(masks)
        ids = [name or next(self._names) for name in sent_ids] if None in sent_ids else sent_ids
        if routing.view.horizon == 1:
            steps = tuple(-1 if step is None else step for step in steps)
        spans, before = list(pairwise(accumulate(map(len, requests), initial=0))), list[Before]()
        with self._lock:
            try:
                asked = zip(ids, steps, rewards, sent_versions, _hashes(observations), mask_hashes, strict=True)
                admitted = self._episodes.admit(asked, incumbent.version, routing.choose, before)
                columns = rows, ids, admitted, observations, masks, mask_hashes
                coins = list(map(routing.coins.get, range(len(rows)))) if routing.coins else None
                everything = _Group(incumbent.version, incumbent.runner, range(len(rows)), *columns, coins, None, sent)
                batch = Batch(list(range(len(requests))), spans, [everything], before)
                batches = [batch] if len(routing.chosen) == 1 else self._by_version(batch, everything)
                for group in (group for batch in batches for group in batch.groups if group.runner.graph.state_size):
                    group.states = self._states(group)
            except Exception:
                self._episodes.undo(reversed(before))
                raise
        return batches

    def answer(self, batch: Batch) -> list[Result]:
        """Each request is answered in full, or is refused and its admission is undone."""
        try:
            results = [self._run(group, batch.apart) for group in batch.groups]
        except Withdrawn:
            with self._lock:
                self._undo_admission(batch, {at for group in batch.groups for at in group.positions})
            return [TryAgain("The version that was to answer has been withdrawn. Try again.") for _ in batch.spans]
        with self._lock:
            if any(np.count_nonzero(result[3]) for result in results):
                return self._commit_each(batch, results)
            answers = self._commit(batch.groups[0], results[0])
            if len(results) > 1:
                placed = dict(zip(batch.groups[0].positions, answers, strict=True))
                for group, result in zip(batch.groups[1:], results[1:], strict=True):
                    placed.update(zip(group.positions, self._commit(group, result), strict=True))
                answers = list(map(placed.__getitem__, sorted(placed)))
        if len(batch.spans) == 1:
            return [answers]
        remaining = iter(answers)
        return [list(islice(remaining, end - start)) for start, end in batch.spans]

    def _by_version(self, batch: Batch, everything: _Group) -> list[Batch]:
        chosen, versions = self.routing.chosen, [version for _, _, version, _ in everything.admitted]
        batches, batch.groups = [batch], []
        if slow := {number for number, served in chosen.items() if served.may_stall} - {everything.version}:
            batches = [Batch([], [], [], batch.before, apart) for apart in (False, True)]
            for request, (start, end) in enumerate(batch.spans):
                own = batches[not slow.isdisjoint(versions[start:end])]
                own.requests.append(request)
                own.spans.append((start, end))
        for own in batches:
            positions = [at for span in own.spans for at in range(*span)] if slow else everything.positions
            for version, served in chosen.items():
                if not (which := [at for at in positions if versions[at] == version]):
                    continue
                own.groups.append(group := everything.take(which, version, served.runner))
                if group.runner.dtype != everything.runner.dtype and not group.observations.dtype.names:
                    # it must see what was sent, and not that rounded
                    sent = [Step(*row).observation for row in group.rows]
                    group.observations = observations_for(group.runner, sent, cast=False)
        return [own for own in batches if own.requests]

    def _states(self, group: _Group) -> Array:
        if len({seed for seed, *_ in group.admitted}) < len(group.admitted):
            raise Invalid("A policy with a state takes one step of an episode at a time.")
        states, size = list[Array](), group.runner.graph.state_size
        try:
            for sent, (seed, step, version, _) in zip(map(Step._make, group.rows), group.admitted, strict=True):
                states.append(self._cache.state(seed, step, version, size, sent.state, sent.version))
        except Rejection as rejection:
            rejection.row = group.positions[len(states)]
            raise
        return np.array(states)

    def _run(self, group: _Group, waited: bool) -> _Actions:
        runner, noise = group.runner, None
        if waited:
            self._deployment.view.require_current(group.version)
        if runner.explores or runner.spec.samples:
            seeds, steps, *_ = zip(*group.admitted, strict=True)
            # A client that asks again with another mask has seen the first draw, so it gets another.
            keys = seeds if group.masks is None else list(map(int.__xor__, seeds, group.mask_hashes))
            noise = KeyedNoise(keys, steps)
        distribution, faults, states = runner.advance(group.observations, group.masks, group.states, noise)
        if noise and runner.explores:
            actions = distribution.sample(noise)
            return actions, distribution.log_prob(actions).tolist(), states, faults
        return distribution.mode(), [None] * len(faults), states, faults

    def _commit_each(self, batch: Batch, results: list[_Actions]) -> list[Result]:
        faulty: dict[int, tuple[_Group, int]] = {}  # each position's group, and its row there
        for group, (*_, faults) in zip(batch.groups, results, strict=True):
            if which := np.flatnonzero(faults).tolist():
                self._log_faults(at_fault := group.take(which))
                faulty |= {at: (at_fault, row) for row, at in enumerate(at_fault.positions)}
        firsts = [next((at for at in range(*span) if at in faulty), None) for span in batch.spans]
        refused = {at for span in batch.spans if not faulty.keys().isdisjoint(range(*span)) for at in range(*span)}
        self._undo_admission(batch, refused)
        answers: dict[int, Answer] = {}
        for group, result in zip(batch.groups, results, strict=True):
            if which := [row for row, position in enumerate(group.positions) if position not in refused]:
                sound, own = group.take(which), [_take(column, which) for column in result]
                answers |= zip(sound.positions, self._commit(sound, (own[0], own[1], own[2], own[3])), strict=True)
        return [
            [answers[at] for at in range(start, end)]
            if first is None
            else Invalid(_fault(*faulty[first]), first - start)
            for (start, end), first in zip(batch.spans, firsts, strict=True)
        ]

    def _undo_admission(self, batch: Batch, positions: set[int]) -> None:
        admitted = dict(pair for group in batch.groups for pair in zip(group.positions, group.admitted, strict=True))
        latest_first = ((batch.before[at], admitted[at]) for at in sorted(positions, reverse=True))
        self._episodes.undo(before for before, step in latest_first if self._episodes.holds(before, step))

    def _log_faults(self, group: _Group) -> None:
        self._counts[FAULTS] += len(group.ids)
        columns = self._asked(group, [step for _, step, _, _ in group.admitted])
        if not self._experience.append(version=group.version, end="fault", **columns):
            self._counts[LOST] += len(group.ids)

    def _asked(self, group: _Group, steps: Sequence[int]) -> dict[str, Any]:
        """The log's columns for what the clients sent."""
        _, ids, sent_steps, rewards, _, contexts, _, _, units, metrics = group.sent or zip(*group.rows, strict=True)
        columns: dict[str, Any] = {"episode_id": group.ids, "step": steps, "observation": group.observations}
        if rewards.count(None) < len(rewards):
            columns["previous_reward"] = rewards
        if None in ids:
            columns["anonymous"] = [name is None for name in ids]
        if any(contexts):
            columns["context"] = contexts
        if any(units):
            columns["unit"] = units
        if any(metrics):
            columns["metrics"] = metrics
        if group.coins:
            columns |= zip(
                ("split", "share", "window", "drawn"),
                zip(*(own or _NO_COIN for own in group.coins), strict=True),
                strict=True,
            )
        if self._deployment.view.horizon == 1 and any(ids):
            columns["retry"] = [False if step is None else None for step in sent_steps]
        return columns

    def _commit(self, group: _Group, result: _Actions) -> list[Answer]:
        runner, ids, (actions, log_probs, states, _) = group.runner, group.ids, result
        seeds, steps, versions, retries = zip(*group.admitted, strict=True)
        if group.states is not None:
            for seed, step, before, after in zip(seeds, steps, group.states, states, strict=True):
                self._cache.keep(seed, CachedState(step, group.version, before.copy(), after.copy()))
        columns = self._asked(group, steps)
        columns["action"], columns["action_mask"] = actions, group.masks
        if runner.explores:
            columns["log_prob"] = log_probs
        if True in retries:
            new = [row for row, retry in enumerate(retries) if not retry]
            columns = {name: _take(column, new) for name, column in columns.items()}
        if columns["episode_id"] and not self._experience.append(version=group.version, **columns):
            self._counts[LOST] += len(columns["episode_id"])
        self._counts[INFERENCES] += 1
        self._counts[ACTIONS] += len(ids)
        following: Any = repeat(None) if group.states is None else states.tolist()
        return list(zip(runner.actions.served(actions), versions, ids, steps, log_probs, following, strict=False))


def _fault(group: _Group, row: int) -> str:
    if cause := group.runner.cause_of_fault(group.observations[row : row + 1]):
        return f"Version {group.version} gives no action: {cause}."
    why = "no finite, allowed action for this observation, or none within its limits on time and memory"
    return f"Version {group.version} gives {why}."


def _take(column: Any, which: list[int]) -> Any:
    return column[which] if isinstance(column, np.ndarray) else column and list(map(column.__getitem__, which))


def _hashes(rows: Array) -> Iterator[int]:
    if rows.dtype.names:
        return hashes_of(rows)
    flat = rows.reshape(len(rows), -1)
    return map(hash, flat.view(f"V{flat.nbytes // len(rows)}").ravel().tolist())


def _mask_hashes(masks: Array) -> list[int]:
    """Zero where all is allowed, as it is with no mask."""
    hashes = np.fromiter(_hashes(masks), np.int64, len(masks)) & 0xFFFFFFFF
    return list(np.where(masks.all(axis=1), 0, hashes).tolist())
