"""Screening checks, at no cost in risk, whether a candidate is worth certifying. Its episodes are not evidence."""

import math
from dataclasses import dataclass

from spar.arrays import Array
from spar.certification.outcomes import Ending
from spar.certification.stats.projection import chance_to_pass, episodes_to_pass
from spar.claims import Claim

FEWEST_EPISODES = 8
FEWEST_LOGGED_EPISODES = 200
MOST_ROLLOUTS = 8192
UNLIKELY, LIKELY = 0.15, 0.9
"""A candidate is refused if it would pass on fewer of the pilot's resamples than the first of these."""
_HOPELESS = 0.01
_FAULTS = " In {:,} it gave no finite action, or none within its limits on time and memory."


@dataclass(frozen=True)
class Screening:
    pilot: Array
    """The candidate's outcomes, compared with the incumbent's on the same seeds or in the same logged episodes."""
    incumbent: float
    """The incumbent's mean return there."""
    hint: str | None = None
    """What to do about episodes whose returns are unknown, if they stand in the way."""
    incumbent_faults: float = 0
    """The share of those episodes in which the incumbent gave no usable action."""

    def settled(self, claim: Claim, differing: int = 0) -> bool:
        """Whether more episodes are unlikely to change the answer.

        Rare rewards make resamples unreliable, so a caller may ask that enough episodes differ.
        """
        enough = int((self.pilot["lift"] != 0).sum()) >= differing
        return enough and not _HOPELESS < chance_to_pass(claim, self.pilot) < LIKELY

    @property
    def summary(self) -> str:
        faults = int((self.pilot["ending"] == Ending.POLICY_FAULT).sum())
        mean = self.incumbent + self.pilot["lift"].mean()
        said = (
            f"In {len(self.pilot):,} screening episodes it averaged {mean:.4g}, and the incumbent {self.incumbent:.4g}."
        )
        return said + (_FAULTS.format(faults) if faults else "") + (f" {self.hint}" if self.hint else "")

    def objection(self, claim: Claim, must_gain: bool = False) -> str | None:
        """Why no risk should be spent on the claim. One that `must_gain` has to look better than the incumbent."""
        lift = float(self.pilot["lift"].mean())
        if must_gain and lift <= 0:
            return f"It looks no better than the incumbent. {self.summary}"
        if chance_to_pass(claim, self.pilot) >= UNLIKELY:
            return None
        if not math.isinf(cost := episodes_to_pass(claim, self.pilot)):
            return f"It needs about {cost:,.0f} episodes, over the budget of {claim.max_episodes:,}. {self.summary}"
        if lift < 0:
            return f"It looks no better than the incumbent, and is unlikely to pass. {self.summary}"
        goals = [f"clear the floor of {claim.floor:.4g}"] if claim.floor is not None else []
        goals += ["meet the requirements"] * bool(claim.terms.requirements.model_dump(exclude_defaults=True))
        return f"It is unlikely to {' and '.join(goals) or 'be shown to be no worse'}. {self.summary}"
