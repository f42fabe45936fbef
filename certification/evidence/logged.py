"""Evidence from a user's file of logged steps, weighted by importance sampling."""

import numpy as np

from spar.certification.evidence.base import Certifying, Start
from spar.certification.evidence.returns import Returns
from spar.certification.off_policy import Evaluator, Log
from spar.certification.off_policy.diagnosis import Diagnosis
from spar.certification.plan import Pilot
from spar.claims import Claim
from spar.errors import BadInput
from spar.policy.runner import Runner
from spar.policy.spec import Policy

_FITTING_SHARE, _MOST_EPISODES = 0.2, 10**9


class Logged(Returns):
    """With the logging policy known, the doubly robust estimator is fitted on `earlier`, or on the first fifth."""

    def __init__(self, policy: Policy, claim: Claim, log: Log, logging: Policy | None, earlier: Log | None) -> None:
        runner = Runner(logging) if logging else None
        evaluator = Evaluator(policy, claim.terms.task, (lambda _: runner) if runner else None)
        self._diagnosis = Diagnosis(evaluator, log)
        self._diagnosis.check_support()  # spar's own exploration has support everywhere, but a user's may not
        self._claim = claim.replace(estimator="importance_sampling")
        if runner:
            _require_played_by(runner, log)
            if earlier is None:
                split = int(_FITTING_SHARE * len(log))
                earlier, log = log[:split], log[split:]
            self._claim, _ = evaluator.prepare(claim.replace(estimator="doubly_robust"), earlier)
        super().__init__(evaluator.outcomes(log, self._claim.margin))

    def pilot(self, policy: Policy | None, claim: Claim) -> Pilot:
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
