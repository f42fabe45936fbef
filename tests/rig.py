"""Driving spar as its users do, with real processes, sockets and databases."""

import json
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import closing, contextmanager
from pathlib import Path

import httpx
import psutil
from fastapi.testclient import TestClient

from spar.controller import actions
from spar.controller.candidates import submitting
from spar.controller.loop import Controller
from spar.controller.rules import tokens
from spar.controller.workspace.init import create_workspace
from spar.joining.joined import Joined
from spar.ledger import Ledger
from spar.ledger.access import hashed
from spar.policy.loading import make_policy
from spar.policy_server.http.app import create_app
from spar.settings import PolicySettings, ServerSettings, Settings
from spar.settings_file import SETTINGS_FILE
from spar.system.store import Store
from tests import logs, tasks

ROOT = Path(__file__).parent.parent
SPAR = str(Path(sys.executable).with_name("spar"))
COPY = {
    "task": {"env": "tests.tasks:Copy", "return_range": (0, 10)},
    "gate": {"floor": 6.0, "workers": 1, "screening_steps": 400},
}


def policy_of(model, spaces=None, **settings):
    return make_policy(model.SerializeToString(), PolicySettings(**settings), spaces)


def make_workspace(folder, model=None, base=COPY, **sections):
    """By default on `Copy`, with a first policy worth 6.5 and a floor of 6."""
    folder.mkdir(exist_ok=True)
    first = tasks.save(model or tasks.linear(0.3), folder / "first.onnx")
    return create_workspace(folder, Settings.layered(base, sections), first)


def edit(workspace, **sections):
    settings = Settings.layered(workspace.settings.model_dump(), sections)
    (workspace.folder / SETTINGS_FILE).write_text(settings.commented(), encoding="utf-8")
    workspace._settings = workspace.file.read()  # as if the test had opened the workspace again


def offer(workspace, model):
    return submitting.submit(workspace, str(tasks.save(model, workspace.folder / "offer.onnx")), "test").number


def promote(workspace, gain=0.9):
    number = offer(workspace, tasks.linear(gain))
    settle(workspace)
    actions.approve(workspace, number, None, "", "test")
    return number


def token(workspace, name, role):
    actions.commit(workspace, tokens.IssueToken(name, role, hashed(f"secret-of-{name}".encode())), "test")
    return {"authorization": f"Bearer secret-of-{name}"}


def kinds(workspace):
    return [event["kind"] for event in workspace.ledger.events()]


def version(workspace, number):
    return workspace.ledger.state().versions[number]


def tick_until(controller, done, meanwhile=lambda: None):
    eventually(lambda: (meanwhile(), controller.tick(), done())[-1], pause=0)


def settle(workspace):
    """Run a controller until it has nothing left to do."""
    with closing(Controller(workspace)) as controller:
        eventually(lambda: not controller.tick(), pause=0)


def eventually(condition, seconds=300, pause=0.05):
    deadline = time.monotonic() + seconds
    while not (result := condition()):
        assert time.monotonic() < deadline, "it never happened"
        time.sleep(pause)
    return result


def served(workspace):
    return TestClient(create_app(workspace))


def logged(workspace):
    """The episodes that are over, with no wait for late rewards that have not come."""
    with tempfile.TemporaryDirectory() as name, closing(Ledger((folder := Path(name)) / "ledger.db")) as ledger:
        (folder / "experience").symlink_to(workspace.experience)
        settings = workspace.settings.replace(server=ServerSettings(reward_window=0))
        return logs.episodes_of(Joined(ledger, Store(folder), folder, settings), settings)


def joined(workspace):
    """The episodes in the workspace's own table."""
    return logs.episodes_of(workspace.joined(), workspace.settings)


@contextmanager
def only(worker, workers):
    """Of a server's workers, only this one takes new connections. Left alone, one may take them all."""
    others = [other for other in workers if other != worker]
    for other in others:
        other.suspend()
    try:
        yield
    finally:
        for other in others:
            other.resume()


def connections_to_each_worker(process, url, stack):
    def workers():
        found = [child for child in psutil.Process(process.pid).children() if "spawn_main" in " ".join(child.cmdline())]
        return found if len(found) == 2 else None

    clients = []
    for worker in (both := eventually(workers)):
        http = httpx.Client(base_url=url, trust_env=False, timeout=300, limits=httpx.Limits(keepalive_expiry=None))
        with only(worker, both):
            stack.enter_context(http).get("/healthz").raise_for_status()
        clients.append(http)
    return clients


def play(client, env, seed, **first):
    """One episode through the HTTP interface. Returns the replies."""
    observation, _ = env.reset(seed=seed)
    body, replies = first, []
    while True:
        replies.append(reply := client.post("/v1/act", json={"observation": observation.tolist()} | body).json())
        observation, reward, terminated, truncated, _ = env.step(reply["action"])
        body = {"episode_id": reply["episode_id"], "reward": reward}
        if terminated or truncated:
            ending = {"reward": reward, "terminated": terminated, "observation": observation.tolist()}
            client.post(f"/v1/episodes/{reply['episode_id']}/end", json=ending).raise_for_status()
            return replies


def spar(*arguments, cwd=ROOT, timeout=600, **options):
    command = [SPAR, *map(str, arguments)]
    done = subprocess.run(command, cwd=cwd, capture_output=True, text=True, timeout=timeout, check=False, **options)
    assert "Traceback" not in done.stderr
    done.json = json.loads(done.stdout) if "--json" in arguments and done.stdout else None
    return done


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        return probe.getsockname()[1]


def answers(url):
    try:
        return httpx.get(url, trust_env=False).is_success
    except httpx.TransportError:
        return False


@contextmanager
def running(*arguments, **options):
    process = subprocess.Popen([SPAR, *map(str, arguments)], cwd=ROOT, start_new_session=True, **options)
    try:
        yield process
    finally:
        process.terminate()
        process.wait(60)


@contextmanager
def serving(folder, command="serve", *flags, **options):
    port = free_port()
    with running(command, "--dir", folder, "--port", port, *flags, **options) as process:
        url = f"http://127.0.0.1:{port}"
        eventually(lambda: answers(f"{url}/readyz"))
        yield process, url


@contextmanager
def controlling(folder, **options):
    url = f"http://127.0.0.1:{(port := free_port())}"
    with running("control", "--dir", folder, "--port", port, **options) as process:
        eventually(lambda: answers(f"{url}/healthz"))
        yield process, url
