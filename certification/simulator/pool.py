"""Shadow rollouts: a policy's exact bytes, run in the simulator by worker processes."""

import os
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, closing, contextmanager
from functools import partial
from itertools import chain, cycle, islice
from pathlib import Path
from typing import TYPE_CHECKING, TypeAlias

import numpy as np

from spar.arrays import Array
from spar.certification.breaches import require_in_range
from spar.certification.outcomes import NOTHING, Batches, outcome_type
from spar.certification.simulator.blocks import Blocks, Vector
from spar.certification.simulator.local_worker import LocalWorker, Message
from spar.errors import BadInput, SimulatorFault, require_extra
from spar.policy.spec import Policy, Spaces
from spar.settings import GateSettings
from spar.simulation.seeds import seed_of
from spar.system.processes import may_fork
from spar.task import Terms

if TYPE_CHECKING:
    from spar.certification.simulator.ray_worker import RayWorker

Worker: TypeAlias = "LocalWorker | RayWorker"
_REQUESTS_AHEAD = 3


class RolloutPool(AbstractContextManager["RolloutPool"]):
    """Runs one policy at a time. Workers start on first use, and stay for the next."""

    def __init__(self, terms: Terms, gate: GateSettings, folder: Path) -> None:
        self._terms, self._gate, self._folder = terms, gate, folder
        self._workers: list[Worker] = []
        self._job = 0
        self._vector: Vector | None = None
        """It is unknown until a worker has made the simulator."""
        self._checked: set[str] = set()
        """The digests of the policies with which the simulator has passed the check of its seeding."""
        self._side_by_side = gate.simulators_per_worker

    def start(self, count: int | None = None, *, fresh: bool = False) -> None:
        """A `fresh` process has run nothing yet, so workers can be forked from it and need import nothing again."""
        count = count or self._gate.workers or min(os.cpu_count() or 1, 8)
        if len(self._workers) < count:
            make: Callable[[Terms, Path, float], Worker] = partial(LocalWorker, forked=fresh and may_fork())
            if self._gate.ray_address:
                require_extra("ray", "ray")
                from spar.certification.simulator.ray_worker import RayWorker

                make = partial(RayWorker, self._gate.ray_address)
            while len(self._workers) < count:
                self._workers.append(make(self._terms, self._folder, self._gate.episode_seconds))

    def wait_until_ready(self) -> None:
        """Waits for new workers to start, so that their start-up does not count as episode time."""
        self.start()
        for worker in self._workers:
            worker.wait_until_ready()

    def spaces(self) -> Spaces:
        self.start(1)
        with self._new_job() as job:
            self._workers[0].send({"job": job, "do": "spaces"})
            *_, reply = self._reply(self._workers[0])
        assert reply
        self._vector = Vector(*reply["vector"])
        return Spaces(**reply["spaces"])

    def check(self, policy: Policy) -> Batches:
        """Refuses a simulator whose episodes the seed does not decide. Yields empty batches while it works."""
        return self.outcomes(policy, 0, range(0))

    def outcomes(self, policy: Policy, first: int, episodes: range, *, beside: Policy | None = None) -> Batches:
        """Episode i has the seed `seed_of(first + i)`. Results come in that order, whichever ends first.

        With each new policy, one worker checks the simulator, while the others begin on their episodes.
        If a policy plays `beside` it, the second half of each batch is that policy's outcomes on the same seeds.
        """
        self.start()
        policies, width = [policy, *filter(None, [beside])], self._side_by_side
        if self._vector is None:
            yield from self._ask_about_vector()
        if self._vector and self._vector.copies:
            blocks = Blocks(self._vector, first, episodes, len(policies))
            with closing(self._played(blocks.requests(), policies)) as rounds:
                yield from map(blocks.add, rounds)
            return
        yield from self._played(self._groups(first, episodes), policies)
        if width != self._side_by_side:  # the check failed side by side
            yield from self.outcomes(policy, first, episodes, beside=beside)

    def _played(self, requests: Iterator[Message], policies: list[Policy]) -> Batches:
        width, has_policy, due, several = (
            self._side_by_side,
            set[Worker](),
            deque[Worker](),
            self._gate.simulators_per_worker > 1,
        )
        unchecked = {own.digest: None for own in policies if own.digest not in self._checked}
        checks = ({"do": "check", "digest": digest, "several": several} for digest in unchecked)
        assignments = zip(chain(checks, requests), cycle(self._workers))
        with self._new_job() as job:
            about = {"job": job, "policies": list(map(_about, policies))}
            while width == self._side_by_side:
                for request, worker in islice(assignments, _REQUESTS_AHEAD * len(self._workers) - len(due)):
                    worker.send(about | request, () if worker in has_policy else policies)
                    has_policy.add(worker)
                    due.append(worker)
                if not due:
                    return
                for reply in self._reply(due.popleft()):
                    if reply and "checked" in reply:
                        require_in_range(self._outcomes(reply), self._terms, "an episode that checked the simulator")
                        self._checked.add(reply["checked"])
                        self._side_by_side = width if reply["side_by_side"] else 1
                    yield self._outcomes(reply) if reply and "checked" not in reply else NOTHING

    def close(self) -> None:
        while self._workers:
            self._workers.pop().stop()
        self._checked, self._vector = set(), None  # new workers load the simulator's code again

    def __exit__(self, *_: object) -> None:
        self.close()

    @contextmanager
    def _new_job(self) -> Iterator[int]:
        """On exit, the job's unfinished requests are cancelled. After a fault, the workers are restarted."""
        self._job += 1
        try:
            yield self._job
        except (SimulatorFault, BadInput):
            self.close()
            raise
        finally:
            for worker in self._workers:
                worker.send({"job": 0})

    def _reply(self, worker: Worker) -> Iterator[Message | None]:
        for reply in worker.answer(self._job):
            if reply and "refusal" in reply:
                raise BadInput(reply["refusal"])
            if reply and "fault" in reply:
                raise SimulatorFault(reply["fault"])
            yield reply

    def _outcomes(self, reply: Message) -> Array:
        return np.frombuffer(bytes.fromhex(reply["outcomes"]), outcome_type(self._terms.requirements))

    def _ask_about_vector(self) -> Batches:
        with self._new_job() as job:
            self._workers[0].send({"job": job, "do": "spaces"})
            for reply in self._reply(self._workers[0]):
                self._vector = Vector(*reply["vector"]) if reply else None
                yield NOTHING

    def _groups(self, first: int, episodes: range) -> Iterator[Message]:
        """Yields groups of episodes: small at first, as the verdict may come early, then large, to batch inference.

        Groups depend on the episode's number alone, so results do not depend on the number of workers.
        """
        start = episodes.start
        while start < episodes.stop:
            size = min(2 ** max(start.bit_length() - 3, 1), self._side_by_side)
            yield {
                "do": "play",
                "seeds": [seed_of(first + at) for at in range(start, min(start + size, episodes.stop))],
            }
            start += size


def _about(policy: Policy) -> Message:
    from spar.policy.cost import safe_batch_size

    return {"digest": policy.digest, "max_rows": safe_batch_size(policy.graph)}
