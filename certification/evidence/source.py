"""Where a workspace's evidence comes from. Each source screens a candidate, and then draws its evidence."""

import time
from collections import deque
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from functools import lru_cache
from typing import Protocol

import numpy as np

from spar.arrays import Array
from spar.certification.breaches import require_in_range
from spar.certification.off_policy import Evaluator, Log
from spar.certification.off_policy.diagnosis import Diagnosis
from spar.certification.off_policy.return_bounds import own_outcomes
from spar.certification.outcomes import NOTHING
from spar.certification.screening import FEWEST_EPISODES, FEWEST_LOGGED_EPISODES, MOST_ROLLOUTS, Screening
from spar.certification.simulator.pool import Batches, RolloutPool
from spar.claims import Claim
from spar.episodes import Episode
from spar.errors import Refused, SimulatorFault
from spar.ledger import Trial
from spar.policy.runner import Runner
from spar.policy.spec import Policy
from spar.simulation import seeds
from spar.task import Task, Terms
from spar.workspace import Workspace

Screened = Generator[None, None, tuple[Claim, Screening | None]]
"""Yields while it works. Returns the claim as it is best tested, and what screening saw."""

_WAIT_SECONDS = 0.1
RECENT_SEGMENTS = 48


class EvidenceSource(Protocol):
    def screen(self, candidate: Policy, incumbent: Policy, claim: Claim) -> Screened: ...

    def check(self, policy: Policy, terms: Terms) -> Iterable[object]:
        """Refuses, before any risk is spent, if this source cannot give valid evidence. Yields while it works."""

    def evidence(self, policy: Policy, trial: Trial, recorded: Array) -> Batches:
        """What follows the outcomes already recorded. It is the same evidence however often the trial is resumed."""


class Simulated:
    def __init__(self, shadow: RolloutPool, screening_steps: int) -> None:
        self._shadow, self._screening_steps = shadow, screening_steps
        self._incumbent: dict[str, Array] = {}

    def screen(self, candidate: Policy, incumbent: Policy, claim: Claim) -> Screened:
        pilot, count = NOTHING, FEWEST_EPISODES
        while True:
            pilot = yield from self._pilot(candidate, claim.terms.task, pilot, count)
            known = self._incumbent.get(incumbent.digest, NOTHING)
            known = yield from self._pilot(incumbent, claim.terms.task, known, count, check=False)
            self._incumbent = {incumbent.digest: known}
            screening = Screening(pilot, known["low"][:count])
            spent = pilot["steps"].sum() * 2 > self._screening_steps or count >= MOST_ROLLOUTS
            if spent or screening.settled(claim.floor):
                return claim, screening
            count *= 2

    def _pilot(
        self, policy: Policy, task: Task, known: Array, count: int, check: bool = True
    ) -> Generator[None, None, Array]:
        """Extend `known` to `count` episodes on the screening seeds."""
        batches = [known]
        with closing(
            self._shadow.outcomes(policy, seeds.SCREENING.start, range(len(known), count), check=check)
        ) as outcomes:
            for batch in outcomes:
                require_in_range(batch, task, "a screening episode")
                batches.append(batch)
                yield
        return np.concatenate(batches)

    def check(self, policy: Policy, terms: Terms) -> Iterable[object]:
        return self._shadow.check(policy)

    def evidence(self, policy: Policy, trial: Trial, recorded: Array) -> Batches:
        return self._shadow.outcomes(policy, trial.first_seed, range(len(recorded), trial.claim["max_episodes"]))


class Live:
    """The live episodes that a version plays itself: a canary's, or the incumbent's for a calibration."""

    def __init__(self, workspace: Workspace, screener: EvidenceSource | None) -> None:
        self._workspace, self._screener = workspace, screener

    def screen(self, candidate: Policy, incumbent: Policy, claim: Claim) -> Screened:
        if self._screener is None:
            return claim, None
        _, screening = yield from self._screener.screen(candidate, incumbent, claim)
        return claim, screening

    def check(self, policy: Policy, terms: Terms) -> Iterable[object]:
        return _require_observable(terms)

    def evidence(self, policy: Policy, trial: Trial, recorded: Array) -> Batches:
        task, logs = self._workspace.settings.task, _fresh(self._workspace, policy, trial, trial.version)
        yield from _after(recorded, (own_outcomes(log, task) for log in logs))


