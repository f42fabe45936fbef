"""Rewards as shops and fleets really send them: only clicks, in batches, twice, too late, or never."""

import itertools
import time
from contextlib import closing

import httpx
import numpy as np
import pandas as pd
import pytest

from spar import BadInput, Client
from spar.controller import actions
from spar.controller.candidates.calibration import recalibrate
from spar.controller.loop import Controller
from spar.controller.monitor import Monitor
from spar.controller.operator.status import status
from spar.errors import Refused
from spar.ledger.notes import MonitorNote
from spar.training.trainer import Trainer
from tests import rig, tasks
from tests.outside.ways import metric

SHOP = {
    "task": {"return_range": (0, 1), "horizon": 1},
    "gate": {"floor": 0.2, "evidence": "canary", "canary_share": [0.5]},
}


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def decide(client, count):
    reply = client.post("/v1/act/batch", json={"observations": [[1]] * count}).json()
    return np.array(reply["episode_ids"]), np.array(reply["versions"])


def pay(client, ids, values, **more):
    body = {"episode_ids": list(ids), "values": (values + np.zeros(len(ids))).tolist()} | more
    return client.post("/v1/rewards/batch", json=body).raise_for_status().json() if len(ids) else None


def verdict(workspace, client, clock, traffic, model=None):
    """Offers a candidate, and calls `traffic` for each minute and a bit until it is decided."""
    number = rig.offer(workspace, model or tasks.linear(0.9))
    with closing(Controller(workspace)) as controller:
        for _ in range(100):
            for _ in range(3):
                controller.tick()
            if rig.version(workspace, number).state not in ("screening", "certifying"):
                break
            time.sleep(0.06)  # for the server to follow the ledger
            traffic()
            clock.passes(61)
    return rig.version(workspace, number)


def deploy(workspace, client, clock, rng):
    def traffic():
        ids, versions = decide(client, 1000)
        pay(client, ids, rng.random(len(ids)) < 0.15 * versions)

    actions.approve(workspace, verdict(workspace, client, clock, traffic).number, None, "", "test")
    rig.eventually(lambda: client.get("/readyz").json()["version"] == 2)


def watch(workspace):
    monitor = Monitor(workspace)  # each time a new one, as after a restart
    while monitor.tick():
        pass
    return workspace.ledger.state().head


@pytest.mark.parametrize("default", [0, None])
def test_a_shop_that_reports_only_clicks_is_calibrated_once_it_says_what_silence_means(tmp_path, clock, rng, default):
    workspace = rig.make_workspace(tmp_path, base=SHOP, task={"default_reward": default})
    with rig.served(workspace) as client:

        def minute():
            ids, _ = decide(client, 4000)
            pay(client, ids[rng.random(4000) < 0.267], 1)
            clock.passes(61)

        minute()
        calibrating = (minute() for _ in recalibrate(workspace, "", seconds=600))
        if default is None:
            with pytest.raises(Refused, match=r"task\.default_reward"):
                list(calibrating)
            assert workspace.ledger.state().head.trials == 0
            return
        list(calibrating)
        assert 0.24 < workspace.ledger.state().floor.value < 0.28
        decide(client, 3000)
    clock.passes(61)
    assert (watch(workspace).alarms, "world_changed" in rig.kinds(workspace)) == (1, True)


def test_a_live_calibration_outlasts_the_window_and_spends_nothing_without_traffic(tmp_path, clock, rng):
    workspace = rig.make_workspace(tmp_path, base=SHOP)
    with pytest.raises(Refused, match="No live episode began in 30 s"):
        list(map(clock.passes, (5 for _ in recalibrate(workspace, "", None))))
    assert workspace.ledger.state().head.trials == 0
    with rig.served(workspace) as client:
        for _ in recalibrate(workspace, "", None):
            pay(client, decide(client, 100)[0], rng.random(100) < 0.5)
            clock.passes(5)
    assert workspace.ledger.state().floor.calibration.episodes >= 200


