"""Graphs that other tools made train from their own weights."""

import numpy as np
import onnx
import pytest
import torch
from torch import nn

from spar import export_module
from spar.episodes import Episode, Episodes
from spar.policy.editing import constants_of
from spar.policy.graph import open_session
from spar.policy.loading import read_policy
from spar.policy.probing import example_observations
from spar.policy.runner import Runner
from spar.policy.spec import Spaces
from spar.settings import PolicySettings, TrainingSettings
from spar.training.config import Config
from spar.training.learner import Learner, Phase
from spar.training.networks.actor import Actor
from spar.training.networks.resets import apply_reset
from spar.training.replay import Replay
from spar.training.warm_start import frozen_encoder, warm_start
from tests import graphs, rig

RNG = np.random.default_rng(0)


class Residual(nn.Module):
    def __init__(self, activation):
        super().__init__()
        self.first, self.inner, self.norm, self.head = (
            nn.Linear(5, 8),
            nn.Linear(8, 8),
            nn.LayerNorm(8),
            nn.Linear(8, 4),
        )
        self.activation = activation

    def forward(self, parts):
        x = self.activation(self.first(torch.cat([parts["joints"], parts["goal"].flatten(1)], dim=1)))
        return self.head(self.norm(x + self.inner(x))).chunk(2, dim=1)[0].tanh()


