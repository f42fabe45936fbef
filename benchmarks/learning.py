"""The deployed score after a budget of steps, from a data set or a policy."""

import argparse
from itertools import product
from pathlib import Path

from benchmarks import table
from benchmarks.runs import Result, Run, perform_all, score


def row(result: Result) -> list[object]:
    run, deployed = result["run"], result["deployed"]
    scores = [score(run["env"], version["return"]) for version in deployed]
    to_ninety = next((version["seconds"] for version, at in zip(deployed, scores, strict=True) if at >= 90), "-")
    under = sum(version["return"] < result["floor"] for version in deployed[1:])
    name = " ".join([run["policy"] or run["dataset"], *run["settings"], *["ungated"] * (not run["gated"])])
    figures = (f"{scores[0]:.0f}", f"{scores[-1]:.0f}", len(deployed) - 1, under, result["episodes"], to_ninety)
    return [name, run["seed"], *figures]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path, help="a run that is already in this file is not run again")
    parser.add_argument("cases", nargs="*", metavar="ENV=FILE", help="a data set, or an ONNX policy, to start from")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--set", action="append", default=[], help="a line of TOML, such as training.simulator_steps=0")
    parser.add_argument("--ungated", action="store_true")
    parser.add_argument("--jobs", type=int)
    given = parser.parse_args()
    runs = []
    for seed, case in product(given.seeds, given.cases):
        env, start = case.split("=", 1)
        policy, dataset = (start, None) if start.endswith(".onnx") else (None, start)
        runs.append(Run(env, policy, dataset, seed, given.steps, tuple(given.set), not given.ungated))
    header = ["Run", "Seed", "Start", "Final", "Promotions", "Under the floor", "Evidence episodes", "Seconds to 90"]
    table(header, sorted(map(row, perform_all(given.results, runs, given.jobs)), key=str))


if __name__ == "__main__":
    main()
