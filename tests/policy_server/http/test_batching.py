import asyncio
import gc
import json
import threading

import httpx
import pytest

from benchmarks.ungated import deploy_unexamined
from spar.controller import actions
from spar.controller.rules import workspaces
from spar.policy.runner import Runner
from spar.policy_server import follower
from spar.policy_server.engine.episode_table import EpisodeTable
from spar.policy_server.engine.steps import TooManyEpisodes
from spar.policy_server.http import batching
from spar.policy_server.http.app import create_app
from tests import graphs, rig, tasks


def together(workspace, bodies, path="/v1/act"):
    """All in one turn of the event loop. Returns the responses, and the count of inferences."""

    async def send():
        async with httpx.AsyncClient(transport=httpx.ASGITransport(create_app(workspace)), base_url="http://x") as http:
            responses = await asyncio.gather(*(http.post(path, content=json.dumps(body)) for body in bodies))
            counts = dict(line.split(" ", 1) for line in (await http.get("/metrics")).text.splitlines())
            return responses, float(counts["spar_inferences_total"])

    return asyncio.run(send())


def test_requests_that_arrive_together_share_an_inference_after_the_first(workspace):
    responses, inferences = together(
        workspace, [{"observation": [x / 10], "episode_id": "ab"[x % 2]} for x in range(10)]
    )
    assert [response.json()["action"][0] for response in responses] == pytest.approx([0.03 * x for x in range(10)])
    assert ([response.json()["step"] for response in responses], inferences) == ([x // 2 for x in range(10)], 2)


@pytest.mark.parametrize("bad", [[1, 2], [1e300], [float("nan")], [-1], [[1]]])
def test_a_bad_request_spoils_no_other_of_its_batch(tmp_path, bad):
    workspace = rig.make_workspace(tmp_path, tasks.linear(1, then=["Sqrt"]), {})
    observations = [[4], [9], bad, [16], [25]]
    responses, _ = together(workspace, [{"observation": x, "episode_id": str(x)} for x in observations])
    assert responses.pop(2).status_code == 422
    assert [(r.json()["action"], r.json()["step"]) for r in responses] == [([x], 0) for x in (2, 3, 4, 5)]


def test_steps_of_one_recurrent_episode_take_turns(tmp_path):
    workspace = rig.make_workspace(tmp_path, graphs.summing(), {})
    responses, _ = together(workspace, [{"observation": [1], "episode_id": "a"}] * 4)
    assert [response.json()["action"] for response in responses] == [[1], [2], [3], [4]]


def test_overload_is_refused_and_the_rest_is_answered(workspace, monkeypatch):
    monkeypatch.setattr(batching, "_BLOCKING_SECONDS", 0)  # as if the policy were slow
    responses, _ = together(workspace, [{"observations": [[1]] * batching.MAX_ROWS}] * 6, "/v1/act/batch")
    assert [response.status_code for response in responses] == [200] * 4 + [503] * 2
    assert responses[-1].headers["retry-after"] == "1"


def test_single_decisions_never_displace_a_running_episode_and_a_full_table_refuses_new_ones():
    places = EpisodeTable(memoryview(bytearray(320)), timeout=600)

    def step(name):
        return places.admit([(name, None, 0.0, None, 0, 0)], 1, lambda *_: 1, [])[0][1]

    assert [step("robot"), step("robot")] == [0, 1]
    for number in range(100):
        step(f"decision {number}")
    assert step("robot") == 2
    for name in "abcdefg":
        assert [step(name), step(name)] == [0, 1]
    with pytest.raises(TooManyEpisodes):
        step("one too many")
    places.end("a", places.get("a"), owed=False)
    assert step("one too many") == 0


def test_hundreds_of_switches_leave_no_runners_or_threads_behind(workspace):
    def runners():
        gc.collect()
        return sum(type(thing) is Runner for thing in gc.get_objects())

    following, before = follower.Follower(workspace), (runners(), threading.active_count())
    for number in range(2, 202):
        digest = workspace.policies.put(rig.policy_of(tasks.linear(number)))
        actions.commit(workspace, workspaces.Submit(digest, "test"))
        workspace.ledger.apply(deploy_unexamined, "test")
        following.refresh()
        assert following.view.incumbent.version == number
    assert runners() <= before[0] + follower.LOADED_VERSIONS
    assert threading.active_count() <= before[1]
