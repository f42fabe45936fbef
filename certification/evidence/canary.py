"""Evidence from the live episodes that a version plays itself: a canary's, or the incumbent's for a calibration."""

import time
from collections.abc import Iterator
from functools import cached_property

from spar.arrays import Array
from spar.certification.calibration import require_known
from spar.certification.evidence.base import Screened, Start
from spar.certification.evidence.live import WAIT_SECONDS, Live
from spar.certification.evidence.shadow import Shadow
from spar.certification.evidence.too_late import TooLateRewards
from spar.certification.off_policy import Log
from spar.certification.off_policy.return_bounds import own_outcomes
from spar.certification.outcomes import Batches
from spar.certification.plan import Pilot
from spar.certification.screening import FEWEST_EPISODES
from spar.claims import Claim
from spar.columns import numbers
from spar.errors import Refused
from spar.joining.clock import SECOND
from spar.policy.spec import Policy

_RECENT_SECONDS = 3600


class Canary(Live):
    def screen(self, candidate: Policy, incumbent: Policy, claim: Claim) -> Screened:
        screen = self._simulator.screen if self._settings.task.env else super().screen
        return screen(candidate, incumbent, claim)

    def await_calibration(self, policy: Policy, since: float) -> Iterator[None]:
        """Refuses, before any risk is spent, a calibration of the incumbent that could not finish."""
        settings, joined = self._settings, self.joined
        while joined.refresh():
            yield
        recent = self.recent()
        if (
            len(
                recent := recent.filter(numbers(recent, "closed") > (since - _RECENT_SECONDS) * SECOND)
                if len(recent)
                else recent
            )
            >= FEWEST_EPISODES
        ):
            require_known(own_outcomes(self._log(recent, policy), settings.task), settings.task, settings.gate)
        seconds = settings.gate.calibration_seconds
        while joined.checkpoint.last_start < since * SECOND:
            if self.now() > since + seconds + 2 * settings.storage.lag_seconds * self._workspace.shared:
                raise Refused(f"No live episode began in {seconds:g} s. Send traffic, or allow more with --seconds.")
            yield
            time.sleep(0 if joined.refresh() else WAIT_SECONDS)

    def _outcomes(self, policy: Policy, claim: Claim | None, start: Start, late: TooLateRewards | None) -> Batches:
        task = self._settings.task

        def estimate(log: Log) -> Array:
            outcomes = own_outcomes(log, task)
            outcomes["return"] = outcomes["return"] if claim else outcomes["low"]  # a calibration takes them capped
            return outcomes

        return self._fresh(policy, claim, start, late, estimate)

    def _pilot_on(self, log: Log, policy: Policy, claim: Claim) -> Pilot:
        """The incumbent's episodes stand in for the canary's, which do not exist yet."""
        return Pilot(claim, own_outcomes(log, claim.terms.task))

    @cached_property
    def _simulator(self) -> Shadow:
        return Shadow(self._pool, self._settings.gate.screening_steps)


create = Canary
