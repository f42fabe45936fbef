"""Running the requests that arrived in one turn of the event loop as one batch, with no timer."""

import asyncio
import time
from collections import deque
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

from policy_server.acting import Acting, Answer, Row
from policy_server.deployment import Deployment
from policy_server.messages import MAX_ROWS, Rejection

MAX_WAITING_ROWS = 4 * MAX_ROWS
MAX_WAIT_SECONDS = 10
_BATCH_ROWS = 1024
_BLOCKING_SECONDS = 0.02
"""A batch that may take longer runs on a thread, so that probes and new requests are still heard."""

Call = tuple[list[Row], "asyncio.Future[list[Answer]]", float]


class Batcher:
    def __init__(self, acting: Acting, deployment: Deployment) -> None:
        self._acting, self._deployment = acting, deployment
        self._waiting: deque[Call] = deque()
        self._rows, self._busy, self._last_seconds = 0, False, 0.0
        self._thread = ThreadPoolExecutor(1)

    def submit(self, rows: list[Row]) -> "asyncio.Future[list[Answer]]":
        now = time.monotonic()
        if self._rows + len(rows) > MAX_WAITING_ROWS or (
            self._waiting and self._waiting[0][2] < now - MAX_WAIT_SECONDS
        ):
            raise Rejection(503, "The server is overloaded. Try again.")
        loop = asyncio.get_running_loop()
        self._waiting.append((rows, future := loop.create_future(), now))
        self._rows += len(rows)
        if not self._busy:
            self._busy = True
            loop.call_soon(self._next, loop)
        return future

    def _next(self, loop: asyncio.AbstractEventLoop) -> None:
        calls, rows = [], 0
        while self._waiting and rows < _BATCH_ROWS:
            calls.append(call := self._waiting.popleft())
            rows += len(call[0])
        self._rows -= rows
        if max(self._last_seconds, rows * self._deployment.view.incumbent.row_seconds) < _BLOCKING_SECONDS:
            self._deliver(loop, calls, self._timed(calls))
        else:
            running = loop.run_in_executor(self._thread, self._timed, calls)
            running.add_done_callback(lambda done: self._deliver(loop, calls, done.result()))

    def _deliver(
        self, loop: asyncio.AbstractEventLoop, calls: list[Call], results: list[list[Answer] | Exception]
    ) -> None:
        for (_, future, _), result in zip(calls, results, strict=True):
            if not future.done():
                future.set_exception(result) if isinstance(result, Exception) else future.set_result(result)
        self._busy = bool(self._waiting)
        if self._busy:
            loop.call_soon(self._next, loop)

    def _timed(self, calls: list[Call]) -> list[list[Answer] | Exception]:
        began = time.monotonic()
        results = self._answer(calls)
        self._last_seconds = time.monotonic() - began
        return results

    def _answer(self, calls: list[Call]) -> list[list[Answer] | Exception]:
        """One request's fault is no other's: a batch that fails is halved."""
        try:
            if len(calls) == 1:
                return [self._acting.act(calls[0][0], alone=True)]
            answers = iter(self._acting.act([row for call in calls for row in call[0]], alone=False))
            return [list(islice(answers, len(call[0]))) for call in calls]
        except Exception as error:
            half = len(calls) // 2
            return self._answer(calls[:half]) + self._answer(calls[half:]) if half else [error]
