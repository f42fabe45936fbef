from copy import deepcopy

import numpy as np
import pytest
import torch

from spar.episodes import Episode, Episodes
from spar.policy.loading import make_policy
from spar.policy.runner import Runner
from spar.policy.spec import Spaces
from spar.settings import PolicySettings, TrainingSettings
from spar.training import warm_start
from spar.training.config import Config
from spar.training.learner import Learner, Phase
from spar.training.networks.actor import Actor, ExportMismatch
from spar.training.networks.adam import Adam
from spar.training.networks.critics import Critics
from spar.training.networks.resets import apply_reset
from spar.training.onnx.initial_graph import initial_graph
from spar.training.onnx.operators import clip
from spar.training.replay import Replay
from tests import tasks
from tests.rig import policy_of

SPACES = Spaces(observation_shape=(3,), action_shape=(2,), low=(-0.5, 2), high=(3, 2.5))
OBSERVATIONS = np.random.default_rng(0).normal([5, -100, 0], [2, 30, 0.01], (256, 3)).astype(np.float32)


@pytest.fixture
def policy():
    graph = initial_graph(SPACES, OBSERVATIONS.mean(axis=0), OBSERVATIONS.std(axis=0), 16, np.random.default_rng(0))
    return make_policy(graph, PolicySettings(), SPACES)


@pytest.fixture
def replay():
    torch.manual_seed(0)
    replay, rng = Replay(SPACES, Config(), 1), np.random.default_rng(0)
    replay.add(
        Episodes.of(
            [Episode(OBSERVATIONS, rng.uniform(SPACES.low, SPACES.high, (256, 2)), rng.random(256), terminated=True)]
        )
    )
    return replay


def after_reset(policy, replay, kind):
    learner = Learner(actor := Actor(policy), replay, Config())
    before = deepcopy([*actor.layers, *learner.critics.layers])
    apply_reset(kind, actor, learner.critics, TrainingSettings())
    learner.restart(actor)
    return learner, before


def trained(learner):
    for _ in range(10):
        learner.train(Phase.IMPROVE)
    return learner


def changed(learner, before):
    """The actor's three layers, then the critics': x for one whose own weights differ."""
    pairs = zip([*learner.actor.layers, *learner.critics.layers], before, strict=True)
    return "".join("." if a.weight.equal(b.weight) and a.bias.equal(b.bias) else "x" for a, b in pairs)


@pytest.mark.parametrize(
    ("kind", "fresh", "trains"),
    [
        ("none", "......", "xxxxxx"),
        ("actor_head", "..x...", "..xxxx"),
        ("critic_head", ".....x", "..x..x"),
        ("heads", "..x..x", "..x..x"),
        ("last_layers", ".xx.xx", ".xx.xx"),
        ("lora", "......", "..xxxx"),
        ("encoder", "xx.xx.", "xxxxxx"),
        ("full", "xxxxxx", "xxxxxx"),
    ],
)
def test_a_reset_renews_what_it_names_and_frozen_weights_stay_identical(policy, replay, kind, fresh, trains):
    learner, before = after_reset(policy, replay, kind)
    assert changed(learner, before) == fresh
    before = deepcopy([*learner.actor.layers, *learner.critics.layers])
    assert changed(trained(learner), before) == trains


def test_zero_adapters_change_nothing_and_trained_ones_are_merged(policy, replay):
    learner, _ = after_reset(policy, replay, "lora")
    assert learner.actor.export(OBSERVATIONS) == policy
    merged = Actor(trained(learner).actor.export(OBSERVATIONS))
    assert not merged.layers[0].weight.equal(learner.actor.layers[0].weight)


def test_the_export_acts_as_the_network_with_saturation_lopsided_limits_and_a_normaliser(policy, replay):
    actor = trained(after_reset(policy, replay, "lora")[0]).actor
    torch.nn.init.normal_(actor.layers[-1].weight)
    extreme = np.concatenate([OBSERVATIONS, np.random.default_rng(0).normal(0, [2e3, 3e4, 10], (2000, 3))], dtype="f")
    served = Runner(actor.export(OBSERVATIONS)).distribution(extreme)[0].mode()
    assert served == pytest.approx(actor(torch.from_numpy(extreme)).detach().numpy(), abs=1e-3)
    assert (served.min(axis=0).tolist(), served.max(axis=0).tolist()) == ([-0.5, 2], [3, 2.5])


