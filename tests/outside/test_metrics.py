"""Limits on metrics, in simulators and in tables."""

import numpy as np
import pytest
from gymnasium.vector import SyncVectorEnv

from spar import Client
from spar.joining.outcomes import reported
from tests import logs, rig, tasks
from tests.outside.simulators import Metered
from tests.outside.ways import certify, table

COPY = "--env", "tests.outside.simulators:Metered"


@pytest.mark.parametrize(
    ("limit", "code", "said"),
    [
        ("effort={range=[0, 10], max_mean=6}", 0, "pass"),
        ("effort={range=[0, 10], max_mean=3}", 1, "highest mean of effort"),
        ("effort={range=[0, 10], min_mean=7}", 1, "lowest mean of effort"),
        ('effort={range=[0, 1], max_mean=0.7, aggregation="mean"}', 0, "pass"),
        ('effort={range=[0, 1], max_mean=0.7, aggregation="max"}', 1, "highest mean of effort"),
        ("effort={range=[0, 2], max_mean=1}", 3, "outside its declared range"),
        ("effort={max_rate=0.5}", 1, "rate of effort"),
        ("torque={max_rate=0.5}", 3, "no key 'torque'"),
        ("torque={max_rate=0.5, default=0}", 0, "pass"),
        ("effort={max_mean=6}", 2, "needs a `range"),
    ],
)
def test_a_simulator_gives_metrics_through_info(tmp_path, limit, code, said):
    policy, out = tasks.save(tasks.linear(1), tmp_path / "policy.onnx"), tmp_path / "out"
    options = "--return-range", 0, 10, "--floor", 5, "--workers", 1, "--metric", limit, "--out", out, "--json"
    done = rig.spar("certify", policy, *COPY, *options)
    assert (done.returncode, said in done.stdout + done.stderr) == (code, True)
    if code < 2:
        assert rig.spar("verify", out).returncode == code


@pytest.mark.parametrize(("limit", "code"), [(0.3, 0), (0.05, 1)])
def test_tables_give_metrics_as_columns_and_logs_weigh_them(tmp_path, limit, code):
    rng = np.random.default_rng(0)
    seen, actions = rng.uniform(-1, 1, 3000), rng.integers(2, size=3000)
    right, option = actions == (seen > 0), ("--metric", f"crash={{max_rate={limit}}}")
    crashes = 1 * (rng.random(3000) < np.where(right, 0.15, 0.9))
    columns = {"observation": seen, "action": actions, "reward": 1 * right, "probability": [0.5] * 3000}
    log = table(tmp_path / "log.csv", **columns, crash=crashes)
    assert certify(tmp_path, tasks.threshold(0), "--logs", log, "--horizon", 1, *option, floor=0.7).returncode == code
    returns = table(tmp_path / "returns.csv", **{"return": [1] * right.sum()}, crash=crashes[right])
    assert certify(tmp_path, None, "--returns", returns, *option, floor=0.7).returncode == code


@pytest.mark.parametrize("mode", [None, "NextStep", "SameStep", "Disabled"])
def test_the_client_reports_the_metrics_of_the_environments_that_it_plays(workspace, mode):
    env = SyncVectorEnv([Metered] * 2, autoreset_mode=mode) if mode else Metered()
    with rig.serving(workspace.folder) as (_, url), Client(url) as client:
        client.play(env, 3, unit="arm 2", metrics=["steps"])
    rows = logs.rows_of(workspace.joined())
    assert (reported(rows, "steps").tolist(), rows["unit"].to_pylist()) == ([10] * 3, ["arm 2"] * 3)
