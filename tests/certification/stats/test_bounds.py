import math

import numpy as np
import pytest
import ville
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from spar import certify_returns
from spar.certification.stats.bounds import Betting, Hoeffding, MeanTest, log_sum, lower_bound, upper_bound
from spar.errors import BadInput


def chance_to_pass(p, level, delta, episodes):
    """Exactly, for coin flips: the wealth depends only on how many heads there have been."""
    test = MeanTest(Betting(level), np.array([level]), delta)
    tails, heads = test.log_factors(np.array([[0.0], [1.0]]))
    going, passed = np.ones(1), 0.0
    for n in range(1, episodes + 1):
        going = np.append(going * (1 - p), 0) + np.append(0, going * p)
        k = np.arange(n + 1)[:, None]
        shown = log_sum(test.start + k * heads + (n - k) * np.maximum(tails, -1e300 / episodes)) >= test.threshold
        passed += going[shown].sum()
        going[shown] = 0
    return passed


@pytest.mark.parametrize("level", [0.02, 0.5, 0.9, 0.99])
def test_a_coin_at_the_floor_passes_with_at_most_delta_however_long_it_runs(level):
    assert 0.005 < chance_to_pass(level, level, 0.05, 1500) <= 0.05


@pytest.mark.parametrize(("heads", "flips"), [(7, 10), (500, 1000), (46, 10_000), (200, 200)])
def test_the_bounds_are_never_tighter_than_the_exact_binomial_and_not_much_looser(heads, flips):
    x = (np.arange(flips) < heads).astype(float)
    exact = stats.binomtest(heads, flips).proportion_ci(0.9)
    low, high = lower_bound(Betting(x.mean() / 2), x, 0.05), upper_bound(Betting(0.1), x, 0.05)
    assert x.mean() - 2.5 * (x.mean() - exact.low) < low <= exact.low
    assert exact.high <= high <= x.mean() + 2.5 * (exact.high - x.mean())


def test_the_wealth_agrees_with_ville_for_the_same_bet():
    x = np.random.default_rng(0).uniform(0.3, 1, 20)
    bets = Betting(0.5)
    # This early, and at so small a level, ville's bet is at its cap: the share c of its wealth.
    theirs = ville.BettingTest(0.5, alternative="greater", alpha=1e-200, c=0.8)
    theirs.update(x)
    assert bets.log_factors(x, np.array(0.5)).sum(axis=0)[1] == pytest.approx(theirs.log_e_values_[-1])


def test_the_lower_bound_is_close_to_that_of_ville():
    x = np.random.default_rng(0).beta(2, 3, 2000)
    theirs = ville.BettingCS(alpha=0.1)
    theirs.update(x)
    gap = x.mean() - lower_bound(Betting(0.35), x, 0.05)
    assert gap == pytest.approx(x.mean() - theirs.lower_[-1], rel=0.4)


def test_hoeffding_is_the_textbook_formula():
    x = np.random.default_rng(0).random(400)
    assert lower_bound(Hoeffding(0.01, 400), x, 0.01) == pytest.approx(x.mean() - math.sqrt(math.log(100) / 800))


def test_steady_returns_pass_at_the_information_limit_and_hoeffding_does_not():
    terms = {"floor": 80, "return_range": (0, 200), "delta": 0.01}
    limit = math.log(100) / math.log(100 / 80)
    assert limit <= certify_returns([100] * 500, **terms).episodes <= math.ceil(1.1 * limit)
    assert certify_returns([100] * 500, bound="hoeffding", **terms).episodes > 8 * limit


def test_a_hopeless_candidate_fails_early_and_a_close_one_is_inconclusive():
    hopeless = certify_returns([10] * 500, floor=60, return_range=(0, 100))
    assert (hopeless.verdict, hopeless.episodes < 10) == ("fail", True)
    assert certify_returns([59, 61] * 20, floor=60, return_range=(0, 100)).verdict == "inconclusive"


def test_the_declared_range_decides_and_not_the_samples_own():
    returns = [100, 101] * 10
    assert certify_returns(returns, floor=99, return_range=(98, 102)).verdict == "pass"
    assert certify_returns(returns, floor=99, return_range=(0, 102)).verdict == "inconclusive"


def test_a_return_under_the_range_voids_even_after_enough_good_ones():
    certificate = certify_returns([9] * 100 + [-1], floor=5, return_range=(0, 10))
    assert (certificate.verdict, certificate.lower_bound) == ("inconclusive", 0)
    assert "episode 101 returned -1" in certificate.reason


def test_a_return_over_the_range_is_capped():
    terms = {"floor": 5, "return_range": (0, 10)}
    assert certify_returns([1e9] * 50, **terms).episodes == certify_returns([10] * 50, **terms).episodes


def test_nothing_and_nonsense_never_pass():
    assert certify_returns([], floor=-1, return_range=(0, 1)).verdict == "inconclusive"
    for returns, floor in (([1, math.nan], 0.5), (["x"], 0.5), ([[1]], 0.5), ([1], math.nan), ([1], 2)):
        with pytest.raises(BadInput):
            certify_returns(returns, floor=floor, return_range=(0, 1))


@given(st.lists(st.floats(0, 1), max_size=200), st.floats(0.01, 0.99))
def test_the_verdict_is_the_same_streamed_and_agrees_with_the_bound(returns, floor):
    whole = certify_returns(returns, floor=floor, return_range=(0, 1))
    stream = iter(returns)
    assert certify_returns(stream, floor=floor, return_range=(0, 1)) == whole
    assert len(list(stream)) == len(returns) - whole.episodes
    assert (whole.verdict == "pass") == (whole.lower_bound >= floor)
    assert whole.lower_bound <= (whole.mean or 0)
