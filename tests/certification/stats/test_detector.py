import numpy as np
import pytest

from spar.certification.stats.detector import Detector


@pytest.mark.parametrize("rate", [0.02, 0.5, 0.95])
def test_returns_right_at_the_level_raise_few_false_alarms(rate):
    rng, alarms, episodes = np.random.default_rng(0), 0, 0
    while episodes < 100_000:
        took = Detector(rate, (0, 1), 100).add((rng.random(1000) < rate) * 1.0)
        alarms, episodes = alarms + bool(took), episodes + (took or 1000)
    assert 0 < alarms < episodes / 100


def test_a_long_healthy_run_does_not_slow_an_alarm():
    fresh, old, falls = Detector(1500, (-100, 4500), 20_000), Detector(1500, (-100, 4500), 20_000), np.full(99, 750.0)
    assert old.add(np.full(100_000, 4500.0)) is None
    # Each fall multiplies the boldest bet by 3750 / 3000, and ln 20,000 / ln 1.25 is 44.4.
    assert 45 <= fresh.add(falls) == old.add(falls) <= 47


def test_batching_changes_nothing():
    returns, whole, parts = (
        np.random.default_rng(0).uniform(0, 9, 3000),
        Detector(5, (0, 10), 1e6),
        Detector(5, (0, 10), 1e6),
    )
    assert [at + 1 for at in range(3000) if parts.add(returns[at : at + 1])] == [whole.add(returns)]
