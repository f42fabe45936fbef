"""A claim is fixed before any evidence is drawn. Its result is a certificate, or for the incumbent a calibration."""

from typing import Literal, Self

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


class Claim(Record):
    """The claim that a policy's mean return is at least the floor, and that it meets the requirements."""

    digest: str | None = None
    terms: Terms
    floor: float
    delta: float = Field(gt=0, lt=1)
    source: Source | Literal["returns"]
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

    @property
    def traits(self) -> SourceTraits:
        return SOURCES.get(self.source, SourceTraits())

    @model_validator(mode="after")
    def _can_be_tested(self) -> Self:
        _, top = self.terms.task.declared_range
        requirements = self.terms.requirements
        for floor in (self.floor, requirements.cvar_floor, *requirements.context_floors.values()):
            if floor is not None and floor >= top:
                raise ValueError(f"The floor {floor:g} must be under the top of the range of returns, {top:g}.")
        if self.bound == "hoeffding" and self.traits.weighted:
            raise ValueError("Hoeffding's bound needs a maximum, and importance-weighted values have none.")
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
    floor: float
    delta: float
    episodes: int
    mean: float | None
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
