import hmac
import json
import shutil
import time
import uuid

import pytest

from spar.controller import actions
from spar.controller.candidates import submitting
from spar.controller.monitor import Monitor
from spar.controller.operator.status import status
from spar.controller.rules import floors, promotion
from spar.ledger import Stage
from spar.ledger.notes import MonitorNote
from tests import rig, services, tasks


@pytest.fixture
def client(workspace):
    rig.edit(workspace, server={"reward_window": 0})
    rig.promote(workspace)
    with rig.served(workspace) as client:
        yield client


def live(client, value, count, terminated=False, **ending):
    """`value` may be a function of the version. Returns the version of each episode."""
    versions = []
    for _ in range(count):
        reply = client.post("/v1/act", json={"observation": [0], "episode_id": (name := uuid.uuid4().hex)}).json()
        body = {"reward": value(reply["version"]) if callable(value) else value, "terminated": terminated}
        client.post(f"/v1/episodes/{name}/end", json=body | ending).raise_for_status()
        versions.append(reply["version"])
    return versions


def through_a_split(workspace, client, value, meanwhile=lambda: None):
    """Plays until a split has begun and ended, with a new monitor for each few episodes."""
    versions = []
    for wanted in (True, False):
        while bool(workspace.ledger.state().head.split) != wanted:
            versions += live(client, value, 5)
            meanwhile()
            Monitor(workspace).tick()
            assert len(versions) < 3000
        time.sleep(0.3)
    return versions


def note(workspace):
    return workspace.ledger.read_note("monitor", MonitorNote)


def serves(client, version):
    rig.eventually(lambda: client.get("/readyz").json()["version"] == version)


def test_a_version_is_held_to_its_own_level_and_loses_a_split_to_a_better_fallback(workspace, client):
    waiting = rig.offer(workspace, tasks.linear(1))
    rig.settle(workspace)
    actions.commit(workspace, promotion.Pause(True))
    live(client, 9.5, 100)
    Monitor(workspace).tick()
    assert 8.5 < note(workspace).level < 9.5
    versions = through_a_split(workspace, client, {1: 9, 2: 6.2}.get)  # which is over the floor
    assert [rig.version(workspace, number).state for number in (1, 2, waiting)] == ["deployed", "revoked", "cancelled"]
    assert versions.count(2) < 80
    assert "averaged 6.2, and version 1 9" in rig.version(workspace, 2).reason


def test_on_a_bad_day_the_best_version_stays_and_is_watched_at_its_new_level(workspace, client):
    through_a_split(workspace, client, {1: 2, 2: 4}.get)
    head = workspace.ledger.state().head
    assert (head.incumbent, head.paused, head.alarms, rig.kinds(workspace)[-1]) == (2, False, 1, "world_changed")
    for _ in range(6):
        assert set(live(client, 4, 25)) == {2}
        Monitor(workspace).tick()
    assert "under the floor of 6" in str(note(workspace).notices)
    for paused in (True, False):
        actions.commit(workspace, promotion.Pause(paused))
    through_a_split(workspace, client, {1: 4, 2: 0}.get)
    assert workspace.ledger.state().head.incumbent == 1


def test_a_split_in_an_outage_does_not_clear_a_version_that_comes_back_broken(workspace, client):
    through_a_split(workspace, client, 0)
    assert workspace.ledger.state().head.incumbent == 2
    through_a_split(workspace, client, {1: 6, 2: 2}.get)
    assert workspace.ledger.state().head.incumbent == 1


def test_the_level_follows_returns_back_up_and_the_floor_counts_again(workspace, client):
    through_a_split(workspace, client, {1: 2, 2: 4}.get)
    for value in (4, 9, 9, 9):
        live(client, value, 110)
        Monitor(workspace).tick()
    assert (note(workspace).level > 8, note(workspace).notices, status(workspace)["alarms"]) == (True, [], 1)


