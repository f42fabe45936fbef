"""A split's episodes as evidence: a row for each episode, and where they have units, one for each unit and window."""

from typing import Any

import numpy as np

from spar.arrays import Array
from spar.certification.comparing import Asked, goodness
from spar.certification.outcomes import comparison_columns, for_comparison, metric_column, of_returns, outcome_type
from spar.certification.stats.arms import Centred
from spar.certification.stats.checks import opposite_risk
from spar.certification.stats.lifts import ANY_SIZE, lift_test, values_against
from spar.claims import Claim, SplitDesign
from spar.task import Requirements, Task

_MOST_PRIOR_ROWS, _FEWEST_PENDING = 50, 50_000


def enrolled_type(requirements: Requirements) -> np.dtype[Any]:
    """An episode of a split. Its `unit` is a hash, or zero for none, and `most` is its highest possible return."""
    own = {"most": "<f8", "chosen": "?", "share": "<f8", "prediction": "<f8", "unit": "<i8", "early": "?"}
    return np.dtype([("outcome", outcome_type(requirements)), *own.items()])


def unit_limits(task: Task, episodes: int) -> tuple[float, float]:
    """The least and the most of a unit's total over one to this many episodes."""
    low, high = task.declared_range
    return min(low, episodes * low), max(high, episodes * high)


def unit_totals(returns: Array, units: Array, most: int) -> Array:
    """Each unit's total over its first `most` episodes."""
    _, owners = np.unique(units, return_inverse=True)
    return np.bincount(owners, returns * (places_among(owners) < most))


def places_among(owners: Array) -> Array:
    """How many earlier rows have the same owner."""
    order, places = np.argsort(owners, kind="stable"), np.empty(len(owners), int)
    places[order] = np.arange(len(owners)) - np.searchsorted(owners[order], owners[order])
    return places


def designed(claim: Claim, asked: Asked, design: SplitDesign, baseline: float, residuals: Array, rows: int) -> Claim:
    """The claim for a split. `residuals` are a pilot's outcomes less their centres, of which `rows` are informative."""
    design = design.replace(centre_weight=min(len(residuals), _MOST_PRIOR_ROWS) or 0.1)
    claim, variance = claim.replace(split=design), 4 * float(np.mean(residuals**2)) if len(residuals) else 0
    arms = _Arms(claim, of_units=design.per_unit)
    return claim.replace(comparison=asked.on(baseline, variance, arms.centred[0].stake, rows))


class _Arms:
    """Sets the lifts and stakes of rows. A row's values are its return, and then each metric that is held."""

    def __init__(self, claim: Claim, of_units: bool) -> None:
        assert claim.split
        design, task, self._held = claim.split, claim.terms.task, claim.terms.requirements.held_metrics
        if of_units:
            self.centred = [Centred(unit_limits(task, design.unit_episodes), design.unit_centre, design.centre_weight)]
        else:
            self.centred = [Centred(task.declared_range, design.centre, design.centre_weight, design.predicted)]
        widths = [float(np.ptp(metric.range or (0, 1))) for metric in self._held.values()]
        self.centred += [Centred((0, width), width / 2, 0.1) for width in widths]

    def fill(self, rows: Array, values: Array, chosen: Array, share: Array, predictions: Array | None = None) -> Array:
        rows["in_control"], rows["share"] = ~chosen, share
        rows["lift"], rows["stake"], rows["counter_stake"] = self.centred[0].lifts(
            values[:, 0], chosen, share, predictions
        )
        rows["lift_high"] = rows["lift"]
        for (lift, stake), centred, own in zip(
            map(comparison_columns, self._held), self.centred[1:], values.T[1:], strict=True
        ):
            rows[lift], rows[stake], _ = centred.lifts(own, chosen, share)
        return rows


