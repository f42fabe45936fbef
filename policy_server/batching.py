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
_ENOUGH_ROWS = 64
"""A request with this many gains nothing from company."""
_BLOCKING_SECONDS = 0.02
"""A batch that may take longer runs on a thread, so that probes and new requests are still heard."""
_SLOW_ROW_SECONDS = 0.0002

Result = list[Answer] | Exception
_Waiting = tuple[list[Row], "asyncio.Future[list[Answer]]", float]


class Batcher:
    def __init__(self, acting: Acting, deployment: Deployment) -> None:
        self._acting, self._deployment = acting, deployment
        self._waiting: deque[_Waiting] = deque()
        self._waiting_rows, self._row_seconds = 0, 0.0
        self._scheduled = self._crowded = self._on_thread = False
        self._thread = ThreadPoolExecutor(1)

    async def answer(self, rows: list[Row]) -> list[Answer]:
        loop, first = asyncio.get_running_loop(), not self._scheduled
        if first:
            self._scheduled = True
            loop.call_soon(self._next, loop)
        # While requests come one at a time, the first of a turn does not wait to see whether others follow.
        eager = (first and not self._crowded) or (len(rows) >= _ENOUGH_ROWS and not (self._waiting or self._on_thread))
        if eager and self._is_quick(len(rows)):
            (result,) = self._timed([rows], len(rows))
            if isinstance(result, Exception):
                raise result
            return result
        now = time.monotonic()
        stalled = self._waiting and self._waiting[0][2] < now - MAX_WAIT_SECONDS
        if stalled or self._waiting_rows + len(rows) > MAX_WAITING_ROWS:
            raise Rejection(503, "The server is overloaded. Try again.")
        future: asyncio.Future[list[Answer]] = loop.create_future()
        self._waiting.append((rows, future, now))
        self._waiting_rows += len(rows)
        return await future

    def _is_quick(self, rows: int) -> bool:
        """By the last batch, and for a slow policy that has just been deployed, by its warm-up."""
        warm_up = self._deployment.view.incumbent.row_seconds
        return rows * max(self._row_seconds, warm_up * (warm_up > _SLOW_ROW_SECONDS)) < _BLOCKING_SECONDS

    def _next(self, loop: asyncio.AbstractEventLoop) -> None:
        calls, futures, count = [], [], 0
        while self._waiting and count < _BATCH_ROWS:
            rows, future, _ = self._waiting.popleft()
            calls.append(rows)
            futures.append(future)
            count += len(rows)
        self._waiting_rows -= count
        self._crowded = len(calls) > 1
        if not calls:
            self._scheduled = False
        elif self._is_quick(count):
            self._deliver(loop, futures, self._timed(calls, count))
        else:
            self._on_thread = True
            running = loop.run_in_executor(self._thread, self._timed, calls, count)
            running.add_done_callback(lambda done: self._deliver(loop, futures, done.result()))

    def _deliver(
        self, loop: asyncio.AbstractEventLoop, futures: list["asyncio.Future[list[Answer]]"], results: list[Result]
    ) -> None:
        for future, result in zip(futures, results, strict=True):
            if not future.done():
                future.set_exception(result) if isinstance(result, Exception) else future.set_result(result)
        self._on_thread, self._scheduled = False, bool(self._waiting)
        if self._waiting:
            loop.call_soon(self._next, loop)

    def _timed(self, calls: list[list[Row]], count: int) -> list[Result]:
        began = time.perf_counter()
        results = self._results(calls)
        self._row_seconds = (time.perf_counter() - began) / count
        return results

    def _results(self, calls: list[list[Row]]) -> list[Result]:
        """One request's fault is no other's: a batch that fails is halved."""
        try:
            if len(calls) == 1:
                return [self._acting.act(calls[0], alone=True)]
            answers = iter(self._acting.act([row for rows in calls for row in rows], alone=False))
            return [list(islice(answers, len(rows))) for rows in calls]
        except Exception as error:
            half = len(calls) // 2
            return self._results(calls[:half]) + self._results(calls[half:]) if half else [error]
