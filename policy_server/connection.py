"""uvicorn's HTTP protocol, with a reply's head and body sent as one packet.

uvicorn writes them apart, and a write to a socket costs more than the rest of an answer.
"""

import asyncio
from typing import Any, cast

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MARK = b"content-type", b"application/json"
"""A successful reply whose last header is this one sends its body next. No endpoint answers HEAD."""
_MARKED = b"%s: %s\r\n\r\n" % MARK


class _Joining:
    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport, self._head = transport, b""
        self.is_closing = transport.is_closing

    def write(self, content: bytes) -> None:
        if not self._head and content.endswith(_MARKED) and content.startswith(b"HTTP/1.1 200"):
            self._head = content
        else:
            self._transport.write(self._head + content)
            self._head = b""

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)


class Connection(HttpToolsProtocol):
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(cast(asyncio.Transport, _Joining(transport)))
