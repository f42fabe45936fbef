"""Comparisons with the incumbent on simulated traffic: false passes, and the episodes that a pass takes.

`cost` runs GrowthBook's `gbstats` on the same rows. Install it with `pip install --no-deps gbstats`.
"""

import argparse
import importlib
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from benchmarks import table
from benchmarks.steering import linear_policy
from spar.arrays import Array
from spar.certification.comparing import Asked, paired
from spar.certification.drawing import draw
from spar.certification.evidence.split_design import design_for, predictor
from spar.certification.judge import Judge
from spar.certification.off_policy import Evaluator, Log
from spar.certification.outcomes import Batches, of_returns
from spar.certification.split import SplitRows, enrolled_type
from spar.claims import Claim, Verdict
from spar.columns import nested
from spar.settings import GateSettings, PolicySettings
from spar.task import Task, Terms

Rng = np.random.Generator
CLICKS, HOPPER = Task(return_range=(0, 1), horizon=1), Task(return_range=(-100, 4500))
RANGES = {"Hopper": (-100, 4500), "Walker2d": (-300, 8000), "HalfCheetah": (-2000, 18000)}


class Visits(NamedTuple):
    """Some episodes, with what each policy would earn in them."""

    theirs: Array
    ours: Array
    observations: Array | None = None
    units: Array | None = None
    lost: Array | None = None


World = Callable[[int, int, Rng], Visits]
"""The visits from a first one, up to a count."""


def claim_of(task: Task, source: str, delta: float, budget: int) -> Claim:
    return Claim(terms=Terms(task=task), floor=None, delta=delta, source=source, max_episodes=budget)


def decided(claim: Claim, batches: Batches) -> tuple[Verdict, int]:
    """Only under a workspace's rules does it give up early, which can only take passes away."""
    judge = Judge(claim)
    if claim.comparison and claim.comparison.no_slide:
        drawing = draw(judge, (part for own in batches for part in np.array_split(own, 4)), lambda *_: None)
        try:
            while True:
                next(drawing)
        except StopIteration as end:
            return end.value.verdict, judge.episodes
    for batch in batches:
        judge.add(batch)
        if judge.decision:
            return judge.decision[0], judge.episodes
    return "inconclusive", judge.episodes


def rows_of(visits: Visits) -> pa.Table:
    count = len(visits.theirs)
    seen = np.zeros(count) if visits.observations is None else visits.observations
    columns = {
        "steps": np.ones(count, int),
        "started": np.arange(count),
        "observations": nested(nested(seen, np.ones(count, int)), np.ones(count, int)),
    }
    return pa.table(columns | ({} if visits.units is None else {"unit": visits.units.astype(str)}))


