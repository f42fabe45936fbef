"""Real processes under load: killed at random, stopped in turn, and short of disk. It needs PostgreSQL."""

import argparse
import os
import random
import shutil
import signal
import subprocess
import tempfile
import threading
import time
import uuid
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Self

import numpy as np
import onnx
import pyarrow.parquet as pq

from benchmarks import corridor
from benchmarks.serving.contestants import SPAR
from benchmarks.serving.load import free_port, status_of
from spar import Client, SparError
from spar.controller.operator.status import status
from spar.controller.terminal import say
from spar.controller.workspace.init import create_workspace
from spar.ledger import schema
from spar.settings import Settings
from spar.workspace import Workspace


def walker(path: Path, door: int) -> Path:
    """A corridor policy that takes this door. Each has a digest of its own."""
    model = onnx.parser.parse_model(
        '<ir_version: 9, opset_import: ["" : 18]> p (float[N, 6] x) => (float[N, 3] logits) { logits = MatMul(x, w) }'
    )
    weights = np.eye(3)[[0, 1, 2, 0, 1, door]] * (1 + random.random())
    model.graph.initializer.append(onnx.numpy_helper.from_array(weights.astype(np.float32), "w"))
    onnx.save(model, path)
    return path


class Site:
    """Two servers, two controllers, a trainer, robots that never pause, and an operator who promotes and rolls back."""

    def __init__(self, folder: Path, scratch: Path) -> None:
        own = {"task": corridor.TASK.model_dump(), "gate": {"floor": 0.5, "workers": 1}}
        own["server"] = {"episode_timeout": 20, "reward_window": 10}
        self.workspace = create_workspace(folder, Settings.layered(own), walker(scratch / "first.onnx", 0))
        self.ports, self.log, self._scratch = [free_port(), free_port()], scratch / "log", scratch
        self._commands = {f"serve {at}": ["serve", "--port", str(port)] for at, port in enumerate(self.ports)}
        self._commands |= {"control 0": ["control"], "control 1": ["control"], "train": ["train"]}
        self.processes: dict[str, subprocess.Popen[bytes]] = {}
        self.stopped: set[str] = set()
        self.steps: list[tuple[str, int, int]] = []
        self.rewards: list[tuple[str, int, float]] = []
        self.acts: list[str] = []
        self.risks: list[float] = []
        self.failed = 0
        self.operating, self._leaving = threading.Event(), threading.Event()

    def __enter__(self) -> Self:
        self._threads = [threading.Thread(target=self._supervise), threading.Thread(target=self._operate)]
        self._threads += [threading.Thread(target=self._walk, args=[port]) for port in self.ports]
        for thread in self._threads:
            thread.start()
        until(lambda: all(status_of(port, "/readyz") == 200 for port in self.ports))
        return self

    def __exit__(self, *_: object) -> None:
        self._leaving.set()
        for thread in self._threads:
            thread.join()
        for process in self.processes.values():
            process.terminate()
            process.wait()

    def spar(self, *arguments: object) -> bool:
        """An act counts as acknowledged if its command says that it is done."""
        reason = [] if arguments[0] == "submit" else ["--reason", uuid.uuid4().hex]
        self.processes["operator"] = process = self._start(*map(str, arguments), *reason)
        if done := process.wait() == 0:
            self.acts += reason[1:]
        return done

    def promote(self) -> None:
        self.spar("submit", walker(self._scratch / "next.onnx", 1))
        number = len(self.workspace.ledger.state().versions)
        until(lambda: not any(v.state in ("screening", "certifying") for v in self.workspace.ledger.state().candidates))
        number = next((v.number for v in self.workspace.ledger.state().candidates if v.verdict == "pass"), number)
        if not self.spar("approve", number):
            raise SystemExit(self.log.read_text()[-2000:])

    def served(self) -> set[int]:
        return {version for *_, version in self.steps[-200:]}

    def _start(self, *arguments: str) -> subprocess.Popen[bytes]:
        with self.log.open("ab") as log:
            return subprocess.Popen([*SPAR, *arguments, "--dir", self.workspace.folder], stdout=log, stderr=log)

    def _supervise(self) -> None:
        while not self._leaving.wait(0.1):
            for name in self._commands.keys() - self.stopped:
                if name not in self.processes or self.processes[name].poll() is not None:
                    self.processes[name] = self._start(*self._commands[name])
            with suppress(SparError):
                self.risks.append(self.workspace.ledger.state().head.risk_spent)

    def _operate(self) -> None:
        while not self._leaving.wait(0.3):
            if self.operating.is_set():
                state = self.workspace.ledger.state()
                waiting = [version.number for version in state.candidates if version.state == "awaiting_approval"]
                if state.head.incumbent != 1:
                    self.spar("rollback", "--to", 1)
                elif waiting:
                    self.spar("approve", waiting[0])
                elif not state.candidates:
                    self.spar("submit", walker(self._scratch / "next.onnx", 1))

    def _walk(self, port: int) -> None:
        env, client = corridor.Corridor(), Client(f"http://127.0.0.1:{port}", retries=0)
        until(lambda: status_of(port, "/readyz") == 200)
        while not self._leaving.wait(0.02):
            try:
                reply, over = client.start(env.reset()[0]), False
                while not over:
                    self.steps.append((reply.episode_id, reply.step, reply.version))
                    observation, reward, over, _, _ = env.step(int(reply.action))
                    earned, late = (reply.episode_id, reply.step, reward + random.random() / 1e4), random.random() < 0.3
                    if over:
                        client.end(reply, observation, None if late else earned[2], terminated=True)
                    else:
                        reply = client.step(reply, observation, None if late else earned[2])
                    if late:
                        for _ in range(random.choice([1, 1, 2])):  # some are sent twice
                            client.reward(earned[0], earned[2], step=earned[1], event_id=str(earned[1]))
                    self.rewards.append(earned)
            except (SparError, OSError):
                self.failed += 1


