"""Honest mistakes that must not lead to a pass."""

import csv
import time

import gymnasium
import httpx
import numpy as np
import pytest

from spar.certification.simulator.reproducibility import SeedCheck
from spar.controller import actions
from spar.controller.monitor import Monitor
from spar.errors import Refused
from spar.policy.runner import Runner
from spar.simulation.rollouts import Simulators
from spar.task import Task
from tests import graphs, rig, tasks
from tests.outside.ways import BANDIT, canary_of, certify, crowd, env_of, metric, table

EXPLORING = {"exploration": "epsilon_greedy", "exploration_scale": 0.5}


def evidence(folder):
    with (folder / "evidence.csv").open() as file:
        return [float(row["return"]) for row in csv.DictReader(file)]


@pytest.mark.parametrize(
    "arguments",
    [{"source": source} for source in ("own", "python", "module", "global", "drawn when made")]
    + [{"source": "own", "steps": 600, "mean": 0.999}],
    ids=str,
)
def test_a_simulator_whose_seed_does_not_decide_its_episode_is_refused(tmp_path, arguments):
    done = certify(tmp_path, tasks.linear(1), "--env", env_of(tmp_path, "Coin", **arguments), "--workers", 2, floor=0.8)
    assert (done.returncode, "super().reset(seed=seed)" in done.stderr) == (2, True)


@pytest.mark.parametrize("period", [100, 400])
def test_a_simulator_that_changes_only_after_many_resets_is_refused(tmp_path, period):
    done = certify(tmp_path, tasks.linear(1), "--env", env_of(tmp_path, "Ageing", period=period), floor=0.8)
    assert (done.returncode, "number of resets" in done.stderr) == (2, True)


def test_such_a_simulator_costs_a_workspace_no_risk(tmp_path):
    task = {"env": "tests.outside.simulators:Coin", "env_kwargs": {"source": "own"}, "return_range": (0, 1)}
    workspace = rig.make_workspace(tmp_path, task=task, gate={"floor": 0.1})
    number = rig.offer(workspace, tasks.linear(1))
    rig.settle(workspace)
    assert "self.np_random" in rig.version(workspace, number).reason
    assert rig.spar("calibrate", "--dir", tmp_path).returncode == 2
    assert workspace.ledger.state().head.trials == 0


@pytest.mark.parametrize(("name", "arguments"), [("Coin", {"source": "nothing"}), ("Chaotic", {})])
def test_a_simulator_that_is_deterministic_or_not_bit_exact_still_works(tmp_path, name, arguments):
    env = env_of(tmp_path, name, **arguments)
    assert certify(tmp_path, tasks.linear(1), "--env", env, "--workers", 1, floor=0.5, limits=(0, 10)).returncode == 0


@pytest.mark.parametrize("source", ["global from the seed", "class attribute", "neighbouring seeds"])
def test_copies_that_share_state_or_whose_seeds_are_alike_give_independent_episodes(tmp_path, source):
    options = "--env", env_of(tmp_path, "Coin", source=source, mean=0.5), "--workers", 1, "--seed", 1
    certify(tmp_path, tasks.linear(1), *options, "--max-episodes", 63, "--delta", 1e-9, "--out", "out", floor=0.5)
    changes = np.count_nonzero(np.diff(returns := evidence(tmp_path / "out")))
    assert (len(returns), 22 < changes < 42) == (63, True)


@pytest.mark.parametrize("seed", ["", "<seed = 7.0>"])
def test_a_graph_s_own_randomness_comes_from_the_episode_s_seed(tmp_path, seed):
    model = graphs.graph("(float[N, 1] obs) => (float[N, 1] action)", f"action = RandomUniformLike{seed}(obs)")
    runs = []
    for at, (workers, first) in enumerate([(1, 0), (3, 0), (3, 1)]):
        options = "--env", env_of(tmp_path, "Paid"), "--workers", workers, "--seed", first, "--max-episodes", 60
        certify(tmp_path, model, *options, "--delta", 1e-9, "--out", at, floor=0.5)
        runs.append(evidence(tmp_path / str(at)))
    assert runs[0] == runs[1]
    assert len({*runs[1], *runs[2]}) == 120


