import hmac
import json
import shutil
import uuid

import pytest

from spar.controller import actions
from spar.controller.monitor import Monitor
from spar.controller.operator.status import status
from spar.controller.rules import promotion
from spar.ledger import Stage
from spar.ledger.notes import MonitorNote
from tests import rig, services, tasks


@pytest.fixture
def client(workspace):
    rig.edit(workspace, server={"reward_window": 0})
    rig.promote(workspace)
    with rig.served(workspace) as client:
        yield client


def live(client, value, count, terminated=False):
    for _ in range(count):
        client.post("/v1/act", json={"observation": [0], "episode_id": (name := uuid.uuid4().hex)})
        client.post(f"/v1/episodes/{name}/end", json={"reward": value, "terminated": terminated}).raise_for_status()


def serves(client, version):
    rig.eventually(lambda: client.get("/readyz").json()["version"] == version)


def test_an_alarm_rolls_back_while_paused_and_a_second_one_halts(workspace, client):
    waiting = rig.offer(workspace, tasks.linear(1))
    rig.settle(workspace)
    actions.commit(workspace, promotion.Pause(True))
    monitor = Monitor(workspace)
    live(client, 9.5, 100)
    live(client, 3, 10)
    monitor.tick()
    assert workspace.ledger.state().head.incumbent == 2
    live(client, 3, 15)
    Monitor(workspace).tick()  # one that has just started
    assert [rig.version(workspace, number).state for number in (1, 2, waiting)] == ["deployed", "revoked", "cancelled"]

    serves(client, 1)
    for _ in range(2):
        live(client, 3, 25)
        monitor.tick()
    assert rig.kinds(workspace)[-2:] == ["rolled_back", "halted"]
    assert "world has probably changed" in status(workspace)["halt"]
    actions.commit(workspace, promotion.Pause(False))
    monitor.tick()
    assert status(workspace)["halt"] is None


def test_an_episode_that_drags_on_delays_no_alarm_and_early_finishers_raise_none(workspace, client):
    monitor = Monitor(workspace)
    for number in range(300):
        client.post("/v1/act", json={"observation": [0], "episode_id": f"long {number}", "step": 0})
        live(client, 0, number % 10 == 0)
    monitor.tick()
    assert workspace.ledger.state().head.incumbent == 2
    live(client, 0, 15)
    monitor.tick()
    assert workspace.ledger.state().head.incumbent == 1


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


@pytest.mark.parametrize(("under", "bad"), [(None, (9, 4, True)), (7, (6.5, 4))])
def test_a_tripwire_acts_on_a_run_of_bad_episodes(workspace, client, under, bad):
    rig.edit(workspace, monitor={"tripwire": 5, "tripwire_under": under})
    for run in (bad, (9, 1), bad):
        live(client, *run)
    (monitor := Monitor(workspace)).tick()
    assert workspace.ledger.state().head.incumbent == 2
    live(client, *bad)
    monitor.tick()
    assert rig.version(workspace, 2).state is Stage.REVOKED


@pytest.mark.parametrize("why", ["setting", "lost fallback"])
def test_an_alarm_that_cannot_roll_back_halts(workspace, client, why):
    rig.edit(workspace, monitor={"rollback": why != "setting"})
    for name in ("spares", "policies") if why != "setting" else ():
        shutil.rmtree(workspace.folder / name)
    live(client, 0, 20)
    Monitor(workspace).tick()
    head = workspace.ledger.state().head
    assert (head.incumbent, head.paused, bool(head.halt)) == (2, True, True)


def test_the_first_version_is_held_to_its_own_calibration(tmp_path):
    base = {"task": rig.COPY["task"], "gate": {"workers": 1, "epsilon": 1}}
    workspace = rig.make_workspace(tmp_path, base=base)
    Monitor(workspace).tick()
    assert (
        workspace.ledger.notes(MonitorNote, "monitor")[""].level
        == workspace.ledger.calibrations(1)[0].result.lower_bound - 1
    )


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
            live(client, 0, 20)
            serves(client, 1)
        hook.status = 200
        with rig.controlling(workspace.folder):
            rig.eventually(lambda: len(hook.taken) == 3)
    assert [json.loads(body)["type"] for *_, body in hook.taken] == ["awaiting_approval", "promoted", "rolled_back"]
    for _, headers, body in hook.taken:
        signed = dict(part.split("=") for part in headers["spar-signature"].split(","))
        assert signed["v1"] == hmac.new(secret.encode(), f"{signed['t']}.".encode() + body, "sha256").hexdigest()
