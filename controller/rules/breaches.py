"""Episodes outside a declared range. While one stands, the guarantee is void, so nothing passes or is promoted."""

import math
from typing import TYPE_CHECKING

from spar.controller.rules.event import Event
from spar.errors import BadInput, Refused
from spar.ledger import Breach, Change, State
from spar.settings import Settings

if TYPE_CHECKING:
    from spar.certification.breaches import Outlier

_MOST_STANDING = 100
"""Beyond these, only a return that is lower than all of them is recorded."""


class Breached(Event):
    version: int
    episode: str
    """As the description is to name it."""
    outlier: "Outlier"
    episode_id: str | None = None

    def rule(self, state: State, settings: Settings, now: float) -> Change | None:
        standing, (_, value, cause, metric) = state.standing_breaches(settings.terms), self.outlier
        lowest = min((own.value for own in standing if own.value is not None and not own.metric), default=math.inf)
        if len(standing) >= _MOST_STANDING and (value is None or metric or value >= lowest):
            return None
        description = f"{self.episode} {cause}"
        if any((old.version, old.description) == (self.version, description) for old in state.breaches.values()):
            return None
        breach = Breach(
            number=len(state.breaches) + 1,
            version=self.version,
            description=description,
            value=value,
            reward_range=settings.task.reward_range if value is None else None,
            episode_id=self.episode_id and self.episode_id.replace("\0", "\\0"),  # PostgreSQL holds no NUL
            metric=metric,
        )
        return Change("range_breached", self.version, f"Breach {breach.number}: {description}.", (breach,))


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
    if not (standing := state.standing_breaches(settings.terms)):
        return None
    first, more = standing[0], f" There are {len(standing) - 1} more." * (len(standing) > 1)
    setting = "task.reward_range" if first.value is None else "task.return_range"
    setting = f"the range of {first.metric}" if first.metric else setting
    return (
        f"Nothing can pass, because {first.description}. Widen {setting}, or if that episode was misreported, run "
        f"`spar dismiss {first.number} --reason …`.{more}"
    )


def require_none(state: State, settings: Settings) -> None:
    if why := obstacle(state, settings):
        raise Refused(why)