def test_every_fault_of_a_canary_counts_under_many_connections(tmp_path):
    gate = {"floor": 0.8, "evidence": "canary", "canary_share": 0.2}
    workspace, rng, refusals = rig.make_workspace(tmp_path, base=BANDIT, gate=gate), np.random.default_rng(0), []

    async def visit(post):
        status, reply = await post("/v1/act", observation=[rng.uniform(-1, 1)])
        if status == 200:
            await post("/v1/rewards", episode_id=reply["episode_id"], value=1)
        refusals.append(status == 422)

    with rig.serving(tmp_path) as (_, url), rig.controlling(tmp_path):
        number = canary_of(workspace, tasks.linear(1, then=["Sqrt"]))
        crowd(url, visit, lambda: rig.version(workspace, number).verdict)
        assert metric(httpx.get(f"{url}/metrics", trust_env=False).text, "spar_policy_faults_total") == sum(refusals)
    certificate = workspace.ledger.trial(1).result
    assert (certificate.verdict, certificate.policy_faults > 0) == ("fail", True)
    faults = [episode.faulted for episode in rig.logged(workspace) if episode.version == number]
    assert abs(np.mean(faults) - 0.5) < 2.5 / np.sqrt(len(faults))


def test_every_fault_in_one_batch_counts_in_its_context(tmp_path):
    workspace = rig.make_workspace(tmp_path, tasks.linear(1, then=["Sqrt"]), BANDIT)
    with rig.served(workspace) as client:
        body = {"observations": [[-1], [1], [-1], [-1]], "contexts": list("abcd")}
        assert client.post("/v1/act/batch", json=body).json()["detail"].startswith("Row 0: Version 1 gives no finite")
    assert [(e.faulted, e.context) for e in rig.logged(workspace)] == [(True, name) for name in "acd"]


@pytest.mark.parametrize("source", ["canary", "off_policy"])
def test_a_bad_event_that_live_episodes_do_not_report_is_not_certified(tmp_path, source):
    requirements = {"bad_event": "collision", "bad_event_rate": 0.1}
    gate = {"floor": 0.1, "evidence": source}
    workspace = rig.make_workspace(
        tmp_path, tasks.threshold(1), BANDIT, gate=gate, requirements=requirements, policy=EXPLORING
    )
    with rig.served(workspace) as client:
        client.post("/v1/act", json={"observation": [1], "episode_id": "a"})
        client.post("/v1/episodes/a/end", json={"reward": 1, "metrics": {"colision": 1}})
    number = rig.offer(workspace, tasks.threshold(0))
    rig.settle(workspace)
    assert "reported the metric 'collision'" in rig.version(workspace, number).reason
    assert workspace.ledger.state().head.trials == 0


def test_an_episode_that_ends_early_and_does_not_say_why_may_have_fallen(tmp_path):
    workspace = rig.make_workspace(tmp_path, base={"task": {"horizon": 5}})
    with rig.served(workspace) as client:
        for name, ending in {"silent": {}, "out of time": {"terminated": False}}.items():
            client.post("/v1/act", json={"observation": [1], "episode_id": name})
            client.post(f"/v1/episodes/{name}/end", json={"reward": 1} | ending)
    assert [episode.flagged for episode in rig.joined(workspace)] == [True, False]


@pytest.mark.parametrize("step", [None, 0])
@pytest.mark.parametrize("rewards_wait", [False, True])
def test_a_user_s_visits_under_one_id_never_pool_their_rewards(tmp_path, clock, step, rewards_wait):
    workspace = rig.make_workspace(tmp_path, base=BANDIT, server={"reward_window": 5})
    with rig.served(workspace) as client:
        for turn in sorted(range(12), key=lambda turn: rewards_wait and turn % 2):
            if turn % 2:
                client.post("/v1/rewards", json={"episode_id": "ann", "value": 0.25, "event_id": str(turn)})
            else:
                assert (
                    client.post("/v1/act", json={"observation": [1], "episode_id": "ann", "step": step}).json()["step"]
                    == 0
                )
    clock.passes(6)
    rewards = [episode.rewards.item() for episode in rig.joined(workspace)]
    assert np.isnan(rewards).all() if rewards_wait else rewards == [0.25] * 6


