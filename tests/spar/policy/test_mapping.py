import tomllib
import warnings
from functools import partial

import gymnasium
import numpy as np
import onnxruntime
import pytest
import torch

from spar.errors import BadInput
from spar.policy.loading import read_policy
from spar.policy.runner import Runner
from spar.settings import PolicySettings
from spar.simulation.environment import spaces_of
from spar.simulation.rollouts import Simulators
from spar.task import Task
from tests import graphs, rig, tasks
from tests.rig import policy_of

FOREIGN = rig.ROOT.parent / "shared" / "data" / "foreign-onnx"


def actions_along(runner, observations):
    """[steps, rows, ...] in, and the same out."""
    states, actions = None, []
    for step in observations:
        distribution, faults, states = runner.advance(np.asarray(step), None, states)
        assert not faults.any()
        actions.append(distribution.mode())
    return np.array(actions)


def export(module, example, path, **options):
    with warnings.catch_warnings(action="ignore"):
        torch.onnx.export(module.eval(), example, path, verbose=False, **options)
    return path


@pytest.mark.parametrize("shape", ["N, 1", "1, N, 1", "N, 1, 1", "1, 1, 1"])
@pytest.mark.parametrize("names", [("recurrent_in", "recurrent_out"), ("h0", "hn"), ("hidden", "next_hidden")])
def test_recurrent_state_is_found_and_kept_for_each_row(names, shape):
    runner = Runner(policy_of(graphs.summing(*names, shape)))
    observations = np.arange(12.0).reshape(4, 3, 1)
    assert (actions_along(runner, observations) == observations.cumsum(axis=0)).all()


def test_an_unclear_mapping_is_refused_with_lines_that_mend_it():
    model = graphs.summing("carry", "kept")
    with pytest.raises(BadInput, match="carry is recurrent state or observation") as caught:
        policy_of(model)
    lines = tomllib.loads("\n".join(caught.value.__notes__))
    assert policy_of(model, **lines["policy"]).spec.states == (("carry", "kept"),)


def test_parts_are_joined_in_the_order_of_their_names():
    policy = policy_of(graphs.two_parts())
    assert (policy.spec.spaces.parts, policy.spec.output) == ((("goal", (1,)), ("position", (2,))), "action")
    assert actions_along(Runner(policy), [[[5, 2, 0]]]).item() == 3


def test_a_simulator_s_dictionary_reaches_the_inputs_of_the_same_names():
    task = Task(env="tests.tasks:Reach")
    runner = Runner(policy_of(graphs.two_parts(), spaces_of(task, rig.ROOT)))
    assert [episode.total(task) for episode in Simulators(task, rig.ROOT).run(runner, range(3))] == [1, 1, 1]


def test_rollouts_keep_each_episode_s_state_as_others_end():
    task = Task(env="tests.tasks:SlowFailures")
    episodes = Simulators(task, rig.ROOT).run(Runner(policy_of(graphs.summing())), range(12))
    assert len({len(episode) for episode in episodes}) == 2
    for episode in episodes:
        np.testing.assert_allclose(episode.actions, episode.observations.cumsum(axis=0), atol=1e-5)


def test_a_graph_whose_rows_sway_each_other_is_run_row_by_row():
    model = graphs.graph("(float[N, 1] obs) => (float[N, 1] action)", "mean = ReduceMean(obs) action = Add(obs, mean)")
    assert actions_along(Runner(policy_of(model)), [[[1], [100]]]).ravel().tolist() == [2, 200]


def test_a_graph_with_no_batch_axis_serves_batches():
    model = graphs.graph("(double[2] obs) => (double[2] action)", "action = Neg(obs)")
    assert actions_along(Runner(policy_of(model)), [[[1, 2], [3, 4]]]).tolist() == [[[-1, -2], [-3, -4]]]


def test_a_graph_that_samples_is_said_to_have_no_propensity(tmp_path, caplog):
    path = tasks.save(graphs.sampling(), tmp_path / "policy.onnx")
    assert read_policy(path, PolicySettings()).spec.samples
    assert "no propensity" in caplog.text
    with pytest.raises(BadInput, match="no propensity"):
        read_policy(path, PolicySettings(exploration="gaussian"))


