"""The trainer improves every kind of policy that spar serves."""

import numpy as np
import pytest
import torch

from spar.episodes import Episode, Episodes
from spar.errors import BadInput
from spar.policy.runner import Runner
from spar.simulation.rollouts import Simulators
from spar.training import trainer
from spar.training.config import Config
from spar.training.decisions import DecisionLearner
from spar.training.learner import Learner, Phase
from spar.training.networks.actor import Actor
from spar.training.replay import Replay
from spar.training.trainer import Trainer
from tests import graphs, rig
from tests.outside import loops

QUICK = {"hidden_size": 32, "batch_size": 64, "discount": 0.5, "checkpoint_updates": 1200, "learning_rate": 0.003}
RNG = np.random.default_rng(0)


@pytest.fixture(autouse=True)
def _short_warm_up(monkeypatch):
    monkeypatch.setattr(trainer, "WARM_UP_UPDATES", 400)


def weights(name, rows, columns, values=None):
    values = np.random.default_rng(1).normal(0, 0.05, rows * columns) if values is None else np.ravel(values)
    return f"float[{rows}, {columns}] {name} = {{{', '.join(f'{own:.4f}' for own in values)}}}"


def first_candidate(workspace):
    learning = Trainer(workspace)
    rig.eventually(lambda: (learning.tick(), workspace.ledger.state().candidates)[1], pause=0)
    return learning, workspace.policy(2)


def worth(workspace, policy):
    task = workspace.settings.task
    return np.mean([own.total(task) for own in Simulators(task, rig.ROOT).run(Runner(policy), range(200))])


@pytest.mark.parametrize(
    ("kind", "output", "width", "body"),
    [
        ("branches", "float[N, 4]", 4, "y = Identity(x)"),
        ("switches", "float[N, 2]", 2, "y = Identity(x)"),
        ("start", "float[N, 2]", 2, "y = Identity(x)"),
        ("tuple", "float[N, 3]", 3, "y = Identity(x)"),
        ("chunks", "float[N, 3, 2]", 6, "shape = Constant<value_ints = [-1, 3, 2]>() y = Reshape(x, shape)"),
    ],
)
def test_branches_switches_parts_and_chunks(tmp_path, kind, output, width, body):
    model = graphs.graph(f"(float[N, 2] obs) => ({output} y) <{weights('w', 2, width)}>", f"x = MatMul(obs, w) {body}")
    task = {"env": "tests.outside.simulators:Panel", "env_kwargs": {"kind": kind}, "return_range": (0, 1.001)}
    policy = {"chunk_steps": 2} if kind == "chunks" else {}
    workspace = rig.make_workspace(tmp_path, model, {"task": task}, policy=policy, training=QUICK)
    _, candidate = first_candidate(workspace)
    assert candidate.spec == workspace.policy(1).spec
    assert worth(workspace, candidate) > worth(workspace, workspace.policy(1)) + 0.15


def ranker(form):
    """It starts by preferring the second feature, which earns nothing."""
    inputs = "(float[N, M, 2] items, float[N, 1] user) => (float[N, M] scores)"
    body = (
        "own = MatMul(items, w) axis = Constant<value_ints = [2]>() flat = Squeeze(own, axis) scores = Mul(flat, user)"
    )
    if form != "sets":
        inputs = "(float[M, 2] items, float[M, 1] user) => (float[M, 1] scores)"
        body = "own = MatMul(items, w) scores = Mul(own, user)"
    return graphs.graph(f"{inputs} <{weights('w', 2, 1, [0, 1])}>", body)


@pytest.mark.parametrize(("form", "size"), [("sets", None), ("rows", None), ("rows", 2)])
def test_items_and_slates_in_a_simulator(tmp_path, form, size):
    task = {"env": "tests.outside.simulators:Shelf", "env_kwargs": {"size": size}, "return_range": (0, 1), "horizon": 1}
    policy = {"slate_size": size} | ({} if form == "sets" else {"items": ["items"]})
    workspace = rig.make_workspace(tmp_path, ranker(form), {"task": task}, policy=policy, training=QUICK)
    learning, candidate = first_candidate(workspace)
    assert type(learning.learner) is DecisionLearner
    assert worth(workspace, workspace.policy(1)) < 0.45 < 0.6 < worth(workspace, candidate)


def test_a_slate_is_learnt_from_the_reward_of_each_position(tmp_path, clock):
    """Action 3 is clicked most wherever it stands, but the first position gets four times the second's clicks."""
    model = graphs.graph(
        f"(float[N, 1] obs) => (float[N, 4] logits) <{weights('w', 1, 4, [1, 0.5, 0, -0.5])}>",
        "logits = MatMul(obs, w)",
    )
    policy = {"slate_size": 2, "exploration": "epsilon_greedy", "exploration_scale": 0.3}
    shop = {"task": {"return_range": (0, 2), "horizon": 1, "default_reward": 0}}
    workspace = rig.make_workspace(tmp_path, model, shop, policy=policy, training=QUICK)
    with rig.served(workspace) as client:
        reply = loops.posted(client, "/v1/act/batch", observations=[[1]] * 4000)
        rows, at = np.nonzero(RNG.random((4000, 2)) < np.array([0.4, 0.7, 0.1, 1])[reply["actions"]] * [1, 0.25])
        ids = [reply["episode_ids"][row] for row in rows]
        loops.posted(client, "/v1/rewards/batch", episode_ids=ids, values=[1] * len(ids), positions=at.tolist())
    clock.passes(61)
    assert Runner(first_candidate(workspace)[1]).distribution(np.ones((1, 1)))[0].mode().tolist() == [[3, 1]]


def test_items_whose_scores_depend_on_each_other_are_refused(tmp_path):
    model = graphs.graph(
        f"(float[N, M, 2] items) => (float[N, M] scores) <{weights('w', 2, 1, [1, 1])}>",
        "one = Constant<value_ints = [1]>() two = Constant<value_ints = [2]>() mean = ReduceMean(items, one) "
        "centred = Sub(items, mean) own = MatMul(centred, w) scores = Squeeze(own, two)",
    )
    with pytest.raises(BadInput, match="depends on the other items"):
        Trainer(rig.make_workspace(tmp_path, model, loops.SHOP))


def test_critics_never_bootstrap_from_an_action_that_is_masked():
    """Action 0 earns 1 in the first state. In the second it is masked, so that state is worth nothing."""
    policy = rig.policy_of(
        graphs.graph(
            f"(float[N, 1] obs) => (float[N, 2] logits) <{weights('w', 1, 2, [9, 0])}>", "logits = MatMul(obs, w)"
        )
    )
    config, masks = Config(n_step=1, discount=0.9, normalise_rewards=False), np.array([[True, True], [False, True]])
    replay = Replay(policy.spec.spaces, config, 1)
    pair = Episode(np.float32([[1], [1.01]]), np.array([0, 1]), np.array([1.0, 0]), terminated=True, masks=masks)
    replay.add(Episodes.of([pair] * 50))
    learner = Learner(Actor(policy), replay, config)
    for _ in range(100):
        learner.train(Phase.EVALUATE)
    assert learner.critics(torch.ones(1, 1), torch.tensor([[1.0, 0]])).mean().item() == pytest.approx(1, abs=0.15)
