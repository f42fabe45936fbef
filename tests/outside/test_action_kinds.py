"""Actions with branches, switches, a start, parts or chunks, and policies that take only some of what they see."""

import numpy as np
import onnxruntime
import pytest

from spar import Client
from spar.errors import BadInput
from spar.policy.exported import exported
from spar.policy.loading import read_policy
from spar.policy.noise import KeyedNoise
from spar.policy.runner import Runner
from spar.policy.spec import Spaces
from spar.settings import PolicySettings
from tests import graphs, rig, tasks
from tests.outside import loops, simulators
from tests.outside.ways import certify, env_of

KINDS = ["branches", "switches", "start", "dict", "tuple", "chunks"]


def follower(kind, gain):
    """With a gain of 1 it is perfect."""
    start = f"g = Constant<value_float = {gain}>() x = Mul(obs, g) "
    start += "a, b = Split<axis = 1, num_outputs = 2>(x) na = Neg(a) nb = Neg(b) "
    outputs, body = {
        "branches": ("float[N, 4] y", "y = Concat<axis = 1>(na, a, nb, b)"),
        "switches": ("float[N, 2] y", "y = Sigmoid(x)"),
        "start": ("float[N, 2] y", "y = Concat<axis = 1>(na, a)"),
        "dict": (
            "float[N, 2] fire_logits, float[N, 1] move",
            "move = Identity(a) fire_logits = Concat<axis = 1>(nb, b)",
        ),
        "tuple": ("float[N, 3] y", "y = Concat<axis = 1>(a, nb, b)"),
        "chunks": (
            "float[N, 3, 2] y",
            "one = Constant<value_ints = [1]>() z = Unsqueeze(x, one) bad = Neg(z) y = Concat<axis = 1>(z, z, bad)",
        ),
    }[kind]
    return graphs.graph(f"(float[N, 2] obs) => ({outputs})", start + body)


def settings_for(kind, exploration=None):
    explores = {
        "exploration": "gaussian" if kind in ("dict", "chunks") else "epsilon_greedy",
        "exploration_scale": exploration,
    }
    return ({"chunk_steps": 2} if kind == "chunks" else {}) | (explores if exploration else {})


def workspace_for(folder, kind, gain, evidence, exploration=None, **task):
    task = {"env": "tests.outside.simulators:Panel", "env_kwargs": {"kind": kind}, "return_range": (0, 1.001)} | task
    gate = {"floor": 0.3, "workers": 1, "screening_steps": 2000, "evidence": evidence}
    return rig.make_workspace(
        folder, follower(kind, gain), {"task": task, "gate": gate}, policy=settings_for(kind, exploration)
    )


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_is_certified_served_logged_and_exported(tmp_path, kind):
    workspace = workspace_for(tmp_path, kind, -1.0, "shadow")
    number = rig.offer(workspace, follower(kind, 1.0))
    rig.settle(workspace)
    assert rig.version(workspace, number).mean == pytest.approx(1)
    wanted = {"branches": [0, 5], "switches": [1, 0], "start": 4, "chunks": [0.5, -0.5]}.get(kind, [0.5, 0])
    with rig.served(workspace) as client:
        session, seen = loops.exported(workspace, client, number), np.float32([[0.5, -0.5]])
        assert loops.inferred(client, obs=seen) == [wanted]
        assert session.run(None, {"obs": seen})[0].tolist() == [[wanted] * 2 if kind == "chunks" else wanted]
        nested = {"dict": {"move": [0.5], "fire": 0}, "tuple": [[0.5], [0]]}.get(kind, wanted)
        assert loops.posted(client, "/v1/act", observation=[0.5, -0.5])["action"] == nested
    with rig.serving(tmp_path) as (_, url), Client(url) as client:
        for env in (simulators.Panel(kind), simulators.panels(kind, "NextStep")):
            assert client.play(env, 9, seed=0) == pytest.approx([1] * 9)
    assert np.ravel(wanted).tolist() == rig.logged(workspace)[0].actions[0].tolist()


