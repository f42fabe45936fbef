"""What an alarm of the live monitor leads to. Each leads at most one step back, so that nothing flaps."""

from typing import Literal

from spar.controller.rules import promotion
from spar.controller.rules.event import Event
from spar.controller.rules.trials import Overtaken
from spar.errors import Refused
from spar.ledger import Change, Head, State
from spar.settings import Settings

_PAUSED = "Promotion is paused until `spar resume`."


def may_raise(head: Head, unsure: bool) -> bool:
    return not head.halt or (bool(head.halt_unsure) and not unsure)


class Alarm(Event):
    version: int
    watched_since: float
    reason: str
    may_roll_back: bool = True
    unsure: bool = False
    """The drop may come from abandoned episodes or stray rewards, which are as likely the clients' fault."""

    def rule(self, state: State, settings: Settings, now: float) -> Change:
        head = state.head.replace(alarms=state.head.alarms + 1)
        if (self.version, self.watched_since) != (head.incumbent, head.watched_since) or not may_raise(
            head, self.unsure
        ):
            raise Overtaken("The monitor has started afresh.")
        if self.unsure:
            why = "It stays deployed, as the fault may be the clients'."
        elif head.incumbent == head.fell_back_to:
            why = "It was the fallback of the last alarm, so the world has probably changed."
        elif not self.may_roll_back:
            why = "It stays deployed."
        else:
            try:
                back = promotion.Rollback(reason=self.reason).rule(state, settings, now)
            except Refused:
                why = "There is no earlier version to go back to."
            else:
                target, reason = state.after(back).head.incumbent, self.reason
                if target == head.fell_back_to:
                    reason += f" It is the second to fail after version {target}, so distrust certificates. {_PAUSED}"
                    head = head.replace(paused=True)
                _, *versions = back.rows
                head = head.replace(incumbent=target, fell_back_to=target, halt=None)
                return Change(back.kind, back.version, reason, (head, *versions))
        reason = f"{self.reason} {why} {_PAUSED}"
        return Change(
            "halted", head.incumbent, reason, (head.replace(paused=True, halt=reason, halt_unsure=self.unsure),)
        )


class Alert(Event):
    """A notice for the audit log and the webhook. It changes no state."""

    kind: Literal["rewards_missing", "rewards_too_late", "registry_drift"]
    version: int | None
    reason: str

    def rule(self, state: State, settings: Settings, now: float) -> Change:
        return Change(self.kind, self.version, self.reason, ())
