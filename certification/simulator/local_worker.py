"""Starting a worker process on this machine, and talking to it."""

import json
import shutil
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from subprocess import Popen
from typing import Any

from spar.errors import SimulatorFault
from spar.policy.spec import Policy
from spar.system.processes import Forked, kill_descendants, spawn
from spar.task import Terms

_START_SECONDS = 60
Message = dict[str, Any]


class LocalWorker:
    def __init__(self, terms: Terms, folder: Path, episode_seconds: float, forked: bool = False) -> None:
        self._process: Forked | Popen[bytes]
        if forked:
            from spar.certification.simulator.worker import work

            self._process = Forked(partial(work, terms=terms, folder=folder, episode_seconds=episode_seconds))
            self._connection = self._process.connection
        else:
            arguments = terms.model_dump_json(), str(folder), str(episode_seconds)
            self._process, self._connection = spawn("spar.certification.simulator.worker", *arguments)
        self._episode_seconds = episode_seconds
        self._timeout = episode_seconds + _START_SECONDS
        self._policies = tempfile.TemporaryDirectory(prefix="spar-")
        self._folder = Path(self._policies.name, "none")

    def send(self, request: Message, policies: Sequence[Policy] = ()) -> None:
        """A job's first request carries its policies. A request for another job cancels all earlier requests."""
        if policies:
            shutil.rmtree(self._folder, ignore_errors=True)
            self._folder = Path(self._policies.name, str(request["job"]))
            for digest, policy in {policy.digest: policy for policy in policies}.items():
                policy.save(self._folder / digest)
        with suppress(OSError):  # a dead worker shows when its answer is due
            self._connection.send_bytes(json.dumps(request | {"folder": str(self._folder)}).encode())

    def wait_until_ready(self) -> None:
        self._connection.poll(self._timeout - self._episode_seconds)  # no time at all, once it has been heard

    def answer(self, job: int) -> Iterator[Message | None]:
        """Yields None while the worker is busy, and then its reply to the oldest unanswered request."""
        heard_at = time.monotonic()
        while True:
            ready = self._connection.poll(0.1)
            if not ready and self._process.poll() is None:  # a child that it forked may hold the pipe open
                if time.monotonic() - heard_at > self._timeout:
                    raise SimulatorFault(f"The simulator hung: it took no step for {self._episode_seconds:g} s.")
                yield None
                continue
            try:
                message = json.loads(self._connection.recv_bytes()) if ready else None
            except (EOFError, OSError):
                message = None
            if message is None:
                raise SimulatorFault(f"The simulator's process died with status {self._process.wait()}.")
            heard_at, self._timeout = time.monotonic(), self._episode_seconds
            if message.get("job") == job:
                yield message
                return

    def stop(self) -> None:
        kill_descendants(self._process.pid, and_group=True)
        self._process.wait()
        self._connection.close()
        self._policies.cleanup()