def split_trial(
    world: World,
    task: Task,
    asked: Asked,
    rng: Rng,
    *,
    delta: float = 0.05,
    budget: int,
    batch: int,
    shares: tuple[float, ...] = (0.5,),
    pilot: int = 40_000,
    seen: list[tuple[Array, Array]] | None = None,
) -> tuple[Verdict, int]:
    """Each batch is a window, and takes the next share. `seen` collects the rows, for a peer."""
    limits, earlier = task.declared_range, world(-pilot, pilot, rng)
    outcomes = of_returns(earlier.theirs, limits)
    claim = design_for(claim_of(task, "canary", delta, budget), asked, rows_of(earlier), outcomes, GateSettings())
    predict = predictor(rows_of(earlier), outcomes) if claim.split and claim.split.predicted else None

    def batches() -> Batches:
        rows = SplitRows(claim)
        for window in range(40 * budget // batch):
            visits, episodes = (
                world(window * batch, batch, rng),
                np.zeros(batch, enrolled_type(claim.terms.requirements)),
            )
            episodes["share"] = share = shares[min(window, len(shares) - 1)]
            coins = rng.random(batch) if visits.units is None else rng.random(visits.units.max() + 1)[visits.units]
            episodes["chosen"], lost = coins < share, np.zeros(batch, bool) if visits.lost is None else visits.lost
            returns = np.where(episodes["chosen"], visits.ours, visits.theirs)
            episodes["outcome"], episodes["most"] = (
                of_returns(np.where(lost, limits[0], returns), limits),
                np.where(lost, limits[1], returns),
            )
            episodes["unit"] = 0 if visits.units is None else visits.units + 1
            episodes["prediction"] = predict(rows_of(visits)) if predict else 0
            if seen is not None:
                seen.append((episodes["chosen"].copy(), returns))
            yield rows.add(episodes, np.full(batch, window))
            if visits.units is not None:
                yield rows.close(window)

    return decided(claim, batches())


def pairs_trial(
    world: World, task: Task, asked: Asked, rng: Rng, delta: float = 0.05, budget: int = 2000
) -> tuple[Verdict, int]:
    def pairs(count: int) -> Array:
        visits = world(0, count, rng)
        return paired(*(of_returns(own, task.declared_range) for own in (visits.ours, visits.theirs)), Terms(task=task))  # type: ignore[call-arg, arg-type]

    pilot = pairs(16)
    claim = asked.sized(claim_of(task, "shadow", delta, budget), pilot, float(pilot["control"].mean()))
    return decided(claim, (pairs(500) for _ in range(budget // 500)))


class Shop(NamedTuple):
    """Two items. The incumbent shows the first, and the candidate the second to users whose observation is negative."""

    rates: tuple[float, float]
    differing: float
    epsilon: float = 0.2
    swing: float = 0
    lost: float = 0

    def log(self, first: int, count: int, rng: Rng) -> Log:
        seen = np.where(rng.random(count) < self.differing, -1.0, 1.0)[:, None]
        actions = (rng.random(count) < self.epsilon / 2).astype(int)
        day = 1 + self.swing * np.sin(2 * np.pi * (first + np.arange(count)) / 20_000)
        rewards = 1.0 * (rng.random(count) < day * np.where((actions == 1) & (seen[:, 0] < 0), *self.rates[::-1]))
        rewards[rng.random(count) < self.lost * (rewards == 0) * (actions == 1)] = np.nan
        log_probs, ones = np.log(np.where(actions, self.epsilon / 2, 1 - self.epsilon / 2)), np.ones(count, int)
        episodes = ones, ones > 0, ones < 0, ones < 0, -ones, ones, np.zeros((count, 0))
        return Log(seen, actions, rewards, log_probs, np.ones((count, 0), bool), *episodes)

    def trial(
        self, asked: Asked, rng: Rng, delta: float = 0.05, budget: int = 40_000, pilot: int = 4000
    ) -> tuple[Verdict, int]:
        policy = linear_policy(
            [1, -1], PolicySettings(exploration="epsilon_greedy", exploration_scale=self.epsilon or 0.2)
        )
        evaluator, claim = Evaluator(policy, CLICKS), claim_of(CLICKS, "off_policy", delta, budget)
        claim, _ = evaluator.prepare(claim, self.log(-pilot, pilot, rng), asked)
        logs = (self.log(first, 10_000, rng) for first in range(0, budget, 10_000))
        return decided(claim, (evaluator.outcomes(log, 0, claim.terms) for log in logs))


def clicks(rate: float, lift: float, swing: float = 0, trend: float = 0, lost: float = 0) -> World:
    """A day is 20,000 visits, and begins with its better half."""

    def visits(first: int, count: int, rng: Rng) -> Visits:
        times = first + np.arange(count)
        chance = rate * (1 + swing * np.sin(2 * np.pi * times / 20_000) + trend * np.clip(times / 10_000, 0, 1))
        theirs, ours = (1.0 * (rng.random(count) < chance * own) for own in (1, 1 + lift))
        return Visits(theirs, ours, lost=(rng.random(count) < lost) & (ours == 0))

    return visits


def returning(lift: float, heavy: bool) -> World:
    """Each user has a click rate of their own. Heavy ones come up to a hundred times as often."""

    def visits(first: int, count: int, rng: Rng) -> Visits:
        weights = 1 / np.arange(1, 201) ** heavy
        users, rates = rng.choice(200, count, p=weights / weights.sum()), rng.beta(1, 2, 200)
        theirs, ours = (1.0 * (rng.random(count) < rates[users] * own) for own in (1, 1 + lift))
        return Visits(theirs, ours, units=users)

    return visits


def resampled(returns: Array, lift: float, falls: float = 0) -> World:
    def visits(first: int, count: int, rng: Rng) -> Visits:
        theirs, ours = rng.choice(returns, (2, count))
        return Visits(theirs, np.where(rng.random(count) < falls, 300, ours * (1 + lift)))

    return visits


def explained(first: int, count: int, rng: Rng) -> Visits:
    """The observation explains 60% of the variance, and the lift is 1%."""
    seen = rng.normal(size=count)
    theirs, ours = (mean + 0.3 * (0.6**0.5 * seen + 0.4**0.5 * rng.normal(size=count)) for mean in (1, 1.01))
    return Visits(theirs, ours, seen)


def false_passes(runs: int, _: Path | None) -> None:
    """Every candidate is worse by the margin, or by more. The margins are absolute, so that this is exact."""
    rng, steady = np.random.default_rng(0), np.random.default_rng(1).normal(3700, 10, 256)
    shop: dict[str, Any] = {"budget": 20_000, "batch": 4000, "pilot": 2000}
    falls = (3700 * 1.02 - 3700 * 0.95) / (3700 * 1.02 - 300)
    worse = Shop((0.3, 0.3 - 0.015 / 0.8 / 0.5), 0.5)
    cases: dict[str, Callable[[], tuple[Verdict, int]]] = {
        "Split: steady clicks": lambda: split_trial(clicks(0.3, -0.05), CLICKS, Asked(0.015), rng, **shop),
        "Split: a daily swing of 30%": lambda: split_trial(clicks(0.3, -0.05, 0.3), CLICKS, Asked(0.015), rng, **shop),
        "Split: a ramp during a trend": lambda: split_trial(
            clicks(0.3, -0.05, trend=0.5), CLICKS, Asked(0.015), rng, shares=(0.05, 0.2, 0.5), **shop
        ),
        "Split: returning users": lambda: split_trial(returning(-0.06, False), CLICKS, Asked("5%"), rng, **shop),
        "Split: heavy users": lambda: split_trial(returning(-0.06, True), CLICKS, Asked("5%"), rng, **shop),
        "Split: only zeros are lost": lambda: split_trial(
            clicks(0.3, -0.05, lost=0.002), CLICKS, Asked(0.015), rng, **shop
        ),
        "Split: faster, with rare falls": lambda: split_trial(
            resampled(steady, 0.02, falls), HOPPER, Asked(185), rng, budget=1000, batch=500, pilot=40
        ),
        "Seeds: faster, with rare falls": lambda: pairs_trial(resampled(steady, 0.02, falls), HOPPER, Asked(185), rng),
        "Seeds: successes": lambda: pairs_trial(clicks(0.6, -0.05), CLICKS, Asked(0.03), rng),
        "Logs: steady clicks": lambda: worse.trial(Asked(0.015), rng),
        "Logs: a daily swing of 30%": lambda: worse._replace(swing=0.3).trial(Asked(0.015), rng),
        "Logs: only the candidate's zeros are lost": lambda: worse._replace(lost=0.3).trial(Asked(0.015), rng),
        "Logs: missing support": lambda: Shop((0.3, 0), 0.1, epsilon=1e-12).trial(Asked(0.015), rng),
    }
    table(["Worse by the margin", "Passes"], [(name, _share(trial, runs)) for name, trial in cases.items()])
    rule = Asked("5%", no_slide=True)
    cases = {
        "Seeds: steady returns": lambda: pairs_trial(resampled(steady, -0.03), HOPPER, rule, rng, 0.025),
        "Seeds: successes": lambda: pairs_trial(clicks(0.6, -0.03), CLICKS, rule, rng, 0.025, 20_000),
        "Split: clicks": lambda: split_trial(
            clicks(0.3, -0.03), CLICKS, rule, rng, delta=0.025, budget=100_000, batch=4000
        ),
    }
    table(
        ["3% worse, in a workspace's first trial", "Passes"],
        [(name, _share(trial, runs)) for name, trial in cases.items()],
    )


def _share(trial: Callable[[], tuple[Verdict, int]], runs: int) -> str:
    return f"{np.mean([trial()[0] == 'pass' for _ in range(runs)]):.1%}"


def peers_episodes(
    seen: list[tuple[Array, Array]], more: Iterator[tuple[Array, Array]], margin: float, step: int
) -> float:
    """When the interval of gbstats's sequential test, with 5% on each side, first lies over the margin."""
    tests, models = (importlib.import_module(f"gbstats.{name}") for name in ("frequentist.tests", "models.statistics"))
    sums, count = np.zeros((2, 3)), 0
    for chosen, returns in chain(seen, more):
        for first in range(0, len(returns), step):
            own, values = chosen[first : first + step], returns[first : first + step]
            sums, count = (
                sums + np.transpose([np.bincount(own, values**power, 2) for power in range(3)]),
                count + len(own),
            )
            arms = (models.SampleMeanStatistic(n=int(n), sum=total, sum_squares=squares) for n, total, squares in sums)
            test = tests.SequentialTwoSidedTTest(*arms, tests.SequentialConfig(difference_type="absolute", alpha=0.1))
            if sums[:, 0].min() > 1 and test.variance > 0 and test.confidence_interval[0] > -margin:
                return count
    return np.inf


def cost(runs: int, returns: Path | None) -> None:
    rng, rows = np.random.default_rng(0), []
    noisy = Task(return_range=(-0.5, 2.5))
    splits = {
        "2% clicks, a lift of 5%": (clicks(0.02, 0.05), CLICKS, 0.001, 10_000, 200),
        "2% clicks, a lift of 20%": (clicks(0.02, 0.2), CLICKS, 0.001, 10_000, 50),
        "The observation explains 60% of the variance": (explained, noisy, 0.01, 2000, 20),
    }
    for name, (world, task, margin, batch, step) in splits.items():
        ours, theirs = [], []
        for _ in range(runs):
            seen: list[tuple[Array, Array]] = []
            verdict, count = split_trial(
                world, task, Asked(margin), rng, budget=10**6, batch=batch, pilot=10_000, seen=seen
            )
            later = ((rng.random(batch) < 0.5, world(0, batch, rng)) for _ in range(200))
            theirs.append(
                peers_episodes(seen, ((own, np.where(own, v.ours, v.theirs)) for own, v in later), margin, step)
            )
            ours.append(count if verdict == "pass" else np.inf)
        rows.append(
            (name, f"{np.median(ours):,.0f}", f"{np.median(theirs):,.0f}", f"{np.median(ours) / np.median(theirs):.2f}")
        )
    table(["Median episodes of a split", "spar", "gbstats", "Ratio"], rows)

    shops = {f"ε = {epsilon}": Shop((0.02, 0.03), 0.02, epsilon) for epsilon in (0.1, 0.2)}
    costs = {
        name: [shop.trial(Asked("5%"), rng, 0.0025, 10**6, 40_000) for _ in range(runs)] for name, shop in shops.items()
    }
    table(
        ["Logs of 2% clicks, differing in 2% of contexts", "Median decisions"],
        [(n, _median(c)) for n, c in costs.items()],
    )

    costs = {}
    for path in sorted(returns.glob("*.csv")) if returns else ():
        task, world = (
            Task(return_range=RANGES[path.stem.partition("_")[2]]),
            resampled(np.loadtxt(path, skiprows=1), 0.02),
        )
        costs[path.stem] = [pairs_trial(world, task, Asked("5%", no_slide=True), rng, 0.0025) for _ in range(runs)]
    table(["A lift of 2%", "Median pairs"], [(name, _median(own)) for name, own in costs.items()])


def _median(trials: list[tuple[Verdict, int]]) -> str:
    return f"{np.median([count if verdict == 'pass' else np.inf for verdict, count in trials]):,.0f}"


def main() -> None:
    parts = {part.__name__: part for part in (false_passes, cost)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=parts)
    parser.add_argument("--runs", type=int, default=400)
    parser.add_argument("--returns", type=Path, help="a folder of tables of returns, each named as ALGORITHM_TASK.csv")
    arguments = parser.parse_args()
    parts[arguments.part](arguments.runs, arguments.returns)


if __name__ == "__main__":
    main()
