"""The deployed score after a budget of steps, with the real trainer, gate and experience log in one process.

Each run is a line of the results file, and one that is already there is not run again.
"""

import argparse
import json
import os
import tempfile
import time
import tomllib
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import closing
from multiprocessing import get_context
from pathlib import Path
from typing import Any

import numpy as np

from benchmarks.ungated import deploy_unexamined
from controller.founding import found
from controller.loop import Controller
from controller.terminal import table
from spar import seeds
from spar.episodes import Episode
from spar.experience import ExperienceWriter
from spar.runner import Runner
from spar.settings import Settings
from spar.simulator import Simulators
from spar.task import Task
from spar.workspace import Workspace
from training import Trainer

REFERENCES = {"Hopper-v5": (-20.27, 3234.3), "HalfCheetah-v5": (-280.18, 12135.0), "Walker2d-v5": (1.63, 4592.3)}
"""The returns that D4RL scores as 0 and as 100."""
MEASURED_EPISODES = 10
Run = dict[str, Any]


def log_as_live(writer: ExperienceWriter, episode: Episode, version: int) -> None:
    steps, (*rewards, last) = len(episode), episode.rewards.tolist()
    writer.append(
        episode_id=["robot"] * steps,
        step=list(range(steps)),
        version=version,
        observation=episode.observations,
        action=episode.actions,
        previous_reward=[None, *rewards],
    )
    end = "terminated" if episode.terminated else "truncated"
    writer.append(
        episode_id=["robot"], step=steps, observation=episode.final_observation, previous_reward=last, end=end
    )


def learn(workspace: Workspace, run: Run) -> list[tuple[int, int, float]]:
    """Returns each deployed version with the steps and seconds at which it came. The trainer waits for verdicts."""
    simulators, writer = Simulators(workspace.settings.task, workspace.folder), ExperienceWriter(workspace.experience)
    trainer, rng, began = Trainer(workspace), np.random.default_rng([5, run["seed"]]), time.monotonic()
    history, feed = [(1, 0, 0.0)], trainer.feed
    with closing(Controller(workspace)) as controller:
        while feed.steps < run["steps"]:
            if not trainer.tick() or feed.live_steps < feed.simulator_steps:
                version = history[-1][0]
                (episode,) = simulators.run(Runner(workspace.policy(version)), [int(rng.integers(len(seeds.TRAINING)))])
                log_as_live(writer, episode, version)
            while (state := workspace.ledger.state()).candidates:
                controller.tick() if run["gated"] else workspace.ledger.apply(deploy_unexamined, "benchmark")
            if state.head.incumbent != history[-1][0]:
                history.append((state.head.incumbent, feed.steps, time.monotonic() - began))
    writer.close()
    return history


def perform(run: Run) -> Run:
    task, start = Task(env=run["env"]).with_preset(), Path(run["start"])
    policy = start if start.suffix == ".onnx" else None
    ours = {
        "task": task.model_dump(),
        "gate": {"workers": 1},
        "promotion": {"approval": "automatic"},
        "training": {"seed": run["seed"], "dataset": None if policy else start},
    }
    with tempfile.TemporaryDirectory() as folder:
        workspace = found(Path(folder), Settings.layered(ours, tomllib.loads("\n".join(run["settings"]))), policy)
        history, simulators = learn(workspace, run), Simulators(task, Path())
        state, deployed = workspace.ledger.state(), []
        for version, steps, seconds in history:
            fresh = np.random.default_rng().integers(len(seeds.TRAINING), size=MEASURED_EPISODES).tolist()
            mean = np.mean([e.total(task) for e in simulators.run(Runner(workspace.policy(version)), fresh)])
            deployed.append({"version": version, "steps": steps, "seconds": round(seconds), "return": float(mean)})
        trials = [workspace.ledger.trial(number) for number in range(1, state.head.trials + 1)]
    episodes = sum(trial.result["episodes"] for trial in trials if trial.result and trial.purpose == "certification")
    return {"run": run, "floor": state.floor and state.floor.value, "episodes": episodes, "deployed": deployed}


def row(result: Run) -> list[object]:
    run, (first, *promoted) = result["run"], result["deployed"]
    low, high = REFERENCES[run["env"]]
    scores = [100 * (version["return"] - low) / (high - low) for version in (first, *promoted)]
    to_ninety = next((v["seconds"] for v, score in zip(result["deployed"], scores, strict=True) if score >= 90), "-")
    under = sum(version["return"] < result["floor"] for version in promoted)
    name = " ".join([Path(run["start"]).stem, *run["settings"], *["ungated"] * (not run["gated"])])
    return [
        name,
        run["seed"],
        f"{scores[0]:.0f}",
        f"{scores[-1]:.0f}",
        len(promoted),
        under,
        result["episodes"],
        to_ninety,
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("results", type=Path)
    parser.add_argument("cases", nargs="*", metavar="ENV=FILE", help="a data set, or an ONNX policy, to start from")
    parser.add_argument("--seeds", type=int, nargs="+", default=[0, 1, 2])
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--set", action="append", default=[], help="a line of TOML, such as training.simulator_steps=0")
    parser.add_argument("--ungated", action="store_true")
    parser.add_argument("--jobs", type=int, default=os.cpu_count())
    arguments = parser.parse_args()
    arguments.results.touch()
    results = [json.loads(line) for line in arguments.results.read_text().splitlines()]
    common = {"steps": arguments.steps, "settings": arguments.set, "gated": not arguments.ungated}
    runs = [
        common | {"env": env, "start": str(Path(start).resolve()), "seed": seed}
        for seed in arguments.seeds
        for env, start in (case.split("=", 1) for case in arguments.cases)
    ]
    done = [result["run"] for result in results]
    with ProcessPoolExecutor(arguments.jobs, get_context("spawn")) as pool:
        for job in as_completed([pool.submit(perform, run) for run in runs if run not in done]):
            results.append(job.result())
            with arguments.results.open("a") as file:
                print(json.dumps(results[-1]), file=file)
    header = ["Run", "Seed", "Start", "Final", "Promotions", "Under the floor", "Evidence episodes", "Seconds to 90"]
    table(header, sorted(map(row, results), key=str))


if __name__ == "__main__":
    main()
