"""Shadow rollouts on Ray. An actor runs a local worker on its node, so episodes, hangs and crashes go the same way."""

import logging
import time
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import ray

from spar.certification.simulator.local_worker import LocalWorker, Message
from spar.errors import SimulatorFault, first_line
from spar.policy.spec import Policy
from spar.task import Terms

_TIMEOUT_SECONDS = 120
"""How long to wait for a Ray actor to be scheduled, or to answer."""


class _Actor(LocalWorker):
    _answering: Iterator[Message | None] | None = None

    def send(self, request: Message, policies: Sequence[Policy] = ()) -> None:
        if "do" not in request:
            self._answering = None
        super().send(request, policies)

    def poll(self, job: int) -> Message | None:
        self._answering = self._answering or self.answer(job)
        try:
            reply = next(self._answering)
        except SimulatorFault as fault:
            return {"fault": str(fault)}
        if reply:
            self._answering = None
        return reply


class RayWorker:
    def __init__(self, address: str, terms: Terms, folder: Path, episode_seconds: float) -> None:
        try:
            if not ray.is_initialized():
                ray.init(address, logging_level=logging.ERROR, log_to_driver=False)
            self._actor: Any = ray.remote(num_cpus=1)(_Actor).remote(terms, folder, episode_seconds)
        except Exception as error:
            ray.shutdown()
            raise SimulatorFault(f"Ray cannot be reached at {address}: {first_line(error)}") from None

    def send(self, request: Message, policies: Sequence[Policy] = ()) -> None:
        self._actor.send.remote(request, policies)

    def wait_until_ready(self) -> None:
        ray.wait([self._actor.wait_until_ready.remote()], timeout=_TIMEOUT_SECONDS)

    def answer(self, job: int) -> Iterator[Message | None]:
        while True:
            asked, deadline = self._actor.poll.remote(job), time.monotonic() + _TIMEOUT_SECONDS
            while not ray.wait([asked], timeout=0.2)[0]:
                if time.monotonic() > deadline:
                    raise SimulatorFault("Ray has given a worker no CPU. Is gate.workers more than the cluster has?")
                yield None
            try:
                answer = ray.get(asked)
            except ray.exceptions.RayError as error:
                raise SimulatorFault(f"A worker on Ray failed: {first_line(error)}") from None
            yield answer
            if answer:
                return

    def stop(self) -> None:
        self._actor.stop.remote()
        self._actor.__ray_terminate__.remote()
