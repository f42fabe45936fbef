"""The demo's steps, in order."""

import socket
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from spar.certification.simulator.pool import RolloutPool
from spar.client import Client
from spar.controller import actions, terminal
from spar.controller.candidates import submitting
from spar.controller.demo.robot import HOPPER, STARTER, Played, Robot
from spar.controller.operator.narration import Narrator, sentence
from spar.controller.operator.status import describe, standing
from spar.controller.rules import promotion, workspaces
from spar.controller.supervisor import Supervisor
from spar.controller.terminal import number
from spar.controller.workspace.init import create_workspace
from spar.controller.workspace.installing import require_unused
from spar.data.loading import write_d4rl
from spar.errors import SparError
from spar.ledger import OPEN, Stage
from spar.ledger.access import ACTING, listen
from spar.policy.loading import read_policy
from spar.policy.runner import Runner
from spar.settings import Settings
from spar.settings_file import SETTINGS_FILE
from spar.simulation import seeds
from spar.simulation.environment import spaces_of
from spar.simulation.rollouts import Simulators
from spar.workspace import Workspace

ACTOR = "demo"
DATASET_STEPS = 20_000
LIVE_STEPS_PER_SECOND = 180
"""The robot's pace. It leaves the two cores to the trainer and the gate."""
MEASURED_EPISODES = 24
GOOD_RETURN = 2800
"""About what a Hopper earns that keeps hopping to the end. Four such episodes in a row end the learning."""
_TIMEOUT_SECONDS = 600


@dataclass
class Story:
    workspace: Workspace
    began: float
    live: list[tuple[float, Played]] = field(default_factory=list)
    """Each live episode, with the time at which it ended."""
    measured: dict[int, float] = field(default_factory=dict)
    """Each deployed version's mean return on fresh episodes."""
    final_return: float = 0


def perform(folder: Path, seed: int, seconds: int, promotions: int | None) -> Story:
    workspace = _prepare(folder, seed)
    with listen("127.0.0.1", 0, workspace.ledger.state(), ACTING) as probe:
        port = probe.getsockname()[1]
    with (
        (folder / "demo.log").open("ab") as output,
        Supervisor(folder, port, train=True, output=output) as supervisor,
        Client(f"http://127.0.0.1:{port}") as client,
    ):
        demo = _Demo(workspace, supervisor, Robot(client, seed))
        demo.wait(lambda: _listening(port), "the server to start")
        terminal.note(f"• The server, the controller and the trainer are up. A Hopper asks port {port} for actions.")
        demo.submit_a_bad_candidate()
        demo.learn(seconds, promotions)
        demo.deploy_the_best()
        demo.submit_a_regression()
        demo.drill()
    return demo.story


def _prepare(folder: Path, seed: int) -> Workspace:
    settings = Settings.layered(
        {
            "task": HOPPER.model_dump(),
            "policy": {"exploration": "gaussian", "exploration_scale": 0.1},
            "gate": {"max_episodes": 200, "screening_steps": 12_000, "calibration_seconds": 8},
            "promotion": {"approval": "automatic"},
            "training": {"dataset": "hopper.hdf5", "seed": seed},
        }
    )
    dataset = folder / "hopper.hdf5"
    require_unused(folder, dataset.name, "bad.onnx", SETTINGS_FILE)
    terminal.note("• A mediocre Hopper policy plays some episodes, to make an offline data set.")
    runner = Runner(read_policy(STARTER, settings.policy, spaces_of(HOPPER, folder)).exploring("gaussian", 0.2))
    simulators, rng = Simulators(HOPPER, folder), np.random.default_rng([4, seed])
    episodes = simulators.run(runner, [seed])
    while sum(map(len, episodes)) < DATASET_STEPS:
        episodes += simulators.run(runner, rng.integers(len(seeds.TRAINING), size=8).tolist())
    write_d4rl(dataset, episodes)
    workspace = create_workspace(folder, settings, STARTER)
    floor = workspace.ledger.state().floor
    terminal.note(
        f"• It is version 1. Its successors must be no worse, and clear {number(floor.value if floor else None)}."
    )
    return workspace


