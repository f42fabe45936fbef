"""From screening to a verdict. Risk is spent here, before any evidence, and never comes back."""

from spar.certification import risk
from spar.claims import MAX_CALIBRATION_EPISODES, CalibrationClaim, Certificate, Claim
from spar.controller.rules import breaches, floors
from spar.controller.rules.candidates import closed, in_stage
from spar.controller.rules.event import Event
from spar.errors import Refused
from spar.ledger import OPEN, Change, Head, Stage, State, Trial, Version
from spar.ledger.records import CalibrationTrial
from spar.settings import SOURCES, Settings, Source
from spar.split import Split


class Overtaken(Refused):
    """The ledger changed while the controller worked, so the controller retries that step."""


class TryAgain(Event):
    """A trial cannot go on, for no fault of its candidate."""

    version: int
    reason: str

    def rule(self, state: State, settings: Settings, now: float) -> Change:
        version = in_stage(state, self.version, Stage.SCREENING, Stage.CERTIFYING)
        return Change("retried", version.number, self.reason, (version.to_be_tried_again(self.reason),))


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
    key: str = ""
    """A secret that decides which units a canary gets."""

    def rule(self, state: State, settings: Settings, now: float) -> Change:
        version, claim = in_stage(state, self.version, Stage.SCREENING, Stage.CERTIFYING), self.claim
        stages, waived = version.stages or settings.stages, claim.rule == "recovery" and settings.gate.recovery
        floor = floors.current(state, settings)
        breaches.require_none(state, settings)
        if (
            self.against != state.head.incumbent
            or version.trial is not None
            or claim.digest != version.digest
            or claim.terms != floor.terms
            or claim.delta != risk.next_share(state.head, settings.gate)
            or claim.source != stages[len(version.passed or ())]
            or claim.comparison is None
            or (claim.floor != floors.for_source(state, settings, claim.source) and not waived)
        ):
            raise Overtaken("The incumbent, the floor or the risk has changed.")
        head, trial = _spend(state, version.number, claim, self.seed_gap, settings, self.since or now)
        row = version.becomes(
            Stage.CERTIFYING,
            screened_against=self.against,
            trial=trial.number,
            source=claim.source,
            rule=claim.rule if claim.floor is not None or waived else version.rule or claim.rule,
            floor_id=floor.id,
            floor=version.floor if claim.floor is None else claim.floor,
            margin=claim.comparison.margin,
            stages=stages,
            split=_split(claim, version.number, state.revision + 1, self.key, now),
        )
        return Change("risk_spent", version.number, f"{trial.delta:.3g} on a certification.", (head, trial, row))


class Climb(Event):
    """A canary has earned a share. It gets no more than the settings allow now, even if it had more before."""

    version: int
    share: float

    def rule(self, state: State, settings: Settings, now: float) -> Change | None:
        version = in_stage(state, self.version, Stage.CERTIFYING)
        split = version.split
        if split is None or (share := min(max(self.share, split.share), settings.gate.shares[-1])) == split.share:
            return None
        row, kind = (
            version.replace(split=split.with_share(share, now)),
            "climbed" if share > split.share else "split_changed",
        )
        return Change(kind, version.number, f"It now gets {share:.0%} of new episodes.", (row,))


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
        kind, passed = (
            {"pass": "passed", "fail": "failed"}.get(verdict, verdict),
            (*(version.passed or ()), version.trial),
        )
        results = certificate.model_dump(
            include={"lower_bound", "mean", "lift", "lift_lower_bound", "margin", "per_unit"}
        )
        version, rest = version.replace(split=None, verdict=verdict, **results), list[Version]()
        if verdict != "pass":
            first, *rest = closed(state, version, Stage.FAILED if verdict == "fail" else Stage.INCONCLUSIVE, reason)
        elif len(passed) < len(version.stages or ()):
            kind, reason = "stage_passed", f"It has passed its {version.source} stage. {reason}"
            first = version.becomes(Stage.CERTIFYING, reason, trial=None, verdict=None, passed=passed)
        elif version.screened_against == state.head.incumbent:
            first = version.becomes(Stage.AWAITING_APPROVAL, reason)
        else:
            first = version.to_be_tried_again("The incumbent has changed.")
        breach = self.breach and self.breach.rule(state, settings, now)
        rows = (self.trial.replace(result=certificate), first, *rest, *(breach.rows if breach else ()))
        return Change(kind, version.number, reason, rows)


def _split(claim: Claim, version: int, number: int, key: str, now: float) -> Split | None:
    if (design := claim.split) is None:
        return None
    return Split(
        number=number,
        version=version,
        share=design.shares[0],
        key=key,
        began_at=now,
        unit_window=design.unit_window,
        unit_shares=((0, design.shares[0]),),
        max_episodes=claim.max_episodes if claim.every == 1 else 2 * claim.every * (claim.max_episodes or 0),
        min_duration=claim.min_duration and claim.min_duration + 60,
        **dict(design.scope),
    )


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
