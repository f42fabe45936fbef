"""How far d3rlpy's fine-tuning recipes get on Hopper in a given time, on one core, with its default settings."""

import argparse
import time
from itertools import count
from pathlib import Path
from typing import Any

import d3rlpy
import gymnasium
import h5py
import numpy as np
import torch

from benchmarks import table
from benchmarks.runs import score

ENV = "Hopper-v5"
RECIPES = ("AWAC", "IQL", "TD3PlusBC")
ROUND = 2000
"""Online steps between evaluations, whose time is not counted."""


def fine_tune(name: str, path: Path, pretraining: int, seconds: float) -> tuple[float, float, int]:
    """The best score, the seconds that it took, and the online steps in all. It stops at a score of 90."""
    d3rlpy.seed(0)
    with h5py.File(path) as file:
        keys = "observations", "actions", "rewards", "terminals", "timeouts"
        *columns, terminals, timeouts = (file[key][:] for key in keys)
    data, env = d3rlpy.dataset.MDPDataset(*columns, terminals, timeouts & ~terminals), gymnasium.make(ENV)
    quiet = {"logger_adapter": d3rlpy.logging.NoopAdapterFactory(), "show_progress": False}
    algorithm: Any = getattr(d3rlpy.algos, f"{name}Config")().create(device="cpu:0")
    buffer = d3rlpy.dataset.create_fifo_replay_buffer(1_000_000, episodes=data.episodes)
    noise = d3rlpy.algos.NormalNoise(std=0.1) if name == "TD3PlusBC" else None
    spent, best = 0.0, (-np.inf, 0.0)
    for steps in count(0, ROUND):
        began = time.monotonic()
        if steps:
            algorithm.fit_online(env, buffer, noise, n_steps=ROUND, n_steps_per_epoch=ROUND, **quiet)
        else:
            algorithm.fit(data, n_steps=pretraining, n_steps_per_epoch=pretraining, **quiet)
        spent += time.monotonic() - began
        best = max(best, (score(ENV, d3rlpy.metrics.evaluate_qlearning_with_environment(algorithm, env, 5)), spent))
        if best[0] >= 90 or spent > seconds:
            break
    return *best, steps


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset", type=Path)
    parser.add_argument("--recipes", nargs="+", default=RECIPES)
    parser.add_argument("--pretraining", type=int, default=5000, help="updates")
    parser.add_argument("--seconds", type=float, default=300)
    given = parser.parse_args()
    torch.set_num_threads(1)
    results = {name: fine_tune(name, given.dataset, given.pretraining, given.seconds) for name in given.recipes}
    rows = [(name, f"{best:.0f}", f"{at:.0f}", steps) for name, (best, at, steps) in results.items()]
    table(["Config", "Best score", "After seconds", "Online steps in all"], rows)


if __name__ == "__main__":
    main()
