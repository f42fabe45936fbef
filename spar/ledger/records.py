"""The ledger's rows, and the state that they add up to."""

from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from functools import cached_property
from typing import Any, Literal, TypedDict, TypeVar

from pydantic import ValidationError

from spar.claims import Calibration, CalibrationClaim, Certificate, Claim, Rule, Verdict
from spar.errors import BadInput, Unavailable
from spar.record import Record
from spar.settings import SOURCES, Source, SourceTraits, Switch
from spar.split import Split
from spar.task import Metric, Terms

Role = Literal["client", "viewer", "operator"]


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
    watched_since: float = 0
    """The monitor judges the incumbent by the episodes that began after this."""
    alarms: int = 0
    fell_back_to: int | None = None
    """The version that the last alarm rolled back to. It is cleared when an operator resumes."""
    halt: str | None = None
    """The alarm that no rollback answered. The monitor raises no other until an operator resumes."""
    halt_unsure: bool | None = None
    """Whether that alarm may have been the clients' fault. One from observed returns may then still follow."""
    split: Split | None = None
    """With the fallback, after live returns have dropped."""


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
    approved_by: str | None = None
    """The first of two approvers. It lapses with any change of state."""
    mean: float | None = None
    lift: float | None = None
    lift_lower_bound: float | None = None
    per_unit: bool | None = None
    margin: float | None = None
    parent: int | None = None
    """The version that it was trained from, if that is known."""
    asked_margin: str | None = None
    """What it was submitted with, in place of `gate.epsilon`."""
    stages: tuple[Source, ...] | None = None
    passed: tuple[int, ...] | None = None
    """The trials of the stages before its last. Between two stages it has no `trial`."""
    split: Split | None = None

    @property
    def traits(self) -> SourceTraits:
        """The traits of the source of its evidence."""
        return SOURCES.get(self.source or "", SourceTraits())

    def becomes(self, state: Stage, reason: str = "", **changes: Any) -> "Version":
        return self.replace(state=state, reason=reason, approved_by=None, **changes)

    @property
    def tried(self) -> bool:
        return self.trial is not None or bool(self.passed)

    def to_be_tried_again(self, reason: str) -> "Version":
        results = (
            "trial",
            "passed",
            "stages",
            "split",
            "verdict",
            "lower_bound",
            "mean",
            "lift",
            "lift_lower_bound",
            "per_unit",
        )
        return self.becomes(Stage.SCREENING, reason, **dict.fromkeys((*results, "margin", "floor", "rule", "switch")))


class Floor(Record):
    id: int
    value: float
    basis: Literal["declared", "calibrated", "risen", "none"]
    """With `none` there is no floor, and the row only records the terms."""
    setting: float | None
    """What `gate.floor` said at the time, so that a later edit of it shows."""
    terms: Terms
    calibration: Calibration | None = None


class Spending(Record):
    """One share of the risk, and where the evidence that it pays for begins."""

    number: int
    version: int
    delta: float
    first_seed: int
    started_at: float
    """For live evidence, on the joiner's clock."""


class Trial(Spending):
    purpose: Literal["certification"] = "certification"
    claim: Claim
    result: Certificate | None = None


class CalibrationTrial(Spending):
    purpose: Literal["calibration"] = "calibration"
    claim: CalibrationClaim
    result: Calibration | None = None


class Token(Record):
    name: str
    role: Role
    sha256: str
    created_at: float
    revoked: bool = False


class Breach(Record):
    """An episode that showed a declared range to be wrong."""

    number: int
    version: int
    description: str
    value: float | None
    """Its return, if that was under the minimum, or its value of the `metric`."""
    reward_range: tuple[float, float] | None
    """Otherwise, the range that one of its rewards lay outside."""
    dismissed: bool = False
    episode_id: str | None = None
    """For a live episode."""
    metric: str | None = None

    def stands(self, terms: Terms) -> bool:
        if self.dismissed:
            return False
        if self.metric is not None:
            low, high = terms.requirements.metrics.get(self.metric, Metric()).assumed_range
            return not low <= (self.value or 0) <= high
        task = terms.task
        if self.value is not None:
            return task.return_range is not None and self.value < task.return_range[0]
        then, now = self.reward_range, task.reward_range
        return then is not None and now is not None and then[0] <= now[0] and now[1] <= then[1]


Row = Head | Version | Floor | Trial | CalibrationTrial | Token | Breach
Written = TypeVar("Written", bound=Record)


def stored(kind: type[Written], row: Any) -> Written:
    """The record in a row of the database."""
    try:
        return kind(**row._mapping)
    except ValidationError:
        raise Unavailable("The ledger holds a row that spar did not write. Run `spar audit verify`.") from None


class Event(TypedDict):
    """A row of the audit log."""

    id: int
    time: str
    kind: str
    actor: str
    version: int | None
    deployed: int
    reason: str
    writes: str
    """As JSON: each row that it wrote, after the name of its table."""
    previous_hash: str
    hash: str


class Versions(Mapping[int, Version]):
    """A database row becomes a record only when it is asked for: a command needs a few of many thousands."""

    def __init__(self, rows: dict[int, Any]) -> None:
        self._rows = rows

    def __getitem__(self, number: int) -> Version:
        if not isinstance(version := self._rows[number], Version):
            version = self._rows[number] = stored(Version, version)
        return version

    def __iter__(self) -> Iterator[int]:
        return iter(self._rows)

    def __len__(self) -> int:
        return len(self._rows)

    def in_stage(self, stages: Collection[Stage], last: int = 0) -> list[Version]:
        """Oldest first: all, or only the last few."""
        numbers = [number for number, row in self._rows.items() if row.state in stages]
        return [self[number] for number in numbers[-last:]]

    def updated(self, rows: Iterable[Any]) -> "Versions":
        return Versions(self._rows | {row.number: row for row in rows})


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
    versions: Versions = field(default_factory=lambda: Versions({}))
    tokens: Mapping[str, Token] = field(default_factory=dict)
    breaches: Mapping[int, Breach] = field(default_factory=dict)

    @property
    def incumbent(self) -> Version:
        return self.versions[self.head.incumbent]

    @cached_property
    def candidates(self) -> list[Version]:
        """The versions still seeking promotion, oldest first."""
        return self.versions.in_stage(OPEN)

    @cached_property
    def revoked(self) -> dict[str, int]:
        """A revocation holds for a digest, under whatever number it comes back."""
        return {version.digest: version.number for version in self.versions.in_stage({Stage.REVOKED})}

    def standing_breaches(self, terms: Terms) -> list[Breach]:
        return [breach for breach in self.breaches.values() if breach.stands(terms)]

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
        head, floor, tokens, breaches = self.head, self.floor, dict(self.tokens), dict(self.breaches)
        for row in change.rows:
            match row:
                case Head():
                    head = row
                case Floor():
                    floor = row
                case Token():
                    tokens[row.name] = row
                case Breach():
                    breaches[row.number] = row
        versions = self.versions.updated(row for row in change.rows if isinstance(row, Version))
        return State(self.revision + 1, head, floor, versions, tokens, breaches)