@pytest.mark.parametrize("kind", KINDS)
def test_each_kind_is_certified_from_its_own_logs(tmp_path, clock, kind):
    scale = 0.9 if kind in ("branches", "switches", "start") else 0.5
    workspace, rng = workspace_for(tmp_path, kind, -0.2, "off_policy", scale, horizon=1), np.random.default_rng(0)
    with rig.served(workspace) as client:
        version = loops.decided_live(
            workspace,
            client,
            clock,
            follower(kind, 0.5),
            lambda: rng.uniform(-1, 1, (1500, 2)).tolist(),
            lambda seen, action: simulators.Panel.score(kind, np.array(seen), action),
        )
    assert (version.verdict, version.lift_lower_bound < 0.35) == ("pass", True), version.reason


@pytest.mark.parametrize("exploration", ["epsilon_greedy", "softmax"])
def test_branches_explore_apart_within_their_masks_at_their_stated_chances(exploration):
    model = graphs.graph("(float[N, 5] x) => (float[N, 5] y)", "y = Identity(x)")
    runner = Runner(rig.policy_of(model, n_actions=(3, 2), exploration=exploration, exploration_scale=0.6))
    count, pairs = 20_000, [(a, b) for a in range(3) for b in range(2)]
    distribution, _ = runner.distribution(
        np.tile([0, 1, 0.5, 0.3, 0], (count, 1)), np.tile([True, False, True, True, True], (count, 1))
    )
    drawn = distribution.sample(KeyedNoise(np.arange(count) * 7919, [0] * count))
    chances = [np.exp(distribution.log_prob(np.tile(pair, (count, 1))))[0] for pair in pairs]
    assert (sum(chances), chances[2:4]) == (pytest.approx(1), [0, 0])
    assert [(drawn == pair).all(axis=1).mean() for pair in pairs] == pytest.approx(chances, abs=0.012)


def test_a_switch_s_probability_is_never_taken_for_its_log_odds():
    model = graphs.graph(
        "(float[N, 2] x) => (float[N, 2] y)", "p = Sigmoid(x) c = Constant<value_float = 0.99>() y = Min(p, c)"
    )
    with pytest.raises(BadInput, match="a probability or log-odds"):
        rig.policy_of(model, n_actions=(2, 2))
    runner = Runner(rig.policy_of(model, n_actions=(2, 2), output_kind="probabilities"))
    assert runner.distribution(np.array([[0.7, -0.2]]))[0].mode().tolist() == [[1, 0]]


def test_a_mask_that_empties_a_branch_is_the_client_s_fault(tmp_path):
    model = graphs.graph("(float[N, 4] x) => (float[N, 4] y)", "y = Identity(x)")
    with rig.served(rig.make_workspace(tmp_path, model, loops.SHOP, policy={"n_actions": [2, 2]})) as client:
        assert loops.posted(client, "/v1/act", observation=[0, 1, 0, 1], action_mask=[1, 0, 1, 1])["action"] == [0, 1]
        assert (
            "in each branch" in client.post("/v1/act", json={"observation": [0] * 4, "action_mask": [0, 0, 1, 1]}).text
        )


def test_a_chunk_is_played_to_its_end_whatever_is_seen_meanwhile(tmp_path):
    with pytest.raises(BadInput, match="how many of the 3 actions in each chunk"):
        rig.policy_of(follower("chunks", 1.0), Spaces(observation_shape=(2,), action_shape=(2,)))
    workspace = rig.make_workspace(tmp_path, follower("chunks", 1.0), {}, policy={"chunk_steps": 3})
    with rig.served(workspace) as client:
        replies = [
            loops.posted(client, "/v1/act", observation=[x, 0], episode_id="a", step=step)
            for step, x in enumerate([1, 2, 3, 4])
        ]
    assert [reply["action"][0] for reply in replies] == [1, 1, -1, 4]


