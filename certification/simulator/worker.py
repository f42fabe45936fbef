"""The worker process. It isolates spar from the crashes, hangs and output of the user's simulator."""

import json
import os
import queue
import sys
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import cached_property
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any, NoReturn

import numpy as np

from spar.certification import outcomes
from spar.certification.simulator.reproducibility import SeedCheck
from spar.certification.simulator.round_checks import check_rounds
from spar.episodes import Episode
from spar.errors import BadInput, SimulatorFault, SparError
from spar.policy.runner import Runner
from spar.policy.spec import Policy
from spar.simulation.environment import spaces_in
from spar.simulation.playing import Watcher
from spar.simulation.rollouts import Simulators
from spar.simulation.rounds import Rounds, open_simulator
from spar.system.processes import kill_descendants
from spar.task import Terms

Message = dict[str, Any]


class _Cancelled(BaseException):
    """The verdict came before these episodes ended."""


class Worker:
    def __init__(self, connection: Connection, terms: Terms, folder: Path, episode_seconds: float) -> None:
        self._connection, self._terms, self._episode_seconds = connection, terms, episode_seconds
        self._folder = folder
        self._rounds: dict[tuple[str, int], list[Episode]] = {}
        """The last round of each policy, from which later requests may want more episodes."""
        self._requests: queue.SimpleQueue[Message] = queue.SimpleQueue()
        self._runners: dict[str, Runner] = {}
        self._current_job = 0
        self._sent_at = 0.0

    def run(self) -> None:
        threading.Thread(target=self._listen, daemon=True).start()
        with suppress(SparError):  # the first request hits the same error, and reports it
            self._simulators  # noqa: B018  # a simulator's imports are start-up, and no hang
        self._send({})
        while True:
            request = self._requests.get()
            try:
                self._send({"job": request["job"]} | self._handle(request))
            except _Cancelled:
                continue
            except SparError as error:
                self._send({"job": request["job"], "refusal" if isinstance(error, BadInput) else "fault": str(error)})

    @cached_property
    def _simulators(self) -> Simulators | Rounds:
        return open_simulator(self._terms.task, self._folder, self._terms.requirements, native=True)

    def _handle(self, request: Message) -> Message:
        if request["do"] == "spaces":
            spaces = spaces_in(self._simulators.envs[0], self._terms.task)
            unstored = {"gymnasium_order": spaces.gymnasium_order, "negotiable": True}
            return {
                "spaces": spaces.model_dump() | unstored,
                "vector": (self._simulators.copies, self._simulators.seeded_apart),
            }
        episodes = len(request.get("seeds", range(8))) * len(request["policies"]) * (self._simulators.copies or 1)
        on_step = self._watching(request["job"], self._episode_seconds * episodes)
        on_step()
        self._runners = {own["digest"]: self._runner(Path(request["folder"]), **own) for own in request["policies"]}
        runners = [self._runners[own["digest"]] for own in request["policies"]]
        if request["do"] == "check":
            return {"checked": request["digest"]} | self._check(
                self._runners[request["digest"]], request["several"], on_step
            )
        if not self._simulators.copies:
            played = (self._simulators.run(runner, request["seeds"], on_step, rewards_only=True) for runner in runners)
            return self._report([episode for episodes in played for episode in episodes])
        keys = [(own["digest"], *request["seeds"]) for own in request["policies"]]
        self._rounds = {
            key: self._rounds.get(key) or self._simulators.run(runner, request["seeds"], on_step, rewards_only=True)
            for key, runner in zip(keys, runners, strict=True)
        }
        return self._report([episode for key in keys for episode in self._rounds[key]])

    def _check(self, runner: Runner, several: bool, on_step: Watcher) -> Message:
        if isinstance(self._simulators, Rounds):
            check_rounds(self._simulators, runner, on_step)
            return self._report([]) | {"side_by_side": True}
        checked = SeedCheck(self._simulators, runner, several, on_step).run()
        self._simulators.close(keep=max(several * 16, 1))
        return self._report(checked.episodes) | {"side_by_side": checked.side_by_side}

    def _runner(self, folder: Path, digest: str, max_rows: int | None) -> Runner:
        return self._runners.get(digest) or Runner(Policy.load(folder / digest, digest), max_rows=max_rows)

    def _watching(self, job: int, seconds: float) -> Callable[[], None]:
        deadline = time.monotonic() + seconds

        def on_step() -> None:
            if job != self._current_job:
                raise _Cancelled
            now = time.monotonic()
            if now > deadline:
                raise SimulatorFault(f"An episode did not end within {self._episode_seconds:g} s.")
            if now > self._sent_at + self._episode_seconds / 8:
                self._send({})

        return on_step

    def _report(self, episodes: list[Episode]) -> Message:
        for name in sorted(self._simulators.unreported) if any(map(len, episodes)) else ():
            raise SimulatorFault(f"The simulator's info has no key {name!r}. It must report it even when it is zero.")
        return {"outcomes": outcomes.of_rollouts(episodes, self._terms).tobytes().hex()}

    def _send(self, message: Message) -> None:
        self._sent_at = time.monotonic()
        try:
            self._connection.send_bytes(json.dumps(message).encode())
        except OSError:
            _terminate()

    def _listen(self) -> None:
        """Ends the process when the parent goes, even in the middle of a hung step."""
        try:
            while True:
                request = json.loads(self._connection.recv_bytes())
                self._current_job = request["job"]
                if "do" in request:
                    self._requests.put(request)
        finally:
            _terminate()


def _terminate() -> NoReturn:
    kill_descendants(os.getpid(), and_group=True)
    os._exit(0)


def work(connection: Connection, terms: Terms, folder: Path, episode_seconds: float) -> None:
    np.random.seed()  # forked workers would share a stream
    Worker(connection, terms, folder, episode_seconds).run()


if __name__ == "__main__":
    descriptor, terms, folder, episode_seconds = sys.argv[1:]
    os.set_inheritable(int(descriptor), False)
    work(Connection(int(descriptor)), Terms.model_validate_json(terms), Path(folder), float(episode_seconds))