def until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + 180
    while not condition():
        if time.monotonic() > deadline:
            raise SystemExit("It never happened.")
        time.sleep(0.1)


def with_descendants(pid: int) -> Iterator[int]:
    yield pid
    for children in Path(f"/proc/{pid}/task").glob("*/children"):
        for child in children.read_text().split():
            yield from with_descendants(int(child))


def kills(folder: Path, arguments: argparse.Namespace) -> None:
    with Site(folder / "workspace", folder) as site:
        site.operating.set()
        done = controllers = 0
        while done < arguments.kills:
            time.sleep(random.expovariate(1 / arguments.pause))
            with suppress(OSError):
                alive = [process.pid for process in list(site.processes.values()) if process.returncode is None]
                victim = random.choice([pid for parent in alive for pid in with_descendants(parent)])
                joins = victim in (site.processes[f"control {at}"].pid for at in range(2))
                os.kill(victim, signal.SIGKILL)
                done, controllers = done + 1, controllers + joins
    ledger = Workspace(site.workspace.folder).ledger
    time.sleep(21)  # for the episodes that were left open
    joined = site.workspace.joined()
    while joined.join(seal=True):
        pass
    steps, rewards = Counter[tuple[str, int, int]](), Counter[tuple[str, int, float]]()
    columns = ["episode_id", "first_step", "version", "rewards"]
    for name, first, version, own in zip(
        *pq.read_table(folder / "workspace/episodes", columns=columns).to_pydict().values(), strict=True
    ):
        steps.update((name, step, version) for step in range(first, first + len(own)))
        rewards.update((name, step, reward) for step, reward in enumerate(own, first))
    strays = pq.read_table(folder / "workspace/stray_rewards").to_pylist()
    stray = Counter((row["episode_id"], row["step"], row["value"]) for row in strays if row["fate"] != "duplicate")
    events, state = list(ledger.events()), ledger.state()
    kinds, served = [event["kind"] for event in events], {version for *_, version in site.steps}
    uncertified = sum(state.versions[number].verdict != "pass" for number in served - {1})
    with ledger.transaction() as connection:
        spent = sum(row.delta for row in connection.execute(schema.trials.select()))
    say(
        f"{done} kills, {kinds.count('promoted')} promotions, {kinds.count('rolled_back')} rollbacks.",
        f"Steps in the table exactly once: {sum(steps[own] == 1 for own in site.steps):,} of {len(site.steps):,}.",
        f"Rewards likewise: {sum(rewards[own] + stray[own] == 1 for own in site.rewards):,} of {len(site.rewards):,}.",
        f"Of those, strays: {sum(stray[own] for own in site.rewards)}. Controllers killed: {controllers}.",
        f"Acts lost: {len(set(site.acts) - {event['reason'] for event in events})} of {len(site.acts)}.",
        f"Uncertified versions served: {uncertified} of {len(served)}.",
        f"Risk refunded: {site.risks != sorted(site.risks) or not np.isclose(spent, state.head.risk_spent)}.",
        f"Audit events verified: {ledger.verify()['id']}.",
    )


