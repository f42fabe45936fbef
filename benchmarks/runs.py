"""One run of the real trainer, gate and experience log in one process, and many runs that can be resumed."""

import json
import tempfile
import time
import tomllib
from collections.abc import Sequence
from concurrent.futures import ProcessPoolExecutor, as_completed
from contextlib import closing
from multiprocessing import get_context
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from benchmarks import corridor
from benchmarks.ungated import deploy_unexamined
from spar.controller.loop import Controller
from spar.controller.workspace.init import create_workspace
from spar.episodes import Episode
from spar.experience import ExperienceWriter
from spar.policy.runner import Runner
from spar.settings import Settings
from spar.simulation import seeds
from spar.simulation.rollouts import Simulators
from spar.task import Task
from spar.training.trainer import Trainer
from spar.workspace import Workspace

REFERENCES = {
    "Hopper-v5": (-20.27, 3234.3),
    "HalfCheetah-v5": (-280.18, 12135.0),
    "Walker2d-v5": (1.63, 4592.3),
    "corridor": (0, max(corridor.PAYOUTS)),
}
"""The returns that score 0 and 100. For the MuJoCo tasks they are D4RL's."""
Result = dict[str, Any]


class Run(NamedTuple):
    env: str
    policy: str | None
    dataset: str | None
    seed: int
    steps: int
    settings: tuple[str, ...] = ()
    """Lines of TOML."""
    gated: bool = True

    @property
    def key(self) -> dict[str, Any]:
        """What a file of results knows it by, wherever its inputs lie."""
        names = {name: path and Path(path).stem for name, path in (("policy", self.policy), ("dataset", self.dataset))}
        return self._asdict() | names | {"settings": list(self.settings)}


def task_of(env: str) -> Task:
    return corridor.TASK if env == "corridor" else Task(env=env).with_preset()


def score(env: str, value: float) -> float:
    low, high = REFERENCES[env]
    return 100 * (value - low) / (high - low)


def perform_all(path: Path, runs: Sequence[Run], jobs: int | None) -> list[Result]:
    """Each run is a line of the file, and one that is already there is not run again. Returns all that it holds."""
    path.touch()
    results = [json.loads(line) for line in path.read_text().splitlines()]
    done = [result["run"] for result in results]
    with ProcessPoolExecutor(jobs, get_context("spawn")) as pool:
        for job in as_completed([pool.submit(_perform, run) for run in runs if run.key not in done]):
            if job.exception():
                pool.shutdown(cancel_futures=True)  # or the rest would run with nobody to record them
            results.append(job.result())
            with path.open("a") as file:
                print(json.dumps(results[-1]), file=file)
    return results


def _perform(run: Run) -> Result:
    task, began = task_of(run.env), time.monotonic()
    ours = {
        "task": task.model_dump(),
        "gate": {"workers": 1},
        "promotion": {"approval": "automatic"},
        "training": {"seed": run.seed, "dataset": run.dataset and Path(run.dataset).resolve()},
    }
    settings = Settings.layered(ours, tomllib.loads("\n".join(run.settings)))
    with tempfile.TemporaryDirectory() as folder:
        workspace = create_workspace(Path(folder), settings, Path(run.policy) if run.policy else None)
        history, simulators = _learn(workspace, run, began), Simulators(task, Path())
        state, deployed = workspace.ledger.state(), []
        for version, steps, seconds in history:
            fresh = np.random.default_rng().integers(len(seeds.TRAINING), size=1000 if run.env == "corridor" else 10)
            returns = [e.total(task) for e in simulators.run(Runner(workspace.policy(version)), fresh.tolist())]
            figures = {"return": np.mean(returns), "error": np.std(returns, ddof=1) / np.sqrt(len(returns))}
            deployed.append(
                {"steps": steps, "seconds": round(seconds), "lower_bound": state.versions[version].lower_bound}
                | {name: float(f"{value:.5g}") for name, value in figures.items()}
            )
        trials = [workspace.ledger.trial(version.trial) for version in state.versions.values() if version.trial]
    episodes = sum(trial.result.episodes for trial in trials if trial.result)
    return {"run": run.key, "floor": state.floor and state.floor.value, "episodes": episodes, "deployed": deployed}


def _learn(workspace: Workspace, run: Run, began: float) -> list[tuple[int, int, float]]:
    """Each deployed version, with the steps and seconds at which it came. The trainer waits for verdicts."""
    simulators, writer = Simulators(workspace.settings.task, workspace.folder), ExperienceWriter(workspace.experience)
    trainer, rng = Trainer(workspace), np.random.default_rng([5, run.seed])
    history, feed, runner = [(1, 0, time.monotonic() - began)], trainer.feed, Runner(workspace.policy(1))
    with closing(Controller(workspace)) as controller, closing(writer):
        while feed.steps < run.steps:
            if not trainer.tick() or feed.live_steps < feed.simulator_steps:
                count = 32 if run.env == "corridor" else 1
                for episode in simulators.run(runner, rng.integers(len(seeds.TRAINING), size=count).tolist()):
                    _log_as_live(writer, episode, history[-1][0])
            while (state := workspace.ledger.state()).candidates:
                controller.tick() if run.gated else workspace.ledger.apply(deploy_unexamined, "benchmark")
            if state.head.incumbent != history[-1][0]:
                history.append((state.head.incumbent, feed.steps, time.monotonic() - began))
                runner = Runner(workspace.policy(state.head.incumbent))
    return history


def _log_as_live(writer: ExperienceWriter, episode: Episode, version: int) -> None:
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