def test_clicks_that_stop_raise_an_alarm_though_rewards_go_missing_and_the_monitor_restarts(tmp_path, clock, rng):
    workspace = rig.make_workspace(tmp_path, base=SHOP)
    with rig.served(workspace) as client:
        deploy(workspace, client, clock, rng)
        rig.edit(workspace, server={"reward_window": 3 * 3600})
        for hour in range(3):
            ids, _ = decide(client, 500)
            pay(client, ids[rng.random(500) > 0.02], 0)
            clock.passes(3599)
            rig.edit(workspace, monitor={"tripwire_under": -hour})
            assert watch(workspace).alarms == 0
    clock.passes(10)
    assert watch(workspace).split.version == 1
    assert 0.005 < status(workspace)["join"]["missing_share"] < 0.04


def test_the_monitor_counts_each_episode_once_across_restarts(tmp_path, clock):
    workspace = rig.make_workspace(tmp_path, base={"task": {"return_range": (0, 9)}})
    with rig.served(workspace) as client:
        client.post("/v1/act", json={"observation": [1], "episode_id": "slow"})
        for count in range(1, 6):
            client.post("/v1/act", json={"observation": [1], "episode_id": "quick"})
            client.post("/v1/episodes/quick/end", json={"reward": count})
            clock.passes(6)
            watch(workspace)
        client.post("/v1/episodes/slow/end", json={"reward": 6})
    watch(workspace)
    note = workspace.ledger.read_note("monitor", MonitorNote)
    assert (note.episodes, note.mean) == (6, 3.5)


@pytest.mark.parametrize(
    "mishap", ["a wild reward", "a retried fault", "a retried fault with its step", "a double click"]
)
def test_one_mishap_counts_once_and_within_the_range(tmp_path, clock, rng, mishap):
    workspace = rig.make_workspace(tmp_path, tasks.linear(1, then=["Sqrt"]), SHOP)
    with rig.served(workspace) as client:

        def traffic():
            ids, versions = decide(client, 2500)
            pay(client, ids, rng.random(len(ids)) < 0.15 * versions)

        actions.approve(
            workspace, verdict(workspace, client, clock, traffic, tasks.linear(2, then=["Sqrt"])).number, None, "", ""
        )
        rig.eventually(lambda: client.get("/readyz").json()["version"] == 2)
        traffic()
        (name,), _ = decide(client, 1)
        if "fault" in mishap:
            body = {"observation": [-1], "episode_id": "retried", "step": 0 if "step" in mishap else None}
            assert {client.post("/v1/act", json=body).status_code for _ in range(200)} == {422}
        else:
            pay(client, [name] * 2, np.array([-(2**31), 0] if "wild" in mishap else [1, 1]), event_ids=["a", "b"])
        traffic()
    clock.passes(61)
    head, breaches = watch(workspace), status(workspace)["breaches"]
    assert (head.incumbent, head.alarms) == (2, 0)
    assert [breach["episode_id"] for breach in breaches] == [name] * ("wild" in mishap)


def test_a_trial_waits_out_a_breach_keeps_its_risk_and_passes_once_that_is_dismissed(tmp_path, clock, rng):
    workspace, wild = rig.make_workspace(tmp_path, base=SHOP), iter([-5])
    with rig.served(workspace) as client, closing(Controller(workspace)) as controller:
        number = rig.offer(workspace, tasks.linear(0.9))
        controller.tick()
        time.sleep(0.5)
        ids, versions = decide(client, 1000)
        pay(client, ids, np.array([next(wild, 1) if version == 2 else 0 for version in versions]))
        clock.passes(61)
        rig.tick_until(controller, lambda: status(workspace)["breaches"])
        assert status(workspace)["breaches"][0]["episode_id"] == ids[versions == 2][0]
        rig.eventually(lambda: 2 not in decide(client, 50)[1])
        assert (controller.tick(), rig.version(workspace, number).state) == (False, "certifying")
        assert rig.spar("dismiss", 1, "--reason", "A test order.", "--dir", tmp_path).returncode == 0
        rig.tick_until(controller, lambda: rig.version(workspace, number).verdict)
    assert (rig.version(workspace, number).verdict, workspace.ledger.state().head.trials) == ("pass", 1)


