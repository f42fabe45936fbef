"""Graphs, simulators and files that must give the right action, or be refused."""

import json
import tomllib
import warnings

import gymnasium
import h5py
import numpy as np
import onnx
import onnxruntime
import pytest
from gymnasium.vector import AsyncVectorEnv, AutoresetMode, SyncVectorEnv

from spar import Client
from spar.controller.integrations import registry
from tests import graphs, rig, tasks
from tests.outside import simulators
from tests.outside.ways import certify, env_of, table

GOAL = {"task": {"env": "tests.outside.simulators:Goal", "return_range": (0, 1)}, "gate": {"floor": 0.5, "workers": 1}}
PREFERS_TWO = tasks.linear([[0, 0, 0]], [0, 1, 2], output="logits")


def two_inputs(body="action = Sub(goal, pos)"):
    return graphs.graph("(float[N, 1] pos, float[N, 1] goal) => (float[N, 1] action)", body)


def suggestion(done):
    return tomllib.loads(done.stderr[done.stderr.index("\n[policy]") :])["policy"]


def test_inputs_take_the_parts_of_their_own_names_in_the_simulator_and_the_server(tmp_path):
    workspace = rig.make_workspace(
        tmp_path, two_inputs("action = Add(goal, pos)"), GOAL, policy={"inputs": ["pos", "goal"]}
    )
    number = rig.offer(workspace, two_inputs())
    rig.settle(workspace)
    assert rig.spar("approve", number, "--dir", tmp_path).returncode == 0
    with rig.served(workspace) as client:
        body = {"observations": [{"pos": [0.25], "goal": [1]}, [0.25, 1]]}
        assert client.post("/v1/act/batch", json=body).json()["actions"] == [[0.75], [0.75]]


def test_a_flat_input_s_order_is_asked_for_and_the_suggestion_is_gymnasium_s(tmp_path):
    flat, options = tasks.linear([[-1], [1]]), ("--env", env_of(tmp_path, "Goal"), "--workers", 1)
    asked = certify(tmp_path, flat, *options, floor=0.5)
    assert (asked.returncode, suggestion(asked)) == (2, {"parts": ["pos", "goal"]})
    assert certify(tmp_path, flat, *options, floor=0.5, policy=suggestion(asked)).returncode == 0


def test_a_flat_candidate_may_follow_a_policy_whose_parts_lie_in_another_order(tmp_path):
    workspace = rig.make_workspace(tmp_path, two_inputs("action = Add(goal, pos)"), GOAL)
    flat = tasks.save(tasks.linear([[-1], [1]]), tmp_path / "flat.onnx")
    rig.edit(workspace, policy=suggestion(rig.spar("submit", flat, "--dir", tmp_path)))
    rig.offer(workspace, tasks.linear([[-1], [1]]))
    rig.settle(workspace)
    assert rig.spar("approve", 2, "--dir", tmp_path).returncode == 0
    with rig.served(workspace) as client:
        body = {"observations": [{"pos": [0.25], "goal": [1]}, [1, 0.25]]}
        assert client.post("/v1/act/batch", json=body).json()["actions"] == [[0.75], [0.75]]
        own = {"name": "obs", "shape": [1, 2], "datatype": "FP32", "data": [0.25, 1]}
        assert client.post("/v2/models/policy/infer", json={"inputs": [own]}).json()["outputs"][0]["data"] == [0.75]


@pytest.mark.parametrize("place", ["method", "action_masks", "observation"])
def test_masks_are_taken_from_wherever_a_simulator_has_them(tmp_path, place):
    task = {"env": "tests.outside.simulators:wrapped_masked", "env_kwargs": {"place": place}, "return_range": (0, 1)}
    done = certify(
        tmp_path, PREFERS_TWO, "--env", env_of(tmp_path, "wrapped_masked", place=place), "--workers", 1, floor=0.9
    )
    assert (done.json["verdict"], done.json["mean"]) == ("pass", pytest.approx(1))
    rig.make_workspace(tmp_path / "live", PREFERS_TWO, {"task": task, "gate": {"floor": 0.5}})
    with rig.serving(tmp_path / "live") as (_, url), Client(url, timeout=300) as client:
        copies = [lambda: simulators.wrapped_masked(place)] * 2
        for env in (copies[0](), SyncVectorEnv(copies), AsyncVectorEnv(copies)):
            assert client.play(env, 20, seed=0) == [1] * 20
            env.close()


def test_a_vector_in_which_only_some_copies_give_a_mask_is_played(tmp_path):
    rig.make_workspace(tmp_path, PREFERS_TWO, {})
    copies = [lambda: simulators.Masked("action_mask"), lambda: simulators.Masked("nowhere")]
    with rig.serving(tmp_path) as (_, url), Client(url, timeout=300) as client:
        for mode in AutoresetMode:
            assert client.play(SyncVectorEnv(copies, autoreset_mode=mode), 20, seed=0) == [1] * 20