@pytest.mark.parametrize("dynamo", [False, True])
@pytest.mark.parametrize("env", ["Pendulum-v1", "CartPole-v1"])
def test_an_export_from_stable_baselines_acts_as_the_original(tmp_path, monkeypatch, env, dynamo):
    from stable_baselines3 import PPO

    monkeypatch.setattr(torch.distributions.Distribution, "_validate_args", False)  # torch cannot export the check

    class Deterministic(torch.nn.Module):
        def __init__(self, policy):
            super().__init__()
            self.policy = policy

        def forward(self, observation):
            return self.policy(observation, deterministic=True)

    model, space = PPO("MlpPolicy", env, seed=0, device="cpu"), gymnasium.make(env).observation_space
    path = export(Deterministic(model.policy), (torch.zeros(1, *space.shape),), tmp_path / "ppo.onnx", dynamo=dynamo)
    observations = np.random.default_rng(0).normal(size=(20, *space.shape)).astype(np.float32)
    for spaces in (None, spaces_of(Task(env=env), tmp_path)):
        served = actions_along(Runner(read_policy(path, PolicySettings(), spaces)), [observations])[0]
        np.testing.assert_allclose(served, model.predict(observations, deterministic=True)[0], atol=1e-5)


@pytest.mark.parametrize(("name", "env"), [("SACConfig", "Pendulum-v1"), ("DQNConfig", "CartPole-v1")])
def test_an_export_from_d3rlpy_acts_as_the_original(tmp_path, monkeypatch, name, env):
    monkeypatch.setattr(torch.onnx, "export", partial(torch.onnx.export, dynamo=False))  # the one that it needs
    algorithm = getattr(pytest.importorskip("d3rlpy").algos, name)().create()
    algorithm.build_with_env(env := gymnasium.make(env))
    algorithm.save_policy(str(tmp_path / "policy.onnx"))
    observations = np.random.default_rng(0).normal(size=(20, *env.observation_space.shape)).astype(np.float32)
    served = actions_along(Runner(read_policy(tmp_path / "policy.onnx", PolicySettings())), [observations])[0]
    np.testing.assert_allclose(served, algorithm.predict(observations), atol=1e-5)


@pytest.mark.parametrize("frozen", [None, 1, 2])
def test_an_exported_lstm_acts_as_the_original(tmp_path, frozen):
    class Policy(torch.nn.LSTM):
        def forward(self, observation, h, c):
            outputs, (h, c) = super().forward(observation[None], (h, c))
            return outputs[0], h, c

    torch.manual_seed(0)
    network, rows = Policy(3, 4, num_layers=2), frozen or 1
    axes = {"obs": {0: "n"}, "h_in": {1: "n"}, "c_in": {1: "n"}}
    path = export(
        network,
        (torch.zeros(rows, 3), torch.zeros(2, rows, 4), torch.zeros(2, rows, 4)),
        tmp_path / "lstm.onnx",
        input_names=list(axes),
        output_names=["mu", "h_out", "c_out"],
        dynamic_axes=None if frozen else axes,
        dynamo=False,
    )
    observations = torch.randn(6, 5, 3)
    served = actions_along(Runner(read_policy(path, PolicySettings())), observations.numpy())
    np.testing.assert_allclose(served, torch.nn.LSTM.forward(network, observations)[0].detach(), atol=1e-5)


@pytest.mark.skipif(not FOREIGN.is_dir(), reason="the public policies are not here")
@pytest.mark.parametrize(
    ("name", "output"),
    [
        ("3DBall", "deterministic_continuous_actions"),
        ("3DLander", "output"),
        ("BallChase", "output"),
        ("go1_policy", "continuous_actions"),
        ("Hallway", "discrete_actions"),
    ],
)
def test_policies_from_unity_godot_and_mujoco_playground_need_no_settings(name, output):
    policy = read_policy(FOREIGN / f"{name}.onnx", PolicySettings())
    spec, session = policy.spec, onnxruntime.InferenceSession(policy.graph)
    assert (spec.output, spec.samples) == (output, name == "Hallway")
    observations = np.random.default_rng(0).random((3, *spec.spaces.observation_shape), np.float32)
    distribution, faults, states = Runner(policy).advance(observations, np.eye(5, dtype=bool)[:3])
    assert not faults.any()
    for at, row in enumerate(observations[:, None]):
        if name == "Hallway":
            blank = {"action_masks": np.ones((1, 5), "f"), "recurrent_in": np.zeros((1, 1, 128), "f")}
            (expected,) = session.run(["recurrent_out"], {"obs_0": row[:, :105], "obs_1": row[:, 105:]} | blank)
            np.testing.assert_allclose(states[at], expected.ravel(), atol=1e-4)
            assert distribution.mode()[at] == at
        else:
            idle = {"state_ins": np.zeros(1, "f")} if output == "output" else {}
            (expected,) = session.run([output], {spec.inputs[0]: row} | idle)
            np.testing.assert_allclose(distribution.mode()[at], expected[0], atol=1e-4)


def test_rollouts_honour_the_simulator_s_masks():
    policy = policy_of(
        tasks.linear([[0, 0, 0]], [0, 1, 2], output="logits"), exploration="softmax", exploration_scale=9
    )
    episodes = Simulators(Task(env="tests.tasks:Forbidden"), rig.ROOT).run(Runner(policy), range(60))
    assert {episode.rewards.item() for episode in episodes} == {0, 1, 2}