@pytest.mark.parametrize(("refunded", "passes"), [(0.85, False), (0.05, True)])
@pytest.mark.parametrize("evidence", ["canary", "off_policy"])
def test_a_pass_must_hold_with_the_refunds_that_come_after_the_window(tmp_path, clock, rng, refunded, passes, evidence):
    own = {"task": {"return_range": (-1, 1)}, "gate": {"evidence": evidence}}
    policy = {"exploration": "epsilon_greedy", "exploration_scale": 0.5}
    workspace, sold = rig.make_workspace(tmp_path, tasks.threshold(0.5), SHOP, policy=policy, **own), []
    with rig.served(workspace) as client:

        def traffic():
            seen = rng.uniform(-1, 1, (1000, 1))
            reply = client.post("/v1/act/batch", json={"observations": seen.tolist()}).json()
            sold.append(np.array(reply["episode_ids"])[right := np.ravel(reply["actions"]) == (seen[:, 0] > 0)])
            pay(client, reply["episode_ids"], right)
            for ids in sold[-6:-5]:  # five minutes later
                pay(client, ids[rng.random(len(ids)) < refunded], -2)

        for _ in range(7):
            traffic()
            clock.passes(61)
        version = verdict(workspace, client, clock, traffic, tasks.threshold(0))
        assert (version.verdict == "pass", "after server.reward_window" in version.reason) == (passes, not passes)
        traffic()
    watch(workspace)
    assert ("rewards_too_late" in rig.kinds(workspace)) == passes
    assert rig.spar("export", 2, "--out", tmp_path / "out", "--dir", tmp_path).returncode == 0
    assert rig.spar("verify", tmp_path / "out").returncode == (0 if passes else 3)


@pytest.mark.parametrize(
    "how", ["under the order's id", "for the wrong step", "after the end", "in a batch after the end"]
)
def test_a_pass_must_hold_with_the_refunds_that_do_not_fit(tmp_path, clock, how):
    workspace = rig.make_workspace(tmp_path, base=SHOP, task={"return_range": (-1, 1)})
    with rig.served(workspace) as client:

        def traffic():
            ids, versions = decide(client, 100)
            pay(client, ids[versions == 1], 0)
            orders, count = list(ids := ids[versions == 2]), len(ids)
            if "end" not in how:
                pay(client, ids, 1, event_ids=orders)
                return pay(client, ids, -1, **{"event_ids": orders} if "order" in how else {"steps": [1] * count})
            for name in ids:
                client.post(f"/v1/episodes/{name}/end", json={"reward": 1})
                if "batch" not in how:
                    assert client.post("/v1/rewards", json={"episode_id": name, "value": -1}).status_code == 409
            assert "batch" not in how or not count or len(pay(client, ids, -1)["too_late"]) == count
            return None

        version = verdict(workspace, client, clock, traffic)
    assert (version.verdict, "stray_rewards/" in version.reason) == ("inconclusive", True)
    assert any("of recent rewards" in warning for warning in status(workspace)["warnings"])


def test_episodes_that_were_combined_under_an_edit_that_is_undone_earn_nothing(tmp_path, clock):
    workspace = rig.make_workspace(tmp_path, base=SHOP)
    number = rig.offer(workspace, tasks.linear(0.9))
    with rig.served(workspace) as client, closing(Controller(workspace)) as controller:
        controller.tick()
        time.sleep(0.5)
        ids, _ = decide(client, 1000)
        for value in (1, -1):
            pay(client, ids, value)
        clock.passes(61)
        edited = workspace.settings.replace(task=workspace.settings.task.replace(reward_aggregation="max"))
        assert {episode.rewards.item() for episode in rig.joined(workspace.with_settings(edited))} == {1}
        rig.tick_until(controller, lambda: rig.version(workspace, number).verdict)
    assert rig.version(workspace, number).verdict == "fail"


