import math
import shutil
import time

import numpy as np
import pytest
from scipy import stats

from spar.controller import actions
from spar.controller.rules import tokens
from spar.errors import BadInput
from tests import graphs, rig, tasks
from tests.rig import logged


@pytest.fixture
def client(workspace):
    with rig.served(workspace) as client:
        yield client


def act(client, **body):
    return client.post("/v1/act", json={"observation": [1.0]} | body)


def promote(workspace, client, gain):
    number = rig.offer(workspace, tasks.linear(gain))
    rig.settle(workspace)
    actions.approve(workspace, number, None, "", "test")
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
    actions.rollback(workspace, None, "", "test")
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
    assert [(len(episode), episode.complete) for episode in logged(workspace)] == [(2, True)]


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
    assert [(len(episode), episode.complete) for episode in logged(workspace)] == [(2, True)]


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
        ('{"observation": [1], "episode_id": "\\ud800"}', "escape"),
        ("{}", "observation"),
        ("{", "JSON"),
        ("[]", "JSON"),
        ('{"observation": {"a": [1]}}', "shape"),
        ('{"observation": [1], "action_mask": [1]}', "discrete"),
        pytest.param('{"observation": ' + "[" * 100 + "1" + "]" * 100 + "}", "shape", id="deep"),
        pytest.param('{"observation": ' + "[" * 100_000, "recursion limit", id="deeper"),
    ],
)
def test_a_bad_request_gets_its_cause_and_changes_nothing(workspace, client, body, cause):
    response = client.post("/v1/act", content=body, headers={"content-type": "application/json"})
    assert response.status_code == 422
    assert cause in response.json()["detail"]
    assert not workspace.experience.exists()


def test_other_refusals(client):
    assert client.post("/v1/episodes/unknown/end", json={}).status_code == 404
    assert "4096" in client.post("/v1/act/batch", json={"observations": [[1]] * 4097}).json()["detail"]


@pytest.mark.parametrize(
    ("origin", "host", "status"),
    [
        ("http://a.example", "127.0.0.1:8000", 403),
        ("http://a.example", "a.example", 403),
        ("http://localhost", "localhost", 200),
    ],
)
def test_a_web_page_from_elsewhere_cannot_post(client, origin, host, status):
    response = client.post("/v1/act", json={"observation": [1]}, headers={"origin": origin, "host": host})
    assert response.status_code == status


def test_a_batch_is_answered_whole_or_not_at_all(workspace, client):
    act(client, episode_id="old")
    promote(workspace, client, 0.9)
    body = {"observations": [[1], [1], [1]], "episode_ids": ["new", "old", None], "rewards": [None, 2, None]}
    refused = client.post("/v1/act/batch", json=body | {"action_masks": [None, [1], None]})
    assert (refused.status_code, refused.json()["detail"][:6]) == (422, "Row 1:")
    assert client.post("/v1/act/batch", json=body | {"steps": [0]}).status_code == 422
    reply = client.post("/v1/act/batch", json=body).json()
    assert (reply["versions"], reply["steps"], reply["episode_ids"][:2]) == ([2, 1, 2], [0, 1, 0], ["new", "old"])
    assert np.ravel(reply["actions"]) == pytest.approx([0.9, 0.3, 0.9])


def test_an_end_can_be_retried_and_nothing_follows_it(workspace, client):
    act(client, episode_id="a\n")
    for _ in range(2):
        assert client.post("/v1/episodes/a%0A/end", json={"reward": 1}).json()["steps"] == 1
    assert act(client, episode_id="a\n", step=1).status_code == 409
    assert act(client, episode_id="a\n").json()["step"] == 0
    assert [episode.rewards.tolist() for episode in logged(workspace)] == [[1]]


def test_an_abandoned_episode_expires(tmp_path):
    with rig.served(rig.make_workspace(tmp_path, server={"episode_timeout": 0.1})) as client:
        act(client, episode_id="a")
        time.sleep(0.4)
        assert client.post("/v1/episodes/a/end", json={}).status_code == 404
        assert act(client, episode_id="a").json()["step"] == 0


def test_a_late_reward_that_could_not_count_is_not_taken_in_silence(tmp_path):
    with rig.served(rig.make_workspace(tmp_path, server={"reward_window": 0.1})) as client:
        for name, reward in (("paid", 1), ("owed", None)):
            act(client, episode_id=name)
            client.post(f"/v1/episodes/{name}/end", json={"reward": reward})
        time.sleep(0.4)
        assert client.post("/v1/rewards", json={"episode_id": "paid", "value": -5}).status_code == 409
        assert client.post("/v1/rewards", json={"episode_id": "owed", "step": 1, "value": 1}).status_code == 422
        assert client.post("/v1/rewards", json={"episode_id": "owed", "value": 1}).json() == {"status": "too_late"}


