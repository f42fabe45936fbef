"""What each source of evidence provides."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Generator, Iterable
from typing import NamedTuple

from spar.arrays import Array
from spar.certification.comparing import Asked
from spar.certification.drawing import draw
from spar.certification.judge import Judge
from spar.certification.outcomes import NOTHING, Batches
from spar.certification.plan import Pilot
from spar.certification.screening import Screening
from spar.claims import Certificate, Claim
from spar.policy.spec import Policy

Screened = Generator[None, None, tuple[Claim, Screening | None]]
"""Yields while it works. Returns the claim with its comparison and its best estimator, and what screening saw."""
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
    incumbent: Policy | None = None
    """The policy that the claim compares with."""
    incumbent_version: int = 0
    split: int = 0
    """The number of the split in which the servers draw its episodes."""
    climb: Callable[[float], None] = lambda share: None
    """Gives the candidate a larger share of that split."""


class EvidenceSource(ABC):
    @abstractmethod
    def pilot(self, policy: Policy, claim: Claim, incumbent: Policy | None, asked: Asked | None) -> Pilot:
        """Draws a pilot sample for planning, without spending risk. With no comparison `asked`, it is for the floor."""

    @abstractmethod
    def evidence(self, policy: Policy, claim: Claim | None, start: Start) -> Batches:
        """Yields the outcomes after those recorded, the same on every resume. `claim` is None for a calibration."""

    @abstractmethod
    def screen(self, candidate: Policy, incumbent: Policy, claim: Claim, asked: Asked) -> Screened:
        """Looks at episodes that are not evidence, at no risk, and completes the claim from them."""

    def check(self, policy: Policy) -> Iterable[object]:
        """Refuses, before any risk is spent, if this source cannot give valid evidence. Yields while it works."""
        return ()

    def now(self) -> float | None:
        """The `Start.time` for a trial that begins now, if this source has a clock of its own."""
        return None

    def certify(self, policy: Policy, claim: Claim, start: Start) -> Certifying:
        """Draws evidence to a verdict."""
        (judge := Judge(claim)).add(start.recorded)
        certificate = yield from draw(
            judge, self._followed(self.evidence(policy, claim, start), judge, start), start.record
        )
        return certificate, judge.evidence

    def _followed(self, batches: Batches, judge: Judge, start: Start) -> Batches:
        """A source may act on how the trial stands after each batch."""
        return batches
