"""What an alarm of the live monitor leads to. Each leads at most one step back, so that nothing flaps."""

from typing import Literal

from spar.controller.rules import promotion
from spar.controller.rules.event import Event
from spar.controller.rules.trials import Overtaken
from spar.errors import Refused
from spar.ledger import Change, Head, State
from spar.settings import Settings
from spar.split import Split

_PAUSED = "Promotion is paused until `spar resume`."


def may_raise(head: Head, unsure: bool) -> bool:
    return not head.halt or (bool(head.halt_unsure) and not unsure)


def fallback(state: State) -> int | None:
    try:
        return promotion.fallback_of(state).number
    except Refused:
        return None


def _alarmed(state: State, version: int, watched_since: float, unsure: bool = False) -> Head:
    head = state.head
    if (version, watched_since) != (head.incumbent, head.watched_since) or not may_raise(head, unsure):
        raise Overtaken("The monitor has started afresh.")
    return head.replace(alarms=head.alarms + 1)


def _split_of(state: State, number: int) -> Split:
    if (split := state.head.split) is None or split.number != number:
        raise Overtaken("That split is over.")
    return split


class Alarm(Event):
    """Observed events have broken a limit, or the fallback has won a split."""

    version: int
    watched_since: float
    reason: str
    may_roll_back: bool = True
    unsure: bool = False
    """It rests on what is unknown, which is as likely the clients' fault."""
    split: int | None = None

    def rule(self, state: State, settings: Settings, now: float) -> Change:
        head = _alarmed(state, self.version, self.watched_since, self.unsure)
        target = _split_of(state, self.split).version if self.split else fallback(state)
        head = state.head if self.split else head  # its drop has been counted
        if self.unsure:
            why = "It stays deployed, as the fault may be the clients'."
        elif head.incumbent == head.fell_back_to and not self.split:
            why = "It was the fallback of the last alarm, so the world has probably changed."
        elif not self.may_roll_back:
            why = "It stays deployed."
        elif target is None:
            why = "There is no earlier version to go back to."
        else:
            back, reason = promotion.Rollback(target, self.reason).rule(state, settings, now), self.reason
            if target == head.fell_back_to:
                reason += f" It is the second to fail after version {target}, so distrust certificates. {_PAUSED}"
                head = head.replace(paused=True)
            _, *versions = back.rows
            return Change(
                back.kind,
                back.version,
                reason,
                (head.replace(incumbent=target, fell_back_to=target, halt=None), *versions),
            )
        reason = f"{self.reason} {why} {_PAUSED}"
        head = head.replace(
            paused=True, halt=reason, halt_unsure=self.unsure, split=head.split if self.unsure else None
        )
        return Change("halted", head.incumbent, reason, (head,))


class Dropped(Event):
    """Live returns have dropped. Nothing is revoked for that until a split has shown the fallback to be better."""

    version: int
    watched_since: float
    reason: str
    fallback: int | None
    abandoned: bool = False
    """Promotion is also paused while clients go silent, as their episodes would mislead any trial."""

    def rule(self, state: State, settings: Settings, now: float) -> Change:
        head = _alarmed(state, self.version, self.watched_since)
        if self.fallback is None:
            kind, reason = (
                "world_changed",
                f"{self.reason} There is no earlier version to compare it with, so it stays.",
            )
        elif head.split or not state.may_serve(self.fallback):
            raise Overtaken("Another split is under way, or the fallback has been revoked.")
        else:
            head = head.replace(split=Split(number=state.revision + 1, version=self.fallback, share=0.5, began_at=now))
            kind, reason = (
                "returns_dropped",
                f"{self.reason} Traffic is split with version {self.fallback}, to compare.",
            )
        if self.abandoned:
            head = head.replace(paused=True, halt=(reason := f"{reason} {_PAUSED}"), halt_unsure=True)
        return Change(kind, self.version, reason, (head,))


class Reshare(Event):
    split: int
    share: float

    def rule(self, state: State, settings: Settings, now: float) -> Change:
        split = _split_of(state, self.split).with_share(self.share, now)
        reason = f"Version {split.version} now gets {self.share:.0%} of new episodes."
        return Change("split_changed", state.head.incumbent, reason, (state.head.replace(split=split),))


class Kept(Event):
    """The fallback is no better."""

    split: int
    summary: str

    def rule(self, state: State, settings: Settings, now: float) -> Change:
        _split_of(state, self.split)
        reason = f"{self.summary} So the world has changed. It stays, and its level is measured again."
        return Change("world_changed", state.head.incumbent, reason, (state.head.replace(split=None),))


class Alert(Event):
    """A notice for the audit log and the webhook. It changes no state."""

    kind: Literal["rewards_missing", "rewards_too_late", "registry_drift"]
    version: int | None
    reason: str

    def rule(self, state: State, settings: Settings, now: float) -> Change:
        return Change(self.kind, self.version, self.reason, ())
