"""A split, in which a coin of known bias gives each row to the candidate or to the incumbent."""

import math
from typing import Any, NamedTuple

import numpy as np

from spar.arrays import Array
from spar.certification.stats.bounds import log_sum

_ODDS = np.array([0.1, 0.5, 0.8, 0.95, 1 / 0.95, 1.25, 2, 10])
_SURELY = 1e-4


class Lifts(NamedTuple):
    lift: Array
    stake: Array
    counter_stake: Array


class Centred:
    """Turns outcomes into lifts. Each is centred on the rows before it, which its own coin cannot have touched."""

    def __init__(
        self, limits: tuple[float, float], guess: float, weight: float, predicted: tuple[float, float] | None = None
    ) -> None:
        """`guess` counts as `weight` earlier rows. `predicted` has the limits of the predictions, if rows have any."""
        self._limits, self._guess, self._predicted = limits, guess, predicted or (guess, guess)
        self.count, self.residuals = weight, 0.0
        self.stake = 1 / self._reach(*self._predicted, 0.5)
        """The largest stake, which is for an even split."""

    def lifts(self, outcomes: Array, chosen: Array, share: Array, predictions: Array | None = None) -> Lifts:
        """`chosen` says which rows the candidate got. Stakes grow with the share, as the information in a row does."""
        low, high = self._limits
        outcomes = np.clip(outcomes, low, high)
        guesses = self._guess if predictions is None else np.clip(predictions, *self._predicted)
        sums = np.cumsum(np.append(self.residuals, outcomes - guesses))
        shifts = sums[:-1] / (self.count + np.arange(len(outcomes)))
        self.count, self.residuals = self.count + len(outcomes), float(sums[-1])
        centres, least, most = (np.clip(own + shifts, low, high) for own in (guesses, *self._predicted))
        lift = (outcomes - centres) * np.where(chosen, 1 / share, -1 / (1 - share))
        # A stake must not depend on the row's own prediction, so it allows for the worst of them all.
        exposure = 4 * share * (1 - share) * self.stake
        stakes = (np.minimum(exposure, 1 / self._reach(least, most, own)) for own in (share, 1 - share))
        return Lifts(lift, *stakes)

    def _reach(self, least: Any, most: Any, share: Any) -> Any:
        """How far under zero a lift can lie."""
        low, high = self._limits
        return np.maximum((most - low) / share, (high - least) / (1 - share))


class Balance:
    """A running check that the arms' sizes fit their shares. If they do not, one arm's episodes are being lost."""

    def __init__(self) -> None:
        self._log_ratios = np.full(len(_ODDS), -math.log(len(_ODDS)))
        self._chosen = self._expected = 0.0

    def add(self, chosen: Array, share: Array) -> tuple[int, str] | None:
        """The first row at which they do not fit, and what is wrong. A share of zero marks a row with no coin."""
        if not len(rows := np.flatnonzero(share)):
            return None
        chosen, share = chosen[rows], share[rows]
        steps = chosen[:, None] * np.log(_ODDS) - np.log1p(share[:, None] * (_ODDS - 1))
        paths = self._log_ratios + np.cumsum(steps, axis=0)
        near = np.flatnonzero(paths.max(axis=1) >= -math.log(_SURELY * len(_ODDS)))
        end = min(near[log_sum(paths[near]) >= -math.log(_SURELY)], default=len(rows))
        self._log_ratios = paths[-1]
        self._chosen, self._expected = self._chosen + chosen[: end + 1].sum(), self._expected + share[: end + 1].sum()
        if end == len(rows):
            return None
        return int(rows[end]), (
            f"The arms do not fit their shares: the candidate got {self._chosen:,.0f}, where about "
            f"{self._expected:,.0f} were due. Are one side's episodes being lost, or retried until they get the other?"
        )


class Costs:
    """Where returns are costs, a unit's total also gains if the unit has fewer episodes, as under a slower policy."""

    def __init__(self) -> None:
        self._sums = np.zeros(5)

    def higher(self, returns: Array, chosen: Array, totals: Array, margin: float) -> Array:
        """Where the candidate's episodes so far cost more, by the margin. `totals` marks the rows that are units."""
        ours, theirs = chosen & ~totals, ~chosen & ~totals
        paths = self._sums + np.cumsum(
            np.column_stack([ours, theirs, ours * returns, theirs * returns, totals]), axis=0
        )
        self._sums, counts = paths[-1], np.maximum(paths[:, :2], 1)
        own, other = (paths[:, 2:4] / counts).T
        return np.asarray((paths[:, 4] > 0) & (other < 0) & (own < other - margin * paths[:, 4] / counts.sum(axis=1)))
