"""Median episodes to pass with the doubly robust estimator and with plain importance sampling, on the same logs."""

import argparse
import math

import numpy as np

from benchmarks import table
from benchmarks.steering import Steering
from spar.certification.judge import Judge
from spar.certification.off_policy import Evaluator
from spar.certification.stats.projection import episodes_to_pass
from spar.claims import Claim
from spar.policy.runner import Runner
from spar.task import Terms

EARLIER_EPISODES = 2000
CASES = {
    "Discrete": Steering("discrete"),
    "Gaussian": Steering("gaussian"),
    "Discrete, rewards as clicks": Steering("discrete", clicks=True),
}


def compare(steering: Steering, share: float, runs: int) -> tuple[float, float, float]:
    logging, candidate, rng = steering.policy(0.5), steering.policy(2), np.random.default_rng(0)
    floor, runner, costs = share * steering.truth(candidate)[0], Runner(logging), []
    plain = Claim(terms=Terms(task=steering.task), floor=floor, delta=0.0025, source="off_policy")
    for _ in range(runs):
        evaluator = Evaluator(candidate, steering.task, lambda _: runner)
        earlier = steering.play(logging, EARLIER_EPISODES, rng)
        robust, pilot = evaluator.prepare(plain.replace(estimator="doubly_robust"), earlier)
        judges = Judge(plain), Judge(robust)
        while not all(judge.decision for judge in judges):
            log = steering.play(logging, 1000, rng)
            for judge in (judge for judge in judges if not judge.decision):
                judge.add(evaluator.outcomes(log, judge.claim.margin))
        passes = [j.episodes if j.decision and j.decision[0] == "pass" else math.inf for j in judges]
        costs.append([*passes, episodes_to_pass(robust, pilot)])
    weighted, doubly_robust, planned = np.median(costs, axis=0)
    return weighted, doubly_robust, planned


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=40)
    runs, rows = parser.parse_args().runs, []
    for name, steering in CASES.items():
        for share in (0.9, 0.95):
            plain, robust, planned = compare(steering, share, runs)
            rows.append(
                (name, f"{share:.0%}", f"{plain:,.0f}", f"{robust:,.0f}", f"{robust / plain:.2f}", f"{planned:,.0f}")
            )
    table(["Task", "Floor", "Importance sampling", "Doubly robust", "Ratio", "Planned"], rows)


if __name__ == "__main__":
    main()
