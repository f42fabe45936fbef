"""One HTTP/1.1 connection, parsed by httptools, for uvicorn to run in place of its own.

uvicorn's gives each request a task, a timer and two writes, which together cost more than the answer. Here a body
is read whole, a POST starts at once, and its reply is one write.
"""

import asyncio
import heapq
import logging
import time
from collections import deque
from collections.abc import Coroutine
from http import HTTPStatus
from typing import Any
from urllib.parse import unquote

import httptools
from fastapi import Response
from starlette.types import Message

from spar.policy_server.engine.steps import Rejection
from spar.policy_server.http.messages import HttpError
from spar.policy_server.http.router import Headers, Router

log = logging.getLogger(__name__)
MAX_HEAD_BYTES = 2**16
MAX_BODY_BYTES = 16 * 2**20
MAX_HELD_BYTES = 4 * MAX_BODY_BYTES
"""The cap on large bodies buffered per process. Small ones are always accepted, so large ones cannot starve them."""
MAX_CONNECTIONS = 16_384
SILENCE_SECONDS = 75
_OK = b"HTTP/1.1 200 OK\r\ndate: %s\r\ncontent-type: application/json\r\ncontent-length: %d\r\n\r\n%s"

_Request = tuple[bytes, str, Headers, bytes | Rejection, bool]
"""Its method, path, headers, body or why that was not read, and whether it is the connection's last."""


