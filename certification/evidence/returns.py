"""Evidence that is all at hand, such as a table of returns."""

from spar.arrays import Array
from spar.certification.comparing import Asked
from spar.certification.drawing import concluded
from spar.certification.evidence.base import Certifying, EvidenceSource, Screened, Start
from spar.certification.judge import judge
from spar.certification.outcomes import Batches
from spar.certification.plan import Pilot
from spar.claims import Claim
from spar.policy.spec import Policy


class Returns(EvidenceSource):
    def __init__(self, outcomes: Array) -> None:
        self._outcomes = outcomes

    def pilot(self, policy: Policy | None, claim: Claim, incumbent: Policy | None, asked: Asked | None) -> Pilot:
        if claim.bound == "hoeffding":  # its one bet is sized for the episodes that there are
            claim = claim.replace(max_episodes=min(claim.max_episodes or 1, len(self._outcomes)))
        return Pilot(claim, self._outcomes)

    def screen(self, candidate: Policy, incumbent: Policy, claim: Claim, asked: Asked) -> Screened:
        """Its claim was made as the table was read."""
        yield from ()
        return claim, None

    def evidence(self, policy: Policy | None, claim: Claim | None, start: Start) -> Batches:
        yield self._outcomes[len(start.recorded) :]

    def certify(self, policy: Policy | None, claim: Claim, start: Start) -> Certifying:
        """It never gives up early, and episodes that the verdict did not need can still put a pass in doubt."""
        weighed = judge(self.pilot(policy, claim, None, None).claim, self.evidence(policy, claim, start))
        yield weighed.episodes
        return concluded(weighed, self._outcomes[weighed.episodes :]), weighed.evidence
