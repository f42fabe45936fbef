"""What an alarm of the live monitor leads to. Each leads at most one step back, so that nothing flaps."""

from spar.controller.rules import promotion
from spar.controller.rules.events import Alarm, Rollback
from spar.controller.rules.trials import Overtaken
from spar.errors import Refused
from spar.ledger import Change, State

_PAUSED = "Promotion is paused until `spar resume`."


def alarm(state: State, event: Alarm) -> Change:
    head = state.head.replace(alarms=state.head.alarms + 1)
    if (event.version, event.watched_since) != (head.incumbent, head.watched_since) or head.halt:
        raise Overtaken("The monitor has started afresh.")
    if head.incumbent == head.fell_back_to:
        why = "It was the fallback of the last alarm, so the world has probably changed."
    elif not event.may_roll_back:
        why = "It stays deployed."
    else:
        try:
            back = promotion.rollback(state, Rollback(reason=event.reason))
        except Refused:
            why = "There is no earlier version to go back to."
        else:
            target, reason = state.after(back).head.incumbent, event.reason
            if target == head.fell_back_to:
                reason += f" It is the second to fail after version {target}, so certificates may mislead. {_PAUSED}"
                head = head.replace(paused=True)
            _, *versions = back.rows
            head = head.replace(incumbent=target, fell_back_to=target)
            return Change(back.kind, back.version, reason, (head, *versions))
    reason = f"{event.reason} {why} {_PAUSED}"
    return Change("halted", head.incumbent, reason, (head.replace(paused=True, halt=reason),))