class _Window:
    """The units of one window, in the order that they first came, with the sums of their first episodes."""

    def __init__(self, width: int, most: int) -> None:
        own = [("unit", "<i8"), ("chosen", "?"), ("share", "<f8"), ("count", "<i8"), ("sums", "<f8", (width,))]
        self._units, self._most = np.zeros(0, own), most
        self._pending: list[Array] = []

    def add(self, episodes: Array, values: Array) -> None:
        new = np.ones(len(episodes), self._units.dtype)
        new[["unit", "chosen", "share"]], new["sums"] = episodes[["unit", "chosen", "share"]], values
        self._pending.append(new)
        if sum(map(len, self._pending)) > max(_FEWEST_PENDING, len(self._units)):
            self.units()

    def units(self) -> Array:
        rows, self._pending = np.concatenate([self._units, *self._pending]), []
        _, firsts, owners = np.unique(rows["unit"], return_index=True, return_inverse=True)
        places = places_among(owners)
        counted = (places == 0) | (rows["count"][firsts][owners] + places <= self._most)
        units = rows[firsts]
        units["count"] = np.bincount(owners, rows["count"] * counted)
        units["sums"] = np.transpose([np.bincount(owners, column * counted) for column in rows["sums"].T])
        self._units = units[np.argsort(firsts)]
        return self._units


class SplitRows:
    """It takes episodes in the order that they began. What is unknown counts against the candidate, on either side."""

    def __init__(self, claim: Claim) -> None:
        assert claim.split
        self._claim, self._design, self._requirements = claim, claim.split, claim.terms.requirements
        self._episodes, self._units = _Arms(claim, of_units=False), _Arms(claim, of_units=True)
        self.windows: dict[int, _Window] = {}
        """Those that are open."""

    def add(self, episodes: Array, windows: Array) -> Array:
        """Returns their rows. An episode with a unit has no lift of its own, and waits for its window to close."""
        outcomes, chosen, alone = episodes["outcome"], episodes["chosen"], episodes["unit"] == 0
        held = self._requirements.held_metrics.items()
        values = np.column_stack(
            [
                np.where(chosen, outcomes["low"], episodes["most"]),
                *(goodness(outcomes[metric_column(at)], metric, ~chosen) for at, metric in held),
            ]
        )
        rows = for_comparison(outcomes, self._requirements)
        rows["in_control"], rows["early"] = ~chosen, episodes["early"] | ~alone
        predictions = episodes["prediction"][alone] if self._design.predicted else None
        rows[alone] = self._episodes.fill(
            rows[alone], values[alone], chosen[alone], episodes["share"][alone], predictions
        )
        for number in np.unique(windows[~alone]).tolist():
            own = ~alone & (windows == number)
            self.windows.setdefault(number, _Window(values.shape[1], self._design.unit_episodes)).add(
                episodes[own], values[own]
            )
        return rows

    def close(self, window: int, early: bool = False) -> Array:
        rows = self._unit_rows(self.windows.pop(window).units(), self._units)
        rows["early"], rows["early"][-1] = True, early  # a window counts whole
        return rows

    def harm(self) -> bool:
        """Whether the open windows already show that the candidate is worse. That only ever stops a trial."""
        assert self._claim.comparison
        if not self.windows:
            return False
        units = np.concatenate([window.units() for window in self.windows.values()])
        most = int(units["count"].max())
        so_far = self._design.replace(unit_episodes=most, unit_centre=units["sums"][:, 0].mean())
        rows = self._unit_rows(units, _Arms(self._claim.replace(split=so_far), of_units=True))
        values = values_against(
            self._claim.comparison.margin * most / self._design.unit_episodes, -rows["lift"], rows["counter_stake"]
        )
        test = lift_test(ANY_SIZE, opposite_risk(self._claim) / 5)  # it is asked again and again
        return any(test.add(part).any() for part in np.array_split(values, len(values) // 2**15 + 1))

    def _unit_rows(self, units: Array, arms: _Arms) -> Array:
        """A held metric's value is its mean over the unit's episodes."""
        limits = self._claim.terms.task.declared_range
        unknown = [np.full(len(units), np.nan)] * len(self._requirements.limited_metrics)
        rows = for_comparison(of_returns(np.full(len(units), float(limits[0])), limits, unknown), self._requirements)
        rows["unit_total"], rows["steps"] = 1, units["count"]
        values = np.column_stack([units["sums"][:, 0], units["sums"][:, 1:] / units["count"][:, None]])
        return arms.fill(rows, values, units["chosen"], units["share"])
