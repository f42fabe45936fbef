"""One HTTP/1.1 connection, parsed by httptools, for uvicorn to run in place of its own.

uvicorn's gives each request a task, a timer and two writes, which together cost more than the answer. Here a body
is read whole before the app is called, a POST starts at once, and its reply is one write.
"""

import asyncio
import logging
from collections import deque
from collections.abc import Coroutine
from http import HTTPStatus
from typing import Any
from urllib.parse import unquote

import httptools
from starlette.types import Message, Scope

from policy_server.messages import Rejection

log = logging.getLogger(__name__)
MAX_HEAD_BYTES = 2**16
MAX_BODY_BYTES = 16 * 2**20
MAX_HELD_BYTES = 4 * MAX_BODY_BYTES
"""Of the bodies that a process has in hand. Small ones are taken beyond it, so that large ones starve nobody."""
SILENCE_SECONDS = 75
REFUSAL = "spar.refusal"
"""In a scope: why its body was not read."""
_STATUS_LINES = {status.value: f"HTTP/1.1 {status.value} {status.phrase}\r\n".encode() for status in HTTPStatus}


class Connection(asyncio.Protocol):
    held_bytes = 0

    def __init__(self, config: Any, server_state: Any, **_: Any) -> None:
        self._app, self._server, self._loop = config.loaded_app, server_state, asyncio.get_running_loop()
        self._parser = httptools.HttpRequestParser(self)
        self._requests: deque[tuple[Scope, bytes, bool]] = deque()  # each with its body, and whether it is the last
        self._scope: Scope = {}
        self._url, self._held, self._head_bytes = b"", 0, 0
        self._headers: list[tuple[bytes, bytes]] = []
        self._chunks: list[bytes] | None = None  # None while no body is wanted
        self._reply: list[bytes] = []
        self._heard = self._in_head = True
        self._answering = self._blocked = self._stopping = self._declined = False

    # asyncio and uvicorn call these.

    def connection_made(self, transport: Any) -> None:
        self._transport: asyncio.Transport = transport
        self._server.connections.add(self)
        self._watch()

    def connection_lost(self, _: Exception | None) -> None:
        self._server.connections.discard(self)
        self._timer.cancel()
        self._release(self._held)
        self._stopping = True
        del self._parser  # it refers back to this

    def data_received(self, data: bytes) -> None:
        self._heard, self._declined = True, False
        self._feed(data)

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
        if self._in_head:  # and is no trailer
            self._headers.append((name.lower(), value))

    def on_headers_complete(self) -> None:
        if self._parser.should_upgrade():
            return
        url, headers = httptools.parse_url(self._url), dict(self._headers)
        path = url.path.decode("ascii")
        self._scope = {
            "type": "http",
            "method": self._parser.get_method().decode(),
            "path": unquote(path) if "%" in path else path,
            "query_string": url.query or b"",
            "headers": self._headers,
        }
        self._in_head, self._chunks, self._head_bytes = False, [], 0
        if int(headers.get(b"content-length", 0)) > MAX_BODY_BYTES:
            self._refuse(413, last=b"expect" in headers)
        elif b"expect" in headers and not self._requests:
            self._transport.write(b"HTTP/1.1 100 Continue\r\n\r\n")

    def on_body(self, chunk: bytes) -> None:
        self._head_bytes = 0
        if self._chunks is not None:
            self._chunks.append(chunk)
            self._held += len(chunk)
            Connection.held_bytes += len(chunk)
            if self._held > MAX_HEAD_BYTES and (self._held > MAX_BODY_BYTES or Connection.held_bytes > MAX_HELD_BYTES):
                self._refuse(413 if self._held > MAX_BODY_BYTES else 503, last=False)

    def on_message_complete(self) -> None:
        if self._parser.should_upgrade():
            return
        if self._chunks is not None:
            last = not self._parser.should_keep_alive() or self._parser.get_http_version() == "1.0"
            self._requests.append((self._scope, b"".join(self._chunks), last))
        self._url, self._headers, self._chunks, self._in_head, self._head_bytes = b"", [], None, True, 0

    # The app calls these.

    async def _receive(self) -> Message:
        return {"type": "http.request", "body": self._requests[0][1]}

    async def _send(self, message: Message) -> None:
        scope, _, last = self._requests[0]
        if "status" in message:
            self._reply = reply = [_STATUS_LINES[message["status"]]]
            for header in (*self._server.default_headers, *message["headers"]):
                reply.append(b"%s: %s\r\n" % header)
            reply.append(b"connection: close\r\n\r\n" if last or self._stopping else b"\r\n")
        elif scope["method"] != "HEAD":
            self._reply.append(message["body"])

    def _feed(self, data: bytes) -> None:
        self._head_bytes += len(data)
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            return self._decline_upgrade(data[upgrade.args[0] :])
        except httptools.HttpParserError:
            return self._give_up(400)
        if self._head_bytes > MAX_HEAD_BYTES:
            return self._give_up(431)
        return self._next()

    def _next(self) -> None:
        """Answer in order, and read no further while a request has to wait its turn."""
        transport = self._transport
        while self._requests and not (self._answering or self._blocked or transport.is_closing()):
            self._answering, scope = True, self._requests[0][0]
            if scope["method"] == "POST":
                self._resume(self._answer(scope))
            else:
                task = self._loop.create_task(self._answer(scope))
                self._server.tasks.add(task)
                task.add_done_callback(self._server.tasks.discard)
                task.add_done_callback(lambda _: self._next())
        if transport.is_closing():
            return
        if self._stopping and not self._requests:
            transport.close()
        elif len(self._requests) > self._answering:
            transport.pause_reading()
        elif not self._stopping:
            transport.resume_reading()

    def _resume(self, answering: Coroutine[Any, Any, None]) -> None:
        """What a task would do, for a coroutine that awaits nothing but futures."""
        try:
            awaited = answering.send(None)
        except StopIteration:
            return

        def go_on(_: object) -> None:
            self._resume(answering)
            self._next()

        awaited.add_done_callback(go_on)

    async def _answer(self, scope: Scope) -> None:
        try:
            await self._app(scope, self._receive, self._send)
        except Exception:
            log.exception("A request to %s failed", scope["path"][:100])
            self._give_up(500)
        _, body, last = self._requests.popleft()
        if not self._transport.is_closing():
            self._transport.write(b"".join(self._reply))
            if last:
                self._transport.close()
        self._release(len(body))
        self._answering, self._reply = False, []

    def _refuse(self, status: int, last: bool) -> None:
        """At once. The rest of the body is read and dropped, so that the client gets to see the answer."""
        detail = "The body is over the limit of 16 MiB." if status == 413 else "The server is overloaded. Try again."
        self._requests.append(({**self._scope, REFUSAL: Rejection(status, detail)}, b"", last))
        self._release(sum(map(len, self._chunks or ())))
        self._chunks = None

    def _release(self, size: int) -> None:
        size = min(size, self._held)
        self._held -= size
        Connection.held_bytes -= size

    def _decline_upgrade(self, rest: bytes) -> None:
        """Java's client offers HTTP/2 by default. The parser stops at the offer, so it gets the request without it."""
        headers = [b"%s: %s" % header for header in self._headers if header[0] != b"upgrade"]
        if self._declined or self._parser.get_method() == b"CONNECT":
            return self._give_up(400)
        head = b"\r\n".join([b"%s %s HTTP/1.1" % (self._parser.get_method(), self._url), *headers, b"", b""])
        self._parser, self._url, self._headers, self._declined = httptools.HttpRequestParser(self), b"", [], True
        return self._feed(head + rest)

    def _give_up(self, status: int) -> None:
        if not self._transport.is_closing():
            self._transport.write(_STATUS_LINES[status] + b"content-length: 0\r\nconnection: close\r\n\r\n")
            self._transport.close()

    def _watch(self) -> None:
        if self._heard or self._answering:
            self._heard, self._timer = False, self._loop.call_later(SILENCE_SECONDS, self._watch)
        else:
            self._transport.abort()
