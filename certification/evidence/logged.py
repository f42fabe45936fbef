"""Evidence from a user's file of logged steps, weighted by importance sampling."""

import numpy as np

from spar.certification.comparing import Asked, baseline_of
from spar.certification.evidence.base import Certifying, Start
from spar.certification.evidence.returns import Returns
from spar.certification.off_policy import Evaluator, Log
from spar.certification.off_policy.diagnosis import Diagnosis
from spar.certification.off_policy.return_bounds import own_outcomes
from spar.certification.plan import Pilot
from spar.claims import Claim
from spar.errors import BadInput
from spar.policy.runner import Runner
from spar.policy.spec import Policy
from spar.settings import margin_of

_FITTING_SHARE, _MOST_EPISODES = 0.2, 10**9


class Logged(Returns):
    """With the logging policy known, the doubly robust estimator is fitted on `earlier`, or on the first fifth."""

    def __init__(
        self, policy: Policy, claim: Claim, log: Log, logging: Policy | None, earlier: Log | None, asked: Asked | None
    ) -> None:
        runner = Runner(logging) if logging else None
        evaluator = Evaluator(policy, claim.terms.task, (lambda _: runner) if runner else None)
        self._diagnosis = Diagnosis(evaluator, log)
        self._diagnosis.check_support()  # spar's own exploration has support everywhere, but a user's may not
        claim = claim.replace(assumptions=log.assumptions)
        self._claim = claim.replace(estimator="importance_sampling")
        if runner:
            _require_played_by(runner, log)
            if earlier is None:
                split = int(_FITTING_SHARE * len(log))
                earlier, log = log[:split], log[split:]
            self._claim, _ = evaluator.prepare(claim.replace(estimator="doubly_robust"), earlier, asked)
        elif asked and earlier:
            self._claim, _ = evaluator.prepare(self._claim, earlier, asked)
        outcomes = evaluator.outcomes(log, self._claim.margin, asked and claim.terms)
        if asked:  # the bound holds for every margin at once, so that may come from the evidence. The bets may not.
            margin = margin_of(
                asked.margin, baseline_of(own_outcomes(log, claim.terms.task), claim.terms.task.declared_range)
            )
            comparison = self._claim.comparison or asked.on(0, 0, 1, 0)
            self._claim = self._claim.replace(comparison=comparison.replace(margin=margin))
        super().__init__(outcomes)

    def pilot(self, policy: Policy | None, claim: Claim, incumbent: Policy | None, asked: Asked | None) -> Pilot:
        obstacle = self._diagnosis.out_of_reach(self._claim, self._outcomes, claim.max_episodes or _MOST_EPISODES)
        return Pilot(self._claim, self._outcomes, None, obstacle)

    def certify(self, policy: Policy | None, claim: Claim, start: Start) -> Certifying:
        certificate, evidence = yield from Returns(self._outcomes).certify(policy, self._claim, start)
        if certificate.verdict == "inconclusive":
            why = self._diagnosis.out_of_reach(self._claim, self._outcomes, len(self._outcomes))
            certificate = certificate.replace(reason=f"{certificate.reason} {why or ''}".strip())
        return certificate, evidence


def _require_played_by(runner: Runner, log: Log) -> None:
    if not runner.explores:
        raise BadInput("Say how the logging policy explored, with --logging-exploration.")
    for part in log.parts():
        distribution, _ = part.under(runner)
        if not np.allclose(distribution.log_prob(part.actions), part.log_probs, rtol=0, atol=5e-3):
            raise BadInput("The logged propensities are not those of the logging policy with that exploration.")
