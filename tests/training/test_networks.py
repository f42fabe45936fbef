import numpy as np
import pytest
import torch

from spar.episodes import Episode
from spar.errors import BadInput
from spar.graphs import make_policy
from spar.policy import Spaces
from spar.runner import Runner
from spar.settings import PolicySettings, TrainingSettings
from tests import tasks
from tests.rig import policy_of
from training.actor import Actor, ExportMismatch
from training.adam import Adam
from training.blank import blank_graph
from training.learner import Learner
from training.replay import Replay
from training.resets import add_lora, reset_head

SPACES = Spaces(observation_shape=(3,), action_shape=(2,), low=(-0.5, 2), high=(3, 2.5))
RNG = np.random.default_rng(0)
OBSERVATIONS = RNG.normal([5, -100, 0], [2, 30, 0.01], (64, 3)).astype(np.float32)


@pytest.fixture
def policy():
    graph = blank_graph(SPACES, OBSERVATIONS.mean(axis=0), OBSERVATIONS.std(axis=0), 16, np.random.default_rng(0))
    return make_policy(graph, PolicySettings(), SPACES)


def trained(policy, reset):
    actor, replay = Actor(policy), Replay(SPACES, 1000, 0.9, RNG)
    reset(actor)
    replay.add(Episode(OBSERVATIONS, RNG.uniform(SPACES.low, SPACES.high, (64, 2)), RNG.random(64), terminated=True))
    learner = Learner(actor, Actor(policy), replay, TrainingSettings())
    for _ in range(10):
        learner.train(0.01)
    return actor


def test_zero_adapters_change_nothing(policy):
    add_lora(actor := Actor(policy), 4)
    assert actor.export(OBSERVATIONS) == policy


@pytest.mark.parametrize("reset", [reset_head, lambda actor: add_lora(actor, 4)])
def test_training_moves_the_head_and_never_the_encoders_own_weights(policy, reset):
    pairs = zip(trained(policy, reset).layers, Actor(policy).layers, strict=True)
    assert [torch.equal(a.weight, b.weight) and torch.equal(a.bias, b.bias) for a, b in pairs] == [True, True, False]


def test_the_export_acts_as_the_network_with_saturation_lopsided_limits_and_a_normaliser(policy):
    actor = trained(policy, lambda actor: add_lora(actor, 4))
    extreme = np.concatenate([OBSERVATIONS, RNG.normal(0, [2e3, 3e4, 10], (500, 3))], dtype=np.float32)
    served = Runner(actor.export(OBSERVATIONS)).distribution(extreme)[0].mode()
    assert served == pytest.approx(actor(torch.from_numpy(extreme)).detach().numpy(), abs=1e-3)
    assert (served.min(axis=0).tolist(), served.max(axis=0).tolist()) == ([-0.5, 2], [3, 2.5])


def test_an_export_that_differs_or_is_nan_is_caught(policy):
    actor = trained(policy, reset_head)
    with pytest.raises(ExportMismatch):
        actor.check(policy, OBSERVATIONS)
    actor.layers[-1].bias.data[0] = torch.nan
    with pytest.raises(ExportMismatch):
        actor.export(OBSERVATIONS)


def test_a_graph_that_cannot_be_trained_is_named():
    with pytest.raises(BadInput, match="Sin"):
        Actor(policy_of(tasks.linear(1, then=["Sin"])))


def test_adam_takes_the_steps_that_torchs_takes():
    ours, theirs = (torch.nn.Parameter(torch.tensor([1.0, -2.0])) for _ in range(2))
    adam, reference = Adam([ours], 0.1), torch.optim.Adam([theirs], 0.1)
    for _ in range(20):
        adam.descend((ours**4).sum())
        reference.zero_grad()
        (theirs**4).sum().backward()
        reference.step()
    assert torch.allclose(ours, theirs, atol=1e-5)
