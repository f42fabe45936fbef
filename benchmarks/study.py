"""The SPaR paper's study: each reset, gated or not, with or without offline replay, from a sound or a corrupted head.

It goes seed by seed, so it can be stopped at any time and resumed.
"""

import argparse
from collections import defaultdict
from collections.abc import Iterator
from itertools import product
from pathlib import Path
from typing import NamedTuple, get_args

import numpy as np
import torch
from matplotlib.figure import Figure

from benchmarks import corridor, table
from benchmarks.runs import Result, Run, perform_all, score, task_of
from spar.data.loading import read_dataset
from spar.settings import Reset, Settings
from spar.simulation.environment import spaces_of
from spar.training.networks.actor import Actor
from spar.training.pretraining import pretrain

BUDGETS = {"corridor": 4000, "Hopper-v5": 12_000}
COMMON = ("training.updates_per_step=2", "training.checkpoint_updates=4000", "gate.calibration_seconds=5")
FEW_RESETS = ("lora", "heads", "full")
"""Those that also run without offline replay, and on the other data sets."""
SENSITIVITIES = ('gate.epsilon="1%"', 'gate.epsilon="20%"', "gate.max_episodes=20", "gate.max_episodes=200")


class Measures(NamedTuple):
    """In points of normalised score, as the paper defines them. The baseline is the floor."""

    stability: float
    """How far the worst version that was switched to fell under it."""
    plasticity: float
    improvement: float
    recovery: float
    """Steps until a deployed version was at or over it."""


def first_policies(env: str, dataset: Path, seed: int, folder: Path) -> dict[str, Path]:
    """A pretrained policy, and the same with noise as large as its weights added to its head."""
    paths = {head: folder / f"{dataset.stem}-{seed}-{head}.onnx" for head in ("sound", "corrupted")}
    if not paths["corrupted"].exists():
        task, settings = task_of(env), Settings.layered({"training": {"seed": seed, "device": "cpu"}})
        data = read_dataset(dataset, task.horizon)
        policy, _ = pretrain(data, spaces_of(task, folder), settings, lambda _: None)
        paths["sound"].write_bytes(policy.graph)
        weight = (actor := Actor(policy)).layers[-1].weight.data
        weight += torch.randn_like(weight) * weight.std() * (8 if env == "corridor" else 1)  # logits are far apart
        paths["corrupted"].write_bytes(actor.export(data.episodes[0].observations).graph)
    return paths


def plan(env: str, dataset: Path, seed: int, folder: Path, whole_grid: bool) -> Iterator[Run]:
    def run(head: str, reset: str, gated: bool, *more: str) -> Run:
        settings = (*COMMON, f'training.reset="{reset}"', *more)
        return Run(env, str(policies[head]), str(dataset), seed, BUDGETS[env], settings, gated)

    policies = first_policies(env, dataset, seed, folder)
    if not whole_grid:
        yield from (run("sound", reset, gated) for reset, gated in product(FEW_RESETS, (True, False)))
        return
    for head, reset, gated in product(policies, get_args(Reset), (True, False)):
        yield run(head, reset, gated)
        if reset in FEW_RESETS:
            yield run(head, reset, gated, "training.offline_share=0")
    yield from (run("sound", "lora", True, setting) for setting in SENSITIVITIES)


def measures(result: Result) -> Measures:
    env, deployed = result["run"]["env"], result["deployed"]
    scores, floor = np.array([score(env, version["return"]) for version in deployed]), score(env, result["floor"])
    recovery = next((version["steps"] for version, at in zip(deployed, scores, strict=True) if at >= floor), np.inf)
    return Measures((scores[1:] - floor).min(initial=0), np.ptp(scores), scores.max() - floor, recovery)


class Cell(NamedTuple):
    data: str
    head: str
    reset: str
    setting: str
    gated: bool


def cell_of(result: Result) -> Cell:
    run = result["run"]
    reset, *more = (line.partition(".")[2].replace('"', "") for line in run["settings"][len(COMMON) :])
    return Cell(run["dataset"], run["policy"].rpartition("-")[2], reset[6:], "".join(more), run["gated"])


def summary(each: list[Measures]) -> list[str]:
    """Means, with the least and the most."""
    if not each:
        return [""] * len(Measures._fields)
    *points, recovery = np.array(each).T
    spreads = [
        f"{round(c.mean())}" + f" ({round(c.min())} to {round(c.max())})" * bool(np.ptp(c.round())) for c in points
    ]
    recovered = recovery[np.isfinite(recovery)]
    return [*spreads, f"{len(recovered)}/{len(each)}" + (f" at {np.median(recovered):,.0f}" if recovered.any() else "")]


def report(results: list[Result], picture: Path) -> None:
    cells: dict[Cell, list[Measures]] = defaultdict(list)
    pooled: dict[Cell, list[Measures]] = defaultdict(list)
    for result in results:
        cells[cell := cell_of(result)].append(measures(result))
        if cell.reset in FEW_RESETS:
            pooled[cell._replace(reset=", ".join(FEW_RESETS))].append(measures(result))
    names = [f"{gate} {name}" for gate in ("Gated", "Ungated") for name in Measures._fields]
    for groups in (cells, pooled):
        rows = [
            (*cell[:4], *summary(groups[cell]), *summary(groups.get(cell._replace(gated=False), [])))
            for cell in sorted(groups)
            if cell.gated
        ]
        table(["Data", "Head", "Reset", "Setting", *names], rows)
    bounded = [version for result in results for version in result["deployed"] if version["lower_bound"] is not None]
    covered = sum(version["lower_bound"] <= version["return"] for version in bounded)
    print(f"{covered} of {len(bounded)} lower bounds are under the measured mean.")

    datasets = sorted({cell.data for cell in cells})
    figure = Figure(figsize=(3.2 * len(datasets), 3.4), layout="constrained")
    for axes, dataset in zip(figure.subplots(1, len(datasets), squeeze=False)[0], datasets, strict=True):
        for gated, (head, marker) in product((False, True), (("sound", "o"), ("corrupted", "x"))):
            dots = [m for c, each in cells.items() if (c.data, c.head, c.gated) == (dataset, head, gated) for m in each]
            drops, gains = [-m.stability for m in dots], [m.improvement for m in dots]
            label = f"{'gated' if gated else 'ungated'}, {head} head"
            axes.scatter(drops, gains, c="C0" if gated else "C3", marker=marker, alpha=0.5, label=label)
        axes.set(title=dataset, xlabel="Worst drop under the floor")
    figure.axes[0].set(ylabel="Best improvement on the floor")
    figure.axes[0].legend(fontsize=8)
    figure.savefig(picture, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path, help="for the results, the plot and the first policies")
    parser.add_argument("hopper", type=Path, nargs="*", help="data sets: the first gets the whole grid")
    parser.add_argument("--seeds", type=int, nargs="*", default=[0, 1, 2])
    parser.add_argument("--jobs", type=int)
    arguments = parser.parse_args()
    folder = arguments.folder
    folder.mkdir(exist_ok=True)
    corridor.write_dataset(folder / "corridor.hdf5")
    cases = [("Hopper-v5", path, not at) for at, path in enumerate(arguments.hopper)]
    for seed in arguments.seeds:
        for env, dataset, whole_grid in (*cases, ("corridor", folder / "corridor.hdf5", True)):
            perform_all(folder / "study.jsonl", list(plan(env, dataset, seed, folder, whole_grid)), arguments.jobs)
    report(perform_all(folder / "study.jsonl", [], 1), folder / "study.png")


if __name__ == "__main__":
    main()
