"""The ledger's rows, and the state that they add up to."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import Any, Literal

from spar.errors import BadInput
from spar.record import Record
from spar.settings import Source, Switch
from spar.task import Terms

Verdict = Literal["pass", "fail", "inconclusive"]
Rule = Literal["floor", "recovery"]


class Stage(StrEnum):
    SCREENING = "screening"
    CERTIFYING = "certifying"
    AWAITING_APPROVAL = "awaiting_approval"
    SWITCHING = "switching"
    DEPLOYED = "deployed"
    RETIRED = "retired"
    REVOKED = "revoked"
    REFUSED = "refused"
    FAILED = "failed"
    INCONCLUSIVE = "inconclusive"
    REJECTED = "rejected"
    STALE = "stale"
    CANCELLED = "cancelled"


OPEN = frozenset({Stage.SCREENING, Stage.CERTIFYING, Stage.AWAITING_APPROVAL, Stage.SWITCHING})


class Head(Record):
    """The workspace as a whole."""

    workspace: str = ""
    incumbent: int = 0
    paused: bool = False
    floor_id: int | None = None
    trials: int = 0
    risk_budget: float | None = None
    risk_spent: float = 0
    next_seed: int = 0


class Version(Record):
    number: int
    digest: str
    state: Stage
    origin: str
    created_at: float
    reason: str = ""
    """Why it is in this state."""
    screened_against: int | None = None
    trial: int | None = None
    source: Source | None = None
    rule: Rule | None = None
    floor_id: int | None = None
    """The workspace's floor under which its certificate counts."""
    floor: float | None = None
    verdict: Verdict | None = None
    lower_bound: float | None = None
    fallback: int | None = None
    """The version that a rollback from it returns to."""
    switch: Switch | None = None
    rung_of: int | None = None
    tau: float | None = None

    def becomes(self, state: Stage, reason: str = "", **changes: Any) -> "Version":
        return self.replace(state=state, reason=reason, **changes)


class Floor(Record):
    id: int
    value: float
    basis: Literal["declared", "calibrated", "risen"]
    setting: float | None
    """What `gate.floor` said at the time, so that a later edit of it shows."""
    terms: Terms
    calibration: dict[str, Any] | None = None


class Trial(Record):
    """One spending of risk, on a candidate's certification or the incumbent's calibration."""

    number: int
    purpose: Literal["certification", "calibration"]
    version: int
    delta: float
    first_seed: int
    started_at: float
    claim: dict[str, Any]
    result: dict[str, Any] | None = None


Row = Head | Version | Floor | Trial


@dataclass(frozen=True)
class Change:
    """Rows to write, with the audit event that explains them."""

    kind: str
    version: int | None
    reason: str
    rows: tuple[Row, ...]


@dataclass(frozen=True)
class State:
    revision: int = 0
    """The number of audit events so far."""
    head: Head = field(default_factory=Head)
    floor: Floor | None = None
    versions: Mapping[int, Version] = field(default_factory=dict)

    @property
    def incumbent(self) -> Version:
        return self.versions[self.head.incumbent]

    @cached_property
    def candidates(self) -> list[Version]:
        """The versions still seeking promotion, oldest first."""
        return [version for version in self.versions.values() if version.state in OPEN]

    @cached_property
    def revoked(self) -> dict[str, int]:
        """A revocation holds for a digest, under whatever number it comes back."""
        return {v.digest: v.number for v in self.versions.values() if v.state is Stage.REVOKED}

    def version(self, number: int) -> Version:
        if number not in self.versions:
            raise BadInput(f"There is no version {number}. The latest is {len(self.versions)}.")
        return self.versions[number]

    def may_serve(self, number: int) -> bool:
        """Whether it has been deployed and is not revoked."""
        version = self.versions.get(number)
        served = version is not None and version.state in (Stage.DEPLOYED, Stage.RETIRED)
        return served and self.versions[number].digest not in self.revoked

    def after(self, change: Change) -> "State":
        head, floor, versions = self.head, self.floor, dict(self.versions)
        for row in change.rows:
            match row:
                case Head():
                    head = row
                case Floor():
                    floor = row
                case Version():
                    versions[row.number] = row
        return State(self.revision + 1, head, floor, versions)
