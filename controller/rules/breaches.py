"""Episodes outside a declared range. While one stands, the guarantee is void, so nothing passes or is promoted."""

from spar.controller.rules.event import Event
from spar.errors import BadInput, Refused
from spar.ledger import Breach, Change, State
from spar.settings import Settings

_MOST_STANDING = 100
"""Beyond these, only a return that is lower than all of them is recorded."""


class Breached(Event):
    version: int
    description: str
    value: float | None
    """The return, or None for a reward outside its range."""

    def rule(self, state: State, settings: Settings, now: float) -> Change | None:
        standing = state.standing_breaches(settings.task)
        lowest = min((breach.value for breach in standing if breach.value is not None), default=float("inf"))
        if len(standing) >= _MOST_STANDING and (self.value is None or self.value >= lowest):
            return None
        if any((old.version, old.description) == (self.version, self.description) for old in state.breaches.values()):
            return None
        breach = Breach(
            number=len(state.breaches) + 1,
            version=self.version,
            description=self.description,
            value=self.value,
            reward_range=settings.task.reward_range if self.value is None else None,
        )
        return Change("range_breached", self.version, f"Breach {breach.number}: {self.description}.", (breach,))


class Dismiss(Event):
    breach: int
    reason: str

    def rule(self, state: State, settings: Settings, now: float) -> Change:
        if (breach := state.breaches.get(self.breach)) is None or breach.dismissed:
            raise BadInput(f"There is no breach {self.breach} to dismiss. `spar status` lists them.")
        if not self.reason.strip():
            raise BadInput("Say with --reason why that episode cannot happen, such as a fault in how it was reported.")
        reason = f"Breach {breach.number}. {self.reason}"
        return Change("breach_dismissed", None, reason, (breach.replace(dismissed=True),))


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
