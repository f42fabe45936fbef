"""The gate with no workspace: on a simulator, on a table of returns, or on logged steps."""

import secrets
from collections.abc import Generator, Mapping
from pathlib import Path
from typing import Protocol

import numpy as np

from spar.arrays import Array
from spar.certification.drawing import concluded, draw
from spar.certification.evidence import tables
from spar.certification.judge import Judge
from spar.certification.off_policy import Evaluator, Log
from spar.certification.off_policy.diagnosis import Diagnosis
from spar.certification.plan import Pilot, simulated_pilot
from spar.certification.simulator.pool import RolloutPool
from spar.claims import Certificate, Claim
from spar.errors import BadInput
from spar.policy.runner import Runner
from spar.policy.spec import Policy
from spar.settings import GateSettings
from spar.simulation import seeds

Certifying = Generator[int, None, tuple[Certificate, Array]]
"""Yields the count of episodes. Returns the certificate and its evidence."""

_FITTING_SHARE = 0.2
_MOST_LOGGED_EPISODES = 10**9


class Inquiry(Protocol):
    def certify(self) -> Certifying: ...

    def pilot(self) -> Pilot: ...


class OnReturns:
    def __init__(self, claim: Claim, outcomes: Array) -> None:
        if claim.bound == "hoeffding":  # its one bet is sized for the episodes that there are
            claim = claim.replace(max_episodes=min(claim.max_episodes or len(outcomes), len(outcomes)))
        self._claim, self._outcomes = claim, outcomes

    def certify(self) -> Certifying:
        judge = Judge(self._claim)
        judge.add(self._outcomes)
        yield judge.episodes
        return concluded(judge, self._outcomes[judge.episodes :]), judge.evidence

    def pilot(self) -> Pilot:
        return Pilot(self._claim, self._outcomes)


class OnSimulator:
    def __init__(self, claim: Claim, policy: Policy, shadow: RolloutPool, gate: GateSettings, seed: int | None) -> None:
        self._claim, self._policy, self._shadow, self._gate = claim, policy, shadow, gate
        draw = np.random.default_rng(secrets.randbits(64) if seed is None else seed)
        self._first_seed = int(draw.integers(seeds.EVIDENCE.start, seeds.EVIDENCE.stop))

    def certify(self) -> Certifying:
        judge, episodes = Judge(self._claim), range(self._claim.max_episodes or 0)
        certificate = yield from draw(judge, self._shadow.outcomes(self._policy, self._first_seed, episodes))
        return certificate, judge.evidence

    def pilot(self) -> Pilot:
        return simulated_pilot(self._claim, self._policy, self._shadow, self._gate.screening_steps)


class OnLogs:
    """With the logging policy known, the doubly robust estimator is fitted on `earlier`, or on the first fifth."""

    def __init__(
        self,
        claim: Claim,
        policy: Policy,
        path: Path,
        logging: Policy | None,
        earlier: Path | None,
        columns: Mapping[str, str] | None = None,
        ordered: bool = False,
    ) -> None:
        log = tables.read_log(path, policy.spec, claim.terms, columns, ordered)
        runner = Runner(logging) if logging else None
        self._evaluator = Evaluator(policy, claim.terms.task, (lambda _: runner) if runner else None)
        self._diagnosis = Diagnosis(self._evaluator, log)
        self._diagnosis.check_propensities()
        self._diagnosis.check_support()
        claim = claim.replace(estimator="importance_sampling")
        if runner:
            _require_played_by(runner, log)
            if earlier is None:
                split = int(_FITTING_SHARE * len(log))
                fitting, log = log[:split], log[split:]
            elif earlier.is_file() and earlier.read_bytes() == path.read_bytes():
                raise BadInput("The value model must be fitted on other episodes than the evidence.")
            else:
                fitting = tables.read_log(earlier, policy.spec, claim.terms, columns, ordered)
            claim, _ = self._evaluator.prepare(claim.replace(estimator="doubly_robust"), fitting)
        self._claim, self._outcomes = claim, self._evaluator.outcomes(log, claim.margin)

    def certify(self) -> Certifying:
        certificate, evidence = yield from OnReturns(self._claim, self._outcomes).certify()
        if certificate.verdict == "inconclusive" and (why := self._obstacle(len(self._outcomes))):
            certificate = certificate.replace(reason=f"{certificate.reason} {why}")
        return certificate, evidence

    def pilot(self) -> Pilot:
        return Pilot(
            self._claim, self._outcomes, None, self._obstacle(self._claim.max_episodes or _MOST_LOGGED_EPISODES)
        )

    def _obstacle(self, budget: int) -> str | None:
        return self._diagnosis.out_of_reach(self._claim, self._outcomes, budget)


def _require_played_by(runner: Runner, log: Log) -> None:
    if not runner.explores:
        raise BadInput("Say how the logging policy explored, with --logging-exploration.")
    for part in log.parts():
        distribution, _ = part.under(runner)
        if not np.allclose(distribution.log_prob(part.actions), part.log_probs, rtol=0, atol=5e-3):
            raise BadInput("The logged propensities are not those of the logging policy with that exploration.")
