"""Making a comparison's claim from a pilot, and its rows from pairs of episodes."""

from typing import NamedTuple

import numpy as np

from spar.arrays import Array
from spar.certification.outcomes import Ending, comparison_columns, for_comparison, metric_column
from spar.certification.stats import lifts
from spar.claims import Claim, Comparison
from spar.settings import margin_of
from spar.task import Metric, Terms

_USUAL_GAP = 0.05
"""With no margin to go by, bets are sized for a lift of this share of the incumbent's mean."""


class Asked(NamedTuple):
    """A comparison before its pilot, which turns the margin into a number and sizes the bets."""

    margin: float | str
    against: str | None = None
    no_slide: bool = False
    part: float = 1
    """The share of the margin that it gets."""

    def on(self, baseline: float, variance: float, stake: float, rows: int, lift: float | None = None) -> Comparison:
        """`lift` is the pilot's, if the candidate took part in that."""
        margin = self.part * margin_of(self.margin, baseline)
        usual = margin or _USUAL_GAP * abs(baseline)
        gap = usual if lift is None else max(lift + margin, usual)
        bets = lifts.sized(gap, variance, stake / max(1 - stake * margin, 1e-9), measured=lift is not None, rows=rows)
        return Comparison(against=self.against, margin=margin, no_slide=self.no_slide, bets=bets)

    def sized(self, claim: Claim, pilot: Array, baseline: float) -> Claim:
        """For a pilot whose rows are like the evidence."""
        lift = pilot["lift"]
        informative = int(np.count_nonzero(lift))
        comparison = self.on(baseline, float(lift.var()), float(pilot["stake"].max()), informative, float(lift.mean()))
        return claim.replace(comparison=comparison)


def baseline_of(outcomes: Array, limits: tuple[float, float]) -> float:
    """The size of a policy's mean return, which a margin in percent is taken of. In doubt it errs small."""
    if not len(outcomes):
        return 0
    returns, known = np.clip(outcomes["return"], *limits), outcomes["ending"] != Ending.INCOMPLETE
    size = min(abs(returns.mean()), abs(returns[known].mean()) if known.any() else 0)
    error = returns.std() / np.sqrt(len(returns))
    return float(size if error < 0.1 * size else max(size - error, 0))


def goodness(values: Array, metric: Metric, unknown: Array | bool) -> Array:
    """A held metric's distance from the bad end of its range. NaN counts as the best where `unknown` is true."""
    low, high = metric.range or (0, 0)
    distance = np.clip(values - low if metric.max_increase is None else high - values, 0, high - low)
    return np.asarray(np.where(np.isnan(distance), (high - low) * np.asarray(unknown), distance))


def paired(ours: Array, theirs: Array, terms: Terms) -> Array:
    """The candidate's outcomes, compared with the incumbent's on the same seeds."""
    rows, (low, high) = for_comparison(ours, terms.requirements), terms.task.declared_range
    rows["control"], rows["lift"] = theirs["return"], ours["low"] - theirs["low"]
    rows["lift_high"], rows["stake"], rows["counter_stake"] = rows["lift"], 1 / (high - low), 1 / (high - low)
    for at, metric in terms.requirements.held_metrics.items():
        (lift, stake), column = comparison_columns(at), metric_column(at)
        rows[lift] = goodness(ours[column], metric, False) - goodness(theirs[column], metric, True)
        rows[stake] = 1 / np.ptp(metric.range or (0, 1))
    return rows
