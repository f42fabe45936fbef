"""The live monitor: how soon it rolls back when Hopper's physics change, through the real server and controller."""

import argparse
import tempfile
import time
from pathlib import Path
from typing import Any

import gymnasium
import numpy as np

from benchmarks.faults import until
from benchmarks.serving import contestants
from benchmarks.serving.load import started
from spar import Client
from spar.columns import concatenated, numbers
from spar.controller import actions
from spar.controller.candidates.submitting import submit
from spar.controller.terminal import number, say
from spar.controller.workspace.init import create_workspace
from spar.joining.checkpoint import EPISODES
from spar.joining.joined import Cursor
from spar.settings import Settings
from spar.task import Task

HOPPER = Task(env="Hopper-v5").with_preset()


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
            time.sleep(1)
            before = client.play(env, 30)
            env.unwrapped.model.geom_friction[:, 0] *= friction
            env.unwrapped.model.body_mass[:] *= mass
            count = 0
            while workspace.ledger.state().head.incumbent == 2 and count < 1000:
                count += len(client.play(env, 1))
                time.sleep(0.3)  # a real robot's episode takes seconds, and here a tenth of one
        rows = concatenated(Cursor(workspace.joined().catch_up(), EPISODES).read()).slice(len(before))
    returns, versions = numbers(rows, "return", 0.0), numbers(rows, "version")
    means = [number(float(np.mean(own))) for own in (before, returns[versions == 2], returns[versions == 1])]
    say(
        f"Version 2 fell from {means[0]} to {means[1]}, and version 1 averaged {means[2]}.",
        f"The rollback took {(versions == 2).sum()} episodes of version 2, and {(versions == 1).sum()} of version 1.",
    )


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("old", type=Path, help="a Hopper policy")
    parser.add_argument("new", type=Path, help="a better one, which the change makes fall")
    parser.add_argument("--floor", type=float, required=True)
    parser.add_argument("--friction", type=float, default=1, help="a factor")
    parser.add_argument("--mass", type=float, default=1, help="likewise")
    changed_physics(**vars(parser.parse_args()))


if __name__ == "__main__":
    main()
