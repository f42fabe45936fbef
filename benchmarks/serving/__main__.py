"""Requests a second and latency beside the peers, other policies, switches under load, and start-up."""

import argparse
import os
import statistics
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing
from pathlib import Path

import numpy as np

from benchmarks import table
from benchmarks.demo import resident_bytes
from benchmarks.serving import contestants as who
from benchmarks.serving.contestants import BATCH, OBSERVATION, act, as_json, perceptron, workspace_of
from benchmarks.serving.load import LOAD_CORE, Post, load, status_of, until_idle
from benchmarks.ungated import deploy_unexamined
from spar import Client
from spar.controller import actions
from spar.controller.loop import Controller
from spar.controller.rules import workspaces
from spar.controller.terminal import say
from spar.policy.loading import make_policy
from spar.policy.spec import Spaces
from spar.settings import PolicySettings
from spar.training.onnx.initial_graph import initial_graph
from spar.workspace import Workspace

SWITCHES = 200


def race(entrants: dict[str, tuple[int, Post]], seconds: int, rounds: int) -> None:
    """They take turns, and each one's median counts."""

    def turn(port: int, post: Post) -> tuple[float, ...]:
        alone, loaded = load(port, post, 1, connections=1), load(port, post, seconds)
        until_idle()
        return loaded.per_second, loaded.p99_ms, alone.median_ms, loaded.failed + alone.failed

    turns = [{name: turn(*entrant) for name, entrant in entrants.items()} for _ in range(rounds)]
    rows = []
    for name in entrants:
        *figures, failed = zip(*(results[name] for results in turns), strict=True)
        rate, p99, median = map(statistics.median, figures)
        rows.append((name, f"{rate:,.0f}", f"{p99:.1f}", f"{median:.3f}", sum(failed)))
    table(["Server", "Requests/s", "p99, ms", "Median on one connection, ms", "Failed"], rows)


def beside_peers(folder: Path, arguments: argparse.Namespace) -> None:
    workspace = workspace_of(folder / "ours", perceptron())
    policy, plain = workspace.folder / "first.onnx", as_json("/act", observation=OBSERVATION)
    peers = {
        "an empty uvicorn app": (who.on_uvicorn("empty", policy), plain),
        "plain FastAPI": (who.on_uvicorn("with_fastapi", policy), plain),
        "mlflow models serve": (who.mlflow(policy), as_json("/invocations", inputs={"observation": [OBSERVATION]})),
    }
    if arguments.mlserver:
        peers["MLServer"] = who.mlserver(arguments.mlserver, policy, batching=False), who.infer()
        peers["MLServer, adaptive batching"] = who.mlserver(arguments.mlserver, policy, batching=True), who.infer()
    if arguments.bentoml:
        peers["BentoML"] = who.bentoml(arguments.bentoml, policy), plain
    with ExitStack() as stack:
        port = stack.enter_context(who.spar(workspace)).port
        entrants = {"spar /v1/act": (port, act()), "spar v2": (port, who.infer())}
        entrants |= {name: (stack.enter_context(server).port, post) for name, (server, post) in peers.items()}
        race(entrants | {f"spar, batches of {BATCH}": (port, who.act_batch())}, arguments.seconds, arguments.rounds)


def other_policies(folder: Path, arguments: argparse.Namespace) -> None:
    cases = {
        "17-256-256-6, 10,000 open episodes": (perceptron(), "none", act(episodes=10_000)),
        "17-256-256-6, Gaussian exploration": (perceptron(), "gaussian", act()),
        "4-8-8-6": (perceptron(4, 8), "none", act(OBSERVATION[:4])),
        "convolutional, binary v2": (who.convolutional(), "none", who.infer_image()),
    }
    with ExitStack() as stack:
        entrants = {
            name: (stack.enter_context(who.spar(workspace_of(folder / str(at), graph, exploration))).port, post)
            for at, (name, (graph, exploration, post)) in enumerate(cases.items())
        }
        race(entrants, arguments.seconds, arguments.rounds)
        port, post = entrants["convolutional, binary v2"]
        with ThreadPoolExecutor(1) as pool:
            loading, waits = pool.submit(load, port, post, arguments.seconds), []
            while not loading.done():
                began = time.perf_counter()
                assert status_of(port, "/healthz") == 200
                waits.append(time.perf_counter() - began)
                time.sleep(0.05)
    say(f"Under the convolutional load, the slowest of {len(waits)} probes took {1000 * max(waits):.0f} ms.")


def telemetry(folder: Path, arguments: argparse.Namespace) -> None:
    from tests.services import receiver

    with receiver() as collector, ExitStack() as stack:
        servers = {
            "no metrics": who.spar(workspace_of(folder / "none", perceptron()), counting=False),
            "the default": who.spar(workspace_of(folder / "default", perceptron())),
            "OTLP": who.spar(
                workspace_of(folder / "otlp", perceptron()), {"OTEL_EXPORTER_OTLP_ENDPOINT": collector.url}
            ),
        }
        entrants = {name: (stack.enter_context(server).port, act()) for name, server in servers.items()}
        race(entrants, arguments.seconds, arguments.rounds)


