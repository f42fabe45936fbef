"""Screening checks, at no cost in risk, whether a candidate is worth certifying. Its episodes are not evidence."""

import math
from dataclasses import dataclass

import numpy as np

from spar.arrays import Array
from spar.certification.outcomes import Ending
from spar.certification.stats.projection import episodes_to_pass
from spar.claims import Claim

FEWEST_EPISODES = 8
FEWEST_LOGGED_EPISODES = 200
MOST_ROLLOUTS = 8192
_FAULTS = " In {:,} it gave no finite action, or none within its limits on time and memory."


@dataclass(frozen=True)
class Screening:
    pilot: Array
    """The candidate's outcomes."""
    incumbent: Array
    """The incumbent's returns, on the same seeds or in the same logged episodes."""
    hint: str | None = None
    """What to do about episodes whose returns are unknown, if they stand in the way."""

    @property
    def gain(self) -> float:
        return float(np.mean(self.pilot["low"] - self.incumbent))

    def settled(self, floor: float, differing: int = 0) -> bool:
        """Whether more episodes are unlikely to change the answer.

        Rare rewards make a standard error unreliable, so a caller may ask that enough episodes differ.
        """
        gains = self.pilot["low"] - self.incumbent
        plain = _sign_is_clear(gains) and (self.gain < 0 or _sign_is_clear(self.pilot["low"] - floor))
        return plain and int(np.count_nonzero(gains)) >= differing

    @property
    def summary(self) -> str:
        faults = int((self.pilot["ending"] == Ending.POLICY_FAULT).sum())
        return (
            f"In {len(self.pilot):,} screening episodes it averaged {self.pilot['low'].mean():.4g}, and the "
            f"incumbent {self.incumbent.mean():.4g}."
            + (_FAULTS.format(faults) if faults else "")
            + (f" {self.hint}" if self.hint else "")
        )

    def no_better(self) -> str | None:
        return None if self.gain > 0 else f"It looks no better than the incumbent. {self.summary}"

    def objection(self, claim: Claim) -> str | None:
        """Why no risk should be spent on the claim."""
        if why := self.no_better():
            return why
        cost = episodes_to_pass(claim, self.pilot)
        if math.isinf(cost):
            more = " and the requirements" if claim.terms.requirements.model_dump(exclude_defaults=True) else ""
            return f"It is unlikely to clear the floor of {claim.floor:.4g}{more}. {self.summary}"
        if cost > (claim.max_episodes or math.inf):
            return f"It needs about {cost:,.0f} episodes, over the budget of {claim.max_episodes:,}. {self.summary}"
        return None


def _sign_is_clear(values: Array) -> bool:
    """Whether their mean is 2.5 standard errors from zero."""
    return bool(abs(values.mean()) * math.sqrt(len(values) - 1) > 2.5 * values.std())
