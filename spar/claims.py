"""A claim is fixed before any evidence is drawn. A certificate is the claim with its verdict."""

from typing import Literal, Self

from pydantic import Field, model_validator

from spar.record import Record
from spar.settings import BoundKind, Estimator, Source
from spar.task import Terms

Verdict = Literal["pass", "fail", "inconclusive"]


class Claim(Record):
    """That this policy's mean return is at least the floor, and that it meets the requirements."""

    digest: str | None = None
    terms: Terms
    floor: float
    delta: float = Field(gt=0, lt=1)
    source: Source | Literal["returns"]
    rule: Literal["floor", "recovery"] = "floor"
    bound: BoundKind = "betting"
    max_episodes: int | None = Field(None, ge=1)
    estimator: Estimator | None = None
    margin: float = Field(0, ge=0)
    """How far outside the range of returns a doubly robust estimate can lie."""
    target: float | None = None
    """Having cleared the floor, go on until this is shown too, or until `patience` episodes."""
    patience: int = 0
    canary_share: float | None = None

    @model_validator(mode="after")
    def _can_be_tested(self) -> Self:
        _, top = self.terms.task.declared_range
        requirements = self.terms.requirements
        for floor in (self.floor, requirements.cvar_floor, *requirements.context_floors.values()):
            if floor is not None and floor >= top:
                raise ValueError(f"The floor {floor:g} must be under the top of the range of returns, {top:g}.")
        if self.bound == "hoeffding" and self.source == "off_policy":
            raise ValueError("Hoeffding's bound needs a maximum, and importance-weighted values have none.")
        if self.bound == "hoeffding" and self.max_episodes is None:
            raise ValueError("Hoeffding's bound needs the number of episodes in advance.")
        return self


class Finding(Record):
    """One requirement's result."""

    name: str
    required: float
    bound: float
    """A lower bound, or for the rate of a bad event an upper one."""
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
    claim: Claim
