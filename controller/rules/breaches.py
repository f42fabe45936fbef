"""Episodes outside a declared range. While one stands, the guarantee is void, so nothing passes or is promoted."""

from spar.controller.rules.events import Breached, Dismiss
from spar.errors import BadInput, Refused
from spar.ledger import Breach, Change, State
from spar.settings import Settings

_MOST_STANDING = 100
"""Beyond these, only a return that is lower than all of them is recorded."""


def record(state: State, event: Breached, settings: Settings) -> Change | None:
    standing = state.standing_breaches(settings.task)
    lowest = min((breach.value for breach in standing if breach.value is not None), default=float("inf"))
    if len(standing) >= _MOST_STANDING and (event.value is None or event.value >= lowest):
        return None
    if any((old.version, old.description) == (event.version, event.description) for old in state.breaches.values()):
        return None
    breach = Breach(
        number=len(state.breaches) + 1,
        version=event.version,
        description=event.description,
        value=event.value,
        reward_range=settings.task.reward_range if event.value is None else None,
    )
    return Change("range_breached", event.version, f"Breach {breach.number}: {event.description}.", (breach,))


def dismiss(state: State, event: Dismiss) -> Change:
    if (breach := state.breaches.get(event.breach)) is None or breach.dismissed:
        raise BadInput(f"There is no breach {event.breach} to dismiss. `spar status` lists them.")
    if not event.reason.strip():
        raise BadInput("Say with --reason why that episode cannot happen, such as a fault in how it was reported.")
    return Change(
        "breach_dismissed", None, f"Breach {breach.number}. {event.reason}", (breach.replace(dismissed=True),)
    )


def obstacle(state: State, settings: Settings) -> str | None:
    if not (standing := state.standing_breaches(settings.task)):
        return None
    first, more = standing[0], f" There are {len(standing) - 1} more." * (len(standing) > 1)
    setting = "task.reward_range" if first.value is None else "task.return_range"
    return (
        f"Nothing can pass, because {first.description}. Widen {setting}, or if that episode was misreported, run "
        f"`spar dismiss {first.number} --reason …`.{more}"
    )


def require_none(state: State, settings: Settings) -> None:
    if why := obstacle(state, settings):
        raise Refused(why)
