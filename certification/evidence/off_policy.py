"""Evidence from the live episodes that other versions play, weighted by importance sampling."""

import time
from functools import lru_cache

import numpy as np

from spar.certification.breaches import require_in_range
from spar.certification.evidence.base import Screened, Start
from spar.certification.evidence.live import WAIT_SECONDS, Live, RecentEpisodes, after
from spar.certification.off_policy import Evaluator, Log
from spar.certification.off_policy.diagnosis import Diagnosis
from spar.certification.off_policy.return_bounds import own_outcomes
from spar.certification.outcomes import Batches
from spar.certification.plan import Pilot
from spar.certification.screening import FEWEST_EPISODES, FEWEST_LOGGED_EPISODES, Screening
from spar.claims import Claim
from spar.errors import Refused
from spar.policy.runner import Runner
from spar.policy.spec import Policy


class OffPolicy(Live):
    def screen(self, candidate: Policy, incumbent: Policy, claim: Claim) -> Screened:
        """Screens on recent logged episodes, and waits for more until the comparison is settled."""
        self.check(candidate)
        evaluator, task = self._evaluator(candidate, incumbent), claim.terms.task
        recent, wanted = self._of_incumbent(), FEWEST_LOGGED_EPISODES
        while True:
            recent.update()
            full = recent.steps >= self._settings.gate.screening_steps and len(recent.episodes) >= FEWEST_EPISODES
            if full or len(recent.episodes) >= wanted:
                log = Log.of(recent.episodes, candidate.spec, claim.terms)
                require_in_range(own_outcomes(log, task), task, "a recent live episode")
                best, pilot, _, obstacle = _weighed(evaluator, log, claim)
                if obstacle:
                    raise Refused(obstacle)
                screening = Screening(pilot, np.minimum(pilot["return"], task.declared_range[1]))
                if full or screening.settled(claim.floor, differing=50):
                    return best, screening
                wanted = int(1.5 * len(log))
            time.sleep(WAIT_SECONDS)
            yield

    def evidence(self, policy: Policy, claim: Claim | None, start: Start) -> Batches:
        evaluator, margin = self._evaluator(policy), claim.margin if claim else 0
        if margin:
            earlier = RecentEpisodes(self._workspace, self._settings.gate.screening_steps)
            earlier.update(until=start.time)
            evaluator.fit(Log.of(earlier.episodes, policy.spec, self._settings.terms))
        yield from after(start.recorded, (evaluator.outcomes(log, margin) for log in self._fresh(policy, start, None)))

    def _pilot_on(self, log: Log, policy: Policy, claim: Claim) -> Pilot:
        incumbent = self._workspace.policy(self._workspace.ledger.state().head.incumbent)
        return _weighed(self._evaluator(policy, incumbent), log, claim)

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


def _weighed(evaluator: Evaluator, log: Log, claim: Claim) -> Pilot:
    best, outcomes = evaluator.prepare(claim, log)
    if evaluator.candidate.overrun:
        raise Refused(f"On a logged observation, {evaluator.candidate.overrun}")
    return Pilot(best, outcomes, None, Diagnosis(evaluator, log).out_of_reach(best, outcomes, claim.max_episodes or 1))


create = OffPolicy
