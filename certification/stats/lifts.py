"""Testing a lift: the mean of differences D, each of which comes with a stake s such that 1 + sD cannot be negative.

Against the hypothesis that the lift is at most L, a row's value is (1 + sD) / (1 + sL), and a bet c turns that into the
factor 1 + c(value − 1). The logarithm of that factor's mean is at most c s (lift − L) / (1 + sL). So the test holds
for the average of the rows' own lifts, weighted by their stakes, however those lifts drift.
"""

import numpy as np

from spar.arrays import Array
from spar.certification.stats.bounds import Bets, MeanTest, largest_shown, log_sum

Mixture = tuple[tuple[float, float], ...]
"""Each bet's share of the stake, and its weight."""
ANY_SIZE: Mixture = ((1.0, 0.3), *((0.6**k, 0.7 * 0.15 * 0.85 ** (k - 1)) for k in range(1, 20)))
"""For when there is no pilot."""
_FALLBACK = ((0.8, 0.4), (0.5, 0.2), (0.25, 0.12), (0.1, 0.1), (0.03, 0.08), (0.01, 0.05), (1e-3, 0.03), (1e-4, 0.02))
_AROUND_A_PILOT = {0.15: 0.03, 0.35: 0.1, 0.65: 0.25, 1: 0.4, 1.5: 0.17, 2.5: 0.05}
_IN_MARGINS = {0.5: 0.02, 1: 0.1, 2: 0.28, 3.5: 0.22, 6: 0.26, 12: 0.1, 32: 0.02}
"""How likely each gap is taken to be: as a multiple of the pilot's gap, or else of the margin."""
_DOUBT, _PLENTY = 0.25, 200
"""The fallback's weight when a pilot is small and may have missed rare falls. For a large one it is a fifth."""


def sized(gap: float, variance: float, stake: float, *, measured: bool, rows: int) -> Mixture:
    """Bets for a mean that is about `gap` over its limit, from a pilot of this many rows.

    The best stake is about gap / (variance + gap²), and the range of returns allows no more than `stake`.
    """
    if gap <= 0 or not rows:
        return ANY_SIZE
    doubt = _DOUBT if rows < _PLENTY else _DOUBT / 5
    weights = {share: doubt * weight for share, weight in _FALLBACK}
    for multiple, weight in (_AROUND_A_PILOT if measured else _IN_MARGINS).items():
        best = multiple * gap / (variance + (multiple * gap) ** 2) / stake
        share = float(f"{min(max(best, 1e-9), 1):.4g}")
        weights[share] = weights.get(share, 0) + (1 - doubt) * weight
    return tuple(sorted(weights.items(), reverse=True))


def lift_test(mixture: Mixture, delta: float, lasting: bool = True) -> MeanTest:
    shares, weights = np.transpose(mixture)
    return MeanTest(Bets(shares, weights / weights.sum()), np.ones(1), delta, lasting)


def values_against(limit: float, lifts: Array, stakes: Array) -> Array:
    """[rows, 1]. Their mean is over 1 if the lift is over `limit`."""
    return np.asarray(np.maximum(1 + stakes * lifts, 0) / np.maximum(1 + stakes * limit, 1e-9))[:, None]


def lift_bound(test: MeanTest, lifts: Array, stakes: Array, least: float, most: float) -> float:
    """The largest lift from `least` to `most` that these rows show, and otherwise `least`."""
    pairs, counts = np.unique((lifts + 1j * stakes)[stakes > 0], return_counts=True)
    parts = np.array_split(np.arange(len(pairs)), len(pairs) // 2**15 + 1)

    def is_shown(limit: float) -> bool:
        values = values_against(limit, pairs.real, pairs.imag)
        growth = sum((counts[part, None] * test.log_factors(values[part])).sum(axis=0) for part in parts)
        return bool(log_sum(test.start + growth) >= test.threshold)

    return largest_shown(is_shown, least, most)


def estimate(lifts: Array, stakes: Array) -> float | None:
    """The mean that the test speaks of."""
    return float(lifts @ (stakes / stakes.sum())) if stakes.any() else None