def test_an_episode_that_drags_on_delays_no_rollback_and_early_finishers_raise_no_alarm(workspace, client):
    monitor = Monitor(workspace)
    for number in range(300):
        client.post("/v1/act", json={"observation": [0], "episode_id": f"long {number}", "step": 0})
        live(client, 0, number % 30 == 0)
    monitor.tick()
    assert workspace.ledger.state().head.alarms == 0
    through_a_split(workspace, client, {1: 7, 2: 0}.get)
    assert workspace.ledger.state().head.incumbent == 1


@pytest.mark.parametrize("silent", [{2}, {1, 2}])
def test_robots_that_go_silent_roll_back_only_the_version_that_silences_them(workspace, client, clock, silent):
    monitor, kinds = Monitor(workspace), []
    while not {"rolled_back", "world_changed"} & {*kinds}:
        names = [uuid.uuid4().hex for _ in range(300)]
        replies = client.post("/v1/act/batch", json={"observations": [[1]] * 300, "episode_ids": names}).json()
        for name in (name for name, own in zip(names, replies["versions"], strict=True) if own not in silent):
            client.post(f"/v1/episodes/{name}/end", json={"reward": 6.5, "terminated": True})
        clock.passes(601)
        monitor.tick()
        time.sleep(0.3)
        kinds = rig.kinds(workspace)
    head = workspace.ledger.state().head
    assert (head.incumbent, head.paused, head.alarms) == (2 if 1 in silent else 1, True, 1)


@pytest.mark.parametrize(
    ("requirements", "healthy", "then", "outcome"),
    [
        ({"bad_event": "terminated", "bad_event_rate": 0.1}, {}, {"terminated": True}, "rolled_back"),
        (
            {"bad_event": "miss", "bad_event_rate": 0.1},
            {"metrics": {"miss": 0}},
            {"metrics": {"miss": 1}},
            "rolled_back",
        ),
        ({"bad_event": "miss", "bad_event_rate": 0.1}, {"metrics": {"miss": 0}}, {}, "halted"),
        ({"bad_event": "miss", "bad_event_rate": 0.1}, {}, {}, "promoted"),
        (
            {"metrics": {"miss": {"range": (0, 10), "max_mean": 3}}},
            {"metrics": {"miss": 1}},
            {"metrics": {"miss": 8}},
            "rolled_back",
        ),
    ],
)
def test_observed_events_that_break_a_requirement_roll_back_at_once(tmp_path, requirements, healthy, then, outcome):
    workspace = rig.make_workspace(tmp_path, requirements=requirements)
    rig.promote(workspace)
    with rig.served(workspace) as client:
        for ending, last in ((healthy, "promoted"), (then, outcome)):
            live(client, 9.5, 30, **ending)
            Monitor(workspace).tick()
            assert rig.kinds(workspace)[-1] == last


def test_a_slide_over_several_promotions_starts_a_split_with_the_best_version(workspace, client):
    live(client, 9.5, 250)
    Monitor(workspace).tick()
    number = submitting.submit(
        workspace, str(tasks.save(tasks.linear(0.6), workspace.folder / "b.onnx")), "", margin="3"
    ).number
    rig.settle(workspace)
    actions.approve(workspace, number, None, "", "test")
    serves(client, number)
    through_a_split(workspace, client, {2: 9.5, 3: 8}.get)
    assert (workspace.ledger.state().head.incumbent, "version 2 held" in str(list(workspace.ledger.events()))) == (
        2,
        True,
    )


def test_a_first_version_is_watched_with_no_calibration_and_no_fallback(tmp_path):
    workspace = rig.make_workspace(tmp_path, base={"task": {"return_range": (0, 10)}})
    with rig.served(workspace) as client:
        live(client, 8, 100)
        live(client, 1, 30)
    Monitor(workspace).tick()
    assert (rig.kinds(workspace)[-1], status(workspace)["alarms"], status(workspace)["paused"]) == (
        "world_changed",
        1,
        False,
    )


