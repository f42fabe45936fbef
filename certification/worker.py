"""A process that runs shadow episodes, so that a simulator's crash or hang is not the controller's."""

import json
import os
import queue
import sys
import threading
import time
from contextlib import suppress
from multiprocessing.connection import Connection
from pathlib import Path
from typing import Any

from certification import outcomes
from spar.errors import SimulatorFault, SparError
from spar.policy import Policy
from spar.runner import Runner
from spar.simulator import Simulators
from spar.task import Terms


class _Withdrawn(BaseException):
    """The verdict came before these episodes ended."""


class Worker:
    def __init__(self, connection: Connection, terms: Terms, folder: Path, episode_seconds: float) -> None:
        self._connection, self._terms, self._episode_seconds = connection, terms, episode_seconds
        self._simulators = Simulators(terms.task, folder, terms.requirements.bad_event, rewards_only=True)
        self._orders: queue.SimpleQueue[dict[str, Any]] = queue.SimpleQueue()
        self._runners: dict[str, Runner] = {}
        self._current_job = 0
        self._spoke_at = 0.0

    def run(self) -> None:
        threading.Thread(target=self._listen, daemon=True).start()
        with suppress(SparError):  # the first order will meet it again, and report it
            self._simulators.reserve(1)  # a simulator's imports are start-up, and no hang
        self._say({})
        while True:
            order = self._orders.get()
            try:
                self._say({"job": order["job"], "outcomes": self._episodes(order)})
            except _Withdrawn:
                continue
            except SparError as error:
                self._say({"job": order["job"], "fault": str(error)})

    def _episodes(self, order: dict[str, Any]) -> str:
        seeds, digest = order["seeds"], order["digest"]
        deadline = time.monotonic() + self._episode_seconds * len(seeds)

        def on_step() -> None:
            if order["job"] != self._current_job:
                raise _Withdrawn
            now = time.monotonic()
            if now > deadline:
                raise SimulatorFault(f"An episode did not end within {self._episode_seconds:g} s.")
            if now > self._spoke_at + self._episode_seconds / 8:
                self._say({})

        on_step()
        if digest not in self._runners:
            self._runners = {digest: Runner(Policy.load(Path(order["folder"]), digest))}
        episodes = self._simulators.run(self._runners[digest], seeds, on_step)
        event = self._terms.requirements.bad_event
        if event not in (None, "terminated") and any(map(len, episodes)) and not self._simulators.saw_bad_event_key:
            raise SimulatorFault(f"The simulator's info has no key {event!r}. It must report it even when false.")
        return outcomes.of_rollouts(episodes, self._terms).tobytes().hex()

    def _say(self, message: dict[str, Any]) -> None:
        self._spoke_at = time.monotonic()
        try:
            self._connection.send_bytes(json.dumps(message).encode())
        except OSError:
            os._exit(0)

    def _listen(self) -> None:
        """Ends the process when the parent goes, even in the middle of a hung step."""
        try:
            while True:
                order = json.loads(self._connection.recv_bytes())
                self._current_job = order["job"]
                if "seeds" in order:
                    self._orders.put(order)
        finally:
            os._exit(0)


def main() -> None:
    descriptor, terms, folder, episode_seconds = sys.argv[1:]
    Worker(Connection(int(descriptor)), Terms.model_validate_json(terms), Path(folder), float(episode_seconds)).run()