def pretrained(folder, *options, **columns):
    (folder / "spar.toml").write_text("[training]\npretraining_updates = 1500\n")
    done = rig.spar("init", "--dataset", table(folder / "log.csv", **columns), "--horizon", 1, *options, cwd=folder)
    assert done.returncode == 0, done.stderr
    from spar.workspace import Workspace

    return rig.served(Workspace(folder))


def test_a_pretrained_policy_takes_only_actions_that_the_data_took_there(tmp_path):
    rng = np.random.default_rng(0)
    x = rng.uniform(-1, 1, 3000)
    action = np.where(rng.random(3000) < 0.5, 0, np.where(x > 0, 2, 3))
    with pretrained(tmp_path, observation=x, action=action, reward=np.where(action == 0, -2, -1)) as client:
        actions = client.post("/v1/act/batch", json={"observations": [[0.5], [-0.5], [1e3], [-1e3]]}).json()["actions"]
    assert (actions[:2], 1 in actions) == ([2, 3], False)


def test_a_pretrained_policy_keeps_within_the_range_of_the_data_s_actions(tmp_path):
    x, action = np.random.default_rng(0).uniform(-0.1, 0.1, (2, 3000))
    env = "--env", env_of(tmp_path, "Paid"), "--floor", 0, "--return-range", -1, 1
    with pretrained(tmp_path, *env, observation=x, action=action, reward=action) as client:
        actions = client.post("/v1/act/batch", json={"observations": [[0], [1], [-1]]}).json()["actions"]
    assert 0 < np.min(actions) <= np.max(actions) <= 0.1


def test_no_setting_serves_half_of_a_hybrid_action(tmp_path):
    model = graphs.graph(
        "(float[N, 3] obs, float[N, 3] action_masks) => (float[N, 3] continuous_actions, int64[N, 1] discrete_actions)",
        "continuous_actions = Tanh(obs) allowed = Mul(obs, action_masks) discrete_actions = ArgMax<axis = 1>(allowed)",
    )
    real = rig.ROOT.parent / "shared" / "data" / "foreign-onnx" / "GridFoodCollector.onnx"
    for path in (tasks.save(model, tmp_path / "hybrid.onnx"), *[real] * real.exists()):
        for output in ([], ["--output", "continuous_actions"]):
            found = rig.spar("inspect", path, *output, "--json").json
            assert found["action_shape"] == [4]
            assert "continuous_actions (actions of shape [3]), discrete_actions" in found["actions"]


def test_a_mask_that_the_action_does_not_use_does_not_make_it_discrete(tmp_path):
    signature = "(float[N, 3] obs, float[N, 3] mask) => (float[N, 3] steer, float[N, 3] gear)"
    path = tasks.save(graphs.graph(signature, "steer = Tanh(obs) gear = Mul(obs, mask)"), tmp_path / "two.onnx")
    assert suggestion(rig.spar("inspect", path)) == {}
    assert rig.spar("inspect", path, "--output", "steer", "--json").json["output_kind"] == "action"


@pytest.mark.parametrize("name", ["SAC", "TD3", "DDPG", "TQC", "DQN", "QRDQN", "PPO", "A2C", "TRPO"])
def test_a_trained_model_with_no_normaliser_exports_also_from_its_file(tmp_path, name):
    import sb3_contrib
    import stable_baselines3

    from spar import export_sb3

    algorithm = getattr(stable_baselines3, name, None) or getattr(sb3_contrib, name)
    env = gymnasium.make("CartPole-v1" if "DQN" in name else "Pendulum-v1")
    options = {"n_steps": 128} if name in ("PPO", "A2C", "TRPO") else {"buffer_size": 200}
    model = algorithm("MlpPolicy", env, seed=0, device="cpu", policy_kwargs={"net_arch": [16]}, **options).learn(120)
    model.save(tmp_path / "model")
    observations = np.float32(np.random.default_rng(0).normal(size=(50, *env.observation_space.shape)))
    for own in (model, algorithm.load(tmp_path / "model")):
        with warnings.catch_warnings(record=True) as said:
            warnings.simplefilter("always")
            session = onnxruntime.InferenceSession(export_sb3(own, tmp_path / "policy.onnx"))
        assert any("VecNormalize" in str(w.message) for w in said) == (own is not model and "buffer_size" in options)
        (output,) = session.run(None, {"observation": observations})
        actions = output.argmax(axis=1) if "DQN" in name else output
        np.testing.assert_allclose(actions, model.predict(observations, deterministic=True)[0], atol=1e-4)


def test_an_exported_policy_has_its_limits_and_says_its_exploration(tmp_path):
    workspace = rig.make_workspace(tmp_path, policy={"exploration": "gaussian", "exploration_scale": 0.05})
    number, out = rig.promote(workspace), tmp_path / "out"
    assert "exploration gaussian:0.05" in rig.spar("export", "--dir", tmp_path, "--out", out).stdout
    session = onnxruntime.InferenceSession(out / "policy.onnx")
    assert session.run(None, {"obs": np.float32([[-5], [1]])})[0].ravel() == pytest.approx([-1, 0.9])
    assert session.get_modelmeta().custom_metadata_map["spar.exploration"] == "gaussian:0.05"
    assert rig.spar("verify", out).returncode == 0
    assert f"already deployed, as version {number}" in rig.spar("submit", out / "policy.onnx", "--dir", tmp_path).stderr

    model = onnx.load(out / "policy.onnx")
    model.graph.initializer[0].CopyFrom(onnx.numpy_helper.from_array(np.float32([[-1]]), "weight"))
    onnx.save(model, out / "policy.onnx")
    assert rig.spar("verify", out).returncode == 1
    (out / "certified.onnx").replace(out / "policy.onnx")  # a folder with only the bare policy
    assert rig.spar("verify", out).returncode == 0