def items(folder: Path, arguments: argparse.Namespace) -> None:
    """A 16-64-64-1 network scores 100 items, whose features have four decimals."""
    graph = initial_graph(
        Spaces(observation_shape=(16,), action_shape=(1,)), np.zeros(16), np.ones(16), 64, np.random.default_rng(0)
    )
    workspace = workspace_of(folder / "items", graph, policy={"output_kind": "items"}, task={"horizon": 1})
    seen = np.random.default_rng(0).normal(size=(100, 16)).round(4).tolist()
    with who.spar(workspace) as ours, who.on_uvicorn("with_fastapi", workspace.folder / "first.onnx") as theirs:
        entrants = {
            "spar": (ours.port, as_json("/v1/act", observation=seen)),
            "plain FastAPI": (theirs.port, as_json("/choose", observation=seen)),
        }
        race(entrants, arguments.seconds, arguments.rounds)


def split(folder: Path, arguments: argparse.Namespace) -> None:
    """Each episode has a unit of its own. No controller runs, so the canary keeps its share."""
    post = as_json("/v1/act", observation=OBSERVATION, episode_id="EPISODE", unit="EPISODE", reward=1)
    with ExitStack() as stack:
        entrants = {"no split": (stack.enter_context(who.spar(workspace_of(folder / "0", perceptron()))).port, post)}
        for share in (0.05, 0.5):
            gate = {"evidence": "canary", "canary_share": [share], "max_episodes": 10**8}
            workspace = workspace_of(folder / str(share), perceptron(), task={"return_range": (0, 100)}, gate=gate)
            digest = workspace.policies.put(make_policy(perceptron(seed=1), PolicySettings()))
            actions.commit(workspace, workspaces.Submit(digest, "benchmark"))
            with closing(Controller(workspace)) as controller:
                while workspace.ledger.state().versions[2].split is None:
                    controller.tick()
            entrants[f"a canary at {share:.0%}"] = stack.enter_context(who.spar(workspace)).port, post
        race(entrants, arguments.seconds, arguments.rounds)


def promote(workspace: Workspace, digest: str) -> None:
    actions.commit(workspace, workspaces.Submit(digest, "benchmark"))
    workspace.ledger.apply(deploy_unexamined, "benchmark")


def switches(folder: Path, _: argparse.Namespace) -> None:
    workspace, seconds = workspace_of(folder / "switching", perceptron()), 30
    policies = (make_policy(perceptron(seed=seed), PolicySettings()) for seed in range(1, SWITCHES + 11))
    digests = list(map(workspace.policies.put, policies))

    def switch(pid: int) -> list[int]:
        os.setpriority(os.PRIO_PROCESS, threading.get_native_id(), 19)  # it shares the core with wrk
        began, memory = time.monotonic(), []
        for done, digest in enumerate(digests[:SWITCHES], 1):
            promote(workspace, digest)
            time.sleep(max(0, began + done * (seconds - 1) / SWITCHES - time.monotonic()))
            resident, shared = map(int, Path(f"/proc/{pid}/statm").read_text().split()[1:3])
            memory.append((resident - shared) * 4096)
        return memory

    with who.spar(workspace) as server, ThreadPoolExecutor(1) as pool:
        say(f"Ready in {server.seconds_to_ready:.2f} s, with {resident_bytes(server.pid) / 1e6:.0f} MB.")
        quiet = load(server.port, act(), seconds)
        switching = pool.submit(switch, server.pid)
        busy = load(server.port, act(), seconds)
        in_time, memory = switching.done(), switching.result()
        table(
            ["Load", "Requests/s", "p99, ms", "Failed"],
            [
                (name, f"{m.per_second:,.0f}", f"{m.p99_ms:.1f}", m.failed)
                for name, m in (("quiet", quiet), ("switching", busy))
            ],
        )
        sizes = [round(size / 1e6) for size in memory[49::50]]
        say(f"All switches under load: {in_time}. Private MB after each 50: {sizes}.")
        with who.spar(workspace) as other:
            clients = [Client(f"http://127.0.0.1:{port}") for port in (server.port, other.port)]
            slowest = max(rollback_seconds(workspace, digest, clients) for digest in digests[SWITCHES:])
            say(f"The slowest of 10 rollbacks reached both servers in {slowest:.3f} s.")
            reply, began = clients[0].start(OBSERVATION), time.perf_counter()
            for _step in range(5000):
                reply = clients[0].step(reply, OBSERVATION, 1)
            say(f"A step through spar.Client takes {(time.perf_counter() - began) / 5:.3f} ms.")


def rollback_seconds(workspace: Workspace, digest: str, clients: list[Client]) -> float:
    def until_served() -> None:
        incumbent = workspace.ledger.state().head.incumbent
        for client in clients:
            while client.decide(OBSERVATION).version != incumbent:
                time.sleep(0.002)

    promote(workspace, digest)
    until_served()
    began = time.monotonic()
    actions.rollback(workspace, 1, "", "benchmark")
    until_served()
    return time.monotonic() - began


def main() -> None:
    parts = {"peers": beside_peers, "policies": other_policies, "switches": switches, "telemetry": telemetry}
    parts |= {"split": split, "items": items}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--mlserver", type=Path, help="the program, in an environment that has onnxruntime too")
    parser.add_argument("--bentoml", type=Path, help="likewise")
    parser.add_argument("--seconds", type=int, default=2)
    parser.add_argument("--rounds", type=int, default=5)
    arguments = parser.parse_args()
    os.sched_setaffinity(0, {LOAD_CORE})
    for name in [arguments.only] if arguments.only else parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder), arguments)


if __name__ == "__main__":
    main()
