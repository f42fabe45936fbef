"""Changing the floor, which voids every open certificate."""

from spar.claims import Calibration
from spar.controller.rules.event import Event
from spar.errors import BadInput, Refused
from spar.ledger import Change, Floor, Stage, State, Version
from spar.ledger.records import CalibrationTrial
from spar.settings import SOURCES, Settings


def mismatch(state: State, settings: Settings) -> str | None:
    """Why the ledger's floor is not the one that these settings mean, if it is not."""
    floor, declared = state.floor, settings.gate.floor
    if declared is not None and (floor is None or declared != floor.setting):
        return f"The settings now declare a floor of {declared:g}."
    if (floor is None or floor.basis == "none") and settings.simulated_stage:
        return "There is no floor yet. Run `spar calibrate`, or declare one with `spar calibrate --floor X`."
    if settings.task.return_range is None:
        return "There is no range of returns yet. Set task.return_range in spar.toml."
    if floor is None or (floor.basis == "none" and floor.terms != settings.terms):
        return "The task or the requirements have changed." if floor else "The task is declared, with no floor."
    if not floor.terms.task.same_returns(settings.task):
        again = " Run `spar calibrate` for a floor that suits it." if declared is None else ""
        return f"The task has changed since the floor was set.{again}"
    if floor.terms != settings.terms:
        return "The declared ranges or the requirements have changed."
    return None


def current(state: State, settings: Settings) -> Floor:
    why = mismatch(state, settings)
    if why or state.floor is None:
        raise Refused(why)
    return state.floor


def for_source(state: State, settings: Settings, source: str) -> float | None:
    """A floor that was measured in the simulator says nothing of live traffic."""
    if state.floor is None and settings.gate.floor is None and not settings.simulated_stage:
        return None
    floor = current(state, settings)
    applies = SOURCES[source].simulated or floor.basis == "declared" or not settings.simulated_stage
    return floor.value if applies and floor.basis != "none" else None


class SettingsRead(Event):
    """Brings the floor in line with `spar.toml`, if that has been edited."""

    def rule(self, state: State, settings: Settings, now: float) -> Change | None:
        floor, declared, why = state.floor, settings.gate.floor, mismatch(state, settings)
        if why is None:
            return None
        if declared is None and (floor is None or floor.basis == "none"):
            if settings.simulated_stage or settings.task.return_range is None:
                return None
            return _change(state, _next(state, settings, settings.task.return_range[0], "none"), why)
        if floor and floor.terms.task.same_returns(settings.task) and declared in (None, floor.setting):
            return _change(state, _next(state, settings, floor.value, floor.basis, floor.calibration), why)
        return None if declared is None else _change(state, _next(state, settings, declared, "declared"), why)


class Reinstate(Event):
    """An edit of the settings made a candidate stale, and has been undone."""

    version: int
    floor: Floor
    """The floor as it was before that edit."""

    def rule(self, state: State, settings: Settings, now: float) -> Change | None:
        """Its claim is the one that would be made now, so its trial counts as if nothing had happened."""
        version, floor, before = state.versions[self.version], state.floor, self.floor
        if floor is None or mismatch(state, settings) or (floor.value, floor.terms) != (before.value, before.terms):
            return None
        later = (state.versions[number] for number in range(version.number + 1, len(state.versions) + 1))
        unchanged = (version.floor_id, version.screened_against) == (before.id, state.head.incumbent)
        resubmitted = any(other.digest == version.digest for other in later)
        if version.state is not Stage.STALE or version.rung_of or resubmitted or not unchanged:
            return None
        reason = "The edit of the settings that made it stale has been undone."
        stage = Stage.AWAITING_APPROVAL if version.verdict == "pass" else Stage.CERTIFYING
        row = version.becomes(stage, reason, floor_id=floor.id, switch=None)
        return Change("reinstated", version.number, reason, (row,))


class DeclareFloor(Event):
    value: float
    reason: str = ""

    def rule(self, state: State, settings: Settings, now: float) -> Change:
        reason = self.reason or f"Declared as {self.value:g}."
        return _change(state, _next(state, settings, self.value, "declared"), reason)


class Calibrated(Event):
    trial: CalibrationTrial
    calibration: Calibration
    floor: float
    reason: str = ""

    def rule(self, state: State, settings: Settings, now: float) -> Change:
        trial = self.trial.replace(result=self.calibration)
        floor = _next(state, settings, self.floor, "calibrated", self.calibration)
        change = _change(state, floor, self.reason or f"Calibrated as {self.floor:g} on version {trial.version}.")
        return Change(change.kind, trial.version, change.reason, (trial, *change.rows))


def risen(state: State, promoted: Version, settings: Settings) -> Floor | None:
    """The floor after this promotion, if it rises."""
    if not settings.gate.rising_floor or promoted.lower_bound is None or promoted.rung_of or state.floor is None:
        return None
    value = promoted.lower_bound - settings.gate.slack(promoted.lower_bound)
    return _next(state, settings, value, "risen", state.floor.calibration) if value > state.floor.value else None


def _next(state: State, settings: Settings, value: float, basis: str, calibration: Calibration | None = None) -> Floor:
    _, top = settings.task.declared_range
    if not value < top:
        raise BadInput(f"The floor {value:g} must be under the top of the range of returns, {top:g}.")
    number = (state.head.floor_id or 0) + 1
    return Floor.checked(
        id=number, value=value, basis=basis, setting=settings.gate.floor, terms=settings.terms, calibration=calibration
    )


def _change(state: State, floor: Floor, reason: str) -> Change:
    why = f"Its certificate is void. {reason} Submit it again."
    void = [v.becomes(Stage.STALE, why) for v in state.candidates if v.tried or v.rung_of]
    return Change("floor_set", None, reason, (state.head.replace(floor_id=floor.id), floor, *void))
