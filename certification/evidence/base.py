"""What each source of evidence provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable
from typing import NamedTuple

from spar.arrays import Array
from spar.certification.drawing import draw
from spar.certification.judge import Judge
from spar.certification.outcomes import NOTHING, Batches
from spar.certification.plan import Pilot
from spar.certification.screening import Screening
from spar.claims import Certificate, Claim
from spar.policy.spec import Policy

Screened = Generator[None, None, tuple[Claim, Screening | None]]
"""Yields while it works. Returns the claim with the best estimator, and what screening saw."""
Certifying = Generator[int, None, tuple[Certificate, Array]]
"""Yields the count of episodes. Returns the certificate and its evidence."""


class Start(NamedTuple):
    """Where a trial's evidence begins: at a simulator's seed, or with a version's live episodes after a time."""

    first_seed: int = 0
    time: float = 0
    version: int = 0
    recorded: Array = NOTHING
    """The outcomes that a resumed trial already has."""
    record: Callable[[int, Array], None] = lambda first, outcomes: None
    """Stores a new batch, given the index of its first outcome."""


class EvidenceSource(ABC):
    @abstractmethod
    def pilot(self, policy: Policy, claim: Claim) -> Pilot:
        """Draws a pilot sample for planning, without spending risk."""

    @abstractmethod
    def evidence(self, policy: Policy, claim: Claim | None, start: Start) -> Batches:
        """Yields the outcomes after those recorded, the same on every resume. `claim` is None for a calibration."""

    def screen(self, candidate: Policy, incumbent: Policy, claim: Claim) -> Screened:
        """Compare a candidate with the incumbent, at no risk."""
        yield from ()
        return claim, None

    def check(self, policy: Policy) -> Iterable[object]:
        """Refuses, before any risk is spent, if this source cannot give valid evidence. Yields while it works."""
        return ()

    def now(self) -> float | None:
        """The `Start.time` for a trial that begins now, if this source has a clock of its own."""
        return None

    def certify(self, policy: Policy, claim: Claim, start: Start) -> Certifying:
        """Draws evidence to a verdict."""
        (judge := Judge(claim)).add(start.recorded)
        certificate = yield from draw(judge, self.evidence(policy, claim, start), start.record)
        return certificate, judge.evidence
