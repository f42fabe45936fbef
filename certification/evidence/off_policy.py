"""Evidence from the live episodes that the incumbent plays, weighted by importance sampling."""

import math
import time
from functools import lru_cache

import numpy as np

from spar.arrays import Array
from spar.certification.comparing import Asked
from spar.certification.evidence.base import Screened, Start
from spar.certification.evidence.live import WAIT_SECONDS, Live, Timed, thinning, unknowns_hint
from spar.certification.evidence.too_late import TooLateRewards
from spar.certification.off_policy import Evaluator, Log
from spar.certification.off_policy.diagnosis import Diagnosis
from spar.certification.outcomes import outcome_type
from spar.certification.plan import Pilot
from spar.certification.screening import FEWEST_EPISODES, FEWEST_LOGGED_EPISODES, Screening
from spar.claims import Claim
from spar.columns import Table, numbers
from spar.errors import Refused
from spar.joining.checkpoint import EPISODES
from spar.joining.clock import SECOND, nanoseconds
from spar.policy.runner import Runner
from spar.policy.spec import Policy

_LOOK_SECONDS = 0.3


class OffPolicy(Live):
    def screen(self, candidate: Policy, incumbent: Policy, claim: Claim, asked: Asked) -> Screened:
        """Screens on recent logged episodes, and waits for more until the comparison is settled."""
        self.check(candidate)
        evaluator, task = self._evaluator(candidate, incumbent), claim.terms.task
        wanted, seen, looked_at = FEWEST_LOGGED_EPISODES, -1, -math.inf
        while True:
            behind, rows = self.joined.refresh(), self.joined.checkpoint.extents[EPISODES].rows
            if not behind and rows != seen and time.monotonic() > looked_at + _LOOK_SECONDS:
                recent, seen, looked_at = self.recent(), rows, time.monotonic()
                full = numbers(recent, "steps").sum() >= self._settings.gate.screening_steps
                if (full := full and len(recent) >= FEWEST_EPISODES) or len(recent) >= wanted:
                    self._require_reported(recent)
                    best, pilot, _, obstacle = _weighed(evaluator, self._log(recent, candidate), claim, asked)
                    if obstacle:
                        raise Refused(obstacle)
                    mean = float(np.clip(pilot["return"], *task.declared_range).mean())
                    screening = Screening(pilot, mean, unknowns_hint(pilot, claim))
                    if full or screening.settled(best, differing=50):
                        return best.replace(every=thinning(self.joined.rate(), claim.min_duration)), screening
                    wanted = int(1.5 * len(recent))
            time.sleep(0 if behind else WAIT_SECONDS)
            yield

    def _outcomes(self, policy: Policy, claim: Claim | None, start: Start, late: TooLateRewards | None) -> Timed:
        assert claim
        evaluator, compared, since = (
            self._evaluator(policy),
            claim.terms if claim.comparison else None,
            self._since(start),
        )
        if claim.margin:
            steps, before = self._settings.gate.screening_steps, int(start.time * SECOND)
            evaluator.fit(self._log(self.joined.catch_up().latest(steps, FEWEST_EPISODES, before=before), policy))

        def wanted(rows: Table) -> Array:
            own = (numbers(rows, "version") == start.incumbent_version) | (claim.comparison is None)
            return np.asarray(own & (numbers(rows, "number") % claim.every == 0))

        def estimates(rows: Table) -> Array:
            return evaluator.outcomes(self._log(rows, policy, late), claim.margin, compared)

        columns = outcome_type(claim.terms.requirements, claim.comparison is not None)
        for outcomes, starts, _ in self._in_order(since, columns, wanted, estimates):
            if claim.min_duration:
                outcomes["early"] = starts < since + nanoseconds(claim.min_duration)
            yield outcomes, starts

    def _pilot_on(self, rows: Table, policy: Policy, incumbent: Policy, claim: Claim, asked: Asked) -> Pilot:
        return _weighed(self._evaluator(policy, incumbent), self._log(rows, policy), claim, asked)

    def _evaluator(self, policy: Policy, incumbent: Policy | None = None) -> Evaluator:
        if incumbent and incumbent.spec.exploration == "none":
            raise Refused(
                "The incumbent does not explore, so its episodes have no propensities and say nothing of other "
                "actions. Use a simulator (task.env) or a canary (gate.evidence), or start from "
                "`spar init --exploration`."
            )
        if incumbent and policy.spec.spaces != incumbent.spec.spaces:  # a density and a probability have no ratio
            raise Refused("Its action limits are not the incumbent's, so the incumbent's episodes cannot be weighted.")
        logging = lru_cache(8)(lambda version: Runner(self._workspace.policy(version)))
        return Evaluator(policy, self._settings.task, logging, self._interrupt)


def _weighed(evaluator: Evaluator, log: Log, claim: Claim, asked: Asked) -> Pilot:
    best, outcomes = evaluator.prepare(claim, log, asked)
    if evaluator.candidate.overrun:
        raise Refused(f"On a logged observation, {evaluator.candidate.overrun}")
    return Pilot(best, outcomes, None, Diagnosis(evaluator, log).out_of_reach(best, outcomes, claim.max_episodes or 1))


create = OffPolicy
