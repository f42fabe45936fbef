"""How many episodes a verdict is likely to cost, going by a pilot sample. It informs; it never certifies."""

import math

import numpy as np

from spar.arrays import Array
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
    budget = (claim.max_episodes or 2000) / 4
    gap = min(float(pilot["low"].mean()), claim.terms.task.declared_range[1]) - claim.floor
    for part in (0.75, 0.5, 0.25) if gap > 0 else ():
        target = claim.floor + part * gap
        if (cost := episodes_to_pass(claim.replace(floor=target), pilot)) <= budget:
            return claim.replace(target=target, patience=math.ceil(2 * cost))
    return claim


def _slowest(claim: Claim, pilot: Array, counts: Array) -> Array:
    """`counts` says, for each scenario, how often it takes each group of the pilot's episodes."""
    groups = np.array_split(pilot, counts.shape[1])
    return np.asarray(np.max([_crossing(check, groups, counts) for check in checks_of(claim)], axis=0))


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


def out_of_hope(claim: Claim, evidence: Array) -> bool:
    """Whether 19 in 20 resamples of the evidence so far would need more than the claim's budget."""
    return bool(np.mean(resampled_episodes_to_pass(claim, evidence) <= (claim.max_episodes or np.inf)) < 0.05)