@pytest.mark.parametrize("how", ["too late", "for the wrong step"])
def test_clicks_that_go_astray_revoke_nothing(tmp_path, clock, rng, how):
    workspace = rig.make_workspace(tmp_path, base=SHOP, task={"default_reward": 0})
    with rig.served(workspace) as client:
        deploy(workspace, client, clock, rng)
        clicked = decide(client, 4000)[0][::3]
        clock.passes(61 * (how == "too late"))
        pay(client, clicked, 1, steps=[int(how != "too late")] * len(clicked))
    clock.passes(61)
    head = watch(workspace)
    assert (head.incumbent, "of recent rewards" in str(status(workspace)["warnings"])) == (2, True)


def test_a_verdict_that_unknown_rewards_block_says_what_would_help(tmp_path, clock, rng):
    workspace = rig.make_workspace(tmp_path, base=SHOP)
    with rig.served(workspace) as client:
        version = verdict(workspace, client, clock, lambda: pay(client, decide(client, 1000)[0][::10], 1))
    assert (version.verdict, "task.default_reward" in version.reason) == ("fail", True)


@pytest.mark.parametrize(
    ("requirements", "ending", "passes"),
    [
        ({"bad_event": "terminated", "bad_event_rate": 0.1}, lambda at: {"terminated": False}, True),
        ({"bad_event": "terminated", "bad_event_rate": 0.1}, lambda at: {"terminated": at % 3 == 0}, False),
        ({"bad_event": "crash", "bad_event_rate": 0.1}, lambda at: {"metrics": {"crash": at % 50 == 0}}, True),
        ({"bad_event": "crash", "bad_event_rate": 0.1}, lambda at: {"metrics": {"crash": at % 3 == 0}}, False),
        ({"metrics": {"crash": {"max_rate": 0.1, "default": 0}}}, lambda at: {}, True),
        ({"metrics": {"crash": {"max_rate": 0.1}}}, lambda at: {"metrics": {"crash": 0} if at % 2 else None}, False),
        ({"metrics": {"ms": {"range": (0, 100), "max_mean": 40}}}, lambda at: {"metrics": {"ms": at % 20}}, True),
        ({"metrics": {"ms": {"range": (0, 100), "max_mean": 40}}}, lambda at: {"metrics": {"ms": 60}}, False),
    ],
)
def test_live_episodes_are_held_to_their_requirements(tmp_path, clock, requirements, ending, passes):
    workspace, count = rig.make_workspace(tmp_path, base=SHOP, requirements=requirements), itertools.count(1)
    with rig.served(workspace) as client:

        def traffic():
            for name, version in zip(*decide(client, 100), strict=True):
                body = {"reward": int(version) - 1} | ending(next(count))
                client.post(f"/v1/episodes/{name}/end", json=body).raise_for_status()

        assert verdict(workspace, client, clock, traffic).verdict == ("pass" if passes else "fail")


