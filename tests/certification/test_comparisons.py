"""The gate alone, against another policy: on paired seeds, from logs and from a split."""

import json
from unittest.mock import Mock

import numpy as np
import pytest

from benchmarks import comparing
from benchmarks.steering import Steering
from spar.certification.comparing import Asked
from spar.certification.off_policy import Evaluator
from spar.certification.simulator.pool import RolloutPool
from spar.certification.stats.arms import Centred
from spar.policy.runner import Runner
from spar.settings import GateSettings
from spar.task import Task, Terms
from tests import rig, tasks
from tests.outside.ways import table


def certify(folder, *options):
    return rig.spar("certify", *options, "--json", cwd=rig.ROOT if "--env" in options else folder)


def split_of(path, count, lift, chance=0.5, rate=0.3, **columns):
    rng = np.random.default_rng(0)
    chosen = rng.random(count) < chance
    returns = 1 * (rng.random(count) < rate * (1 + lift * chosen))
    return table(path, **{"candidate": 1 * chosen, "share": [chance] * count, "return": returns} | columns)


@pytest.mark.parametrize(("gain", "margin", "code"), [(0.9, None, 0), (0.5, None, 1), (0.5, "25%", 0), (0.5, "0.3", 1)])
def test_a_policy_is_compared_with_another_on_the_same_seeds(tmp_path, gain, margin, code):
    new, old = (tasks.save(tasks.linear(own), tmp_path / f"{own}.onnx") for own in (gain, 0.7))
    options = (
        "--env",
        "tests.tasks:Copy",
        "--return-range",
        0,
        10,
        "--workers",
        2,
        "--seed",
        0,
        "--out",
        tmp_path / "out",
    )
    done = certify(tmp_path, new, "--against", old, *options, *(["--margin", margin] if margin else []))
    assert (done.returncode, done.json["floor"]) == (code, None)
    assert done.json["lift_lower_bound"] < done.json["lift"] == pytest.approx(5 * (gain - 0.7), rel=0.15)
    assert done.json["margin"] == pytest.approx({None: 0.425, "25%": 2.125, "0.3": 0.3}[margin], rel=0.03)
    assert rig.spar("verify", tmp_path / "out", "--json").json == done.json
    stated = json.loads((path := tmp_path / "out" / "certificate.json").read_text())
    path.write_text(json.dumps(stated | {"lift_lower_bound": 5}))
    assert "gives lift_lower_bound as 5" in rig.spar("verify", tmp_path / "out").stderr


@pytest.mark.parametrize(("limit", "code"), [("max_increase=0.5", 1), ("max_increase=2", 0), ("max_decrease=0.5", 0)])
def test_a_metric_is_held_to_the_other_policy_s(tmp_path, limit, code):
    new, old = (tasks.save(tasks.linear(own), tmp_path / f"{own}.onnx") for own in (0.9, 0.7))
    options = "--env", "tests.outside.simulators:Metered", "--return-range", 0, 10, "--workers", 1
    done = certify(tmp_path, new, "--against", old, *options, "--metric", f"effort={{range=[0, 10], {limit}}}")
    assert (done.returncode, "effort over the incumbent" in done.json["findings"][0]["name"]) == (code, True)


@pytest.mark.parametrize(("at", "passes"), [(0, True), (0.9, False)])
def test_a_policy_is_compared_with_the_one_that_made_a_log(tmp_path, at, passes):
    rng = np.random.default_rng(0)
    seen = rng.uniform(-1, 1, 20_000)
    actions = (seen > 0.4) ^ (explored := rng.random(20_000) < 0.15)
    columns = {"observation": seen, "action": 1 * actions, "probability": np.where(explored, 0.15, 0.85)}
    log, policy = table(tmp_path / "log.csv", **columns, reward=1 * (actions == (seen > 0))), tmp_path / "new.onnx"
    options = (
        "--logs",
        log,
        "--against",
        "logged",
        "--horizon",
        1,
        "--return-range",
        0,
        1,
        "--exploration",
        "epsilon_greedy:0.3",
    )
    done = certify(tmp_path, tasks.save(tasks.threshold(at), policy), *options)
    assert (done.returncode == 0, done.json["margin"]) == (passes, pytest.approx(0.05 * 0.71, rel=0.03))
    assert done.json["lift_lower_bound"] < 0.35 * (0.4 - at)


@pytest.mark.parametrize("actions", ["discrete", "gaussian"])
@pytest.mark.parametrize("margin", [0, 1, 8])
def test_the_lift_from_logs_of_several_steps_is_unbiased_and_within_its_limit(actions, margin):
    steering, rng = Steering(actions), np.random.default_rng(0)
    old, new = steering.policy(0.6), steering.policy(1)
    evaluator = Evaluator(new, steering.task, lambda _: Runner(old))
    evaluator.fit(steering.play(old, 2000, rng))
    rows = evaluator.outcomes(steering.play(old, 40_000, rng), margin, Terms(task=steering.task))
    truth = steering.truth(new)[0] - steering.truth(old)[0]
    assert abs(rows["lift"].mean() - truth) < 4 * rows["lift"].std() / 200 + 0.005
    assert (rows["lift"] * rows["stake"]).min() >= -1


def test_with_a_value_model_the_lift_is_still_zero_where_the_policies_agree():
    steering, rng = Steering("discrete"), np.random.default_rng(0)
    evaluator = Evaluator(policy := steering.policy(1), steering.task, lambda _: Runner(policy))
    evaluator.fit(steering.play(policy, 2000, rng))
    assert (
        np.abs(evaluator.outcomes(steering.play(policy, 500, rng), 32, Terms(task=steering.task))["lift"]).max() < 1e-4
    )


