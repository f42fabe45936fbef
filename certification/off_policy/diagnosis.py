"""Telling at once when logs cannot answer the question, and what would help."""

import math

import numpy as np

from spar.arrays import Array
from spar.certification.off_policy.evaluator import Evaluator
from spar.certification.off_policy.log import Log
from spar.certification.stats.bounds import Betting, MeanTest
from spar.certification.stats.projection import episodes_to_pass
from spar.claims import Claim
from spar.errors import BadInput, Refused

_SURELY = 1e-9


class Diagnosis:
    def __init__(self, evaluator: Evaluator, log: Log) -> None:
        self._log, self._space = log, evaluator.candidate.actions
        self._log_ratios = np.concatenate([np.zeros(0), *(evaluator.log_ratios(part)[0] for part in log.parts())])
        self._ratios = np.exp(np.minimum(self._log_ratios, 100))
        self._check_propensities()

    def _check_propensities(self) -> None:
        """With true propensities the ratios average 1 where there is support, and less where there is none."""
        ratios = self._ratios
        if len(ratios):
            self._space.check_logged(self._log.actions)
        too_heavy = MeanTest(Betting(0.1), np.ones(1), _SURELY)
        for part in np.array_split(ratios, len(ratios) // 4096 + 1):
            too_heavy.add(part[:, None])
        if too_heavy.shown_at:
            raise BadInput(
                f"The propensities cannot be those of the logged actions: the weights average {ratios.mean():.3g}, "
                "and true ones average at most 1."
            )

    def check_support(self) -> None:
        if self._space.lacks_support(self._ratios, self._log.log_probs):
            raise Refused(
                "The logging policy gives some of the candidate's actions no support: it never takes them, so "
                "the logs cannot say what they earn. Log with exploration that covers them."
            )

    def out_of_reach(self, claim: Claim, pilot: Array, budget: int) -> str | None:
        """Why no verdict can come within the budget, if the horizon is the cause.

        The second moment of the weights, which divides the effective sample size, grows by a factor each step.
        """
        steps = float(self._log.lengths.mean())
        growth = self._space.weight_growth(self._log_ratios)
        room = math.log(max(budget / -math.log(claim.delta), 1))
        if steps <= 1 or growth * steps <= room or episodes_to_pass(claim, pilot) <= budget:
            return None
        reach = int(room / growth)
        shorter = f"a horizon of at most {reach} steps, " if reach else ""
        return (
            f"No verdict is within reach of {budget:,} episodes: over {steps:,.0f} steps, it takes about "
            f"10^{growth * steps / math.log(10):.0f} logged episodes to learn as much as from one of the candidate's "
            f"own. What would help: {shorter}a candidate closer to the logging policy, more exploration in both, "
            "a simulator, or a canary."
        )
