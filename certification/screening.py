"""Screening: a free look at whether a candidate is worth risk. Its episodes certify nothing."""

import math
from dataclasses import dataclass

import numpy as np

from certification.certificate import Claim
from certification.outcomes import Ending
from certification.projection import episodes_to_pass
from spar.arrays import Array

FEWEST_EPISODES = 8
FEWEST_LOGGED_EPISODES = 200
MOST_ROLLOUTS = 8192


@dataclass(frozen=True)
class Screening:
    pilot: Array
    """The candidate's outcomes."""
    incumbent: Array
    """The incumbent's returns, on the same seeds or in the same logged episodes."""

    @property
    def gain(self) -> float:
        return float(np.mean(self.pilot["low"] - self.incumbent))

    @property
    def clear(self) -> bool:
        """Whether the gain's sign is plain: about 2.5 standard errors from zero."""
        spread = float(np.std(self.pilot["low"] - self.incumbent))
        return abs(self.gain) * math.sqrt(len(self.pilot) - 1) > 2.5 * spread

    @property
    def summary(self) -> str:
        faults = int((self.pilot["ending"] == Ending.POLICY_FAULT).sum())
        return (
            f"In {len(self.pilot):,} screening episodes it averaged {self.pilot['low'].mean():.4g}, and the "
            f"incumbent {self.incumbent.mean():.4g}." + (f" It gave no finite action in {faults}." if faults else "")
        )

    def no_better(self) -> str | None:
        return None if self.gain > 0 else f"It looks no better than the incumbent. {self.summary}"

    def objection(self, claim: Claim) -> str | None:
        """Why no risk should be spent on the claim."""
        low, _ = claim.terms.task.declared_range
        if (worst := self.pilot["return"].min()) < low:
            return f"A screening episode returned {worst:g}, under the declared minimum of {low:g}."
        if (self.pilot["ending"] == Ending.REWARD_OUT_OF_RANGE).any():
            return "A screening episode has a reward outside the declared range of rewards."
        if why := self.no_better():
            return why
        cost = episodes_to_pass(claim, self.pilot)
        if math.isinf(cost):
            more = " and the requirements" if claim.terms.requirements.model_dump(exclude_defaults=True) else ""
            return f"It is unlikely to clear the floor of {claim.floor:.4g}{more}. {self.summary}"
        if cost > (claim.max_episodes or math.inf):
            return (
                f"It would need about {cost:,.0f} episodes, over the budget of {claim.max_episodes:,}. {self.summary}"
            )
        return None
