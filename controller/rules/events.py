"""What can happen to a workspace. `rules.decide` says what each event changes."""

from dataclasses import dataclass
from typing import Literal

from spar.claims import Calibration, Certificate, Claim
from spar.ledger import Floor, Stage, Trial
from spar.ledger.records import CalibrationTrial, Role
from spar.settings import Source, Switch


@dataclass(frozen=True)
class Created:
    workspace: str
    digest: str
    origin: str
    first_seed: int


@dataclass(frozen=True)
class Submit:
    digest: str
    origin: str


@dataclass(frozen=True)
class Approve:
    version: int
    switch: Switch = "hard"
    reason: str = ""
    approver: str | None = None
    """None if nobody knows who it is."""


@dataclass(frozen=True)
class Reject:
    version: int
    reason: str = ""


@dataclass(frozen=True)
class Rollback:
    to: int | None = None
    reason: str = ""
    leaving: int | None = None
    """The version that the operator saw deployed, so that a second click does not go back twice."""


@dataclass(frozen=True)
class Alarm:
    version: int
    watched_since: float
    reason: str
    may_roll_back: bool = True


@dataclass(frozen=True)
class Alert:
    """Something for the record and the webhook, which changes nothing."""

    kind: Literal["rewards_missing", "registry_drift"]
    version: int | None
    reason: str


@dataclass(frozen=True)
class IssueToken:
    name: str
    role: Role
    sha256: str


@dataclass(frozen=True)
class RevokeToken:
    name: str
    reason: str = ""


@dataclass(frozen=True)
class Restored:
    reason: str
    seed_gap: int


@dataclass(frozen=True)
class Clear:
    version: int
    reason: str = ""


@dataclass(frozen=True)
class Pause:
    paused: bool
    reason: str = ""


@dataclass(frozen=True)
class SettingsRead:
    """Brings the floor in line with `spar.toml`, if that has been edited."""


@dataclass(frozen=True)
class DeclareFloor:
    value: float
    reason: str = ""


@dataclass(frozen=True)
class BeginCalibration:
    source: Source
    seed_gap: int


@dataclass(frozen=True)
class Calibrated:
    trial: CalibrationTrial
    calibration: Calibration
    floor: float | None
    """None leaves the floor as it is."""
    reason: str = ""


@dataclass(frozen=True)
class Screened:
    """A candidate that already has a certificate still looks better than the incumbent."""

    version: int
    against: int


@dataclass(frozen=True)
class GiveUp:
    """The controller closes a candidate without a certificate."""

    version: int
    state: Stage
    reason: str


@dataclass(frozen=True)
class BeginCertification:
    version: int
    against: int
    claim: Claim
    seed_gap: int


@dataclass(frozen=True)
class Breached:
    version: int
    description: str
    value: float | None
    """The return, or None for a reward outside its range."""


@dataclass(frozen=True)
class Dismiss:
    breach: int
    reason: str


@dataclass(frozen=True)
class Judged:
    trial: Trial
    certificate: Certificate
    breach: Breached | None = None


@dataclass(frozen=True)
class Reinstate:
    """An edit of the settings made a candidate stale, and has been undone."""

    version: int
    floor: Floor
    """As it was before that edit."""


@dataclass(frozen=True)
class AddRung:
    candidate: int
    digest: str
    tau: float


@dataclass(frozen=True)
class Arrive:
    """A ladder's last rung: the candidate itself."""

    candidate: int


Event = (
    Created
    | Submit
    | Approve
    | Reject
    | Rollback
    | Alarm
    | Alert
    | IssueToken
    | RevokeToken
    | Restored
    | Clear
    | Pause
    | SettingsRead
    | DeclareFloor
    | BeginCalibration
    | Calibrated
    | Screened
    | GiveUp
    | BeginCertification
    | Breached
    | Dismiss
    | Judged
    | Reinstate
    | AddRung
    | Arrive
)