def test_a_policy_takes_only_some_parts_and_its_clients_need_send_no_more(tmp_path):
    env = "--env", env_of(tmp_path, "Privileged"), "--workers", 1
    assert 'parts = ["state"]' in certify(tmp_path, tasks.linear(1), *env, floor=0.9).stderr
    assert certify(tmp_path, tasks.linear(1), *env, floor=0.9, policy={"parts": ["state"]}).json["verdict"] == "pass"
    named = graphs.graph("(float[N, 1] state) => (float[N, 1] action)", "action = Identity(state)")
    task = {"env": "tests.outside.simulators:Privileged", "return_range": (0, 1)}
    rig.make_workspace(tmp_path / "robot", named, {"task": task, "gate": {"floor": 0.5, "workers": 1}})
    with rig.serving(tmp_path / "robot") as (_, url), Client(url) as client:
        assert client.play(simulators.Privileged(), 2) == [1, 1]
        assert client.decide({"state": [0.25]}).action == [0.25]


def test_a_candidate_may_take_fewer_parts_than_the_workspace_has(tmp_path):
    both = graphs.graph(
        "(float[N, 1] state, float[N, 3] truth) => (float[N, 1] action)",
        "one = Constant<value_ints = [1]>() t = ReduceMean(truth, one) action = Mul(state, t)",
    )
    task = {"env": "tests.outside.simulators:Privileged", "return_range": (0, 1)}
    workspace = rig.make_workspace(tmp_path, both, {"task": task, "gate": {"floor": 0.5, "workers": 1}})
    number = rig.offer(
        workspace, graphs.graph("(float[N, 1] state) => (float[N, 1] action)", "action = Identity(state)")
    )
    rig.settle(workspace)
    with rig.served(workspace) as client:
        loops.exported(workspace, client, number)
        assert loops.posted(client, "/v1/act", observation={"state": [0.25], "truth": [1, 1, 1]})["action"] == [0.25]
        assert loops.inferred(client, state=np.float32([[0.25]]), truth=np.ones((1, 3))) == [[0.25]]


def test_what_stays_unsupported_is_refused_by_name(tmp_path):
    (tmp_path / "odd.py").write_text(
        "import gymnasium as g\ndef make():\n    e = g.make('CartPole-v1')\n"
        "    e.action_space = g.spaces.Text(5)\n    return e"
    )
    assert "takes actions of Text" in certify(tmp_path, tasks.linear(1), "--env", "odd:make", floor=0).stderr


@pytest.mark.parametrize("name", ["3DBall", "3DLander", "BallChase", "GridFoodCollector", "Hallway", "go1_policy"])
def test_real_files_need_no_settings_and_act_as_they_do_in_onnxruntime(name):
    if not (path := rig.ROOT.parent / "shared" / "data" / "foreign-onnx" / f"{name}.onnx").exists():
        pytest.skip("the real files are not here")
    policy, session = read_policy(path, PolicySettings()), onnxruntime.InferenceSession(path)
    runner, seen = Runner(policy), np.random.default_rng(0).random((1, *policy.spec.spaces.observation_shape), "f")
    distribution, faults = runner.distribution(seen[[0] * 2000] if policy.spec.samples else seen)
    feeds = {
        port.name: np.full([1, *port.shape[1:]], "mask" in port.name, "f") for port in session.get_inputs()
    } | runner.graph.inputs_of(seen)
    names = {
        "3DBall": ["deterministic_continuous_actions"],
        "GridFoodCollector": ["continuous_actions", "discrete_actions"],
    }.get(name, [policy.spec.output])
    theirs = [
        np.hstack([own if at < 1 else own.argmax(1, keepdims=True) for at, own in enumerate(session.run(names, feeds))])
        for _ in range(2000 if policy.spec.samples else 1)
    ]
    assert not faults.any()
    np.testing.assert_allclose(
        distribution.mode().mean(axis=0), np.mean(theirs, axis=0)[0], atol=0.15 if policy.spec.samples else 1e-5
    )
    assert (
        onnxruntime.InferenceSession(exported(policy).SerializeToString()).run(None, feeds)[0].size
        == distribution.mode()[0].size
    )
