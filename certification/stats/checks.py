"""Each thing that a claim asserts, put as the mean of values that cannot be negative."""

from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from spar.arrays import Array
from spar.certification.outcomes import metric_column
from spar.certification.stats.bounds import Betting, Bound, Hoeffding, MeanTest
from spar.claims import Claim, Finding

Values = Callable[[Array], Array]
"""Outcomes → [episodes, columns]."""

CVAR_THRESHOLDS = 16


@dataclass
class Check:
    name: str
    required: float
    values: Values
    test: MeanTest
    slope: Array
    """How the test's m moves with the required value."""
    limits: tuple[float, float]
    """The weakest and the strongest value that could be required."""
    opposite_values: Values
    opposite_test: MeanTest
    """Shows that the requirement is not met. It only saves episodes: the guarantee does not rest on it."""

    def add(self, outcomes: Array) -> None:
        self.test.add(self.values(outcomes))
        self.opposite_test.add(self.opposite_values(outcomes))

    def finding(self, outcomes: Array) -> Finding:
        met = self.test.shown_at is not None and self.test.shown_at <= len(outcomes)
        weakest, strongest = self.limits
        sign = np.sign(strongest - weakest)
        least, most = 0 if met else sign * (weakest - self.required), sign * (strongest - self.required)
        shift = self.test.largest_shift(self.values(outcomes), sign * self.slope, least, most)
        return Finding(name=self.name, required=self.required, bound=self.required + sign * shift, met=met)


def checks_of(claim: Claim) -> list[Check]:
    """The mean first, then each requirement."""
    requirements = claim.terms.requirements
    checks = [mean_check(claim, "mean return", claim.floor)]
    if requirements.cvar_floor is not None:
        checks.append(_cvar_check(claim, requirements.cvar_floor, requirements.cvar_share))
    if requirements.bad_event_rate is not None:
        checks.append(_rate_check(claim, f"rate of {requirements.bad_event}", requirements.bad_event_rate, "bad"))
    for number, (name, floor) in enumerate(sorted(requirements.context_floors.items())):
        checks.append(mean_check(claim, f"mean return in context {name}", floor, number))
    for number, (name, metric) in enumerate(requirements.limited_metrics.items()):
        column, (low, high) = metric_column(number), metric.range or (0, 0)
        if metric.max_rate is not None:
            checks.append(_rate_check(claim, f"rate of {name}", metric.max_rate, column))
        if metric.max_mean is not None:
            checks.append(_metric_check(claim, f"highest mean of {name}", metric.max_mean, column, high, low))
        if metric.min_mean is not None:
            checks.append(_metric_check(claim, f"lowest mean of {name}", metric.min_mean, column, low, high))
    return checks


def mean_check(claim: Claim, name: str, floor: float, context: int | None = None) -> Check:
    low, high = claim.terms.task.declared_range
    bottom, top = low - claim.margin, high + claim.margin
    tested = max(floor, low)  # a floor under the range asks no more than the range itself

    def column(values: Array, outcomes: Array) -> Array:
        return (values if context is None else np.where(outcomes["context"] == context, values, np.nan))[:, None]

    return Check(
        name,
        tested,
        lambda outcomes: column((outcomes["low"] - bottom) / (high - bottom), outcomes),
        _test(claim, (tested - bottom) / (high - bottom)),
        np.array([1 / (high - bottom)]),
        (low, high),
        lambda outcomes: column((top - outcomes["high"]) / (top - low), outcomes),
        _test(claim, (top - tested) / (top - low), opposite=True),
    )


def _rate_check(claim: Claim, name: str, rate: float, column: str) -> Check:
    return Check(
        name,
        rate,
        lambda outcomes: (outcomes["weight"] * (outcomes[column] == 0))[:, None],
        _test(claim, 1 - rate),
        np.array([-1.0]),
        (1, 0),
        lambda outcomes: (outcomes["weight"] * (outcomes[column] != 0))[:, None],
        _test(claim, rate, opposite=True),
    )


def _metric_check(claim: Claim, name: str, limit: float, column: str, worst: float, best: float) -> Check:
    def goodness(outcomes: Array) -> Array:
        return np.asarray(np.nan_to_num(np.clip((outcomes[column] - worst) / (best - worst), 0, 1)))

    return Check(
        name,
        limit,
        lambda outcomes: (outcomes["weight"] * goodness(outcomes))[:, None],
        _test(claim, (limit - worst) / (best - worst)),
        np.array([1 / (best - worst)]),
        (worst, best),
        lambda outcomes: (outcomes["weight"] * (1 - goodness(outcomes)))[:, None],
        _test(claim, (best - limit) / (best - worst), opposite=True),
    )


def _cvar_check(claim: Claim, floor: float, share: float) -> Check:
    """CVaR is the largest, over v, of v − E(v − X)₊ / share. So it is over the floor if for some v

        E min(X, v) > v − share × (v − floor),

    and the wealth is spread over a grid of v. It is under the floor if more than `share` of returns are.
    """
    low, high = claim.terms.task.declared_range
    floor = max(floor, low)
    v = floor + (high - floor) * np.linspace(0, 1, CVAR_THRESHOLDS + 1)[1:] ** 2
    return Check(
        f"mean of the worst {100 * share:g}% of returns",
        floor,
        lambda outcomes: outcomes["weight"][:, None] * (np.clip(outcomes["return"][:, None], low, v) - low) / (v - low),
        _test(claim, 1 - share * (v - floor) / (v - low)),
        share / (v - low),
        (low, high),
        lambda outcomes: (outcomes["weight"] * (outcomes["return"] < floor))[:, None],
        _test(claim, share, opposite=True),
    )


def _test(claim: Claim, m: float | Array, opposite: bool = False) -> MeanTest:
    levels = np.atleast_1d(m)
    bound: Bound = Betting(float(levels.min()))
    if opposite:
        # Giving up wrongly costs only a retry, and a harmful canary costs with every episode.
        return MeanTest(bound, levels, max(claim.delta, 0.05 if claim.traits.serves else 0.01))
    if claim.bound == "hoeffding" and claim.max_episodes:
        bound = Hoeffding(claim.delta, claim.max_episodes)
    return MeanTest(bound, levels, claim.delta)
