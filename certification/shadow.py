"""Shadow rollouts: a policy's exact bytes, run in the simulator by worker processes."""

import json
import os
import shutil
import subprocess
import sys
import tempfile
import time
from collections import deque
from collections.abc import Callable, Generator, Iterator
from contextlib import suppress
from functools import partial
from itertools import cycle, islice
from multiprocessing import Pipe
from pathlib import Path
from typing import Any, Protocol, Self

import numpy as np

from certification.outcomes import NOTHING, OUTCOME
from spar.arrays import Array
from spar.errors import SimulatorFault, require_extra
from spar.policy import Policy
from spar.settings import GateSettings
from spar.task import Terms

_ORDERS_AHEAD = 3
_START_SECONDS = 60
# Ctrl-C is the parent's to handle: a worker that died of it would look like a simulator's fault.
_PROGRAM = "import signal; signal.signal(2, signal.SIG_IGN); from certification.worker import main; main()"


class Worker(Protocol):
    def send(self, order: dict[str, Any], policy: Policy | None = None) -> None:
        """A job's first order brings its policy. One for another job withdraws all that came before."""

    def wait_until_ready(self) -> None: ...

    def answer(self, job: int) -> Iterator[Array]:
        """Empty batches while it works, then its next outcomes."""

    def stop(self) -> None: ...


class LocalWorker:
    def __init__(self, terms: Terms, folder: Path, episode_seconds: float) -> None:
        self._connection, theirs = Pipe()
        arguments = [str(theirs.fileno()), terms.model_dump_json(), str(folder), str(episode_seconds)]
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-c", _PROGRAM, *arguments],
            pass_fds=[theirs.fileno()],
            stdin=subprocess.DEVNULL,
            stdout=2,  # a simulator's prints must not get into a command's JSON
            env=os.environ | {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1"},
        )
        theirs.close()
        self._episode_seconds = episode_seconds
        self._patience = episode_seconds + _START_SECONDS
        self._policies = tempfile.TemporaryDirectory(prefix="spar-")
        self._folder = Path(self._policies.name, "none")

    def send(self, order: dict[str, Any], policy: Policy | None = None) -> None:
        if policy:
            shutil.rmtree(self._folder, ignore_errors=True)
            policy.save(folder := Path(self._policies.name, str(order["job"])))
            self._folder = folder
        with suppress(OSError):  # a dead worker shows when its answer is due
            self._connection.send_bytes(json.dumps(order | {"folder": str(self._folder)}).encode())

    def wait_until_ready(self) -> None:
        self._connection.poll(_START_SECONDS)

    def answer(self, job: int) -> Iterator[Array]:
        heard_at = time.monotonic()
        while True:
            if not self._connection.poll(0.1):
                if time.monotonic() - heard_at > self._patience:
                    raise SimulatorFault(f"The simulator hung: it took no step for {self._episode_seconds:g} s.")
                yield NOTHING
                continue
            try:
                message = json.loads(self._connection.recv_bytes())
            except (EOFError, OSError):
                raise SimulatorFault(f"The simulator's process died with status {self._process.wait()}.") from None
            heard_at, self._patience = time.monotonic(), self._episode_seconds
            if message.get("job") == job:
                if "fault" in message:
                    raise SimulatorFault(message["fault"])
                yield np.frombuffer(bytes.fromhex(message["outcomes"]), OUTCOME)
                return

    def stop(self) -> None:
        self._process.kill()
        self._process.wait()
        self._connection.close()
        self._policies.cleanup()


class Shadow:
    """Runs one policy at a time. Workers start on first use, and stay for the next."""

    def __init__(self, terms: Terms, gate: GateSettings, folder: Path) -> None:
        self._terms, self._gate, self._folder = terms, gate, folder
        self._workers: list[Worker] = []
        self._job = 0

    def start(self) -> None:
        if not self._workers:
            count = self._gate.workers or min(os.cpu_count() or 1, 8)
            make: Callable[[Terms, Path, float], Worker] = LocalWorker
            if self._gate.ray_address:
                require_extra("ray", "ray")
                from certification.cluster import RayWorker

                make = partial(RayWorker, self._gate.ray_address)
            self._workers = [make(self._terms, self._folder, self._gate.episode_seconds) for _ in range(count)]

    def wait_until_ready(self) -> None:
        """For new workers, so that their start is not timed as episodes."""
        self.start()
        for worker in self._workers:
            worker.wait_until_ready()

    def outcomes(self, policy: Policy, first_seed: int, episodes: range) -> Generator[Array, None, None]:
        """Episode i has the seed `first_seed + i`. Results come in that order, whichever ends first.

        A batch is empty while there is nothing new, so that the caller can attend to other things.
        """
        self.start()
        self._job += 1
        order, briefed = {"job": self._job, "digest": policy.digest}, set()
        assignments = zip(self._groups(episodes), cycle(self._workers))
        due: deque[Worker] = deque()
        try:
            while True:
                for group, worker in islice(assignments, _ORDERS_AHEAD * len(self._workers) - len(due)):
                    seeds = [first_seed + index for index in group]
                    worker.send(order | {"seeds": seeds}, None if worker in briefed else policy)
                    briefed.add(worker)
                    due.append(worker)
                if not due:
                    return
                yield from due.popleft().answer(self._job)
        except SimulatorFault:
            self.close()
            raise
        finally:
            for worker in self._workers:
                worker.send({"job": 0})

    def close(self) -> None:
        while self._workers:
            self._workers.pop().stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _groups(self, episodes: range) -> Iterator[range]:
        """Small at first, when the verdict may be near, and then large, to share each inference.

        Groups depend on the episode's number alone, so results do not depend on the number of workers.
        """
        start = episodes.start
        while start < episodes.stop:
            size = min(2 ** max(start.bit_length() - 3, 1), self._gate.simulators_per_worker)
            yield range(start, min(start + size, episodes.stop))
            start += size