def test_the_champion_in_mlflow_chooses_its_action(tmp_path):
    import mlflow

    registry.Registry(rig.make_workspace(tmp_path, tasks.threshold(0.5), {})).sync()
    champion = mlflow.pyfunc.load_model("models:/policy@champion")
    assert {name: list(rows) for name, rows in champion.predict(np.float32([[0], [1]])).items()} == {"action": [0, 1]}


def vector_log(copies, following):
    """Pendulum in Gymnasium's default mode, in which the call after an end is a reset."""
    env, rows = gymnasium.make_vec("Pendulum-v1", copies), []
    observations, _ = env.reset(seed=0)
    for _ in range(1004):
        after, rewards, terminated, truncated, _ = env.step(np.full((copies, 1), 0.5, np.float32))
        rows += zip(range(copies), observations.tolist(), rewards, terminated, truncated, after.tolist(), strict=True)
        observations = after
    names = ["env_id", "observation", "reward", "terminated", "truncated", "next_observation"]
    columns = dict(zip(names[: 5 + following], zip(*rows, strict=True), strict=False))
    return columns | {"action": [0.5] * len(rows), "comment": ["x"] * len(rows)}


@pytest.mark.parametrize(("copies", "following"), [(1, True), (1, False), (3, True)])
def test_a_vector_environment_s_reset_rows_are_not_steps(tmp_path, copies, following):
    columns = vector_log(copies, following)
    report = rig.spar("inspect", table(tmp_path / "log.csv", **columns), "--horizon", 200, "--json").json
    assert (report["steps"], report["whole_episodes"]) == (1000 * copies, 5 * copies)
    assert report["mean_return"] == pytest.approx(sum(columns["reward"]) / 5 / copies)
    assert f"resets and not steps: {4 * copies}." in report["notes"][0]
    assert "Columns that are not read: comment." in report["notes"]


def test_rows_that_are_out_of_order_are_refused(tmp_path):
    columns = {"episode_id": [1, 1, 1], "step": [0, 2, 1], "observation": [0] * 3, "action": [0] * 3, "reward": [1] * 3}
    assert "row 3 does not follow" in rig.spar("inspect", table(tmp_path / "log.csv", **columns)).stderr


def test_the_end_of_a_triton_sequence_ends_its_episode(workspace):
    from tritonclient.http import InferenceServerClient, InferInput

    observation = [InferInput("obs", [1, 1], "FP32").set_data_from_numpy(np.ones((1, 1), np.float32))]
    with rig.serving(workspace.folder) as (_, url), InferenceServerClient(url.removeprefix("http://")) as triton:
        for step in range(3):
            flags = {"sequence_start": step == 0, "sequence_end": step == 2}
            triton.infer("policy", observation, sequence_id=7, **flags, parameters={"reward": step} if step else None)
    (episode,) = rig.logged(workspace)
    assert (episode.complete, len(episode), episode.rewards[:2].tolist()) == (True, 3, [1, 2])


@pytest.mark.parametrize("limit", [10, None])
def test_an_episode_that_minari_s_collector_cut_off_is_not_in_the_mean(tmp_path, limit):
    (data := tmp_path / "data").mkdir()
    (data / "metadata.json").write_text(json.dumps({"env_spec": json.dumps({"max_episode_steps": limit})}))
    with h5py.File(data / "main_data.hdf5", "w") as file:
        for number, (length, fell) in enumerate([(10, False), (4, True), (10, False), (2, False)]):
            last, group = np.arange(length) == length - 1, file.create_group(f"episode_{number}")
            group.update(observations=np.zeros((length + 1, 1)), actions=np.zeros((length, 1)), rewards=np.ones(length))
            group.update(terminations=last & fell, truncations=last & (not fell))
    report = rig.spar("inspect", tmp_path, "--json").json
    assert (report["episodes"], report["whole_episodes"], report["mean_return"]) == (4, 3, 8)


def test_rounding_is_no_breach_and_a_breach_is_shown_with_all_its_digits(tmp_path):
    options = "--env", env_of(tmp_path, "Tenths"), "--workers", 1, "--max-episodes", 8
    assert "Void" not in certify(tmp_path, tasks.linear(1), *options, floor=-0.5, limits=(-1, 0)).json["reason"]
    returns = table(tmp_path / "returns.csv", **{"return": [-1.0001]})
    assert "returned -1.0001, under" in certify(tmp_path, None, "--returns", returns, floor=-0.5, limits=(-1, 0)).stdout
