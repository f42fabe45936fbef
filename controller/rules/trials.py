"""From screening to a verdict. Risk is spent here, before any evidence, and never comes back."""

from spar.certification import risk
from spar.claims import MAX_CALIBRATION_EPISODES, CalibrationClaim, Certificate, Claim
from spar.controller.rules import breaches, floors
from spar.controller.rules.candidates import closed, in_stage
from spar.controller.rules.event import Event
from spar.errors import Refused
from spar.ledger import OPEN, Change, Head, Stage, State, Trial
from spar.ledger.records import CalibrationTrial
from spar.settings import SOURCES, Settings, Source


class Overtaken(Refused):
    """The ledger changed while the controller worked, so the controller retries that step."""


class Screened(Event):
    """A candidate that already has a certificate still looks better than the incumbent."""

    version: int
    against: int

    def rule(self, state: State, settings: Settings, now: float) -> Change:
        version = in_stage(state, self.version, Stage.SCREENING)
        if self.against != state.head.incumbent or version.verdict != "pass":
            raise Overtaken("The incumbent has changed.")
        reason = f"It still looks better than the incumbent, now version {self.against}."
        row = version.becomes(Stage.AWAITING_APPROVAL, reason, screened_against=self.against)
        return Change("screened", version.number, reason, (row,))


class GiveUp(Event):
    """The controller closes a candidate without a certificate."""

    version: int
    state: Stage
    reason: str

    def rule(self, state: State, settings: Settings, now: float) -> Change:
        version = in_stage(state, self.version, *OPEN)
        return Change(self.state, version.number, self.reason, tuple(closed(state, version, self.state, self.reason)))


class BeginCalibration(Event):
    source: Source
    seed_gap: int
    since: float | None = None
    """When its live evidence begins."""

    def rule(self, state: State, settings: Settings, now: float) -> Change:
        delta = risk.next_share(state.head, settings.gate)
        claim = CalibrationClaim(source=self.source, max_episodes=MAX_CALIBRATION_EPISODES, delta=delta)
        head, trial = _spend(state, state.head.incumbent, claim, self.seed_gap, settings, self.since or now)
        return Change("risk_spent", trial.version, f"{trial.delta:.3g} on a calibration.", (head, trial))


class BeginCertification(Event):
    version: int
    against: int
    claim: Claim
    seed_gap: int
    since: float | None = None
    """When its live evidence begins."""

    def rule(self, state: State, settings: Settings, now: float) -> Change:
        version, claim = in_stage(state, self.version, Stage.SCREENING), self.claim
        floor = floors.current(state, settings)
        breaches.require_none(state, settings)
        if (
            self.against != state.head.incumbent
            or version.trial is not None
            or claim.digest != version.digest
            or claim.terms != floor.terms
            or claim.delta != risk.next_share(state.head, settings.gate)
            or (claim.floor != floor.value and not (claim.rule == "recovery" and settings.gate.recovery))
        ):
            raise Overtaken("The incumbent, the floor or the risk has changed.")
        head, trial = _spend(state, version.number, claim, self.seed_gap, settings, self.since or now)
        row = version.becomes(
            Stage.CERTIFYING,
            screened_against=self.against,
            trial=trial.number,
            source=claim.source,
            rule=claim.rule,
            floor_id=floor.id,
            floor=claim.floor,
        )
        return Change("risk_spent", version.number, f"{trial.delta:.3g} on a certification.", (head, trial, row))


class Judged(Event):
    trial: Trial
    certificate: Certificate
    breach: breaches.Breached | None = None

    def rule(self, state: State, settings: Settings, now: float) -> Change:
        certificate = self.certificate
        version = in_stage(state, self.trial.version, Stage.CERTIFYING)
        if version.trial != self.trial.number or certificate.claim != self.trial.claim:
            raise Refused(f"This certificate is not for the claim of version {version.number}.")
        verdict, reason = certificate.verdict, certificate.reason
        if verdict == "pass" and (why := breaches.obstacle(state, settings)):
            raise Overtaken(why)
        if verdict != "pass":
            first, *rest = closed(state, version, Stage.FAILED if verdict == "fail" else Stage.INCONCLUSIVE, reason)
        elif version.screened_against == state.head.incumbent:
            first, rest = version.becomes(Stage.AWAITING_APPROVAL, reason), []
        else:
            first, rest = version.becomes(Stage.SCREENING, "It passed, and the incumbent has changed."), []
        first = first.replace(verdict=verdict, lower_bound=certificate.lower_bound)
        kind = {"pass": "passed", "fail": "failed"}.get(verdict, verdict)
        breach = self.breach and self.breach.rule(state, settings, now)
        rows = (self.trial.replace(result=certificate), first, *rest, *(breach.rows if breach else ()))
        return Change(kind, version.number, reason, rows)


def _spend(
    state: State, version: int, claim: Claim | CalibrationClaim, seed_gap: int, settings: Settings, now: float
) -> tuple[Head, Trial | CalibrationTrial]:
    """The gap is random, so that nobody knows a trial's seeds before its policy is frozen."""
    head = state.head
    trial = (Trial if isinstance(claim, Claim) else CalibrationTrial).checked(
        number=head.trials + 1,
        version=version,
        delta=claim.delta,
        first_seed=head.next_seed + seed_gap,
        started_at=now,
        claim=claim,
    )
    head = head.replace(
        trials=trial.number,
        risk_budget=risk.budget(head, settings.gate),
        risk_spent=head.risk_spent + trial.delta,
        next_seed=trial.first_seed + (claim.max_episodes or 0) * SOURCES[claim.source].simulated,
    )
    return head, trial
