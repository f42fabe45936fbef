"""Running the requests that arrived in one turn of the event loop as one batch, with no timer."""

import asyncio
import time
from collections import deque
from concurrent.futures import Future, ThreadPoolExecutor
from typing import NamedTuple

from spar.policy_server.engine.acting import Acting, Batch, Result
from spar.policy_server.engine.deployment import SLOW_ROW_SECONDS, Deployment
from spar.policy_server.engine.steps import Answer, Rejection, Row, TryAgain
from spar.policy_server.http.messages import MAX_ROWS

MAX_WAITING_ROWS = 4 * MAX_ROWS
MAX_WAIT_SECONDS = 10
_BATCH_ROWS = 1024
_ENOUGH_ROWS = 64
"""A request with this many rows gains nothing from being batched with others."""
_BLOCKING_SECONDS = 0.02
"""A batch that may take longer runs on a thread, so that probes and new requests are still heard."""


class _Deferred(NamedTuple):
    """A request whose result will be at this index of a canary's batch."""

    running: "Future[list[Result]]"
    at: int


_Outcome = Result | _Deferred
_Waiting = tuple[list[Row], "asyncio.Future[list[Answer]]", float]


class Batcher:
    def __init__(self, acting: Acting, deployment: Deployment) -> None:
        self._acting, self._deployment = acting, deployment
        self._waiting: deque[_Waiting] = deque()
        self._waiting_rows, self._row_seconds = 0, 0.0
        self._scheduled = self._crowded = self._on_thread = False
        self._thread, self._canary_thread = ThreadPoolExecutor(1), ThreadPoolExecutor(1)

    async def answer(self, rows: list[Row]) -> list[Answer]:
        loop, first = asyncio.get_running_loop(), not self._scheduled
        if first:
            self._scheduled = True
            loop.call_soon(self._next, loop)
        # While requests come one at a time, the first of a turn does not wait to see whether others follow.
        eager = (first and not self._crowded) or (len(rows) >= _ENOUGH_ROWS and not (self._waiting or self._on_thread))
        future: asyncio.Future[list[Answer]]
        if eager and self._is_quick(len(rows)):
            (result,) = self._timed([rows], len(rows))
            if isinstance(result, list):
                return result
            _resolve(loop, future := loop.create_future(), result)
            return await future
        now = time.monotonic()
        stalled = self._waiting and self._waiting[0][2] < now - MAX_WAIT_SECONDS
        if stalled or self._waiting_rows + len(rows) > MAX_WAITING_ROWS:
            raise TryAgain("The server is overloaded. Try again.")
        self._waiting.append((rows, future := loop.create_future(), now))
        self._waiting_rows += len(rows)
        return await future

    def _is_quick(self, rows: int) -> bool:
        """Estimates from the last batch's time, and from the warm-up for a slow policy that was just deployed."""
        incumbent = self._deployment.view.incumbent
        if incumbent.runner.sandboxed:  # its next row may take seconds, however quick the last was
            return False
        warm_up = incumbent.row_seconds
        return rows * max(self._row_seconds, warm_up * (warm_up > SLOW_ROW_SECONDS)) < _BLOCKING_SECONDS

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
        self, loop: asyncio.AbstractEventLoop, futures: list["asyncio.Future[list[Answer]]"], results: list[_Outcome]
    ) -> None:
        for future, result in zip(futures, results, strict=True):
            _resolve(loop, future, result)
        self._on_thread, self._scheduled = False, bool(self._waiting)
        if self._waiting:
            loop.call_soon(self._next, loop)

    def _timed(self, calls: list[list[Row]], count: int) -> list[_Outcome]:
        began = time.perf_counter()
        results = self._results(calls)
        self._row_seconds = (time.perf_counter() - began) / count
        return results

    def _results(self, calls: list[list[Row]]) -> list[_Outcome]:
        """A batch that cannot be admitted is halved, before any policy runs, so a bad request fails only itself."""
        try:
            batches = self._acting.admit(calls)
        except Exception as error:
            half = len(calls) // 2
            return self._results(calls[:half]) + self._results(calls[half:]) if half else [_without_traceback(error)]
        if not batches[-1].apart:
            return [*self._answer(batches[0])]
        results: dict[int, _Outcome] = {}
        for batch in batches:
            results |= zip(batch.requests, self._defer(batch) if batch.apart else self._answer(batch), strict=True)
        return [results[request] for request in range(len(calls))]

    def _answer(self, batch: Batch) -> list[Result]:
        try:
            return self._acting.answer(batch)
        except Exception as error:
            return [error] * len(batch.requests)

    def _defer(self, batch: Batch) -> list[_Deferred]:
        """A slow canary runs on a thread of its own, so that no other request waits for it."""
        routing = self._acting.routing
        routing.canary_batches.append(None)
        running = self._canary_thread.submit(self._answer, batch)
        running.add_done_callback(lambda _: routing.canary_batches.pop())
        return [_Deferred(running, at) for at in range(len(batch.requests))]


def _resolve(loop: asyncio.AbstractEventLoop, future: "asyncio.Future[list[Answer]]", result: _Outcome) -> None:
    if isinstance(result, _Deferred):
        running, at = result
        running.add_done_callback(lambda _: loop.call_soon_threadsafe(_resolve, loop, future, running.result()[at]))
    elif not future.done():
        future.set_exception(result) if isinstance(result, Exception) else future.set_result(result)


def _without_traceback(error: Exception) -> Exception:
    """A refusal without its traceback, whose frames would keep the request's numbers in memory."""
    return type(error)(error.detail, error.row) if isinstance(error, Rejection) else error