@pytest.mark.parametrize("way", ["late", "end"])
def test_one_click_among_identical_visits_is_not_the_reward_of_a_single_decision(tmp_path, clock, way):
    workspace = rig.make_workspace(tmp_path, base=BANDIT, server={"reward_window": 3})
    with rig.served(workspace) as client:
        for name, visits in (("ann", 4), ("bob", 1)):
            for _ in range(visits):
                client.post("/v1/act", json={"observation": [1], "episode_id": name, "step": 0})
            if way == "late":
                client.post("/v1/rewards", json={"episode_id": name, "value": 1})
            else:
                client.post(f"/v1/episodes/{name}/end", json={"reward": 1})
    clock.passes(4)
    rewards = [episode.rewards.item() for episode in rig.joined(workspace)]
    np.testing.assert_equal(rewards, [np.nan, 1])


def test_at_a_horizon_of_one_the_next_visit_may_bring_the_last_one_s_reward(tmp_path):
    workspace = rig.make_workspace(tmp_path, base=BANDIT, server={"reward_window": 600})
    with rig.served(workspace) as client:
        for reward in (None, 0.25, 0.5, 1):
            client.post("/v1/act", json={"observation": [1], "episode_id": "ann", "reward": reward})
    assert [e.rewards.item() for e in rig.joined(workspace)] == [0.25, 0.5, 1]


def test_a_return_under_the_minimum_is_remembered_until_the_range_is_widened(tmp_path, database):
    workspace = rig.make_workspace(tmp_path, task={"env": "tests.outside.simulators:Disaster"}, gate={"floor": 9.5})
    for ending in ("inconclusive", "refused"):
        number = rig.offer(workspace, tasks.linear(1))
        rig.settle(workspace)
        assert rig.version(workspace, number).state == ending
        assert "returned -1000, under the declared minimum of 0" in rig.version(workspace, number).reason
    assert workspace.ledger.state().head.trials == 1
    for least, standing in ((-999, 1), (-1000, 0)):
        rig.edit(workspace, task={"return_range": (least, 10)})
        assert len(rig.spar("status", "--json", "--dir", tmp_path).json["breaches"]) == standing
    assert rig.spar("audit", "verify", "--dir", tmp_path).returncode == 0


def test_a_live_return_under_the_minimum_stops_promotion_until_it_is_dismissed(workspace):
    number = rig.offer(workspace, tasks.linear(0.9))
    rig.settle(workspace)
    with rig.served(workspace) as client:
        client.post("/v1/act", json={"observation": [1], "episode_id": "robot 7"})
        client.post("/v1/episodes/robot 7/end", json={"reward": -50})
    Monitor(workspace).tick()
    with pytest.raises(Refused, match=r"'robot 7'.* returned -50"):
        actions.approve(workspace, number, None, "", "test")
    assert rig.spar("dismiss", 1, "--dir", workspace.folder).returncode == 2
    assert rig.spar("dismiss", 1, "--reason", "A loose sensor.", "--dir", workspace.folder).returncode == 0
    Monitor(workspace).tick()
    assert actions.approve(workspace, number, None, "", "test").head.incumbent == number


