import gymnasium
import numpy as np
import pytest
import sb3_contrib
import stable_baselines3 as sb3
import torch
from gymnasium.spaces import Box, MultiBinary, MultiDiscrete
from stable_baselines3.common.env_util import make_vec_env
from stable_baselines3.common.vec_env import VecNormalize

from spar import export_module, export_sb3
from spar.errors import BadInput
from spar.policy.loading import read_policy
from spar.policy.runner import Runner
from spar.settings import PolicySettings
from spar.training.networks.actor import Actor, ExportMismatch
from tests import tasks


def lopsided():
    return gymnasium.wrappers.RescaleAction(gymnasium.make("Pendulum-v1"), np.float32([-0.01]), np.float32([3]))


def served(path, observations):
    return Runner(read_policy(path, PolicySettings())).distribution(observations)[0].mode()


@pytest.mark.parametrize(
    ("name", "env"),
    [("PPO", lopsided), ("SAC", lopsided), ("TD3", lopsided), ("A2C", "CartPole-v1"), ("DQN", "CartPole-v1")],
)
def test_a_model_with_a_normaliser_acts_the_same_and_can_be_trained(tmp_path, name, env):
    normaliser = VecNormalize(make_vec_env(env, seed=0), clip_obs=3)
    options = {"n_steps": 64} if name in ("PPO", "A2C") else {"buffer_size": 100}
    model = getattr(sb3, name)("MlpPolicy", normaliser, seed=0, device="cpu", **options).learn(64)
    path = export_sb3(model, tmp_path / "policy.onnx", wrapped=True)
    shape = (200, *normaliser.observation_space.shape)
    observations = np.float32(np.random.default_rng(1).normal(size=shape) * np.geomspace(0.01, 100, 200)[:, None])
    expected = model.predict(normaliser.normalize_obs(observations), deterministic=True)[0]
    np.testing.assert_allclose(served(path, observations), expected, atol=1e-5)
    Actor(read_policy(path, PolicySettings())).export(observations)

    model.save(tmp_path / "model")
    with pytest.raises(BadInput, match="trained with VecNormalize"):
        export_sb3(type(model).load(tmp_path / "model"), tmp_path / "other.onnx")
    with pytest.raises(BadInput, match="has no statistics"):
        export_sb3(type(model).load(tmp_path / "model", VecNormalize(make_vec_env(env))), tmp_path / "other.onnx")


@pytest.mark.parametrize(
    "make", [lopsided, lambda: gymnasium.wrappers.NormalizeObservation(gymnasium.make("Pendulum-v1"))]
)
def test_a_wrapper_that_rescales_is_not_left_out_in_silence(tmp_path, make):
    with pytest.raises(BadInput, match="wrapped=True"):
        export_sb3(sb3.PPO("MlpPolicy", make(), device="cpu"), tmp_path / "policy.onnx")


def test_a_model_with_named_observations(tmp_path):
    model = sb3.PPO("MultiInputPolicy", VecNormalize(make_vec_env(tasks.Reach), norm_obs_keys=["position"]), seed=0)
    spec = read_policy(export_sb3(model, tmp_path / "policy.onnx"), PolicySettings()).spec
    assert spec.spaces.parts == (("goal", (1,)), ("position", (2,)))


def test_a_model_that_sees_images_takes_them_as_the_simulator_gives_them(tmp_path):
    env = tasks.Sign()
    env.observation_space = Box(0, 255, (36, 40, 3), np.uint8)
    path = export_sb3(sb3.A2C("CnnPolicy", env, seed=0), tmp_path / "p.onnx", observation_space=env.observation_space)
    assert read_policy(path, PolicySettings()).spec.spaces.observation_shape == (36, 40, 3)


def test_a_module_is_exported_as_it_evaluates_and_is_left_as_it_was(tmp_path):
    module = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Dropout(), torch.nn.Linear(8, 4))
    observations = np.random.default_rng(0).normal(size=(9, 3))
    path = export_module(module, observations[:1], tmp_path / "policy.onnx", output="logits")
    assert module.training
    assert (served(path, observations) == module.eval()(torch.tensor(observations).float()).argmax(1).numpy()).all()


@pytest.mark.parametrize("trouble", [torch.rand_like, lambda x: x.mean(0)])
def test_a_module_that_samples_or_mixes_rows_is_not_written(tmp_path, trouble):
    class Troubled(torch.nn.Module):
        def forward(self, x):
            return x + trouble(x)

    with pytest.raises(ExportMismatch):
        export_module(Troubled(), np.eye(3), tmp_path / "policy.onnx")
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("name", "actions"),
    [
        ("PPO", MultiDiscrete([3, 2])),
        ("A2C", MultiBinary(3)),
        ("MaskablePPO", MultiDiscrete([3, 2])),
        ("MaskablePPO", MultiBinary(3)),
        ("RecurrentPPO", MultiDiscrete([3, 2])),
        ("RecurrentPPO", Box(-2, 1, (2,))),
    ],
)
def test_branches_switches_masks_and_memory_act_the_same_with_no_settings(tmp_path, name, actions):
    env, rng = gymnasium.make("Pendulum-v1"), np.random.default_rng(0)
    env.action_space = actions
    options = {"policy_kwargs": {"n_lstm_layers": 2, "lstm_hidden_size": 8}} if name == "RecurrentPPO" else {}
    model = getattr(sb3 if name in ("PPO", "A2C") else sb3_contrib, name)(
        "MlpLstmPolicy" if options else "MlpPolicy", env, seed=0, device="cpu", **options
    )
    runner, ours, theirs = (
        Runner(read_policy(export_sb3(model, tmp_path / "policy.onnx"), PolicySettings())),
        None,
        None,
    )
    for seen in rng.normal(size=(6, 50, 3)).astype("f"):
        masks = (
            (rng.random((50, runner.actions.mask_size)) < 0.5) | (np.arange(runner.actions.mask_size) % 2 == 0)
            if name == "MaskablePPO"
            else None
        )
        distribution, _, ours = runner.advance(seen, masks, ours)
        wanted, theirs = model.predict(
            seen, theirs, deterministic=True, **({} if masks is None else {"action_masks": masks})
        )
        np.testing.assert_allclose(distribution.mode(), wanted, atol=1e-5)
