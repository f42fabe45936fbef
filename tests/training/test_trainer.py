import json
from contextlib import closing

import numpy as np
import pytest

from controller import acts
from controller.founding import found
from controller.loop import Controller
from spar.datasets import write_d4rl
from spar.runner import Runner
from spar.settings import Settings
from spar.simulator import Simulators, spaces_of
from spar.task import Task
from tests import rig, tasks
from training import Trainer, trainer

QUICK = {"hidden_size": 32, "batch_size": 64, "discount": 0.5, "checkpoint_updates": 400, "pretraining_updates": 1000}
COPY = Task(env="tests.tasks:Copy")


@pytest.fixture(autouse=True)
def _short_warm_up(monkeypatch):
    monkeypatch.setattr(trainer, "WARM_UP_UPDATES", 400)


def play(policy, task=COPY, count=100):
    return Simulators(task, rig.ROOT).run(Runner(policy), range(count))


def worth(policy, task=COPY):
    return np.mean([episode.total(task) for episode in play(policy, task)])


def improve(workspace, meanwhile=lambda: None):
    learning = Trainer(workspace)
    with closing(Controller(workspace)) as controller:
        rig.tick_until(
            controller,
            lambda: workspace.ledger.state().head.incumbent > 1,
            lambda: (meanwhile(), workspace.ledger.state().candidates or learning.tick()),
        )
    return learning, workspace.policy(workspace.ledger.state().head.incumbent)


@pytest.mark.parametrize("reset", ["lora", "head"])
def test_a_pretrained_policy_improves_through_the_gate(tmp_path, reset):
    noisy = rig.policy_of(tasks.linear(0), spaces_of(COPY, rig.ROOT), exploration="gaussian", exploration_scale=0.2)
    write_d4rl(tmp_path / "data.hdf5", play(noisy, count=200))
    training = QUICK | {"dataset": "data.hdf5", "reset": reset, "pretraining_updates": 200}
    layers = {"training": training, "gate": {"floor": 8.5}, "promotion": {"approval": "automatic"}}
    workspace = found(tmp_path, Settings.layered(rig.COPY, layers), None)
    assert worth(workspace.policy(1)) < 8.5
    learning, policy = improve(workspace)
    assert worth(policy) > 8.5
    assert json.loads(workspace.metrics.read_text().splitlines()[0])["version"] == 2

    acts.rollback(workspace, None, "", "test")
    learning.tick()
    assert learning._parent == 1


def test_pretraining_beats_the_data(tmp_path):
    noisy = rig.policy_of(tasks.linear(0.3), spaces_of(COPY, rig.ROOT), exploration="gaussian", exploration_scale=0.4)
    write_d4rl(tmp_path / "data.hdf5", play(noisy, count=200))
    workspace = found(tmp_path, Settings.layered({"training": QUICK | {"dataset": "data.hdf5"}}), None)
    assert worth(workspace.policy(1)) > worth(noisy) + 1.5


def test_the_whole_loop_runs_with_no_simulator(tmp_path):
    base = {
        "task": {"return_range": (0, 1), "horizon": 1},
        "gate": {"floor": 0.65, "screening_steps": 1500},
        "policy": {"exploration": "epsilon_greedy", "exploration_scale": 0.3},
        "promotion": {"approval": "automatic"},
        "training": QUICK | {"learning_rate": 0.003},
    }
    workspace = rig.make_workspace(tmp_path, tasks.threshold(0.8), base)
    env, seeds = tasks.Sign(), iter(range(10**6))
    with rig.served(workspace) as client:
        _, policy = improve(workspace, lambda: [rig.play(client, env, next(seeds)) for _ in range(50)])
    assert worth(policy, Task(env="tests.tasks:Sign")) > 0.65
