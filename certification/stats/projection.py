"""How many episodes a verdict is likely to cost, going by a pilot sample. It informs; it never certifies."""

import math

import numpy as np

from spar.arrays import Array
from spar.certification.outcomes import candidates_own
from spar.certification.stats.bounds import log_sum
from spar.certification.stats.checks import Check, checks_of
from spar.claims import Claim

_HORIZON = 1e12
_RESAMPLES = 200
_GROUPS = 500


def episodes_to_pass(claim: Claim, pilot: Array) -> float:
    """The episodes needed to pass if evidence averages like the pilot, or infinity if it would never pass."""
    everything = np.full((1, min(len(pilot), _GROUPS)), 1)
    return float(_slowest(claim, pilot, everything)[0])


def resampled_episodes_to_pass(claim: Claim, pilot: Array) -> Array:
    """`episodes_to_pass` for bootstrap resamples of the pilot. Their spread is the pilot's sampling error."""
    groups = min(len(pilot), _GROUPS)
    return _slowest(claim, pilot, np.random.default_rng(0).multinomial(groups, [1 / groups] * groups, _RESAMPLES))


def rising_target(claim: Claim, pilot: Array) -> Claim:
    """The claim with the highest target that the pilot says is cheap to show, if there is one."""
    if claim.floor is None:
        return claim
    budget = (claim.max_episodes or 2000) / 4
    gap = min(float(pilot["low"].mean()), claim.terms.task.declared_range[1]) - claim.floor
    for part in (0.75, 0.5, 0.25) if gap > 0 else ():
        target = claim.floor + part * gap
        if (cost := episodes_to_pass(claim.replace(floor=target, comparison=None), pilot)) <= budget:
            return claim.replace(target=target, patience=math.ceil(2 * cost))
    return claim


def _slowest(claim: Claim, pilot: Array, counts: Array) -> Array:
    """`counts` says, for each scenario, how often it takes each group of the pilot's episodes."""
    groups = np.array_split(pilot, counts.shape[1])
    costs = np.max([_crossing(check, groups, counts) for check in checks_of(claim)], axis=0)
    if claim.comparison and claim.comparison.no_slide:
        return np.where(counts @ [group["lift"] @ group["stake"] for group in groups] < -1e-9, np.inf, costs)
    return np.asarray(costs)


def _crossing(check: Check, groups: list[Array], counts: Array) -> Array:
    test = check.test
    sums = np.array([test.log_factors(check.values(group)).sum(axis=0) for group in groups])
    growth = counts @ np.maximum(sums, -1e30) / (counts @ [len(group) for group in groups])[:, None]

    def shown(episodes: Array) -> Array:
        return log_sum(test.start + episodes[:, None] * growth) >= test.threshold

    short, enough = np.full(len(counts), 0.5), np.full(len(counts), _HORIZON)
    for _ in range(24):
        middle = np.sqrt(short * enough)
        passes = shown(middle)
        short, enough = np.where(passes, short, middle), np.where(passes, middle, enough)
    return np.where(shown(enough), np.ceil(enough), np.inf)


def chance_to_pass(claim: Claim, pilot: Array) -> float:
    """The share of resamples of these rows that would pass within the budget, which counts the candidate's episodes."""
    costs = resampled_episodes_to_pass(claim, pilot) * max(candidates_own(pilot).mean(), 1e-9)
    return float(np.mean(np.isfinite(costs) & (costs <= (claim.max_episodes or np.inf))))
