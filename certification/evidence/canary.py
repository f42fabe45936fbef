"""Evidence from the live episodes that a version plays itself: a canary's, or the incumbent's for a calibration."""

from functools import cached_property

from spar.certification.evidence.base import Screened, Start
from spar.certification.evidence.live import Live, after
from spar.certification.evidence.shadow import Shadow
from spar.certification.off_policy import Log
from spar.certification.off_policy.return_bounds import own_outcomes
from spar.certification.outcomes import Batches
from spar.certification.plan import Pilot
from spar.claims import Claim
from spar.policy.spec import Policy


class Canary(Live):
    def screen(self, candidate: Policy, incumbent: Policy, claim: Claim) -> Screened:
        screen = self._simulator.screen if self._settings.task.env else super().screen
        return screen(candidate, incumbent, claim)

    def evidence(self, policy: Policy, claim: Claim | None, start: Start) -> Batches:
        logs = self._fresh(policy, start, start.version)
        return after(start.recorded, (own_outcomes(log, self._settings.task) for log in logs))

    def _pilot_on(self, log: Log, policy: Policy, claim: Claim) -> Pilot:
        """The incumbent's episodes stand in for the canary's, which do not exist yet."""
        return Pilot(claim, own_outcomes(log, claim.terms.task))

    @cached_property
    def _simulator(self) -> Shadow:
        return Shadow(self._pool, self._settings.gate.screening_steps)


create = Canary
