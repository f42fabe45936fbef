"""The live monitor: false alarms on healthy returns, and how soon it rolls back when Hopper's physics change."""

import argparse
import math
import tempfile
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from benchmarks import table
from benchmarks.faults import until
from benchmarks.serving import contestants
from benchmarks.serving.load import started
from spar import Client
from spar.arrays import Array
from spar.certification.stats.detector import Detector
from spar.controller import actions
from spar.controller.candidates.submitting import submit
from spar.controller.monitor.standard import false_alarm_episodes
from spar.controller.terminal import number, say
from spar.controller.workspace.init import create_workspace
from spar.settings import MonitorSettings, Settings
from spar.task import Task

HOPPER = Task(env="Hopper-v5").with_preset()
EPISODES = 5_000_000


def false_alarms() -> None:
    rng, rows = np.random.default_rng(0), []
    hopping = np.where(rng.random(EPISODES) < 0.2, rng.uniform(0, 3000, EPISODES), rng.normal(3400, 50, EPISODES))
    cases = {
        "Hopper-like, with one fall in five": (hopping, HOPPER),
        "Coin flips": (rng.random(EPISODES) < 0.5, Task(return_range=(0, 1))),
        "Clicks at 2%, with a horizon of 1": (rng.random(EPISODES) < 0.02, Task(return_range=(0, 1), horizon=1)),
    }
    for name, (returns, task) in cases.items():
        counts, spacing = [], false_alarm_episodes(MonitorSettings(), task)
        for share in (1, 0.95):
            level, at, alarms = share * float(returns.mean()), 0, 0
            detector = Detector(level, task.declared_range, spacing)
            while at < EPISODES:
                at += detector.add(returns[at : at + 2000].astype(float)) or 2000
                if detector.alarmed:
                    detector, alarms = Detector(level, task.declared_range, spacing), alarms + 1
            counts.append(f"{10_000 * alarms / EPISODES:.3f}")
        rows.append((name, *counts))
    table(["False alarms in 10,000 episodes", "At the floor", "With the floor 5% under"], rows)


def fewest_episodes(returns: Array, floor: float, spacing: int) -> float:
    """For the best single bet, chosen with hindsight."""
    shortfalls = (HOPPER.declared_range[1] - returns) / (HOPPER.declared_range[1] - floor)
    return math.log(spacing) / float(np.log1p(np.outer(np.linspace(0.01, 1, 100), shortfalls - 1)).mean(axis=1).max())


def changed_physics(old: Path, new: Path, floor: float, friction: float, mass: float) -> None:
    env: Any = gymnasium.make("Hopper-v5")
    with tempfile.TemporaryDirectory() as folder:
        workspace = create_workspace(
            Path(folder), Settings.layered({"task": HOPPER.model_dump(), "gate": {"floor": floor}}), old
        )
        controller = started([*contestants.SPAR, "control", "--dir", folder, "--port", "PORT"], "/healthz")
        with controller, contestants.spar(workspace) as server, Client(f"http://127.0.0.1:{server.port}") as client:
            submit(workspace, str(new), "benchmark")
            until(lambda: workspace.ledger.state().versions[2].verdict)
            actions.approve(workspace, 2, None, "", "benchmark")
            until(lambda: client.decide(env.reset()[0]).version == 2)
            before = client.play(env, 30)
            env.unwrapped.model.geom_friction[:, 0] *= friction
            env.unwrapped.model.body_mass[:] *= mass
            after: list[float] = []
            while workspace.ledger.state().head.incumbent == 2 and len(after) < 1000:
                after += client.play(env, 1)
            until(lambda: client.decide(env.reset()[0]).version == 1)
            restored = client.play(env, 10)
    spacing = false_alarm_episodes(MonitorSettings(), HOPPER)
    limit = fewest_episodes(np.array(after), floor, spacing)
    means = [number(float(np.mean(returns))) for returns in (before, after, restored)]
    say(
        f"Version 2 fell from {means[0]} to {means[1]}. Back on version 1, episodes average {means[2]}.",
        f"The rollback took {len(after)} episodes. The best single bet needs {limit:.1f}: {len(after) / limit:.2f} ×.",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("old", type=Path, help="a Hopper policy")
    parser.add_argument("new", type=Path, help="a better one, which the change makes fall")
    parser.add_argument("--floor", type=float, required=True)
    parser.add_argument("--friction", type=float, default=1, help="a factor")
    parser.add_argument("--mass", type=float, default=1, help="likewise")
    changed_physics(**vars(parser.parse_args()))
    false_alarms()


if __name__ == "__main__":
    main()
