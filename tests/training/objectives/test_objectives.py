"""Each loss against values worked out by hand, and each preset on a task that it must learn."""

import math
from dataclasses import replace

import numpy as np
import pytest
import torch

from spar.episodes import Episode, Episodes
from spar.policy.loading import make_policy
from spar.policy.spec import Spaces
from spar.settings import PolicySettings, TrainingSettings
from spar.training.config import PRESETS, Config
from spar.training.learner import Learner, Phase
from spar.training.networks.actor import Actor
from spar.training.networks.resets import apply_reset
from spar.training.objectives import CQL, TD3, Networks
from spar.training.onnx.initial_graph import initial_graph
from spar.training.replay import Replay
from tests import tasks
from tests.rig import policy_of

SPACES = Spaces(observation_shape=(1,), action_shape=(1,), low=(-1,), high=(1,))
STATES, ACTIONS, TARGETS = torch.tensor([[1.0], [-1.0]]), torch.tensor([[0.0], [1.0]]), torch.tensor([1.0, 2.0])
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU"))]


def networks(*offsets, squash=()):
    """π(s) = s / 2, and Qᵢ(s, a) = 2a + offsetᵢ."""

    def critics(observations, actions, only=None):
        return (2 * actions[:, 0] + torch.tensor(offsets)[:, None])[slice(None) if only is None else only]

    actor = Actor(policy_of(tasks.linear(0.5, then=squash), SPACES))
    return Networks(actor, critics, actor, critics)


def steady_cql(nets, **config):
    objective = CQL(nets.actor, replace(PRESETS["gcql"], **config))
    objective.log_sigma.bias.data.fill_(-15)
    return objective


def test_td3_bootstraps_from_the_lower_critic_with_clipped_noise():
    nets = networks(3.0, 1.0)
    assert TD3(nets.actor, Config(target_smoothing_sigma=0)).next_values(nets, STATES).tolist() == [2, 0]
    values = TD3(nets.actor, PRESETS["gctd3bc"]).next_values(nets, torch.zeros(5000, 1))
    assert (values.min().item(), values.max().item()) == (0, 2)  # 1 ± 2 × 0.5


def test_td3s_losses():
    nets = networks(3.0, 1.0)
    objective = TD3(nets.actor, PRESETS["gctd3bc"])
    # Q₁ = (3, 5) and Q₂ = (1, 3) against (1, 2)
    assert objective.critic_loss(nets, STATES, ACTIONS, TARGETS, 0.4).item() == (4 + 9) / 2 + (0 + 1) / 2
    # π = (0.5, −0.5), so Q₁ = (4, 2), and the squared distances from the data are (0.25, 2.25)
    assert objective.actor_loss(nets, STATES, ACTIONS, 0.4).item() == pytest.approx(-3 / 3 + 0.4 * 1.25)
    greedy = objective.actor_loss(nets, STATES, ACTIONS, 0)
    assert greedy.item() == pytest.approx(-1)
    assert torch.autograd.grad(greedy, nets.actor.layers[0].bias)[0].item() == pytest.approx(-2 / 3)


def test_gcql_bootstraps_from_the_lower_of_a_random_pair():
    nets = networks(0.0, 1.0, 2.0, 3.0, 4.0)
    objective = steady_cql(nets)
    lowest = [round(objective.next_values(nets, torch.zeros(1, 1)).item()) for _ in range(2000)]
    assert np.bincount(lowest, minlength=5) / 2000 == pytest.approx([0.4, 0.3, 0.2, 0.1, 0], abs=0.04)


def test_gcqls_critic_loss_has_the_penalty_only_when_weighted():
    nets = networks(3.0, 1.0)
    objective = steady_cql(nets)
    assert objective.critic_loss(nets, STATES, ACTIONS, TARGETS, 0).item() == 7
    # Ten samples at π = (0.5, −0.5): log Σ exp Q − Q(data) = log 10 + (1 − 0) and log 10 + (−1 − 2), for each critic
    penalty = 2 * (math.log(10) - 1)
    assert objective.critic_loss(nets, STATES, ACTIONS, TARGETS, 5).item() == pytest.approx(7 + 5 * penalty, abs=1e-3)