class _Demo:
    def __init__(self, workspace: Workspace, supervisor: Supervisor, robot: Robot) -> None:
        self.story = Story(workspace, time.time())
        self._workspace, self._ledger = workspace, workspace.ledger
        self._supervisor, self._robot = supervisor, robot
        self._narrator = Narrator(workspace.ledger)

    def submit_a_bad_candidate(self) -> None:
        import onnx

        terminal.note("• Someone submits the same policy with a sign error in its last layer.")
        model = onnx.load(STARTER)
        head = [node for node in model.graph.node if node.op_type == "Gemm"][-1]
        for tensor in (tensor for tensor in model.graph.initializer if tensor.name in head.input):
            tensor.CopyFrom(onnx.numpy_helper.from_array(-onnx.numpy_helper.to_array(tensor), tensor.name))
        onnx.save(model, path := self._workspace.folder / "bad.onnx")
        bad = submitting.submit(self._workspace, str(path), ACTOR).number
        self.wait(lambda: self._ledger.state().versions[bad].state not in OPEN, "its verdict", self._play)

    def submit_a_regression(self) -> None:
        """A version that the deployed one has left behind still clears the floor, and is refused all the same."""
        state, measured = self._ledger.state(), self.story.measured
        floor, best = state.floor.value if state.floor else 0, measured[state.head.incumbent]
        if not (behind := [number for number, mean in measured.items() if floor < mean < 0.9 * best]):
            return
        old = max(behind, key=measured.__getitem__)
        terminal.note(
            f"• Someone submits version {old} again. At {number(measured[old])} it clears the floor of {number(floor)}."
        )
        again = actions.commit(
            self._workspace, workspaces.Submit(state.versions[old].digest, f"version {old}, again"), ACTOR
        )
        self.wait(
            lambda: self._ledger.state().versions[len(again.versions)].state not in OPEN, "its verdict", self._play
        )

    def learn(self, seconds: int, promotions: int | None) -> None:
        terminal.note(f"• The trainer learns for up to {seconds} s. Only certified candidates reach the Hopper.")
        began = time.monotonic()
        self._play()
        with terminal.progress("Learning", "s", seconds, plain_seconds=60) as advance:
            while (elapsed := time.monotonic() - began) < seconds and not self._hops_well():
                if promotions and len(self._ledger.state().versions.in_stage({Stage.RETIRED})) >= promotions:
                    break
                advance(int(elapsed))
                self._play()
                self._tend()
        self._supervisor.stop("train")
        self.wait(lambda: not self._ledger.state().candidates, "the last verdict", self._play)

    def deploy_the_best(self) -> None:
        """Screening can be lucky, so the newest version is not always the best."""
        terminal.note("• Every version that was deployed plays fresh episodes.")
        state, settings = self._ledger.state(), self._workspace.settings
        with RolloutPool(settings.terms, settings.gate, self._workspace.folder) as pool:

            def measure(version: int) -> float:
                first = int(np.random.default_rng().integers(len(seeds.TRAINING) - MEASURED_EPISODES))
                batches = pool.outcomes(self._workspace.policy(version), first, range(MEASURED_EPISODES))
                return float(np.concatenate(list(batches))["return"].mean())

            measured = self.story.measured = {own: measure(own) for own in filter(state.may_serve, state.versions)}
            best = max((version for version in measured if version != 1), key=measured.__getitem__, default=1)
            # Measured again, because the best of several measurements is likely a lucky one.
            self.story.final_return = measure(best)
        if best != state.head.incumbent:
            actions.rollback(self._workspace, best, f"Version {best} measures best.", ACTOR)
            self._tend()

    def drill(self) -> None:
        best = self._ledger.state().head.incumbent
        if best == 1:
            return terminal.note("• Nothing was promoted, so there is no rollback to drill.")
        terminal.note("• A drill: roll back, clear, and promote again.")
        back = actions.rollback(self._workspace, None, "A drill.", ACTOR).head.incumbent
        self.wait(lambda: self._play().version == back, f"the server to go back to version {back}")
        terminal.note(f"  The Hopper is getting its actions from version {back}.")
        actions.commit(self._workspace, promotion.Clear(best, "The drill is over."), ACTOR)
        self.wait(lambda: self._play().version == best, f"the server to serve version {best} again")
        return terminal.note(f"  The Hopper is getting its actions from version {best} again.")

    def wait(
        self, done: Callable[[], bool], what: str, meanwhile: Callable[[], object] = lambda: time.sleep(0.1)
    ) -> None:
        deadline = time.monotonic() + _TIMEOUT_SECONDS
        while self._tend() or not done():
            if time.monotonic() > deadline:
                tail = (self._workspace.folder / "demo.log").read_text().splitlines()[-3:]
                raise SparError(f"The demo waited {_TIMEOUT_SECONDS} s for {what}. Its processes last said: {tail}")
            meanwhile()

    def _hops_well(self) -> bool:
        return min(played.total for _, played in self.story.live[-4:]) > GOOD_RETURN

    def _play(self) -> Played:
        began = time.monotonic()
        played = self._robot.play()
        time.sleep(max(0, began + played.steps / LIVE_STEPS_PER_SECOND - time.monotonic()))
        self.story.live.append((time.time(), played))
        return played

    def _tend(self) -> bool:
        """Restarts dead processes and prints new audit events. Returns whether there were any events."""
        self._supervisor.tend()
        news, versions = self._narrator.events(), self._ledger.state().versions
        for event in news:
            line = sentence(event)
            if event["kind"] == "promoted":
                version = versions[event["deployed"]]
                line = f"Version {version.number} PROMOTED: certified {standing(describe(version))}."
            if event["kind"] not in ("submitted", "risk_spent", "passed"):
                terminal.note(f"  {time.time() - self.story.began:4.0f} s  {line}")
        return bool(news)


def _listening(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0
