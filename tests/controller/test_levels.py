"""The watch alone, on months of simulated traffic."""

import numpy as np

from benchmarks.watching import DAY, Site, revenue, swinging


def test_a_steady_version_with_rare_falls_starts_no_split():
    rng = np.random.default_rng(0)
    site = Site((-100, 4500), None, 3400)
    site.play(lambda times: np.where(rng.random(len(times)) < 0.1, 300, rng.normal(3750, 10, len(times))), 30_000, 10)
    assert (site.splits <= 1, site.watch.threshold > 2900) == (True, True)


def test_a_heavy_tail_does_not_hide_a_fall_to_zero():
    site = Site((0, 10_000), 1, None)
    site.play(revenue(np.random.default_rng(0)), 300_000, 0.1)
    assert (site.splits, site.until_a_drop(lambda times: np.zeros(len(times)), 0.1) < 14_000) == (0, True)


def test_a_daily_rhythm_is_learned_and_a_fall_at_its_peak_is_noticed():
    rng, site = np.random.default_rng(0), Site((0, 1), 1, None)
    site.play(swinging(rng), 300_000, DAY / 100_000)
    learning = site.splits
    site.play(swinging(rng), 420_000, DAY / 100_000)
    assert site.splits - learning <= 1
    assert site.until_a_drop(swinging(rng, 0.75), DAY / 100_000) < 5000