class OffPolicy:
    def __init__(self, workspace: Workspace, interrupt: Callable[[], None]) -> None:
        self._workspace, self._interrupt = workspace, interrupt
        self._logging = logging_policies(workspace)

    def screen(self, candidate: Policy, incumbent: Policy, claim: Claim) -> Screened:
        """Old logs, and new ones until they say enough."""
        _require_observable(claim.terms)
        require_propensities(incumbent)
        if candidate.spec.spaces != incumbent.spec.spaces:  # a density and a limit's probability have no ratio
            raise Refused("Its action limits are not the incumbent's, so the incumbent's episodes cannot be weighted.")
        evaluator = Evaluator(candidate, claim.terms.task, self._logging, self._interrupt)
        budget = self._workspace.settings.gate.screening_steps
        recent, wanted = (RecentEpisodes(self._workspace, budget, self._workspace.ledger.state().head.incumbent), 0)
        while True:
            recent.update()
            full = recent.steps >= budget and len(recent.episodes) >= FEWEST_EPISODES
            if full or len(recent.episodes) >= max(wanted, FEWEST_LOGGED_EPISODES):
                log = Log.of(recent.episodes, candidate.spec, claim.terms)
                best, pilot = evaluator.prepare(claim, log)
                require_in_range(own_outcomes(log, claim.terms.task), claim.terms.task, "a recent live episode")
                if evaluator.candidate.overrun:
                    raise Refused(f"On a logged observation, {evaluator.candidate.overrun}")
                (diagnosis := Diagnosis(evaluator, log)).check_propensities()
                if why := diagnosis.out_of_reach(best, pilot, claim.max_episodes or 1):
                    raise Refused(why)
                screening = Screening(pilot, np.minimum(pilot["return"], claim.terms.task.declared_range[1]))
                if full or screening.settled(claim.floor, differing=50):
                    return best, screening
                wanted = int(1.5 * len(log))
            time.sleep(_WAIT_SECONDS)
            yield

    def check(self, policy: Policy, terms: Terms) -> Iterable[object]:
        return _require_observable(terms)

    def evidence(self, policy: Policy, trial: Trial, recorded: Array) -> Batches:
        claim = Claim(**trial.claim)
        evaluator = Evaluator(policy, claim.terms.task, self._logging, self._interrupt)
        if claim.margin:
            earlier = RecentEpisodes(self._workspace, self._workspace.settings.gate.screening_steps)
            earlier.update(until=trial.started_at)
            evaluator.fit(Log.of(earlier.episodes, policy.spec, claim.terms))
        logs = _fresh(self._workspace, policy, trial, None)
        yield from _after(recorded, (evaluator.outcomes(log, claim.margin) for log in logs))


def _require_observable(terms: Terms) -> tuple[()]:
    if why := terms.requirements.unobservable_live:
        raise Refused(why)
    return ()


def logging_policies(workspace: Workspace) -> Callable[[int], Runner]:
    return lru_cache(8)(lambda version: Runner(workspace.policy(version)))


def require_propensities(incumbent: Policy) -> None:
    if incumbent.spec.exploration == "none":
        raise Refused(
            "The incumbent does not explore, so its episodes have no propensities and say nothing of other "
            "actions. Use a simulator (task.env) or a canary (gate.evidence), or start from `spar init --exploration`."
        )


class RecentEpisodes:
    """The latest live episodes, up to about a number of steps."""

    def __init__(self, workspace: Workspace, steps: int, version: int | None = None) -> None:
        self.episodes: deque[Episode] = deque()
        self.steps = 0
        self._budget = steps
        since, horizon = workspace.recently(RECENT_SEGMENTS), workspace.settings.task.horizon
        self._reader = workspace.reader(since=since, horizon=horizon, version=version, in_start_order=False)

    def update(self, until: float = np.inf) -> None:
        for episode in self._reader.poll():
            if episode.ended_at < until:
                self.episodes.append(episode)
                self.steps += len(episode)
            while len(self.episodes) > FEWEST_EPISODES and self.steps - len(self.episodes[0]) >= self._budget:
                self.steps -= len(self.episodes.popleft())


def _after(recorded: Array, batches: Iterable[Array]) -> Batches:
    """Records that reached a shared store late could change the order, and have an episode count twice."""
    for batch in batches:
        again, before, recorded = batch[: len(recorded)], recorded[: len(batch)], recorded[len(batch) :]
        if not np.allclose(again["return"], before["return"]) or (again["steps"] != before["steps"]).any():
            raise SimulatorFault("The experience log no longer begins with the evidence that was recorded.")
        yield batch[len(again) :]


def _fresh(workspace: Workspace, policy: Policy, trial: Trial, version: int | None) -> Generator[Log, None, None]:
    """Episodes that began after the risk was spent: nothing that trained or screened the policy is among them."""
    spec, terms = policy.spec, workspace.settings.terms
    since = trial.started_at + workspace.shared * workspace.settings.storage.lag_seconds  # clocks differ
    reader = workspace.reader(since=since, horizon=terms.task.horizon, version=version, in_start_order=True)
    while True:
        episodes, steps = [], 0
        for episode in reader.poll():
            episodes.append(episode)
            if (steps := steps + len(episode)) > 20_000:
                yield Log.of(episodes, spec, terms)
                episodes, steps = [], 0
        yield Log.of(episodes, spec, terms)
        time.sleep(_WAIT_SECONDS)


def source_for(
    name: str, workspace: Workspace, shadow: RolloutPool, interrupt: Callable[[], None] = lambda: None
) -> EvidenceSource:
    """`interrupt` is called during long work that cannot yield, and may raise to end it."""
    settings = workspace.settings
    simulated = Simulated(shadow, settings.gate.screening_steps)
    if name == "canary":
        return Live(workspace, simulated if settings.task.env else None)
    return simulated if name == "shadow" else OffPolicy(workspace, interrupt)