def outages(folder: Path, _: argparse.Namespace) -> None:
    from tests import services

    port = free_port()
    with services.postgres() as database, ExitStack() as mlflow:
        os.environ["SPAR_STORAGE__LEDGER"] = database.new_database()
        os.environ["MLFLOW_TRACKING_URI"] = f"http://127.0.0.1:{port}"
        mlflow.enter_context(services.mlflow_server(folder, port))
        with Site(folder / "workspace", folder) as site:

            def stop(*names: str) -> None:
                site.stopped.update(names)
                for name in names:
                    site.processes[name].kill()

            parts: dict[str, tuple[Callable[[], object], Callable[[], object]]] = {
                "MLflow": (mlflow.close, lambda: mlflow.enter_context(services.mlflow_server(folder, port))),
                "The controllers": (lambda: stop("control 0", "control 1"), site.stopped.clear),
                "The trainer": (lambda: stop("train"), site.stopped.clear),
                "PostgreSQL": (database.stop, database.start),
            }
            for name, (down, up) in parts.items():
                steps, failed = len(site.steps), site.failed
                down()
                time.sleep(10)
                up()
                site.promote()
                site.spar("rollback", "--to", 1)
                say(f"{name} down, up, then a promotion: {site.failed - failed} failed of {len(site.steps) - steps:,}.")
    del os.environ["SPAR_STORAGE__LEDGER"], os.environ["MLFLOW_TRACKING_URI"]


@contextmanager
def small_disk(folder: Path) -> Iterator[Path]:
    folder.mkdir()
    subprocess.run(["mount", "-t", "tmpfs", "-o", "size=64m", "none", folder], check=True)
    try:
        yield folder
    finally:
        subprocess.run(["umount", "--lazy", folder], check=True)


def damage(folder: Path, _: argparse.Namespace) -> None:
    """Needs root, to mount a small disk."""
    with small_disk(folder / "disk") as disk, Site(disk / "workspace", folder) as site:
        workspace, filler = site.workspace, disk / "filler"
        site.promote()
        until(lambda: site.served() != {1})

        for name, room in (("Nearly full", 4 * 2**20), ("Full", 0)):
            with suppress(OSError), filler.open("ab") as file:
                file.write(bytes(shutil.disk_usage(disk).free - room))
            until(lambda: "Steps are not being logged" in site.log.read_text())
            time.sleep(10)
            say(f"{name} disk: {site.failed} failed, and `spar pause` works: {site.spar('pause')}.")
            site.spar("resume")
        filler.unlink()
        site.spar("resume")

        (workspace.folder / "policies" / workspace.policy(1).digest / "policy.onnx").write_bytes(b"junk")
        site.spar("rollback", "--to", 1)
        until(lambda: site.served() == {1})
        say(f"A rollback to a corrupt policy file: {site.failed} failed.")

        site.stopped.add("serve 0")
        (server := site.processes["serve 0"]).kill()
        server.wait()
        for segment in workspace.experience.glob(f"_*_{server.pid}.v2.log"):
            os.truncate(segment, segment.stat().st_size - 7)
        site.stopped.clear()
        site.promote()
        until(lambda: (status(workspace)["monitor"] or {}).get("version", 1) > 2)
        until(lambda: status(workspace)["monitor"]["episodes"] > 50)
    say("After a torn log tail, a promotion went through and the monitor followed it. They said:")
    lines = {line[9:] for line in site.log.read_text().splitlines()}
    say(*sorted(line for line in lines if any(word in line for word in ("disk", "space", "bundle", "Traceback"))))


def main() -> None:
    parts = {"kills": kills, "outages": outages, "damage": damage}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--only", choices=parts)
    parser.add_argument("--kills", type=int, default=200)
    parser.add_argument("--pause", type=float, default=2, help="the mean seconds between kills")
    arguments = parser.parse_args()
    for name in [arguments.only] if arguments.only else parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder), arguments)


if __name__ == "__main__":
    main()