class Connection(asyncio.Protocol):
    held_bytes = 0
    limit = MAX_CONNECTIONS

    def __init__(self, config: Any, server_state: Any, **_: Any) -> None:
        self.router: Router = config.loaded_app
        self._server, self._loop = server_state, asyncio.get_running_loop()
        self._parser = httptools.HttpRequestParser(self)
        self._requests: deque[_Request] = deque()  # the first is being answered, unless the client is not reading
        self._url, self._body, self._held, self._head_bytes = b"", bytearray(), 0, 0
        self._headers: Headers = {}
        self._heard_at = time.monotonic()
        self._answering = self._blocked = self._paused = self._stopping = self._declined = self._refused = False

    # asyncio and uvicorn call these.

    def connection_made(self, transport: Any) -> None:
        self._transport: asyncio.Transport = transport
        self._server.connections.add(self)
        if len(self._server.connections) > self.limit:
            self._close_the_idlest()
        self._watch()

    def connection_lost(self, _: Exception | None) -> None:
        self._server.connections.discard(self)
        self._timer.cancel()
        self._hold(0)
        self._body = bytearray()
        del self._parser  # it refers back to this

    def data_received(self, data: bytes) -> None:
        self._heard_at = time.monotonic()
        self._head_bytes += len(data)
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            return self._decline_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError:
            return self._give_up(400)
        return self._give_up(431) if self._head_bytes > MAX_HEAD_BYTES else self._next()

    def eof_received(self) -> bool:
        self.shutdown()
        return True

    def pause_writing(self) -> None:
        self._blocked = True

    def resume_writing(self) -> None:
        self._blocked = False
        self._next()

    def shutdown(self) -> None:
        self._stopping = True
        self._next()

    # The parser calls these.

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers[name.lower()] = value

    def on_headers_complete(self) -> None:
        self._head_bytes, waits = 0, b"expect" in self._headers
        if int(self._headers.get(b"content-length", 0)) > MAX_BODY_BYTES:
            self._refuse(413, last=waits)
        elif waits and not self._requests:
            self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def on_body(self, chunk: bytes) -> None:
        self._head_bytes = 0
        if not self._refused:
            self._body += chunk
            if (size := len(self._body)) > MAX_HEAD_BYTES:
                self._hold(size)
                if size > MAX_BODY_BYTES or (Connection.held_bytes > MAX_HELD_BYTES and not self._make_room()):
                    self._refuse(413 if size > MAX_BODY_BYTES else 503, last=False)

    def on_message_complete(self) -> None:
        parser = self._parser
        if not parser.should_upgrade():
            if not self._refused:
                self._take(bytes(self._body), not parser.should_keep_alive() or parser.get_http_version() == "1.0")
            self._url, self._headers, self._body = b"", {}, bytearray()
            self._refused = self._declined = False

    def _take(self, body: bytes | Rejection, last: bool) -> None:
        path = httptools.parse_url(self._url).path.decode("ascii")
        path = unquote(path) if "%" in path else path
        self._requests.append((self._parser.get_method(), path, self._headers, body, last))

    def _refuse(self, status: int, last: bool) -> None:
        """Queues the refusal now. The rest of the body is read and dropped, so that the client sees the reply."""
        detail = "The body is over the limit of 16 MiB." if status == 413 else "The server is overloaded. Try again."
        self._take(HttpError(status, detail), last)
        self._body, self._refused = bytearray(), True
        self._hold(0)

    def _hold(self, size: int) -> None:
        Connection.held_bytes += size - self._held
        self._held = size

    def _make_room(self) -> bool:
        """Refuses unfinished uploads, the longest idle first, so that stalled ones cannot block new requests."""
        others = [other for other in self._server.connections - {self} if len(other._body) > MAX_HEAD_BYTES]
        for other in sorted(others, key=lambda other: other._heard_at):
            if Connection.held_bytes > MAX_HELD_BYTES:
                other._refuse(503, last=False)
                other._next()
        return Connection.held_bytes <= MAX_HELD_BYTES

    def _close_the_idlest(self) -> None:
        """Closes many idle connections at once, because finding them scans every connection."""
        idle = [other for other in self._server.connections if not other._answering and other is not self]
        for other in heapq.nsmallest(self.limit // 16 + 1, idle, key=lambda other: other._heard_at):
            self._server.connections.discard(other)
            other._transport.abort()

    def _decline_upgrade(self, rest: bytes) -> None:
        """Java's client offers HTTP/2 by default. The parser stops at the offer, so it gets the request without it."""
        if self._declined or self._refused or self._headers.pop(b"upgrade", None) is None:
            return self._give_up(400)
        lines = [b"%s %s HTTP/1.1" % (self._parser.get_method(), self._url), *map(b": ".join, self._headers.items())]
        self._parser, self._url, self._headers, self._declined = httptools.HttpRequestParser(self), b"", {}, True
        return self.data_received(b"\r\n".join([*lines, b"", rest]))

    def _next(self) -> None:
        """Answer in order, and read no further while a request has to wait its turn."""
        transport, requests = self._transport, self._requests
        while requests and not (self._answering or self._blocked or transport.is_closing()):
            self._answering = True
            method, path, headers, body, _ = requests[0]
            self._run(self.router.answer(path, headers, body) if method == b"POST" else self._ask_app(*requests[0][:3]))
        if self._stopping and not requests:
            transport.close()
        elif (len(requests) > self._answering) != self._paused and not (self._stopping or transport.is_closing()):
            self._paused = not self._paused
            transport.pause_reading() if self._paused else transport.resume_reading()

    def _run(self, answering: Coroutine[Any, Any, bytes | Response]) -> None:
        """Drives a coroutine that awaits only futures, without the overhead of an asyncio task."""
        try:
            awaited = answering.send(None)
        except StopIteration as answered:
            self._write(answered.value)
        except Exception:
            log.exception("A request failed")
            self._write(Response(status_code=500))
        else:

            def go_on(_: object) -> None:
                self._run(answering)
                self._next()

            awaited.add_done_callback(go_on)

    async def _ask_app(self, method: bytes, path: str, headers: Headers) -> Response:
        """The rest of the endpoints take no body and no query, and stream nothing."""
        response = Response()

        async def receive() -> Message:
            return {"type": "http.request"}

        async def send(message: Message) -> None:
            if "status" in message:
                response.status_code, response.raw_headers = message["status"], message["headers"]
            elif method != b"HEAD":
                response.body = bytes(response.body) + message["body"]

        scope = {"type": "http", "method": method.decode(), "path": path, "query_string": b""}
        await self._loop.create_task(self.router(scope | {"headers": list(headers.items())}, receive, send))
        return response

    def _write(self, reply: bytes | Response) -> None:
        last, self._answering = self._requests.popleft()[-1] or (self._stopping and not self._requests), False
        if self._held and not self._requests:
            self._hold(len(self._body))
        if self._transport.is_closing():
            return
        if type(reply) is bytes and not last and (date := self._server.default_headers):
            self._transport.write(_OK % (date[0][1], len(reply), reply))
        else:
            self._send(reply if isinstance(reply, Response) else Response(reply, media_type="application/json"), last)

    def _send(self, response: Response, last: bool) -> None:
        status = f"HTTP/1.1 {response.status_code} {HTTPStatus(response.status_code).phrase}".encode()
        headers = [*self._server.default_headers, *response.raw_headers, *[(b"connection", b"close")] * last]
        self._transport.write(b"\r\n".join([status, *map(b": ".join, headers), b"", response.body]))
        if last:
            self._transport.close()

    def _give_up(self, status: int) -> None:
        if not self._transport.is_closing():
            self._send(Response(status_code=status), last=True)

    def _watch(self) -> None:
        if self._answering or time.monotonic() < self._heard_at + SILENCE_SECONDS:
            self._timer = self._loop.call_later(SILENCE_SECONDS, self._watch)
        else:
            self._transport.abort()
