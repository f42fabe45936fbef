"""The monitor's watch and its split, on simulated traffic: needless splits, what they cost, and how soon drops show."""

import argparse
from collections.abc import Callable

import numpy as np

from benchmarks import table
from spar.arrays import Array
from spar.controller.monitor.contest import Contest
from spar.controller.monitor.sightings import sighting_type
from spar.controller.monitor.standard import Standard
from spar.controller.monitor.watch import Memory, Watch
from spar.settings import Settings

DAY = 86_400
Returns = Callable[[Array], Array]
"""A return for each time, in seconds."""


class Site:
    """A deployed version, and a fallback that earns a share of what it does. It stands in for the servers."""

    def __init__(
        self,
        limits: tuple[float, float],
        horizon: int | None,
        estimate: float | None,
        fallback: float = 0.8,
        seed: int = 0,
    ) -> None:
        self._settings = Settings.layered({"task": {"return_range": limits, "horizon": horizon}})
        self.watch = Watch(Standard(estimate, None, self._settings.terms), self._settings, Memory())
        self._limits, self._fallback, self._rng, self._now = limits, fallback, np.random.default_rng([1, seed]), 0.0
        self._contest: Contest | None = None
        self._share, self._batch = 0.5, 500 if horizon == 1 else 10
        self.splits = self.revoked = 0
        self.earned = self.lost = 0.0

    def play(self, returns: Returns, count: int, pace: float) -> None:
        for _ in range(count // self._batch):
            episodes = self._episodes(returns, pace)
            if self._contest:
                self._compare(self._contest, episodes)
                continue
            self.watch.add(episodes)
            if self.watch.concern:
                level, self.splits, self._share = self.watch.memory.level.value or 0, self.splits + 1, 0.5
                self._contest = Contest(
                    split=1, fallback=1, first=0, margin=self._settings.gate.slack(level), centre=level
                )

    def until_a_drop(self, returns: Returns, pace: float) -> int:
        count, self._contest, self.watch.memory = 0, None, self.watch.memory.calmed()
        while not self.watch.concern and count < 10**6:
            self.watch.add(self._episodes(returns, pace))
            count += self._batch
        return count

    def _episodes(self, returns: Returns, pace: float) -> Array:
        times, episodes = self._now + pace * np.arange(1, self._batch + 1), np.zeros(self._batch, sighting_type(0))
        episodes["least"] = episodes["most"] = returns(times)
        episodes["started"], episodes["version"], self._now = 1e9 * times, 2, times[-1]
        self.earned += episodes["least"].sum()
        return episodes

    def _compare(self, contest: Contest, episodes: Array) -> None:
        chosen = self._rng.random(len(episodes)) < self._share
        spoiled = chosen & (self._rng.random(len(episodes)) > self._fallback)
        self.lost += episodes["least"][spoiled].sum()
        episodes["least"][spoiled], episodes["version"][chosen], episodes["split"], episodes["share"] = (
            0,
            1,
            1,
            self._share,
        )
        contest.add(episodes, self._limits, self._settings.episode_budget("canary"))
        self._share = contest.share(self._share)
        if contest.verdict:
            self.revoked += contest.verdict == "better"
            self._contest, self.watch.memory = None, self.watch.memory.lowered()


def swinging(rng: np.random.Generator, factor: float = 1, swing: float = 0.3, rate: float = 0.3) -> Returns:
    return lambda times: 1.0 * (rng.random(len(times)) < factor * rate * (1 + swing * np.sin(2 * np.pi * times / DAY)))


def revenue(rng: np.random.Generator) -> Returns:
    """3% of users spend a log-normal sum, which gives a mean of 1.83."""
    return lambda times: (rng.random(len(times)) < 0.03) * np.minimum(rng.lognormal(3.39, 1.2, len(times)), 10_000)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=100)
    runs, rng, pace, rows = parser.parse_args().runs, np.random.default_rng(0), DAY / 100_000, []

    def hopping(times: Array) -> Array:
        return np.where(
            rng.random(len(times)) < 0.2, rng.uniform(0, 3000, len(times)), rng.normal(3400, 50, len(times))
        )

    steady: dict[str, tuple[Site, Returns, int]] = {
        "Hopper-like, one fall in five": (Site((-100, 4500), None, None), hopping, 300_000),
        "Coin flips": (Site((0, 1), None, None), swinging(rng, swing=0, rate=0.5), 300_000),
        "Clicks at 2%": (Site((0, 1), 1, None), swinging(rng, swing=0, rate=0.02), 30_000_000),
        "Revenue": (Site((0, 10_000), 1, None), revenue(rng), 30_000_000),
    }
    for name, (site, returns, count) in steady.items():
        site.play(returns, count, pace)
        rows.append((f"Needless splits in {count:,} episodes: {name}", f"{site.splits}"))
    rows.append(
        ("Decisions until revenue that falls to zero is noticed", f"{site.until_a_drop(np.zeros_like, pace):,}")
    )

    for fallback in (0.8, 0.97):
        (site := Site((0, 1), 1, None, fallback)).play(swinging(rng), 3_000_000, pace)
        cost = f"{site.splits} splits, which cost {site.lost / site.earned:.2%}"
        rows.append((f"A month with a daily swing of 30%, and a fallback worth {fallback:.0%}", cost))
    site.play(swinging(rng), 22_000, pace)
    rows.append(
        (
            "Decisions until a fall of a quarter at the peak is noticed",
            f"{site.until_a_drop(swinging(rng, 0.75), pace):,}",
        )
    )

    sites = [Site((0, 1), 1, 0.37, 0.29 / 0.37, seed) for seed in range(runs)]
    for site in sites:
        site.play(swinging(rng, swing=0, rate=0.37), 50_000, pace)
        site.earned = 0
        site.play(swinging(rng, 0.7, swing=0, rate=0.37), 200_000, pace)
    stays, cost = sum(not site.revoked for site in sites), f"{np.mean([site.lost / site.earned for site in sites]):.2%}"
    rows.append(("Every policy loses 30% for a weekend", f"The best stays in {stays} of {runs}, at a cost of {cost}"))
    table(["Case", "Result"], rows)


if __name__ == "__main__":
    main()
