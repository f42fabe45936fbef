"""A claim is fixed before any evidence is drawn. Its result is a certificate, or for the incumbent a calibration."""

from typing import Annotated, Literal, Self

from pydantic import Field, model_validator

from spar.record import Record
from spar.settings import SOURCES, BoundKind, Estimator, GateSettings, Source, SourceTraits
from spar.task import Task, Terms

Verdict = Literal["pass", "fail", "inconclusive"]
MAX_CALIBRATION_EPISODES = 100_000
Rule = Literal["floor", "recovery"]
Columns = tuple[tuple[str, Literal["<f8", "<i8", "<i4", "|u1"]], ...]
"""The name and NumPy type of each column of evidence."""
FIRST_COLUMNS: Columns = (
    *((name, "<f8") for name in ("return", "low", "high", "weight")),
    *(("bad", "|u1"), ("context", "<i4"), ("ending", "|u1"), ("steps", "<i8")),
)
"""The columns of stored evidence that does not list its columns."""


class Comparison(Record):
    """The claim that a policy's mean return is at least another's less a margin, and how the test will bet."""

    against: str | None = None
    """The other policy's digest. It is None for whatever policy made a user's table."""
    margin: float = Field(ge=0)
    no_slide: bool = False
    """Whether a pass also needs an estimated lift of at least zero, so that margins cannot add up."""
    bets: tuple[tuple[Annotated[float, Field(gt=0, le=1)], Annotated[float, Field(gt=0)]], ...] = Field(min_length=1)
    """Each bet's share of a row's stake, and its weight."""


class Scope(Record):
    """The traffic that a split is limited to. An empty list is no limit."""

    units: tuple[str, ...] = ()
    contexts: tuple[str, ...] = ()


class SplitDesign(Record):
    """How the episodes of a split become evidence."""

    shares: tuple[float, ...] = ()
    centre: float
    """The first guess at a return. The running mean of earlier rows takes over from it."""
    centre_weight: float = 1
    predicted: tuple[float, float] | None = None
    """If each episode is centred on a prediction of its return, the limits of those predictions."""
    per_unit: bool = False
    """Whether the margin is for a unit's total, and not for an episode."""
    unit_episodes: int = 1
    unit_centre: float = 0
    unit_window: float | None = None
    scope: Scope = Scope()


class Claim(Record):
    """That a policy is no worse than another, clears a floor and meets the requirements, where each is set."""

    digest: str | None = None
    terms: Terms
    floor: float | None
    delta: float = Field(gt=0, lt=1)
    source: Source | Literal["returns", "split"]
    rule: Rule = "floor"
    bound: BoundKind = "betting"
    max_episodes: int | None = Field(None, ge=1)
    estimator: Estimator | None = None
    margin: float = Field(0, ge=0)
    """How far outside the range of returns a doubly robust estimate can lie."""
    target: float | None = None
    """Having cleared the floor, go on until this is shown too, or until `patience` episodes."""
    patience: int = 0
    canary_share: float | None = None
    comparison: Comparison | None = None
    split: SplitDesign | None = None
    assumptions: tuple[str, ...] = ()
    """What its estimate assumes, beyond what the guarantee always does."""
    min_duration: float = 0
    every: int = 1
    """Only one in this many episodes or units is evidence, where a long trial would otherwise have too many."""

    @property
    def concurrent(self) -> bool:
        """On live traffic what is true can change. So the conditions divide the risk, and must all hold at once."""
        return self.comparison is not None and not self.traits.simulated

    @property
    def traits(self) -> SourceTraits:
        return SOURCES.get(self.source, SourceTraits(serves=self.source == "split"))

    @model_validator(mode="after")
    def _can_be_tested(self) -> Self:
        _, top = self.terms.task.declared_range
        requirements = self.terms.requirements
        for floor in (self.floor, requirements.cvar_floor, *requirements.context_floors.values()):
            if floor is not None and floor >= top:
                raise ValueError(f"The floor {floor:g} must be under the top of the range of returns, {top:g}.")
        if self.bound == "hoeffding" and self.traits.weighted:
            raise ValueError("Hoeffding's bound needs a maximum, and importance-weighted values have none.")
        if self.bound == "hoeffding" and self.source == "split":
            raise ValueError("Hoeffding's bound needs the number of episodes in advance, and a split's is random.")
        if self.bound == "hoeffding" and self.max_episodes is None:
            raise ValueError("Hoeffding's bound needs the number of episodes in advance.")
        return self


class Finding(Record):
    """One requirement's result."""

    name: str
    required: float
    bound: float
    """A lower bound, or an upper one for a rate or a highest mean."""
    met: bool


class Certificate(Record):
    format: Literal[1] = 1
    verdict: Verdict
    reason: str
    lower_bound: float
    floor: float | None
    delta: float
    episodes: int
    mean: float | None
    lift: float | None = None
    """The estimate of its mean return less the other policy's."""
    lift_lower_bound: float | None = None
    margin: float | None = None
    per_unit: bool = False
    """Whether those three are for a unit's total."""
    effective_sample_size: float
    incomplete_episodes: int
    policy_faults: int
    findings: tuple[Finding, ...]
    """The requirements beyond the mean."""
    interruption: str | None
    range_reasoning: str
    evidence_sha256: str
    evidence_columns: Columns = FIRST_COLUMNS
    claim: Claim


class CalibrationClaim(Record):
    """The claim that both bounds of a calibration hold."""

    source: Source
    max_episodes: int
    delta: float


class Calibration(Record):
    """One version's mean return. Both bounds hold together with probability 1 − delta."""

    format: Literal[1] = 1
    version: int
    task: Task
    delta: float
    episodes: int
    mean: float
    lower_bound: float
    upper_bound: float
    tight: bool
    """Whether the upper bound came within ε/2 of the mean, and the lower within ε, before time ran out."""
    dataset_mean: float | None = None

    def floor(self, gate: GateSettings) -> float:
        baseline = self.upper_bound if self.dataset_mean is None else max(self.upper_bound, self.dataset_mean)
        return baseline - gate.slack(baseline)
