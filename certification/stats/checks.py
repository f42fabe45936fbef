"""Each thing that a claim asserts, put as the mean of values that cannot be negative."""

from collections.abc import Callable
from dataclasses import dataclass, replace

import numpy as np

from spar.arrays import Array
from spar.certification.outcomes import candidates_own, comparison_columns, metric_column
from spar.certification.stats.bounds import Betting, Bound, Hoeffding, MeanTest
from spar.certification.stats.lifts import ANY_SIZE, lift_bound, lift_test, values_against
from spar.claims import Claim, Comparison, Finding
from spar.task import Metric

Values = Callable[[Array], Array]
"""Outcomes → [episodes, columns]."""

CVAR_THRESHOLDS = 16
MEAN, LIFT = "mean return", "lift"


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

    def add(self, outcomes: Array) -> Array:
        """Returns whether it is shown after each row."""
        self.opposite_test.add(self.opposite_values(outcomes))
        return self.test.add(self.values(outcomes))

    def finding(self, outcomes: Array, met: bool = False) -> Finding:
        weakest, strongest = self.limits
        sign = np.sign(strongest - weakest)
        least, most = 0 if met else sign * (weakest - self.required), sign * (strongest - self.required)
        shift = self.test.largest_shift(self.values(outcomes), sign * self.slope, least, most)
        return Finding(name=self.name, required=self.required, bound=self.required + sign * shift, met=met)


@dataclass
class LiftCheck(Check):
    """It needs no independent episodes, as it rests on spar's own randomness."""

    columns: tuple[str, str] = comparison_columns()

    def finding(self, outcomes: Array, met: bool = False) -> Finding:
        weakest, strongest = self.limits
        lifts, stakes = (outcomes[name] for name in self.columns)
        bound = lift_bound(self.test, lifts, stakes, self.required if met else weakest, strongest)
        return Finding(name=self.name, required=self.required, bound=bound, met=met)


def checks_of(claim: Claim) -> list[Check]:
    """The lift first, then the floor, then each requirement."""
    count = len(_checks(claim)) if claim.concurrent else 1
    return _checks(claim.replace(delta=claim.delta / count))


def _checks(claim: Claim) -> list[Check]:
    requirements = claim.terms.requirements
    checks = [_lift_check(claim, claim.comparison)] if claim.comparison else []
    if claim.floor is not None:
        checks.append(mean_check(claim, MEAN, claim.floor))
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
        if metric.tolerance is not None and claim.comparison:
            checks.append(_held_check(claim, name, number, metric))
    if claim.split:
        return [check if isinstance(check, LiftCheck) else _of_the_candidate(check) for check in checks]
    return checks


def _of_the_candidate(check: Check) -> Check:
    def masked(values: Values) -> Values:
        return lambda outcomes: np.where(candidates_own(outcomes)[:, None], values(outcomes), np.nan)

    return replace(check, values=masked(check.values), opposite_values=masked(check.opposite_values))


def _lift_check(claim: Claim, comparison: Comparison) -> Check:
    low, high = claim.terms.task.declared_range
    most = claim.split.unit_episodes if claim.split else 1
    width = max(most * high, high, 0) - min(most * low, low, 0) if most > 1 else high - low
    harm = 0 if comparison.no_slide else comparison.margin
    return LiftCheck(
        LIFT,
        -comparison.margin,
        lambda outcomes: values_against(-comparison.margin, outcomes["lift"], outcomes["stake"]),
        lift_test(comparison.bets, claim.delta, not claim.concurrent),
        np.ones(1),
        (-width, width),
        lambda outcomes: values_against(harm, -outcomes["lift_high"], outcomes["counter_stake"]),
        lift_test(ANY_SIZE, opposite_risk(claim)),
    )


def _held_check(claim: Claim, name: str, number: int, metric: Metric) -> Check:
    """Its lift is counted so that more is better. Only a split or a simulator gives the opposite test a maximum."""
    (low, high), limit, (lift, stake) = metric.range or (0, 0), -(metric.tolerance or 0), comparison_columns(number)
    bounded = 0 if claim.traits.weighted else 1

    def opposite(outcomes: Array) -> Array:
        part = np.where(outcomes["share"] > 0, np.minimum(outcomes["share"], 1 - outcomes["share"]), 1)
        return values_against(-limit, -outcomes[lift], bounded * part * outcomes[stake])

    return LiftCheck(
        f"{'gain in' if metric.max_increase is None else 'saving in'} {name} over the incumbent",
        limit,
        lambda outcomes: values_against(limit, outcomes[lift], outcomes[stake]),
        lift_test(ANY_SIZE, claim.delta, not claim.concurrent),
        np.ones(1),
        (low - high, high - low),
        opposite,
        lift_test(ANY_SIZE, opposite_risk(claim)),
        (lift, stake),
    )


def opposite_risk(claim: Claim) -> float:
    """Giving up wrongly costs only a retry, and a harmful canary costs with every episode."""
    return max(claim.delta, 0.05 if claim.traits.serves else 0.01)


def bound_on_the_mean(claim: Claim, outcomes: Array) -> float:
    """For a claim with no floor, whose certificate still gives a bound."""
    check = mean_check(claim, MEAN, sum(claim.terms.task.declared_range) / 2)
    return check.finding(outcomes[candidates_own(outcomes)]).bound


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
        return MeanTest(bound, levels, opposite_risk(claim))
    if claim.bound == "hoeffding" and claim.max_episodes:
        bound = Hoeffding(claim.delta, claim.max_episodes)
    return MeanTest(bound, levels, claim.delta, not claim.concurrent)
