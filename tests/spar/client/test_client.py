import asyncio
import socket
import subprocess
import sys
import threading
from contextlib import closing

import numpy as np
import pytest
from gymnasium.vector import AutoresetMode, SyncVectorEnv

from spar import AsyncClient, BadInput, Client, SparError
from spar.controller.loop import Controller
from spar.ledger import Stage
from tests import graphs, rig, tasks


def test_the_client_imports_nothing_heavy():
    code = "import sys, spar; spar.Client(); print({'numpy', 'pydantic', 'aiohttp', 'gymnasium'} & {*sys.modules})"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "set()\n"


def test_any_environment_or_vector_is_played_and_logged_as_it_went(tmp_path):
    workspace = rig.make_workspace(tmp_path, graphs.summing(), {})
    vectors = [SyncVectorEnv([tasks.SlowFailures] * 4, autoreset_mode=mode) for mode in AutoresetMode]
    with rig.serving(tmp_path) as (_, url), Client(url) as client:

        async def play_async():
            async with AsyncClient(url) as other:
                return await other.play(tasks.SlowFailures(), 10, seed=0)

        returns = [client.play(env, 10, seed=0) for env in (tasks.SlowFailures(), *vectors)]
        returns.append(asyncio.run(play_async()))
    episodes = rig.logged(workspace)
    assert [episode.rewards.sum() for episode in episodes] == np.ravel(returns).tolist()
    assert {(e.complete, e.terminated, len(e), e.rewards.sum()) for e in episodes} == {(1, 1, 1, 10), (1, 1, 51, 0)}
    for episode in episodes:
        assert episode.context == ("left" if episode.observations[0] < 0 else "right")
        np.testing.assert_allclose(episode.actions, episode.observations.cumsum(axis=0), atol=1e-4)


def test_dictionaries_are_played(tmp_path):
    rig.make_workspace(
        tmp_path, graphs.two_parts(), {"task": {"env": "tests.tasks:Reach", "return_range": (0, 1)}}, gate={"floor": 0}
    )
    with rig.serving(tmp_path) as (_, url), Client(url) as client:
        assert client.play(tasks.Reach(), 3) == client.play(SyncVectorEnv([tasks.Reach] * 2), 3) == [1, 1, 1]
        with pytest.raises(BadInput, match="must have the parts"):
            client.start({"goal": [1]})


def test_a_reply_that_is_lost_is_asked_for_again_and_counts_once(tmp_path):
    workspace = rig.make_workspace(tmp_path, policy={"exploration": "gaussian"})
    with rig.serving(tmp_path) as (_, url), socket.create_server(("127.0.0.1", 0)) as relay:
        answers = []

        def drop_every_other_reply():
            for turn in range(6):
                with relay.accept()[0] as near, socket.create_connection(("127.0.0.1", url.rpartition(":")[2])) as far:
                    request = b""
                    while not request.endswith(b"}"):
                        request += near.recv(65536)
                    far.sendall(request.replace(b"\r\n", b"\r\nconnection: close\r\n", 1))
                    answers.append(far.makefile("rb").read())
                    near.sendall(answers[-1] if turn % 2 else b"")

        threading.Thread(target=drop_every_other_reply, daemon=True).start()
        with Client(f"http://127.0.0.1:{relay.getsockname()[1]}") as client:
            client.end(client.step(client.start([1.0]), [1.0], 1), [1.0], 2, terminated=True)
    bodies = [answer.partition(b"\r\n\r\n")[2] for answer in answers]
    assert bodies[0::2] == bodies[1::2]
    assert [(episode.complete, episode.rewards.tolist()) for episode in rig.logged(workspace)] == [(True, [1, 2])]


def test_a_server_that_is_not_there_is_named():
    with socket.socket() as silent:
        silent.bind(("127.0.0.1", 0))
        with pytest.raises(SparError, match="did not answer"):
            Client(f"http://127.0.0.1:{silent.getsockname()[1]}", retries=1).start([1.0])


@pytest.mark.parametrize(("rewarded", "verdict"), [(True, Stage.DEPLOYED), (False, Stage.REFUSED)])
def test_masked_decisions_with_late_rewards_certify_a_candidate_and_missing_rewards_do_not(tmp_path, rewarded, verdict):
    def preferring(*logits):
        return tasks.linear([[0, 0, 0]], logits, output="logits")

    # The candidate is worth 5/3 less a little if its masks are honoured, and 4/3 less a little if they are not.
    settings = {
        "task": {"return_range": (0, 2)},
        "policy": {"exploration": "epsilon_greedy", "exploration_scale": 0.3},
        "gate": {"floor": 1.35, "screening_steps": 4000},
        "server": {"reward_window": 1},
        "promotion": {"approval": "automatic"},
    }
    workspace, env = rig.make_workspace(tmp_path, preferring(0, 2, 1), settings), tasks.Forbidden()
    env.reset(seed=0)
    with rig.serving(tmp_path) as (_, url), Client(url) as client, closing(Controller(workspace)) as controller:

        def traffic():
            for _ in range(200):
                observation, info = env.reset()
                reply = client.decide(observation, action_mask=info["action_mask"])
                value = env.step(reply.action)[1]
                assert value >= 0
                if rewarded:
                    client.reward(reply.episode_id, value)

        number = rig.offer(workspace, preferring(0, 1, 2))
        rig.tick_until(controller, lambda: not workspace.ledger.state().candidates, traffic)
    assert rig.version(workspace, number).state == verdict
