"""Median episodes to pass, beside the information limit and Hoeffding's bound."""

import argparse
import math
from pathlib import Path

import numpy as np
from scipy import optimize, stats

from benchmarks import table
from spar.arrays import Array
from spar.certification import outcomes
from spar.certification.judge import Judge
from spar.claims import Claim
from spar.data.tables import read_table
from spar.task import PRESETS, Task, Terms


def information_limit(returns: Array, floor: float, low: float, delta: float) -> float:
    """No valid test can average fewer episodes than ln(1/δ) over the best bet's growth."""
    gains = (returns - low) / (floor - low) - 1
    best = optimize.minimize_scalar(lambda log_c: -np.log1p(np.exp(log_c) * gains).mean(), bounds=(-20, -1e-9))
    return math.log(delta) / float(best.fun)


def hoeffding_episodes(mean: float, floor: float, limits: tuple[float, float], delta: float) -> int:
    """The sample that passes half of the time. Choosing it takes knowing the true mean."""
    return math.ceil(-math.log(delta) / 2 * ((limits[1] - limits[0]) / (mean - floor)) ** 2)


def median_episodes(returns: Array, floor: float, limits: tuple[float, float], delta: float, runs: int) -> float:
    """Episodes are drawn from `returns` with replacement. A run that ends in a fail counts as endless."""
    claim = Claim(terms=Terms(task=Task(return_range=limits)), floor=floor, delta=delta, source="returns")
    rng, population, costs = np.random.default_rng(0), outcomes.of_returns(returns, limits), []
    for _ in range(runs):
        judge = Judge(claim)
        while not judge.decision:
            judge.add(rng.choice(population, 256 + judge.episodes // 4))
        costs.append(judge.episodes if judge.decision[0] == "pass" else math.inf)
    return float(np.median(costs))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("tables", nargs="+", type=Path, help="tables of returns, with the task in the file's name")
    parser.add_argument("--delta", type=float, default=0.0025, help="by default that of a workspace's fourth trial")
    parser.add_argument("--runs", type=int, default=400)
    arguments = parser.parse_args()
    groups: dict[str, list[tuple[Array, tuple[float, float]]]] = {
        "MuJoCo": [
            (read_table(path, ["return"]).numbers("return"), preset.return_range)
            for path in arguments.tables
            for name, preset in PRESETS.items()
            if name.partition("-")[0] in path.name
        ],
        "Coin flips": [(np.arange(2.0), (0, 1))],
        "Clicks at 2%": [((np.arange(50) == 0).astype(float), (0, 1))],
    }
    rows = []
    for name, cases in groups.items():
        figures = np.empty((3, len(cases), 3))
        for index, share in enumerate((0.8, 0.9, 0.95)):
            for at, (returns, limits) in enumerate(cases):
                floor, delta = share * returns.mean(), arguments.delta
                figures[index, at] = (
                    median_episodes(returns, floor, limits, delta, arguments.runs),
                    information_limit(returns, floor, limits[0], delta),
                    hoeffding_episodes(returns.mean(), floor, limits, delta),
                )
        for label, part in zip(("80%", "90%", "95%", "all"), (*figures, figures.reshape(-1, 3)), strict=True):
            ours, limit, hoeffding = stats.gmean(part)
            rows.append(
                (name, label, f"{ours:,.0f}", f"{limit:,.0f}", f"{ours / limit:.2f}", f"{hoeffding / ours:.1f}")
            )
    table(["Returns", "Floor", "spar", "Limit", "spar / limit", "Hoeffding / spar"], rows)


if __name__ == "__main__":
    main()