@pytest.mark.parametrize(
    ("change", "code", "cause"),
    [
        ({"values": [1, "much", 1]}, 422, "Row 1: values"),
        ({"values": [1, 1]}, 422, "one entry for each of the 3"),
        ({"episode_ids": ["a", "", "c"]}, 422, "Row 1: episode_ids"),
        ({"metrics": [None, None, {"torque": None}]}, 422, "Row 2: metrics.2.torque"),
        ({"metrics": [None, dict.fromkeys(map(str, range(65)), 1), None]}, 422, "Row 1"),
        ({"steps": [0, 0, -1]}, 422, "Row 2: steps"),
        ({"episode_ids": ["a", "b", "paid"], "steps": [0, 0, 4]}, 422, "Row 2: step"),
        ({"episode_ids": ["a"] * 65_537, "values": [1] * 65_537}, 422, "65536"),
        ({"value": [1, 1, 1]}, 422, "no such name"),
    ],
)
def test_a_batch_of_rewards_is_taken_whole_or_not_at_all(tmp_path, clock, change, code, cause):
    workspace = rig.make_workspace(tmp_path, base=SHOP)
    with rig.served(workspace) as client:
        client.post("/v1/act/batch", json={"observations": [[1]] * 2, "episode_ids": ["a", "paid"]})
        client.post("/v1/episodes/paid/end", json={"reward": 1})
        reply = client.post("/v1/rewards/batch", json={"episode_ids": list("abc"), "values": [1, 1, 1]} | change)
    assert (reply.status_code, cause in reply.json()["detail"]) == (code, True)
    clock.passes(61)
    np.testing.assert_equal([episode.rewards.item() for episode in rig.joined(workspace)], [np.nan, 1])


def test_users_see_their_episodes_and_every_reward_that_did_not_count(tmp_path):
    workspace = rig.make_workspace(tmp_path, base=SHOP, server={"reward_window": 2})
    with rig.serving(tmp_path) as (_, url), rig.controlling(tmp_path) as (_, page), Client(url) as client:
        ann, bob = (client.decide([1], unit=name, metrics={"ms": 3}).episode_id for name in ("ann", "bob"))
        assert client.reward_many([ann, ann, "never issued"], np.array([0, 1, 1]), metrics=[None, {"sale": 9}, None])
        with pytest.raises(BadInput, match="Row 0"):
            client.reward_many([ann], [float("nan")])
        rig.eventually(lambda: (status(workspace)["monitor"] or {}).get("episodes") == 2)
        time.sleep(0.3)
        assert client.reward_many([bob], [1]) == [False]
        rig.eventually(lambda: status(workspace)["join"]["totals"]["too_late"])
        scraped, report = (
            httpx.get(f"{page}/metrics", trust_env=False).text,
            rig.spar("status", "--dir", tmp_path).stdout,
        )
    shares = [metric(scraped, f"spar_rewards_{name}_share") for name in ("missing", "too_late", "unmatched")]
    assert shares == pytest.approx([0.5, 0.25, 0.25], abs=0.01)
    assert (metric(scraped, "spar_join_lag_seconds") < 60, metric(scraped, "spar_last_episode_age_seconds") > 0) == (
        True,
    ) * 2
    assert "name no known episode" in report
    table = pd.read_parquet(tmp_path / "episodes")
    assert table[["unit", "least", "most"]].to_numpy().tolist() == [["ann", 1, 1], ["bob", 0, 1]]
    assert dict(table["metrics"][0]) == {"ms": 3, "sale": 9}
    strays = pd.read_parquet(tmp_path / "stray_rewards")
    assert strays[["episode_id", "fate"]].to_numpy().tolist() == [["never issued", "unmatched"], [bob, "too_late"]]


def test_the_trainer_reads_only_the_episodes_that_fit_in_its_replay(tmp_path, clock):
    workspace = rig.make_workspace(tmp_path, base=SHOP, task={"default_reward": 0}, training={"replay_megabytes": 1})
    with rig.served(workspace) as client:
        for _ in range(12):
            for _ in range(2):
                decide(client, 4000)
            clock.passes(61)
            joined = workspace.joined()
            rig.eventually(lambda joined=joined: not joined.join(seal=True))
    (tmp_path / "episodes" / "0000000000.v1.parquet").unlink()
    trainer = Trainer(workspace)
    assert (trainer.feed.live_steps, len(trainer._replay)) == (96_000, trainer._replay.capacity)
    assert not trainer.feed._cursor.skipped
