import threading
from concurrent.futures import ThreadPoolExecutor

import pandas as pd

from controller import acts
from spar import Client
from spar.experience import ExperienceReader
from tests import rig, tasks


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
                acts.approve(workspace, number, None, "", "test")
                rig.eventually(lambda: seen[-1:] == [2])
                acts.rollback(workspace, None, "", "test")
                rig.eventually(lambda: seen[-1:] == [1])
                acts.commit(workspace, acts.events.Clear(number))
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
    episodes = ExperienceReader(workspace.experience, 600, in_start_order=True).poll()
    assert [episode.rewards.tolist() for episode in episodes] == [[4], [5]]
    assert len(pd.read_parquet(workspace.experience)) == 4


def test_an_episode_is_joined_whichever_worker_took_its_steps(workspace):
    with rig.serving(workspace.folder, "serve", "--workers", 2) as (_, url):

        def play():
            with Client(url) as one, Client(url) as other:
                reply = other.step(one.start([1.0]), [1.0], 1)
                other.end(one.step(reply, [1.0], 2), [1.0], 3, terminated=True)
            return len(list(workspace.experience.glob("*.jsonl"))) == 2

        rig.eventually(play)
        for _ in range(20):
            play()
    episodes = list(ExperienceReader(workspace.experience, 600, in_start_order=True).poll())
    assert len(episodes) > 20
    assert {(episode.whole, *episode.rewards) for episode in episodes} == {(True, 1, 2, 3)}
