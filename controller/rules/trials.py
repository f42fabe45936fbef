"""From screening to a verdict. Risk is spent here, before any evidence, and never comes back."""

from spar.certification import risk
from spar.claims import MAX_CALIBRATION_EPISODES, CalibrationClaim, Claim
from spar.controller.rules import breaches, floors
from spar.controller.rules.candidates import closed, in_stage
from spar.controller.rules.events import BeginCalibration, BeginCertification, GiveUp, Judged, Screened
from spar.errors import Refused
from spar.ledger import OPEN, Change, Head, Stage, State, Trial
from spar.ledger.records import CalibrationTrial
from spar.settings import SOURCES, Settings


class Overtaken(Refused):
    """The state moved on while the controller worked. It starts that step again."""


def screened(state: State, event: Screened) -> Change:
    version = in_stage(state, event.version, Stage.SCREENING)
    if event.against != state.head.incumbent or version.verdict != "pass":
        raise Overtaken("The incumbent has changed.")
    reason = f"It still looks better than the incumbent, now version {event.against}."
    row = version.becomes(Stage.AWAITING_APPROVAL, reason, screened_against=event.against)
    return Change("screened", version.number, reason, (row,))


def give_up(state: State, event: GiveUp) -> Change:
    version = in_stage(state, event.version, *OPEN)
    return Change(event.state, version.number, event.reason, tuple(closed(state, version, event.state, event.reason)))


def begin_calibration(state: State, event: BeginCalibration, settings: Settings, now: float) -> Change:
    delta = risk.next_share(state.head, settings.gate)
    claim = CalibrationClaim(source=event.source, max_episodes=MAX_CALIBRATION_EPISODES, delta=delta)
    head, trial = _spend(state, state.head.incumbent, claim, event.seed_gap, settings, now)
    return Change("risk_spent", trial.version, f"{trial.delta:.3g} on a calibration.", (head, trial))


def begin_certification(state: State, event: BeginCertification, settings: Settings, now: float) -> Change:
    version, claim = in_stage(state, event.version, Stage.SCREENING), event.claim
    floor = floors.current(state, settings)
    breaches.require_none(state, settings)
    if (
        event.against != state.head.incumbent
        or version.trial is not None
        or claim.digest != version.digest
        or claim.terms != floor.terms
        or claim.delta != risk.next_share(state.head, settings.gate)
        or (claim.floor != floor.value and not (claim.rule == "recovery" and settings.gate.recovery))
    ):
        raise Overtaken("The incumbent, the floor or the risk has changed.")
    head, trial = _spend(state, version.number, claim, event.seed_gap, settings, now)
    row = version.becomes(
        Stage.CERTIFYING,
        screened_against=event.against,
        trial=trial.number,
        source=claim.source,
        rule=claim.rule,
        floor_id=floor.id,
        floor=claim.floor,
    )
    return Change("risk_spent", version.number, f"{trial.delta:.3g} on a certification.", (head, trial, row))


def judged(state: State, event: Judged, settings: Settings) -> Change:
    certificate = event.certificate
    version = in_stage(state, event.trial.version, Stage.CERTIFYING)
    if version.trial != event.trial.number or certificate.claim != event.trial.claim:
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
    breach = event.breach and breaches.record(state, event.breach, settings)
    rows = (event.trial.replace(result=certificate), first, *rest, *(breach.rows if breach else ()))
    return Change(kind, version.number, reason, rows)


def _spend(
    state: State,
    version: int,
    claim: Claim | CalibrationClaim,
    seed_gap: int,
    settings: Settings,
    now: float,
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
