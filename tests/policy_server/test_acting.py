import math

import pytest

from controller import acts
from spar.errors import BadInput
from spar.experience import ExperienceReader
from spar.settings import ServerSettings
from tests import rig, tasks


@pytest.fixture
def client(workspace):
    with rig.served(workspace) as client:
        yield client


def act(client, **body):
    return client.post("/v1/act", json={"observation": [1.0]} | body)


def logged(workspace):
    return list(ExperienceReader(workspace.experience, 600, in_start_order=True).poll())


def promote(workspace, client, gain):
    number = rig.offer(workspace, tasks.linear(gain))
    rig.settle(workspace)
    acts.approve(workspace, number, None, "", "test")
    rig.eventually(lambda: client.get("/readyz").json()["version"] == number)


def test_an_episode_is_in_the_log_as_soon_as_it_is_answered(workspace, client):
    key = "robot/7 é"
    first = act(client, episode_id=key).json()
    assert first == {"action": [pytest.approx(0.3)], "version": 1, "episode_id": key, "step": 0, "log_prob": None}
    assert act(client, episode_id=key, reward=2).json()["step"] == 1
    ending = client.post(f"/v1/episodes/{key}/end", json={"reward": 3, "terminated": True})
    assert ending.json() == {"episode_id": key, "steps": 2}
    (episode,) = logged(workspace)
    assert (episode.rewards.tolist(), episode.terminated, episode.version) == ([2, 3], True, 1)


def test_promotion_drains_and_rollback_revokes_at_the_next_step(workspace, client):
    act(client, episode_id="old")
    promote(workspace, client, 0.9)
    assert act(client, episode_id="old").json()["version"] == 1
    assert act(client, episode_id="new").json()["action"] == [pytest.approx(0.9)]
    acts.rollback(workspace, None, "", "test")
    rig.eventually(lambda: client.get("/readyz").json()["version"] == 1)
    assert act(client, episode_id="new", version=2).json()["version"] == 1
    assert act(client, version=2).json()["version"] == 1


def test_a_client_cannot_ask_for_a_version_that_was_never_deployed(workspace, client):
    number = rig.offer(workspace, tasks.linear(0.9))
    rig.settle(workspace)
    assert [act(client, version=version).json()["version"] for version in (number, 99)] == [1, 1]


def test_an_echo_keeps_the_version_and_the_episode_across_a_restart(workspace):
    with rig.served(workspace) as client:
        act(client, episode_id="a")
        promote(workspace, client, 0.9)
    with rig.served(workspace) as client:
        assert act(client, episode_id="a", step=1, version=1, reward=1).json()["version"] == 1
        client.post("/v1/episodes/a/end", json={"reward": 1})
    assert [(len(episode), episode.whole) for episode in logged(workspace)] == [(2, True)]


def test_a_retry_gets_the_same_action_and_counts_once(tmp_path):
    workspace = rig.make_workspace(tmp_path, policy={"exploration": "gaussian"})
    with rig.served(workspace) as client:
        act(client, episode_id="a", step=0)
        reply = act(client, episode_id="a", step=1, reward=1).json()
        assert act(client, episode_id="a", step=1, reward=1).json() == reply
        assert act(client, episode_id="a", step=1, observation=[0.5]).status_code == 409
        client.post("/v1/episodes/a/end", json={"reward": 1})
    z = (reply["action"][0] - 0.3) / 0.1
    assert reply["log_prob"] == pytest.approx(-z * z / 2 - math.log(0.1 * math.sqrt(2 * math.pi)), abs=1e-4)
    assert [(len(episode), episode.whole) for episode in logged(workspace)] == [(2, True)]


@pytest.mark.parametrize(
    ("body", "cause"),
    [
        ('{"observation": [1, 2]}', "shape"),
        ('{"observation": [[1], [2, 3]]}', "shape"),
        ('{"observation": [NaN]}', "finite"),
        ('{"observation": [1e39]}', "finite"),
        ('{"observation": [null]}', "finite"),
        ('{"observation": ["1"]}', "finite"),
        ('{"observation": [1], "reward": Infinity}', "reward"),
        ('{"observation": [1], "rewards": 1}', "rewards"),
        ('{"observation": [1], "episode_id": "\\ud800"}', "episode_id"),
        ("{}", "observation"),
        ("{", "JSON"),
    ],
)
def test_a_bad_request_gets_its_cause_and_changes_nothing(workspace, client, body, cause):
    response = client.post("/v1/act", content=body, headers={"content-type": "application/json"})
    assert response.status_code == 422
    assert cause in response.json()["detail"]
    assert not workspace.experience.exists()


def test_other_refusals(client):
    assert client.post("/v1/episodes/unknown/end", json={}).status_code == 404
    assert act(client, observation=[0] * 9_000_000).status_code == 413


def test_an_action_that_is_not_finite_is_never_served(tmp_path):
    workspace = rig.make_workspace(tmp_path, tasks.linear(1, then=["Sqrt"]))
    with rig.served(workspace) as client:
        assert act(client, observation=[-1]).status_code == 422
        assert act(client).status_code == 200


def test_a_damaged_new_version_leaves_the_old_one_serving(workspace, client):
    number = rig.offer(workspace, tasks.linear(0.9))
    rig.settle(workspace)
    (workspace.folder / "policies" / rig.version(workspace, number).digest / "policy.onnx").write_bytes(b"junk")
    with pytest.raises(BadInput, match="damaged"):
        acts.approve(workspace, number, None, "", "test")
    acts.commit(workspace, acts.events.Approve(number))
    assert "damaged" in rig.eventually(lambda: client.get("/readyz").json()["problem"])
    assert act(client).json()["version"] == 1


def test_a_token_guards_actions_and_not_probes(workspace, monkeypatch):
    monkeypatch.setenv("SPAR_SERVER__TOKEN", "sixteen-or-more-characters")
    workspace.reload()
    with rig.served(workspace) as client:
        assert (act(client).status_code, client.get("/healthz").status_code) == (401, 200)
        client.headers["authorization"] = "Bearer sixteen-or-more-characters"
        assert act(client).status_code == 200


def test_nothing_listens_beyond_loopback_without_a_token():
    from policy_server.address import listen

    with pytest.raises(BadInput, match="needs a token"):
        listen(ServerSettings(host="0.0.0.0"), 0)