class Attending(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed, self.block, self.head = (
            nn.Linear(3, 8),
            nn.TransformerEncoderLayer(8, 2, 16, 0, "gelu", batch_first=True),
            nn.Linear(8, 2),
        )

    def forward(self, x):
        return self.head(self.block(self.embed(x)).mean(dim=1))


def convolutional(width):
    pooled = nn.Conv2d(2, 4, 3, padding=1), nn.ReLU(), nn.MaxPool2d(2), nn.Conv2d(4, 4, 3, stride=2)
    return nn.Sequential(*pooled, nn.Flatten(), nn.Linear(4, width), nn.ELU(), nn.Linear(width, 2))


def trains(policy, reset="lora"):
    """Returns its actor, and the names of the weights that some updates change."""
    spec, encoder = policy.spec, frozen_encoder(policy)
    seen = example_observations(open_session(policy.graph), spec, spec.spaces, 64)
    replay, actions = Replay(spec.spaces, Config(), 8, encoder=encoder), Runner(policy).distribution(seen)[0].mode()
    replay.add(
        Episodes.of(
            [
                Episode(seen[at : at + 16], actions[at : at + 16], RNG.random(16), terminated=True)
                for at in range(0, 64, 16)
            ]
        )
    )
    ours, how = warm_start(policy, replay, 8)
    assert (ours, how[:9]) == (policy, "converted"), how
    learner = Learner(actor := Actor(policy), replay, Config(batch_size=8))
    apply_reset(reset, actor, learner.critics, TrainingSettings())
    learner.restart(actor)
    assert reset != "lora" or not changed_weights(policy, actor.export(seen))
    learner.train(Phase.IMPROVE)
    return actor, changed_weights(policy, actor.export(seen))


def changed_weights(*policies):
    before, after = (onnx.load_from_string(own.graph).graph for own in policies)
    assert before.node == after.node
    return [name for name, own in constants_of(before).items() if not np.array_equal(own, constants_of(after)[name])]


@pytest.mark.parametrize("activation", [nn.SiLU(), nn.GELU(), nn.Mish(), nn.SELU(), nn.Hardswish(), nn.PReLU()])
def test_several_inputs_a_skip_connection_and_any_usual_activation(tmp_path, activation):
    seen = {"joints": RNG.random((9, 3), "f"), "goal": RNG.random((9, 1, 2), "f")}
    actor, changed = trains(
        read_policy(export_module(Residual(activation), seen, tmp_path / "p.onnx"), PolicySettings())
    )
    assert (len(actor.layers), len(changed), actor.encoder) == (3, 4, None)


@pytest.mark.parametrize("reset", ["lora", "full"])
@pytest.mark.parametrize(
    ("make", "shape", "layers"), [(lambda: convolutional(8), (2, 8, 8), 4), (Attending, (4, 3), 5)]
)
def test_convolutions_and_attention(tmp_path, make, shape, layers, reset):
    policy = read_policy(export_module(make(), RNG.random((9, *shape), "f"), tmp_path / "p.onnx"), PolicySettings())
    actor, changed = trains(policy, reset)
    assert (len(actor.layers) >= layers, len(changed) > layers, actor.encoder) == (True, True, None)


def test_a_large_encoder_is_frozen_and_replay_keeps_its_output(tmp_path):
    model = nn.Sequential(*convolutional(1100)[:-1], nn.Linear(1100, 1000), nn.Tanh(), nn.Linear(1000, 2))
    actor, changed = trains(
        read_policy(export_module(model, RNG.random((9, 2, 8, 8), "f"), tmp_path / "p.onnx"), PolicySettings())
    )
    assert (actor.encoder.width, len(changed)) == (1000, 2)


def test_what_torch_cannot_run_is_frozen_with_all_before_it():
    model = graphs.graph(
        "(float[N, 1] obs) => (float[N, 1] action) <float[1, 1] v = {0.5}, float[2, 1] w = {0.6, 0.1}>",
        "x = MatMul(obs, v) odd = Atan(x) both = Concat<axis = 1>(odd, obs) action = MatMul(both, w)",
    )
    assert trains(rig.policy_of(model))[1] == ["w"]


def test_the_head_of_a_policy_on_tokens_trains():
    model = graphs.graph(
        "(int64[N, T] input_ids) => (float[N, 2] logits) "
        "<float[2, 2] table = {1, 2, 3, -4}, float[2, 2] w = {1, 0, 0, 1}>",
        "each = Gather(table, input_ids) one = Constant<value_ints = [1]>() "
        "x = ReduceMean<keepdims = 0>(each, one) logits = MatMul(x, w)",
    )
    assert trains(rig.policy_of(model))[1] == ["w"]


def test_a_recurrent_part_is_encoded_in_the_order_of_each_episode():
    model = graphs.graph(
        "(float[N, 1] obs, float[N, 1] memory_in) => (float[N, 1] action, float[N, 1] memory_out) "
        "<float[1, 1] w = {0.5}>",
        "memory_out = Add(obs, memory_in) action = MatMul(memory_out, w)",
    )
    actor, changed = trains(rig.policy_of(model))
    episodes = [Episode(np.ones((n, 1)), np.zeros((n, 1)), np.zeros(n), np.ones(1)) for n in (3, 1)]
    steps, finals = actor.encoder.of_episodes(Episodes.of(episodes))
    assert (changed, steps.ravel().tolist(), finals.ravel().tolist()) == (["w"], [1, 2, 3, 1], [4, 2])


@pytest.mark.parametrize("name", ["3DBall", "3DLander", "BallChase", "GridFoodCollector", "Hallway", "go1_policy"])
def test_real_files_train_from_their_own_weights(name):
    if not (path := rig.ROOT.parent / "shared" / "data" / "foreign-onnx" / f"{name}.onnx").exists():
        pytest.skip("the real files are not here")
    assert trains(read_policy(path, PolicySettings()))[1]


@pytest.mark.parametrize(("limit", "scale"), [(1, 1), (2, 2), (100, 2)])
def test_noise_suits_the_actions_that_are_taken_where_the_limits_are_far_wider(limit, scale):
    replay = Replay(Spaces(observation_shape=(1,), action_shape=(1,), low=(-limit,), high=(limit,)), Config(), 1)
    replay.add(Episodes.of([Episode(np.zeros((99, 1)), RNG.uniform(-1, 1, (99, 1)), np.zeros(99), terminated=True)]))
    assert replay.action_scale().tolist() == [scale]
