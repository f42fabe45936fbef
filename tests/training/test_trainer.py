import json
import logging
from contextlib import closing

import numpy as np
import pytest
import torch

from spar.controller import actions
from spar.controller.loop import Controller
from spar.controller.rules import trials
from spar.controller.workspace.init import create_workspace
from spar.data.loading import write_d4rl
from spar.ledger import Stage
from spar.policy.runner import Runner
from spar.settings import Settings
from spar.simulation.environment import spaces_of
from spar.simulation.rollouts import Simulators
from spar.task import Task
from spar.training import checkpoints, trainer, warm_start
from spar.training.onnx.initial_graph import beyond_the_data
from spar.training.trainer import Trainer
from tests import rig, tasks

QUICK = {"hidden_size": 32, "batch_size": 64, "discount": 0.5, "checkpoint_updates": 400, "pretraining_updates": 1000}
COPY = Task(env="tests.tasks:Copy")
AUTOMATIC = {"approval": "automatic"}


@pytest.fixture(autouse=True)
def _short_warm_up(monkeypatch):
    monkeypatch.setattr(trainer, "WARM_UP_UPDATES", 400)
    monkeypatch.setattr(warm_start, "DISTILLATION_UPDATES", 500)


def play(policy, task=COPY, count=100):
    return Simulators(task, rig.ROOT).run(Runner(policy), range(count))


def worth(policy, task=COPY):
    return np.mean([episode.total(task) for episode in play(policy, task)])


def noisy_data(folder, gain, noise):
    policy = rig.policy_of(
        tasks.linear(gain), spaces_of(COPY, rig.ROOT), exploration="gaussian", exploration_scale=noise
    )
    write_d4rl(folder / "data.hdf5", play(policy, count=200))
    return policy


def improve(workspace, meanwhile=lambda: None):
    learning = Trainer(workspace)
    with closing(Controller(workspace)) as controller:
        rig.tick_until(
            controller,
            lambda: workspace.ledger.state().head.incumbent > 1,
            lambda: (meanwhile(), workspace.ledger.state().candidates or learning.tick()),
        )
    return learning, workspace.policy(workspace.ledger.state().head.incumbent)


def next_candidate(workspace, learning):
    rig.eventually(lambda: (learning.tick(), workspace.ledger.state().candidates)[1], pause=0)
    return workspace.ledger.state().candidates[0].number


@pytest.mark.parametrize("reset", ["lora", "actor_head"])
def test_a_pretrained_policy_improves_through_the_gate(tmp_path, reset):
    noisy_data(tmp_path, 0, 0.2)
    training = QUICK | {"dataset": "data.hdf5", "reset": reset, "pretraining_updates": 200}
    layers = {"training": training, "gate": {"floor": 8.5}, "promotion": AUTOMATIC}
    workspace = create_workspace(tmp_path, Settings.layered(rig.COPY, layers), None)
    assert worth(workspace.policy(1)) < 8.5
    assert Trainer(workspace).learner.updates == 200
    learning, policy = improve(workspace)
    assert worth(policy) > 8.5
    assert json.loads(workspace.metrics.read_text().splitlines()[0])["version"] == 2

    learning.tick()
    assert learning.progress.parent == workspace.ledger.state().head.incumbent
    actions.rollback(workspace, None, "", "test")
    learning.tick()
    assert (learning.progress.parent, learning.progress.base) == (1, beyond_the_data(workspace.policy(1)).digest)


def test_pretraining_beats_the_data(tmp_path):
    behaviour = noisy_data(tmp_path, 0.3, 0.4)
    workspace = create_workspace(tmp_path, Settings.layered({"training": QUICK | {"dataset": "data.hdf5"}}), None)
    assert worth(workspace.policy(1)) > worth(behaviour) + 1.5


def test_a_graph_that_cannot_be_converted_is_distilled_and_improves_with_no_data(tmp_path, caplog):
    model = tasks.linear(0.3, then=["Atan"])
    workspace = rig.make_workspace(tmp_path, model, training=QUICK, gate={"floor": 8.0}, promotion=AUTOMATIC)
    with caplog.at_level(logging.INFO):
        _, policy = improve(workspace)
    assert "distilled" in caplog.text
    assert worth(policy) > 8