def test_gcqls_actor_loss_is_entropy_less_the_ensembles_mean(monkeypatch):
    monkeypatch.setattr(torch, "randn", lambda *shape, device: torch.ones(shape))
    nets = networks(3.0, 1.0, squash=["Tanh"])
    objective = CQL(nets.actor, PRESETS["gcql"])
    objective.log_sigma.bias.data.fill_(math.log(0.5))
    objective.log_temperature.data.fill_(math.log(0.2))
    # u = (1, 0), one σ over the mean
    log_prob = -0.5 - math.log(0.5 * math.sqrt(2 * math.pi)) - math.log(1 - math.tanh(1) ** 2) / 2
    expected = 0.2 * log_prob - (math.tanh(1) + 2) - math.log(0.2) * (log_prob - 1)
    assert objective.actor_loss(nets, STATES, ACTIONS, 5).item() == pytest.approx(expected, abs=1e-5)


def bandit_learner(config, device="cpu", steps=2000):
    """One step, which earns 1 − |a − s|."""
    torch.manual_seed(0)
    rng, replay = np.random.default_rng(0), Replay(SPACES, config, 1, torch.device(device))
    for state, action in rng.uniform(-1, 1, (steps, 2, 1, 1)):
        replay.add(Episodes.of([Episode(state, action, 1 - np.abs(action - state)[0], terminated=True)]))
    graph = initial_graph(SPACES, np.zeros(1), np.ones(1), 32, rng)
    actor = Actor(make_policy(graph, PolicySettings(), SPACES), torch.device(device))
    return Learner(actor, replay, config)


def error_after(learner, phase, updates):
    while learner.updates < updates:
        learner.train(phase)
    states = torch.linspace(-0.8, 0.8, 50, device=learner.actor.device)[:, None]
    return (learner.actor(states) - states).abs().mean().item()


SMALL = {"hidden_size": 32, "batch_size": 64, "learning_rate": 0.005, "online_start": 0}


@pytest.mark.parametrize(("preset", "online"), [("gcql", 0.5), ("gctd3bc", 0.1)])
def test_apl_draws_whole_batches_and_drops_the_penalty_on_online_ones(preset, online):
    config = PRESETS[preset]
    assert {bandit_learner(config, steps=100).draw(Phase.IMPROVE)} == {(0, config.penalty_weight)}
    learner = bandit_learner(replace(config, online_start=50), steps=100)
    draws = [learner.draw(Phase.IMPROVE) for _ in range(4000)]
    assert set(draws) == {(0, config.penalty_weight), (256, 0)}
    assert draws.count((256, 0)) / 4000 == pytest.approx(online, abs=0.03)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("preset", PRESETS)
def test_each_preset_learns(preset, device):
    learner = bandit_learner(replace(PRESETS[preset], offline_share=0.2, **SMALL), device)
    assert error_after(learner, Phase.IMPROVE, 0) > 0.35
    assert error_after(learner, Phase.IMPROVE, 1800) < 0.15


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("kind", ["actor_head", "critic_head", "heads", "last_layers", "lora", "encoder", "full"])
def test_each_reset_learns(kind, device):
    learner = bandit_learner(Config(**SMALL), device)
    error_after(learner, Phase.EVALUATE, 400)
    apply_reset(kind, learner.actor, learner.critics, TrainingSettings())
    learner.restart(learner.actor)
    assert error_after(learner, Phase.IMPROVE, 1200) < 0.15


@pytest.mark.parametrize("device", DEVICES[1:])
@pytest.mark.parametrize("preset", PRESETS)
def test_a_cuda_graph_takes_the_same_steps_as_eager_code(preset, device):
    results = []
    for capture in (False, True):
        learner = bandit_learner(replace(PRESETS[preset], cuda_graphs=capture, **SMALL), device)
        error_after(learner, Phase.IMPROVE, 64)
        results.append(torch.cat([tensor.flatten() for tensor in learner.tensors().values()]))
    assert torch.allclose(*results, rtol=1e-3, atol=1e-4)


def test_the_anchor_holds_harder_while_replay_is_small():
    weights = [bandit_learner(Config(trusted_steps=400), steps=n).draw(Phase.IMPROVE)[1] for n in (5, 100, 201, 500)]
    assert weights == [0.48, 0.12, 0.03, 0.03]