def test_served_exploration_has_the_distribution_that_log_prob_states(tmp_path):
    workspace = rig.make_workspace(tmp_path, tasks.linear([[0, 0]]), {}, policy={"exploration": "gaussian"})
    with rig.served(workspace) as client:
        body = {"observations": [[0]] * 4000, "episode_ids": list(map(str, range(4000)))}
        replies = [client.post("/v1/act/batch", json=body).json() for _ in range(3)]
    actions = np.hstack([reply["actions"] for reply in replies])
    assert stats.kstest(actions.ravel(), stats.norm(0, 0.1).cdf).pvalue > 1e-6
    assert np.abs(np.corrcoef(actions.T) - np.eye(6)).max() < 0.1  # between steps, and between components
    assert replies[0]["log_probs"] == pytest.approx(stats.norm(0, 0.1).logpdf(actions[:, :2]).sum(axis=1))


def test_a_mask_reaches_a_graph_that_takes_one(tmp_path):
    with rig.served(rig.make_workspace(tmp_path, graphs.masking(), {})) as client:
        assert act(client, observation=[1, 2, 3]).json()["action"] == 2
        assert act(client, observation=[1, 2, 3], action_mask=[1, 1, 0]).json()["action"] == 1
        for mask in ([0, 0, 0], [1, 1]):
            assert act(client, observation=[1, 2, 3], action_mask=mask).status_code == 422


def test_an_observation_may_be_named_parts_or_their_vector(tmp_path):
    with rig.served(rig.make_workspace(tmp_path, graphs.two_parts(), {})) as client:
        mixed = {"observations": [{"position": [2, 0], "goal": [5]}, [5, 2, 0]]}
        assert client.post("/v1/act/batch", json=mixed).json()["actions"] == [[3], [3]]
        assert "goal, position" in act(client, observation={"position": [2, 0]}).json()["detail"]
        assert "int64" in act(client, observation={"position": [2, 0], "goal": [0.5]}).json()["detail"]


def test_recurrent_state_is_kept_for_each_episode_and_a_retry_does_not_move_it(tmp_path):
    workspace = rig.make_workspace(tmp_path, graphs.summing(), {})
    with rig.served(workspace) as client:
        steps = [("a", 0, 1), ("b", 0, 10), ("a", 1, 2), ("a", 1, 2), ("b", 1, 10), ("a", 2, 4)]
        replies = [act(client, episode_id=name, step=step, observation=[x]).json() for name, step, x in steps]
    assert [reply["action"][0] for reply in replies] == [1, 10, 3, 3, 20, 7]
    with rig.served(workspace) as client:
        assert "`state`" in act(client, episode_id="a", step=3, version=1).json()["detail"]
        assert act(client, episode_id="a", step=3, version=1, state=replies[-1]["state"]).json()["action"] == [8]


def test_a_graph_that_samples_gives_no_log_prob_and_the_same_action_to_a_retry(tmp_path):
    with rig.served(rig.make_workspace(tmp_path, graphs.sampling(), {})) as client:
        first, retry, other = (act(client, episode_id=name, step=0).json() for name in "aab")
    assert (retry, first["log_prob"]) == (first, None)
    assert other["action"] != first["action"]


def test_actions_go_on_when_nothing_can_be_logged_and_the_loss_is_shown(workspace):
    workspace.experience.touch()
    with rig.served(workspace) as client:
        assert act(client, episode_id="a").status_code == 200
        assert client.post("/v1/rewards", json={"episode_id": "a", "value": -1}).status_code == 503
        assert client.get("/readyz").json()["records_lost"] == 1
        lines = client.get("/metrics").text.splitlines()
    assert {"spar_records_lost_total 1.0", "spar_actions_total 1.0", "spar_request_seconds_count 2.0"} <= set(lines)


def test_an_action_that_is_not_finite_is_never_served(tmp_path):
    workspace = rig.make_workspace(tmp_path, tasks.linear(1, then=["Sqrt"]))
    with rig.served(workspace) as client:
        assert act(client, observation=[-1]).status_code == 422
        assert act(client).status_code == 200


def test_a_damaged_new_version_with_no_spare_leaves_the_old_one_serving(workspace, client):
    number = rig.offer(workspace, tasks.linear(0.9))
    rig.settle(workspace)
    (workspace.folder / "policies" / rig.version(workspace, number).digest / "policy.onnx").write_bytes(b"junk")
    shutil.rmtree(workspace.folder / "spares")
    with pytest.raises(BadInput, match="damaged"):
        actions.approve(workspace, number, None, "", "test")
    actions.commit(workspace, actions.promotion.Approve(number))
    assert "damaged" in rig.eventually(lambda: client.get("/readyz").json()["problem"])
    assert act(client).json()["version"] == 1


def test_a_token_guards_actions_and_not_probes_until_it_is_revoked(workspace, client):
    viewer, robot = rig.token(workspace, "dashboard", "viewer"), rig.token(workspace, "robot", "client")
    rig.eventually(lambda: act(client).status_code == 401)
    assert client.get("/healthz").status_code == 200
    assert [client.get(f"/v2/models/policy{rest}").status_code for rest in ("", "/ready")] == [401, 200]
    client.headers.update(viewer)
    assert act(client).status_code == 403
    client.headers.update(robot)
    assert act(client).status_code == 200
    actions.commit(workspace, tokens.RevokeToken("robot"))
    rig.eventually(lambda: act(client).status_code == 401)
    del client.headers["authorization"]
    assert act(client).status_code == 401