def test_the_whole_loop_runs_on_a_bandit_with_no_simulator(tmp_path):
    base = {
        "task": {"return_range": (0, 1), "horizon": 1},
        "gate": {"floor": 0.65, "screening_steps": 1500},
        "policy": {"exploration": "epsilon_greedy", "exploration_scale": 0.3},
        "promotion": AUTOMATIC,
        "training": QUICK | {"learning_rate": 0.003},
    }
    workspace = rig.make_workspace(tmp_path, tasks.threshold(0.8), base)
    env, seeds = tasks.Sign(), iter(range(10**6))
    with rig.served(workspace) as client:
        _, policy = improve(workspace, lambda: [rig.play(client, env, next(seeds)) for _ in range(50)])
    assert worth(policy, Task(env="tests.tasks:Sign")) > 0.65


def test_the_reset_escalates_as_candidates_are_turned_down(tmp_path, monkeypatch):
    monkeypatch.setattr(trainer, "STALLED_CANDIDATES", {"lora": 2, "none": 1, "full": 1})
    workspace = rig.make_workspace(tmp_path, training=QUICK)
    learning = Trainer(workspace)
    for _ in range(5):
        actions.commit(workspace, trials.GiveUp(next_candidate(workspace, learning), Stage.REFUSED, ""))
    resets = [json.loads(line)["reset"] for line in workspace.metrics.read_text().splitlines()]
    assert resets == ["lora", "lora", "none", "full", "full"]


@pytest.mark.parametrize("value", [torch.nan, 1e12])
def test_a_learner_that_diverges_is_restarted_and_never_reaches_the_gate(tmp_path, value):
    workspace = rig.make_workspace(tmp_path, training=QUICK)
    learning = Trainer(workspace)
    rig.eventually(lambda: learning.tick() and learning.progress.reset, pause=0)
    spoilt = learning.learner
    spoilt.critics.layers[-1].bias.data.fill_(value)
    assert worth(workspace.policy(next_candidate(workspace, learning))) > 6
    assert learning.learner is not spoilt


@pytest.mark.parametrize("preset", ["default", "gcql"])
def test_a_new_trainer_takes_up_the_checkpoint_exactly(tmp_path, preset):
    workspace = rig.make_workspace(tmp_path, training=QUICK | {"preset": preset})
    next_candidate(workspace, first := Trainer(workspace))
    second = Trainer(workspace)
    assert (second.learner.updates, second.feed.steps) == (first.learner.updates, first.feed.steps)
    assert all(tensor.equal(first.learner.tensors()[name]) for name, tensor in second.learner.tensors().items())
    assert second.tick()


def test_a_checkpoint_that_holds_a_pickle_or_does_not_fit_is_set_aside(tmp_path, caplog):
    workspace = rig.make_workspace(tmp_path, training=QUICK)
    next_candidate(workspace, Trainer(workspace))
    rig.edit(workspace, training={"hidden_size": 16})
    assert Trainer(workspace).learner is None
    np.savez(workspace.checkpoint, progress=np.array([{}]))
    assert Trainer(workspace).learner is None
    assert "other settings" in caplog.text
    assert "allow_pickle=False" in caplog.text


def test_training_goes_on_after_kill_9(tmp_path):
    workspace = rig.make_workspace(tmp_path, training=QUICK)
    with rig.running("train", "--dir", tmp_path) as process:
        rig.eventually(workspace.metrics.exists)
        process.kill()
    updates = checkpoints.read(workspace.checkpoint)[0].updates
    with (tmp_path / "log").open("w") as log, rig.running("train", "--dir", tmp_path, stderr=log):
        rig.eventually(lambda: checkpoints.read(workspace.checkpoint)[0].updates > updates)
    assert f"Resumed at update {updates}" in (tmp_path / "log").read_text()