@pytest.mark.parametrize(("lift", "code"), [(0.2, 0), (-0.3, 1), (-0.05, 3)])
def test_a_table_of_a_split_is_judged_and_verifies(tmp_path, lift, code):
    options = "--split", split_of(tmp_path / "split.csv", 20_000, lift, chance=0.3), "--return-range", 0, 1
    done = certify(tmp_path, *options, "--out", "out")
    assert (done.returncode, done.json["margin"]) == (code, pytest.approx(0.015, rel=0.05))
    assert done.json["lift_lower_bound"] < 0.3 * lift
    assert rig.spar("verify", tmp_path / "out").returncode == code
    assert (rig.spar("plan", *options, "--json").json["chance_within_budget"] > 0.9) == (code == 0)


def test_a_unit_counts_once_however_often_it_comes(tmp_path):
    rng, users = np.random.default_rng(3), np.repeat(np.arange(12), 500)
    chosen, rates = np.arange(12) % 2, np.where(np.arange(12) % 2, 0.5, 0.3) + rng.normal(0, 0.05, 12)
    columns = {"candidate": chosen[users], "share": [0.5] * 6000, "return": 1 * (rng.random(6000) < rates[users])}
    order = rng.permutation(6000)
    columns = {name: np.asarray(column)[order] for name, column in (columns | {"unit": users}).items()}
    done = certify(
        tmp_path, "--split", table(tmp_path / "split.csv", **columns), "--return-range", 0, 1, "--out", "out"
    )
    assert (done.returncode, done.json["per_unit"], done.json["episodes"]) == (3, True, 6000)
    assert "per unit" in rig.spar("verify", tmp_path / "out").stdout


@pytest.mark.parametrize(
    ("visits", "cost", "verdict"), [(4, -0.2, "fail"), (1, -0.15, "inconclusive"), (2, -0.05, "pass")]
)
def test_where_returns_are_costs_a_unit_gains_neither_by_more_episodes_nor_by_fewer(tmp_path, visits, cost, verdict):
    chosen = np.random.default_rng(0).integers(2, size=3000)
    users = np.repeat(np.arange(3000), np.where(chosen, visits, 2))
    columns = {"candidate": chosen[users], "share": [0.5] * len(users), "return": np.where(chosen[users], cost, -0.1)}
    done = certify(tmp_path, "--split", table(tmp_path / "split.csv", unit=users, **columns), "--return-range", -1, 0)
    assert done.json["verdict"] == verdict


def test_a_plan_in_the_simulator_does_not_wait_for_workers_that_are_ready(tmp_path):
    with RolloutPool(Terms(task=Task(env="CartPole-v1").with_preset()), GateSettings(workers=1), tmp_path) as pool:
        pool.spaces()
        pool._workers[0]._connection = waits = Mock(wraps=pool._workers[0]._connection)
        pool.wait_until_ready()
    waits.poll.assert_called_once_with(0)


@pytest.mark.parametrize(
    ("columns", "code", "said"),
    [
        ({"share": [0.3] * 4000}, 3, "do not fit their shares"),
        ({"share": [50] * 4000}, 2, "share in row 1 must be between 0 and 1"),
        ({"candidate": [2] * 4000}, 2, "candidate in row 1 must be 0 or 1"),
        ({"unit": ["ann"] * 4000}, 2, "on the other side"),
        ({"return": [-1] * 4000}, 3, "under the declared minimum"),
        ({"return": [""] * 4000}, 1, "worse than the incumbent"),
    ],
)
def test_a_split_that_cannot_be_what_it_says_does_not_pass(tmp_path, columns, code, said):
    done = certify(tmp_path, "--split", split_of(tmp_path / "split.csv", 4000, 1, **columns), "--return-range", 0, 1)
    assert (done.returncode, said in done.stdout + done.stderr) == (code, True)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        (["--returns", "r.csv", "--against", "logged"], "--against logged with --logs"),
        (["--returns", "r.csv", "--floor", 0.5, "--margin", "5%"], "needs a comparison"),
        (["--split", "r.csv", "--margin", "-1"], "A margin is a return of zero or more"),
        (["--split", "r.csv", "--margin", "nan"], "A margin is a return of zero or more"),
    ],
)
def test_options_that_do_not_go_together_are_refused(tmp_path, options, said):
    done = certify(tmp_path, *options, "--return-range", 0, 1)
    assert (done.returncode, said in done.stderr) == (2, True)


@pytest.mark.parametrize("share", [0.02, 0.5, 0.9])
def test_no_outcome_can_lose_more_than_a_row_s_stake(share):
    rng = np.random.default_rng(0)
    outcomes, chosen = rng.choice([-3, 7], 5000, p=[0.1, 0.9]), rng.random(5000) < share
    lift, stake, counter = Centred((-3, 7), 0, 1, (-1, 5)).lifts(
        outcomes, chosen, np.full(5000, share), rng.uniform(-9, 9, 5000)
    )
    assert -1 - 1e-9 <= min((lift * stake).min(), (-lift * counter).min()) < -0.5


@pytest.mark.parametrize("world", [comparing.clicks(0.3, -0.05, swing=0.3), comparing.clicks(0.3, -0.05, trend=0.5)])
def test_drift_and_a_climbing_share_pass_no_more_than_the_risk(world):
    rng, options = np.random.default_rng(0), {"budget": 4000, "batch": 2000, "pilot": 100, "shares": (0.05, 0.2, 0.5)}
    verdicts = [comparing.split_trial(world, comparing.CLICKS, Asked(0.015), rng, **options)[0] for _ in range(60)]
    assert verdicts.count("pass") <= 6