def test_a_fault_in_a_state_that_the_log_rarely_reaches_takes_back_the_rewards_before_it(tmp_path):
    # Every first step earns 1. Action 1 at the second, which the candidate prefers, leads to a state with NaN.
    model = tasks.linear([[1, 1]], [0, 1], output="logits", then=["Sqrt"])
    rare, either, zeros = np.arange(2000) % 50 == 49, np.arange(2000) % 2, np.zeros(2000)
    columns = {
        "episode_id": np.repeat(np.arange(2000), 3),
        "observation": np.column_stack([zeros, zeros, -5 * rare]).ravel(),
        "action": np.column_stack([either, rare, np.arange(2000) // 2 % 2]).astype(int).ravel(),
        "reward": [1, 0, 0] * 2000,
        "probability": np.column_stack([zeros + 0.5, np.where(rare, 0.02, 0.98), zeros + 0.5]).ravel(),
    }
    options = "--logs", table(tmp_path / "log.csv", **columns), "--horizon", 3, "--reward-range", 0, 1
    certificate = certify(tmp_path, model, *options, "--exploration", "epsilon_greedy:0.3", floor=0.3, limits=(0, 2))
    assert certificate.returncode in (1, 3)
    assert certificate.json["mean"] <= 0.15 + 0.01


@pytest.mark.parametrize("kind", ["float16", "float", "double"])
def test_the_weights_of_served_actions_average_one_in_every_type(tmp_path, kind):
    def constant(value):
        body = f"own = Constant<value_float = {value}>() shift = CastLike(own, obs) action = Add(obs, shift)"
        return graphs.graph(f"({kind}[N, 1] obs) => ({kind}[N, 1] action)", body)

    policy = {"exploration": "gaussian", "exploration_scale": 0.2, "action_low": -0.3, "action_high": 0.4}
    with rig.served(rig.make_workspace(tmp_path, constant(0.3), BANDIT, policy=policy)) as client:
        reply = client.post("/v1/act/batch", json={"observations": [[0]] * 4000}).json()
    actions = np.ravel(reply["actions"])
    assert np.float32(actions.max()) == np.float32(0.4)
    columns = {"observation": [0] * 4000, "action": actions, "reward": [0.5] * 4000, "log_prob": reply["log_probs"]}
    options = "--logs", table(tmp_path / "log.csv", **columns), "--horizon", 1
    done = rig.spar("plan", tasks.save(constant(0.45), tmp_path / "c.onnx"), *options, "--settings", "spar.toml",
        "--floor", 0.4, "--return-range", 0, 1, "--json", cwd=tmp_path)  # fmt: skip
    assert done.json["pilot_mean"] == pytest.approx(0.5, abs=0.03)


def test_logged_actions_that_were_clipped_are_refused(tmp_path):
    actions = np.random.default_rng(0).normal(0, 1, 500)
    columns = {
        "observation": [0] * 500,
        "action": actions.clip(-1, 1),
        "reward": [1] * 500,
        "log_prob": -1 - actions.clip(-1, 1) ** 2 / 2,
    }
    options = "--logs", table(tmp_path / "log.csv", **columns), "--horizon", 1, "--exploration", "gaussian:1"
    assert "were clipped at -1" in certify(tmp_path, tasks.linear(1), *options, floor=0.1).stderr


def test_asking_again_with_another_mask_logs_what_was_last_served(tmp_path):
    workspace = rig.make_workspace(tmp_path, tasks.linear([[0, 0, 0]], [0, 1, 2], output="logits"), {})
    with rig.served(workspace) as client:
        for step in (0, 1):
            body = {"observation": [1], "episode_id": "a", "step": step, "reward": step or None}
            masks = [1, 1, 1], [1, 1, 0], [1, 1, 0]
            assert [client.post("/v1/act", json=body | {"action_mask": m}).json()["action"] for m in masks] == [2, 1, 1]
        client.post("/v1/episodes/a/end", json={"reward": 1})
    (episode,) = rig.logged(workspace)
    assert (episode.actions.ravel().tolist(), episode.masks[:, 2].any(), episode.complete) == ([1, 1], False, True)


def test_a_table_s_columns_reach_the_inputs_of_the_same_names(tmp_path):
    model = graphs.graph(
        "(float[N, 1] visits, float[N, 1] age) => (float[N, 2] logits)", "logits = Concat<axis = 1>(visits, age)"
    )
    rng = np.random.default_rng(0)
    visits, age, action = rng.random(800), rng.random(800), rng.integers(2, size=800)
    columns = {"action": action, "reward": 1 * (action == (age > visits)), "probability": [0.5] * 800}
    log = table(tmp_path / "log.csv", visits=visits, age=age, n=visits, years=age, **columns)

    def verdict(names, **more):
        return certify(
            tmp_path, model, "--logs", log, "--horizon", 1, "--column", f"observation={names}", floor=0.7, **more
        )

    assert verdict("visits,age").returncode == verdict("age,visits").returncode == 0
    assert "cannot tell which of the columns n, years" in verdict("n,years").stderr
    assert verdict("n,years", policy={"inputs": ["visits", "age"]}).returncode == 0


def test_episodes_under_one_id_in_a_log_are_not_added_up(tmp_path):
    rng = np.random.default_rng(0)
    columns = {"episode_id": np.arange(1200) // 3, "observation": [1] * 1200, "action": [1] * 1200, "done": [1] * 1200}
    log = table(tmp_path / "log.csv", **columns, reward=rng.random(1200) / 2, probability=[1] * 1200)
    assert certify(tmp_path, tasks.threshold(0), "--logs", log, floor=0.4).json["verdict"] == "fail"


@pytest.mark.parametrize(
    ("name", "cells", "role"),
    [("t", [0, 0, 1, 1], None), ("machine", ["a", "b", "a", "b"], "environment"), ("done", [0, 0, 1, 1], None)],
)
def test_copies_that_count_their_episodes_alike_are_not_merged(tmp_path, name, cells, role):
    columns = {"episode_id": np.arange(1200) // 4, "observation": [1] * 1200, "action": [1] * 1200, name: cells * 300}
    log = table(tmp_path / "log.csv", **columns, reward=[0.2] * 1200, probability=[1] * 1200)
    done = certify(tmp_path, tasks.threshold(0), "--logs", log, floor=0.6)
    assert (done.returncode, "--column environment=" in done.stderr) == (2, True)
    if role:
        assert (
            certify(tmp_path, tasks.threshold(0), "--logs", log, "--column", f"{role}={name}", floor=0.6).returncode
            == 1
        )


def test_blank_cells_in_a_table_of_one_column_are_missing_returns(tmp_path):
    (file := tmp_path / "returns.csv").write_text("return\n" + "1\n1\n\n" * 200)
    assert "row 3 is missing" in certify(tmp_path, None, "--returns", file, floor=0.8).stderr


def test_a_pattern_does_not_take_numbered_columns_out_of_order(tmp_path):
    log = table(tmp_path / "log.csv", f_10=[1], f_2=[0], action=[1], reward=[1], probability=[1])
    done = certify(
        tmp_path, tasks.threshold(0), "--logs", log, "--horizon", 1, "--column", "observation=f_*", floor=0.5
    )
    assert "out of order" in done.stderr


@pytest.mark.parametrize("copies", [1, 2, 16])
def test_a_monitor_s_file_in_finishing_order_is_refused(tmp_path, copies):
    from stable_baselines3.common.vec_env import DummyVecEnv, VecMonitor

    env = VecMonitor(DummyVecEnv([lambda: gymnasium.make("CartPole-v1")] * copies), str(tmp_path / "run"))
    env.seed(0), env.reset(), env.action_space.seed(0)
    clock = iter(env.t_start + np.arange(10**6) * 1e-6)
    for tick in range(4000 // copies):
        with pytest.MonkeyPatch.context() as patch:  # a steady clock, whatever else the machine is doing
            patch.setattr(time, "time", lambda tick=tick: next(clock) + tick * 1e-3)
            env.step(np.array([env.action_space.sample() for _ in range(copies)]))
    env.close()
    done = certify(tmp_path, None, "--returns", "run.monitor.csv", floor=12, limits=(0, 500))
    assert (done.returncode, "VecMonitor" in done.stderr) == ((0, False) if copies == 1 else (2, True))


@pytest.mark.parametrize("order", ["sorted", "each user a hundred times"])
def test_returns_that_are_plainly_not_independent_do_not_pass(tmp_path, order):
    returns = [1] * 520 + [0] * 480 if order == "sorted" else np.repeat([1, 0, 1, 1, 0, 1, 0, 0, 1, 0], 100)
    done = certify(
        tmp_path, None, "--returns", table(tmp_path / "returns.csv", **{"return": returns}), "--out", "out", floor=0.5
    )
    assert (done.returncode, "not independent" in done.json["reason"]) == (3, True)
    assert rig.spar("verify", tmp_path / "out").returncode == 3


def test_rounding_that_is_small_at_first_is_not_taken_for_drift():
    """The first replays of this simulator differ by under a millionth in about one check of four."""
    task, runner = Task(env="tests.outside.simulators:Chaotic"), Runner(rig.policy_of(tasks.linear(1)))
    for _ in range(20):
        assert SeedCheck(Simulators(task, rig.ROOT), runner, True, lambda: None).run().episodes
