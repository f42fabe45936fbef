"""What a request must meet before anything parses it."""

import secrets

from starlette.exceptions import HTTPException
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

MAX_BODY_BYTES = 16 * 2**20


class Guard:
    """Asks for the token on `/v1`, if there is one, and limits the body."""

    def __init__(self, app: ASGIApp, token: str | None) -> None:
        self._app = app
        self._authorization = token and f"Bearer {token}".encode()

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if self._authorization and scope["type"] == "http" and scope["path"].startswith("/v1"):
            given = dict(scope["headers"]).get(b"authorization", b"")
            if not secrets.compare_digest(given, self._authorization):
                refusal = JSONResponse({"detail": "Send the server's token."}, 401, {"www-authenticate": "Bearer"})
                return await refusal(scope, receive, send)
        size = 0

        async def limited() -> Message:
            nonlocal size
            message = await receive()
            size += len(message.get("body", b""))
            if size > MAX_BODY_BYTES:
                raise HTTPException(413, "The body is over the limit of 16 MiB.")
            return message

        return await self._app(scope, limited, send)