def test_an_export_that_differs_or_is_nan_is_caught(policy, replay):
    learner, _ = after_reset(policy, replay, "actor_head")
    with pytest.raises(ExportMismatch):
        learner.actor.check(policy, OBSERVATIONS)
    assert not learner.diverged()
    learner.actor.layers[-1].bias.data[0] = torch.nan
    assert learner.diverged()
    with pytest.raises(ExportMismatch):
        learner.actor.export(OBSERVATIONS)


WEIGHT = np.arange(6).reshape(3, 2) / 10 - 0.2
NORMALISER = ("Sub", [5, -100, 0]), ("Div", [2, 30, 0.01])


@pytest.mark.parametrize(
    ("steps", "how"),
    [
        ([("MatMul", WEIGHT), ("Add", [1, 2]), ("LeakyRelu",), ("MatMul", np.eye(2)), ("Min", 2.4)], "converted"),
        ([("Clip", -1, 1), ("Gemm", WEIGHT), ("Elu",), ("Softplus",), ("Mul", 3)], "converted"),
        ([("MatMul", WEIGHT), ("Atan",), ("Add", [1, 2.2])], "distilled"),
    ],
)
def test_a_policy_is_converted_or_else_distilled_and_acts_the_same(replay, monkeypatch, steps, how):
    monkeypatch.setattr(warm_start, "DISTILLATION_UPDATES", 1500)
    theirs = policy_of(tasks.chain(*NORMALISER, *steps, shape=(3,)), SPACES, exploration="gaussian")
    ours, account = warm_start.warm_start(theirs, replay, 32)
    assert account.startswith(how)
    assert ours.spec.exploration_scale == 0.1
    expected = Runner(theirs).distribution(OBSERVATIONS)[0].mode()
    actions = Actor(ours)(torch.from_numpy(OBSERVATIONS)).detach().numpy()
    assert np.abs(actions - expected).mean() < (1e-6 if how == "converted" else 0.02)


def test_adam_takes_the_steps_that_torchs_takes():
    ours, theirs = (torch.nn.Parameter(torch.tensor([1.0, -2.0])) for _ in range(2))
    adam, reference = Adam([ours], 0.1), torch.optim.Adam([theirs], 0.1)
    for _ in range(20):
        adam.descend((ours**4).sum())
        reference.zero_grad()
        (theirs**4).sum().backward()
        reference.step()
    assert torch.allclose(ours, theirs, atol=1e-5)


@pytest.mark.parametrize("discrete", [False, True])
def test_wide_critics_on_a_cpu_have_the_values_and_gradients_of_batched_ones(monkeypatch, discrete):
    spaces = Spaces(observation_shape=(4,), **({"n_actions": 2} if discrete else {"action_shape": (2,)}))
    results, actor = [], Actor(policy_of(tasks.linear(np.ones((4, 2))), spaces))
    for wide in (16, 17):
        monkeypatch.setattr("spar.training.networks.critics.WIDE", wide)
        torch.manual_seed(0)
        config = Config(hidden_size=16, layer_norm=False, critics=3)
        critics = Critics(np.zeros(4, "f"), np.ones(4, "f"), actor, config)
        for layer in critics.layers:
            layer.bias.data.normal_()
        observations, actions = torch.randn(9, 4), torch.rand(9, 2, requires_grad=True)
        values, some = critics(observations, actions), critics(observations, actions, only=torch.tensor([2, 0]))
        gradients = torch.autograd.grad(values.square().sum() + some.sum(), [actions, *critics.parameters()])
        results.append([values, some, *gradients])
    torch.testing.assert_close(*results)


def test_a_clipped_action_can_come_back_and_is_pushed_no_further():
    x = torch.tensor([3.0, 3.0, 0.5, -3.0, -3.0], requires_grad=True)
    clip(x, torch.tensor(-1.0), torch.tensor(1.0)).backward(torch.tensor([1.0, -1, -1, 1, -1]))
    assert x.grad.tolist() == [1, 0, -1, 0, -1]
