import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path

import httpx
import pandas as pd

from spar import Client
from spar.controller import actions
from spar.controller.rules import promotion
from tests import graphs, rig, tasks


def test_switches_under_load_fail_no_request(workspace):
    number = rig.offer(workspace, tasks.linear(0.9))
    rig.settle(workspace)
    seen, done = [], threading.Event()

    def load(url):
        with Client(url) as client:
            for _ in range(100_000):
                if done.is_set():
                    return
                reply = client.step(client.start([1.0]), [1.0], 0)
                assert round(reply.action[0], 3) == {1: 0.3, 2: 0.9}[reply.version]
                seen.append(reply.version)

    with rig.serving(workspace.folder) as (_, url), ThreadPoolExecutor(3) as pool:
        loads = [pool.submit(load, url) for _ in range(3)]
        try:
            for _ in range(8):
                actions.approve(workspace, number, None, "", "test")
                rig.eventually(lambda: seen[-1:] == [2])
                actions.rollback(workspace, None, "", "test")
                rig.eventually(lambda: seen[-1:] == [1])
                actions.commit(workspace, promotion.Clear(number))
        finally:
            done.set()
        for finished in loads:
            finished.result()


def test_a_killed_server_loses_no_answered_step_and_a_stopped_one_leaves_parquet(workspace):
    with rig.serving(workspace.folder) as (process, url), Client(url) as client:
        client.end(client.start([1.0], episode_id="../.."), [0.0], 4, terminated=True)
        process.kill()
    with rig.serving(workspace.folder) as (process, url), Client(url) as client:
        client.end(client.start([1.0]), [0.0], 5, terminated=True)
    assert process.returncode == 0
    episodes = rig.logged(workspace)
    assert [episode.rewards.tolist() for episode in episodes] == [[4], [5]]
    assert len(pd.read_parquet(workspace.experience)) == 4


def test_an_episode_is_joined_whichever_worker_took_its_steps(workspace):
    with rig.serving(workspace.folder, "serve", "--workers", 2) as (process, url), ExitStack() as stack:
        one, other = rig.connections_to_each_worker(process, url, stack)
        for name in map(str, range(20)):
            for step, http in enumerate((one, other, one)):
                http.post(
                    "/v1/act", json={"observation": [1], "episode_id": name, "step": step, "reward": step or None}
                )
            other.post(f"/v1/episodes/{name}/end", json={"reward": 3})
        assert len(list(workspace.experience.glob("*.log"))) == 2
    assert [(episode.complete, *episode.rewards) for episode in rig.logged(workspace)] == [(True, 1, 2, 3)] * 20


def test_workers_share_steps_pins_retries_and_counts(tmp_path):
    rig.make_workspace(tmp_path, policy={"exploration": "gaussian"})
    with rig.serving(tmp_path, "serve", "--workers", 2) as (process, url), ExitStack() as stack:
        workers = rig.connections_to_each_worker(process, url, stack)
        for step in range(30):
            body = {"observation": [1], "episode_id": "a", "reward": 1}
            reply = workers[step % 2].post("/v1/act", json=body).json()
            assert reply["step"] == step
            assert workers[1 - step % 2].post("/v1/act", json=body | {"step": step}).json() == reply
        assert all("spar_actions_total 60.0" in http.get("/metrics").text for http in workers)


def test_an_episode_moves_between_two_servers_and_a_rollback_reaches_both(workspace):
    number = rig.offer(workspace, tasks.linear(0.9))
    rig.settle(workspace)
    with rig.serving(workspace.folder) as (_, url), rig.serving(workspace.folder) as (_, other_url):
        one, other = Client(url), Client(other_url)
        reply = one.start([1.0], episode_id="moving")
        actions.approve(workspace, number, None, "", "test")
        rig.eventually(lambda: one.decide([1.0]).version == other.decide([1.0]).version == 2)
        reply = other.step(reply, [1.0], 1)
        one.end(reply, [1.0], 2, terminated=True)
        actions.rollback(workspace, None, "", "test")
        rig.eventually(lambda: one.decide([1.0]).version == other.decide([1.0]).version == 1)
    episode = rig.logged(workspace)[0]
    assert (reply.version, episode.complete, episode.rewards.tolist()) == (1, True, [1, 2])


def test_sigterm_turns_readiness_off_and_goes_on_answering_for_a_while(tmp_path):
    workspace = rig.make_workspace(tmp_path, server={"drain_seconds": 3})
    with rig.serving(tmp_path) as (process, url), Client(url, retries=0) as client:
        reply = client.start([1.0])
        process.terminate()
        rig.eventually(lambda: httpx.get(f"{url}/readyz", trust_env=False).status_code == 503)
        client.end(reply, [1.0], 1, terminated=True)
        assert process.wait(60) == 0
    assert len(pd.read_parquet(workspace.experience)) == 2


def test_probes_are_answered_while_a_slow_policy_works(tmp_path):
    rig.make_workspace(tmp_path, graphs.slow(), {})
    with rig.serving(tmp_path) as (_, url), Client(url, timeout=120) as client, ThreadPoolExecutor(1) as pool:
        client.decide([1.0])
        batch, probes = pool.submit(client.step_many, [None] * 20, [[1.0]] * 20), 0
        with httpx.Client(trust_env=False) as http:
            while not batch.done():
                probes += http.get(f"{url}/healthz").is_success
    assert len(batch.result()) == 20
    assert probes > 50


def test_schemathesis_finds_no_server_error(workspace):
    with rig.serving(workspace.folder) as (_, url):
        command = [Path(sys.executable).with_name("schemathesis"), "run", f"{url}/openapi.json", "--seed", "0"]
        command += ["--checks", "not_a_server_error,response_schema_conformance", "--max-examples", "25"]
        done = subprocess.run(command, cwd=workspace.folder, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stdout
