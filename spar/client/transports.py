"""The two clients: the same calls, over a blocking connection or an asyncio one."""

import threading
import time
from base64 import b64encode
from collections.abc import Callable, Coroutine, Iterator, Mapping
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from http.client import HTTPConnection, HTTPException, HTTPSConnection
from typing import TYPE_CHECKING, Any, Concatenate, ParamSpec, TypeVar
from urllib.parse import urlsplit

import orjson

from spar.client import calls, driving
from spar.client.calls import Call
from spar.errors import BadInput, SparError, first_line

if TYPE_CHECKING:
    import aiohttp

P = ParamSpec("P")
T = TypeVar("T")
_TRY_AGAIN = (0, 429, 502, 503, 504)
"""The HTTP statuses that are retried. Zero means no response."""


class _Settings:
    def __init__(
        self, url: str = "http://127.0.0.1:8000", *, token: str | None = None, timeout: float = 10, retries: int = 5
    ) -> None:
        """`timeout` is in seconds, for each try. The pauses between five retries add up to 1.5 s."""
        self._url, self._timeout, self._retries = urlsplit(url.rstrip("/")), timeout, retries
        if self._url.scheme not in ("http", "https") or not self._url.hostname:
            raise BadInput("The policy server's URL must look like http://127.0.0.1:8000.")
        self._headers = {"content-type": "application/json"} | ({"authorization": f"Bearer {token}"} if token else {})
        self._connections: dict[threading.Thread, HTTPConnection] = {}
        self._session: aiohttp.ClientSession | None = None

    def _pauses(self) -> Iterator[float]:
        """The delay before each try. The first retry is immediate, as an idle connection may just have closed."""
        return (0 if tried < 2 else min(0.025 * 2**tried, 2) for tried in range(self._retries + 1))

    def _result(self, status: int, content: bytes) -> Any:
        if status == 200:
            return orjson.loads(content)
        said = f"answered {status}" if status else "did not answer"
        kind = BadInput if 400 <= status < 500 and status not in _TRY_AGAIN else SparError
        raise kind(f"The policy server at {self._url.netloc} {said}: {content.decode(errors='replace')[:500]}")


def _encoded(body: dict[str, Any]) -> bytes:
    if "observation" in body:
        body = body | {"observation": _with_images(body["observation"])}
    elif "observations" in body:
        rows = body["observations"]
        rows = rows.to_dict("records") if hasattr(rows, "columns") else rows
        body = body | {"observations": rows if getattr(rows, "ndim", 4) < 4 else list(map(_with_images, rows))}
    try:
        return orjson.dumps(body, _plain, orjson.OPT_SERIALIZE_NUMPY)
    except TypeError as error:
        raise BadInput(
            f"The request must hold numbers, text, arrays or named parts. {error.__cause__ or error}"
        ) from None


def _with_images(value: Any) -> Any:
    """An array of bytes with three axes goes as base64, which is a third of the size and far quicker to read."""
    if isinstance(value, dict):
        return {name: _with_images(part) for name, part in value.items()}
    if getattr(value, "ndim", 0) >= 3 and str(value.dtype) == "uint8":
        return f"{'x'.join(map(str, value.shape))}:{b64encode(value.tobytes()).decode()}"
    return value


def _plain(value: Any) -> Any:
    """A pandas row with named columns is an object, so that no column can take another's place."""
    if isinstance(value, Mapping) or (hasattr(value, "iloc") and value.ndim == 1 and isinstance(value.index[0], str)):
        return dict(value)
    if not hasattr(value, "tolist"):
        raise TypeError(f"A {type(value).__name__} cannot be sent.")
    return value.tolist()


def _blocking(call: Callable[P, Call[T]]) -> Callable[Concatenate["Client", P], T]:
    def method(self: "Client", /, *arguments: P.args, **options: P.kwargs) -> T:
        steps, reply = call(*arguments, **options), None
        try:
            while True:
                reply = self._post(*steps.send(reply))
        except StopIteration as end:
            result: T = end.value
            return result

    method.__name__, method.__doc__ = call.__name__, call.__doc__
    return method


def _awaiting(call: Callable[P, Call[T]]) -> Callable[Concatenate["AsyncClient", P], Coroutine[Any, Any, T]]:
    async def method(self: "AsyncClient", /, *arguments: P.args, **options: P.kwargs) -> T:
        steps, reply = call(*arguments, **options), None
        try:
            while True:
                reply = await self._post(*steps.send(reply))
        except StopIteration as end:
            result: T = end.value
            return result

    method.__name__, method.__doc__ = call.__name__, call.__doc__
    return method


class Client(_Settings, AbstractContextManager["Client"]):
    """Threads may share one. Each gets a connection of its own."""

    start = _blocking(calls.start)
    step = _blocking(calls.step)
    step_many = _blocking(calls.step_many)
    decide = _blocking(calls.decide)
    end = _blocking(calls.end)
    reward = _blocking(calls.reward)
    reward_many = _blocking(calls.reward_many)
    play = _blocking(driving.play)

    def close(self) -> None:
        while self._connections:
            self._connections.popitem()[1].close()

    def __exit__(self, *_: object) -> None:
        self.close()

    def _post(self, path: str, body: dict[str, Any]) -> Any:
        connection, encoded = self._connection(), _encoded(body)
        for pause in self._pauses():
            if pause:
                time.sleep(pause)
            try:
                connection.request("POST", self._url.path + path, encoded, self._headers)
                response = connection.getresponse()
                status, content = response.status, response.read()
            except (OSError, HTTPException) as error:
                connection.close()
                status, content = 0, first_line(error).encode()
            if status not in _TRY_AGAIN:
                break
        return self._result(status, content)

    def _connection(self) -> HTTPConnection:
        thread = threading.current_thread()
        if thread not in self._connections:
            for gone in [other for other in list(self._connections) if not other.is_alive()]:
                if stale := self._connections.pop(gone, None):
                    stale.close()
            kind = HTTPSConnection if self._url.scheme == "https" else HTTPConnection
            self._connections[thread] = kind(self._url.netloc, timeout=self._timeout)
        return self._connections[thread]


class AsyncClient(_Settings, AbstractAsyncContextManager["AsyncClient"]):
    start = _awaiting(calls.start)
    step = _awaiting(calls.step)
    step_many = _awaiting(calls.step_many)
    decide = _awaiting(calls.decide)
    end = _awaiting(calls.end)
    reward = _awaiting(calls.reward)
    reward_many = _awaiting(calls.reward_many)
    play = _awaiting(driving.play)

    async def close(self) -> None:
        if self._session:
            await self._session.close()
        self._session = None

    async def __aexit__(self, *_: object) -> None:
        await self.close()

    async def _post(self, path: str, body: dict[str, Any]) -> Any:
        import asyncio

        import aiohttp
        from yarl import URL

        timeout = aiohttp.ClientTimeout(self._timeout)
        self._session = self._session or aiohttp.ClientSession(headers=self._headers, timeout=timeout)
        url, encoded = URL(self._url.geturl() + path, encoded=True), _encoded(body)
        for pause in self._pauses():
            if pause:
                await asyncio.sleep(pause)
            try:
                async with self._session.post(url, data=encoded, allow_redirects=False) as response:
                    status, content = response.status, await response.read()
            except (aiohttp.ClientError, TimeoutError) as error:
                status, content = 0, first_line(error).encode()
            if status not in _TRY_AGAIN:
                break
        return self._result(status, content)
