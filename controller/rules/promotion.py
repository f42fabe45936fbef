"""Changing what is deployed, and the other operator actions."""

from spar.controller.rules import breaches, floors
from spar.controller.rules.candidates import closed, in_stage, ladder_under_way
from spar.controller.rules.event import Event
from spar.errors import Refused
from spar.ledger import OPEN, Change, Stage, State, Version
from spar.ledger.records import Row
from spar.settings import Settings, Switch


class Approve(Event):
    version: int
    switch: Switch = "hard"
    reason: str = ""
    approver: str | None = None
    """None if the approver is anonymous."""

    def rule(self, state: State, settings: Settings, now: float) -> Change:
        version = in_stage(state, self.version, Stage.AWAITING_APPROVAL)
        _require_promotable(state, version, settings)
        ladder = ladder_under_way(state)
        if ladder and version.rung_of != ladder.number:
            raise Refused(f"The switch to version {ladder.number} is under way. Wait for it, or reject that version.")
        if settings.promotion.approvers > 1 and not version.rung_of:
            if self.approver is None:
                raise Refused(
                    "Two operators must approve, so each needs a token, or to run the command in the workspace."
                )
            if version.approved_by is None:
                return Change("endorsed", version.number, self.reason, (version.replace(approved_by=self.approver),))
            if version.approved_by == self.approver:
                raise Refused(f"{self.approver} has approved version {version.number}. Another operator must, too.")
        if self.switch == "hard" or version.rung_of:
            return _promote(state, version, settings, self.reason)
        row = version.becomes(Stage.SWITCHING, self.reason, switch=self.switch, fallback=state.head.incumbent)
        return Change("approved", version.number, self.reason, (row,))


class AddRung(Event):
    candidate: int
    digest: str
    tau: float

    def rule(self, state: State, settings: Settings, now: float) -> Change:
        candidate = in_stage(state, self.candidate, Stage.SWITCHING)
        if any(other.rung_of for other in state.candidates):
            raise Refused("A rung is already waiting.")
        origin = f"rung {self.tau:.3g} towards version {candidate.number}"
        rung = Version(
            number=len(state.versions) + 1,
            digest=self.digest,
            state=Stage.SCREENING,
            origin=origin,
            created_at=now,
            rung_of=candidate.number,
            tau=self.tau,
            fallback=candidate.fallback,
            asked_margin=candidate.asked_margin,
            stages=candidate.stages,
        )
        return Change("submitted", rung.number, origin, (rung,))


class Arrive(Event):
    """A ladder's last rung: the candidate itself."""

    candidate: int

    def rule(self, state: State, settings: Settings, now: float) -> Change:
        candidate = in_stage(state, self.candidate, Stage.SWITCHING)
        _require_promotable(state, candidate, settings)
        if any(other.rung_of for other in state.candidates):
            raise Refused("A rung is still waiting.")
        return _promote(state, candidate, settings, "The last rung of its ladder.")


class Reject(Event):
    version: int
    reason: str = ""

    def rule(self, state: State, settings: Settings, now: float) -> Change:
        version = in_stage(state, self.version, *OPEN)
        rows = closed(state, version, Stage.REJECTED, self.reason)
        return Change("rejected", version.number, self.reason, tuple(rows))


class Rollback(Event):
    to: int | None = None
    reason: str = ""
    leaving: int | None = None
    """The version that the operator saw deployed, so that a second click does not go back twice."""

    def rule(self, state: State, settings: Settings, now: float) -> Change:
        """Cancels every open candidate, because one trained from the revoked version must not replace it."""
        leaving = state.incumbent
        if self.leaving not in (None, leaving.number):
            raise Refused(f"Version {self.leaving} is no longer deployed. Version {leaving.number} is.")
        target = fallback_of(state) if self.to is None else state.version(self.to)
        if target.digest == leaving.digest:
            raise Refused(f"The policy of version {target.number} is the one deployed now.")
        if not state.may_serve(target.number):
            why = "is revoked" if target.digest in state.revoked else f"is {target.state.replace('_', ' ')}"
            raise Refused(f"Version {target.number} {why}. A rollback goes only to a retired version.")
        why = f"Version {leaving.number} was rolled back. Submit it again if it is still wanted."
        head = state.head.replace(incumbent=target.number)
        rows: tuple[Row, ...] = (
            head.replace(halt=None, fell_back_to=target.number) if head.halt else head,
            leaving.becomes(Stage.REVOKED, self.reason),
            target.becomes(Stage.DEPLOYED, self.reason),
            *(candidate.becomes(Stage.CANCELLED, why) for candidate in state.candidates),
        )
        return Change("rolled_back", leaving.number, self.reason, rows)


class Clear(Event):
    version: int
    reason: str = ""

    def rule(self, state: State, settings: Settings, now: float) -> Change:
        """Its certificate counts again if the floor and the incumbent are still those that it names."""
        version = in_stage(state, self.version, Stage.REVOKED)
        row = version.becomes(Stage.AWAITING_APPROVAL, self.reason, switch=None)
        if version.verdict != "pass" or version.floor_id != state.head.floor_id or version.rung_of:
            row = row.replace(state=Stage.RETIRED)
        elif version.screened_against != state.head.incumbent:
            row = version.to_be_tried_again(self.reason)
        return Change("cleared", version.number, self.reason, (row,))


class Pause(Event):
    paused: bool
    reason: str = ""

    def rule(self, state: State, settings: Settings, now: float) -> Change | None:
        if state.head.paused == self.paused and (self.paused or state.head.fell_back_to is None):
            return None
        if self.paused:
            return Change("paused", None, self.reason, (state.head.replace(paused=True),))
        return Change("resumed", None, self.reason, (state.head.replace(paused=False, halt=None, fell_back_to=None),))


def _require_promotable(state: State, version: Version, settings: Settings) -> None:
    if state.head.paused:
        raise Refused("Promotion is paused. `spar resume` lifts that.")
    if version.digest in state.revoked:
        raise Refused(f"This policy is revoked, as version {state.revoked[version.digest]}.")
    breaches.require_none(state, settings)
    why = floors.mismatch(state, settings)
    if why or version.verdict != "pass" or version.floor_id != state.head.floor_id:
        raise Refused(f"The certificate of version {version.number} is stale. {why or 'The floor has changed.'}")


def _promote(state: State, version: Version, settings: Settings, reason: str) -> Change:
    # A rollback leaves a whole ladder, not one rung of it.
    on_a_ladder = version.rung_of or version.state is Stage.SWITCHING
    fallback = version.fallback if on_a_ladder else state.head.incumbent
    deployed = version.becomes(Stage.DEPLOYED, reason, fallback=fallback)
    head = state.head.replace(incumbent=version.number)
    rows: list[Row] = [state.incumbent.becomes(Stage.RETIRED, f"Replaced by version {version.number}.")]
    if floor := floors.risen(state, version, settings):
        head, deployed = head.replace(floor_id=floor.id), deployed.replace(floor_id=floor.id)
        rows.append(floor)
    for other in state.candidates:
        if other.tried and other.number not in (version.number, version.rung_of):
            rows.append(other.to_be_tried_again(f"It must now be compared with version {version.number}."))
    return Change("promoted", version.number, reason, (head, deployed, *rows))


def fallback_of(state: State) -> Version:
    version, seen = state.incumbent, set()
    while version.fallback is not None and version.number not in seen:
        seen.add(version.number)
        version = state.versions[version.fallback]
        if state.may_serve(version.number) and version.digest != state.incumbent.digest:
            return version
    raise Refused(f"There is no earlier version to go back to from version {state.head.incumbent}.")
