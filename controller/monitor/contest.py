"""The split with a fallback that follows a drop. It tells a bad version from a bad day."""

from typing import Literal

import numpy as np
from pydantic import BaseModel

from spar.arrays import Array
from spar.certification.stats.arms import Centred
from spar.certification.stats.lifts import ANY_SIZE, lift_test, values_against
from spar.controller.terminal import number

_RISK, _EPISODES_FOR_A_SHARE = 0.01, 50
_SHARES = ((3.0, 0.9), (1.5, 0.7), (-1.5, 0.5), (-np.inf, 0.25))
"""The fallback's share, by the least lead that earns it."""


class Contest(BaseModel):
    """An abandoned episode has its least, and one with a lost reward is left out, on both sides alike."""

    split: int
    fallback: int
    first: int
    """The number of the first episode that could be in it."""
    margin: float
    centre: float
    weight: float = 2
    residuals: float = 0
    wealths: tuple[list[float], list[float]] | None = None
    """Of the tests that the fallback is better, and that it is not better by the margin."""
    counts: tuple[int, int] = (0, 0)
    totals: tuple[float, float] = (0, 0)
    """For the deployed version, and for the fallback."""
    lead: float = 0
    share_changed_at: int = 0
    verdict: Literal["better", "not better"] | None = None

    @property
    def summary(self) -> str:
        ours, theirs = (
            number(total / count) if count else "-" for total, count in zip(self.totals, self.counts, strict=True)
        )
        return f"In a split of {sum(self.counts):,} episodes it averaged {ours}, and version {self.fallback} {theirs}."

    def add(self, episodes: Array, limits: tuple[float, float], budget: int, unseen: int = 0) -> None:
        """`unseen` episodes are still open, and count against the fallback as much as any could."""
        episodes = episodes[(episodes["split"] == self.split) & ~np.isnan(episodes["least"])]
        if self.verdict or not len(episodes):
            return
        episodes = episodes[np.argsort(episodes["drawn"], kind="stable")]
        centred, chosen = Centred(limits, self.centre, self.weight), episodes["version"] == self.fallback
        centred.residuals, returns = self.residuals, np.clip(episodes["least"], *limits)
        lift, stake, counter_stake = centred.lifts(returns, chosen, episodes["share"])
        better, other = tests = lift_test(ANY_SIZE, _RISK), lift_test(ANY_SIZE, _RISK)
        for test, wealth in zip(tests, self.wealths or (), strict=False):
            test.log_wealth = np.array(wealth)
        if unseen:
            better.log_wealth = better.log_wealth + unseen * better.log_factors(np.zeros((1, 1)))[0]
        shown = np.array(
            [better.add(values_against(0, lift, stake)), other.add(values_against(-self.margin, -lift, counter_stake))]
        )
        end = int(shown.any(axis=0).argmax()) + 1 if shown.any() else len(episodes)
        self.weight, self.residuals, self.lead = centred.count, centred.residuals, better.lead - max(other.lead, 0)
        self.wealths = np.maximum(better.log_wealth, -1e9).tolist(), np.maximum(other.log_wealth, -1e9).tolist()
        self.counts = tuple((self.counts + np.bincount(chosen[:end], None, 2)).tolist())
        self.totals = tuple((self.totals + np.bincount(chosen[:end], returns[:end], 2)).tolist())
        if shown.any() or self.counts[1] >= budget:
            self.verdict = "better" if shown[0, end - 1] else "not better"

    def share(self, current: float) -> float:
        """The share follows the fallback's lead. A short split stays even, as that ends it soonest."""
        wanted = next(share for lead, share in _SHARES if self.lead >= lead)
        if wanted == current or sum(self.counts) < max(
            self.share_changed_at * 1.2, self.share_changed_at + _EPISODES_FOR_A_SHARE
        ):
            return current
        self.share_changed_at = sum(self.counts)
        return wanted