def test_missing_rewards_raise_an_alert_and_no_alarm(workspace, client):
    live(client, None, 50)
    for _ in range(2):
        Monitor(workspace).tick()
    assert rig.kinds(workspace)[-2:] == ["promoted", "rewards_missing"]


def test_a_policy_that_gives_no_action_counts_as_the_worst(tmp_path):
    workspace = rig.make_workspace(tmp_path, tasks.linear(1, then=["Sqrt"]), monitor={"tripwire": 3})
    with rig.served(workspace) as client:
        for name in "abc":
            assert client.post("/v1/act", json={"observation": [-1], "episode_id": name}).status_code == 422
    Monitor(workspace).tick()
    assert "no earlier version" in status(workspace)["halt"]


@pytest.mark.parametrize(("under", "bad"), [(None, (9, 4, True)), (9.2, (9.1, 4))])
def test_a_tripwire_acts_on_a_run_of_bad_episodes(workspace, client, under, bad):
    rig.edit(workspace, monitor={"tripwire": 5, "tripwire_under": under})
    for run in (bad, (9.5, 1), bad):
        live(client, *run)
    (monitor := Monitor(workspace)).tick()
    assert workspace.ledger.state().head.incumbent == 2
    live(client, *bad)
    monitor.tick()
    assert rig.version(workspace, 2).state is Stage.REVOKED


@pytest.mark.parametrize(("why", "outcome"), [("setting", "halted"), ("lost fallback", "world_changed")])
def test_a_drop_that_cannot_be_compared_only_alerts(workspace, client, why, outcome):
    rig.edit(workspace, monitor={"rollback": why != "setting"})
    for name in ("spares", "policies") if why != "setting" else ():
        shutil.rmtree(workspace.folder / name)
    live(client, 0, 20)
    Monitor(workspace).tick()
    head = workspace.ledger.state().head
    assert (head.incumbent, head.split, rig.kinds(workspace)[-1]) == (2, None, outcome)


def test_the_first_version_starts_from_its_own_calibration(tmp_path):
    workspace = rig.make_workspace(tmp_path, base={"task": rig.COPY["task"], "gate": {"workers": 1, "epsilon": 1}})
    actions.commit(workspace, floors.DeclareFloor(1))
    Monitor(workspace).tick()
    level = workspace.ledger.read_note("monitor", MonitorNote).level
    assert level == workspace.ledger.calibrations(1)[0].result.lower_bound - 1


def test_the_controller_rolls_back_and_a_webhook_hears_all_once_it_is_up(workspace, monkeypatch):
    secret = "sixteen-or-more-letters"
    with services.receiver() as hook, rig.served(workspace) as client:
        monkeypatch.setenv("SPAR_OPERATOR__WEBHOOK", f"{hook.url}/private-path")
        monkeypatch.setenv("SPAR_OPERATOR__WEBHOOK_SECRET", secret)
        hook.status = 500
        with rig.controlling(workspace.folder):
            rig.offer(workspace, tasks.linear(0.9))
            rig.eventually(lambda: "webhook" in status(workspace)["troubles"])
            assert "private-path" not in str(status(workspace))
            actions.approve(workspace, 2, None, "", "test")
            serves(client, 2)
            rig.eventually(lambda: live(client, {1: 7, 2: 0}.get, 5) and workspace.ledger.state().head.incumbent == 1)
        hook.status = 200
        with rig.controlling(workspace.folder):
            rig.eventually(lambda: len(hook.taken) == 4)
    calls = [json.loads(body) for *_, body in hook.taken]
    assert [call["type"] for call in calls] == ["awaiting_approval", "promoted", "returns_dropped", "rolled_back"]
    assert -calls[0]["margin"] <= calls[0]["lift_lower_bound"] < calls[0]["lift"]
    for _, headers, body in hook.taken:
        signed = dict(part.split("=") for part in headers["spar-signature"].split(","))
        assert signed["v1"] == hmac.new(secret.encode(), f"{signed['t']}.".encode() + body, "sha256").hexdigest()
