"""A thin layer that guards every request, and answers the POSTs itself.

FastAPI takes several times as long over a request as the rest of the server does. So it describes these endpoints
and serves the others, and this calls the same functions with bodies validated by the same models.
"""

import math
import re
import time
from collections.abc import Awaitable, Callable
from typing import Any, NamedTuple, TypeVar, get_type_hints

import orjson
import starlette.requests
from fastapi import FastAPI, Response
from pydantic import BaseModel, ValidationError
from starlette.types import Receive, Scope, Send

from spar.feature_types import TEXT
from spar.features import MAX_LENGTH
from spar.ledger.access import is_local_caller
from spar.policy_server.engine.steps import Invalid, NotFound, Rejection
from spar.policy_server.follower import Follower
from spar.policy_server.http.messages import MAX_ROWS, HttpError, Problem, Request, status_of
from spar.policy_server.http.metrics import Metrics
from spar.policy_server.http.tracing import Tracing
from spar.record import explain
from spar.task import MAX_METRICS

_SMALL_BYTES, _SPARE_VALUES, _MOST_REWARD_VALUES = 2**16, 2**17, 2**20
_MOST_FEATURE_VALUES = 2**21
_TENSORS = ("observation", "observations", "data")

Headers = dict[bytes, bytes]
Handler = TypeVar("Handler", bound=Callable[..., Awaitable[Any]])


class _Post(NamedTuple):
    model: type[Request]
    handler: Callable[..., Awaitable[Any]]
    route: str


_Route = tuple[_Post, dict[str, str]]
"""An endpoint, and the arguments parsed from its path."""


class Router:
    def __init__(self, app: FastAPI, deployment: Follower, counted: Metrics, tracing: Tracing | None) -> None:
        self.app, self._deployment, self._counted, self._tracing = app, deployment, counted, tracing
        self._exact: dict[str, _Route] = {}
        self._patterns: dict[re.Pattern[str], _Post] = {}

    def post(
        self, path: str, reply: type[BaseModel], problem: type[BaseModel] = Problem
    ) -> Callable[[Handler], Handler]:
        """The handler takes the body as `request`, and returns what JSON can hold or a `Response`."""

        def register(handler: Handler) -> Handler:
            refusal = {"model": problem}
            self.app.post(path, response_model=reply, responses={"4XX": refusal, 503: refusal})(handler)
            post = _Post(get_type_hints(handler)["request"], handler, path)
            pattern = re.sub(r"\{(\w+)(:path)?\}", lambda m: f"(?P<{m[1]}>{'.' if m[2] else '[^/]'}+)", path)
            if pattern == path:
                self._exact[path] = post, {}
            else:
                self._patterns[re.compile(pattern, re.DOTALL)] = post
            return handler

        return register

    async def answer(self, path: str, headers: Headers, body: bytes | Rejection) -> bytes | Response:
        """Answers a POST. A result of bytes is the JSON body of a success."""
        began, status, route = time.perf_counter(), 200, ""
        try:
            if self._deployment.keys.required or b"origin" in headers:
                self._admit(headers)
            if isinstance(body, Rejection):
                raise body
            (model, handler, route), arguments = self._exact.get(path) or self._matched(path)
            if len(body) > _SMALL_BYTES:
                self._require_plausible(body, headers, route)
            reply = await handler(request=model.parse(body, headers), **arguments)
        except (Rejection, ValidationError) as error:
            status = (reply := _refusal(error, path)).status_code
        self._counted.answered(status, seconds := time.perf_counter() - began)
        if self._tracing:
            self._tracing.answered(route, headers, status, seconds)
        return reply if isinstance(reply, Response) else orjson.dumps(reply)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        path, headers = scope.get("path", ""), dict(scope.get("headers", ()))
        if scope.get("method") == "POST":
            reply = await self.answer(path, headers, await starlette.requests.Request(scope, receive).body())
            response = reply if isinstance(reply, Response) else Response(reply, media_type="application/json")
            return await response(scope, receive, send)
        try:
            if path.startswith(("/v1", "/v2/models")) and not path.endswith("/ready"):
                self._admit(headers)
        except Rejection as rejection:
            return await _refusal(rejection, path)(scope, receive, send)
        return await self.app(scope, receive, send)

    def _require_plausible(self, body: bytes, headers: Headers, route: str) -> None:
        """Counts the body's numbers before parsing, because a parsed number takes up to fifty times its bytes."""
        view = self._deployment.view
        runners = [view.incumbent.runner, *([view.canary.served.runner] if view.canary else [])]
        spaces, state = runners[0].spec.spaces, max(runner.graph.state_size for runner in runners)
        shape = list(spaces.observation_shape)
        row = math.prod(shape) * (1 + len(shape)) + 2 * (runners[0].actions.mask_size or 0) + state
        row += sum((own.size + 1) * (1 + len(own.shape)) * (MAX_LENGTH if own.ragged else 1) for own in spaces.features)
        rows = MAX_ROWS if route.endswith(("/batch", "/infer")) else 1
        expected = f"{rows:,} observations of the shape {shape}"
        length = headers.get(b"inference-header-content-length", b"")
        end = int(length) if route.endswith("/infer") and length.isdigit() and len(length) < 10 else len(body)
        most = _SPARE_VALUES + rows * (row + 32 + MAX_METRICS)
        if spaces.features:  # a comma in a text counts too
            most = (
                _MOST_FEATURE_VALUES
                if any(own.dtype == TEXT for own in spaces.features)
                else min(most, _MOST_FEATURE_VALUES)
            )
            expected = f"one request. The limit is {most:,}"
        if route == "/v1/rewards/batch":
            most, expected = _MOST_REWARD_VALUES, f"one batch of rewards. The limit is {_MOST_REWARD_VALUES:,}"
        if end > 2 * most and sum(body.count(mark, 0, end) for mark in b",[{") > most:
            raise Invalid(f"The body has too many numbers for {expected}.")

    def _matched(self, path: str) -> _Route:
        for pattern, post in self._patterns.items():
            if match := pattern.fullmatch(path):
                return post, match.groupdict()
        raise NotFound("There is no such endpoint to post to. /docs lists them.")

    def _admit(self, headers: Headers) -> None:
        keys = self._deployment.keys
        if keys.required:
            if (token := keys.bearer(headers)) is None:
                raise HttpError(401, "Send a token, as `Authorization: Bearer TOKEN`.")
            if token.role == "viewer":
                raise HttpError(403, "A viewer's token may not ask for actions.")
        elif b"origin" in headers and not is_local_caller(headers):
            raise HttpError(403, "A web page from elsewhere may not call this server.")


def _refusal(error: Rejection | ValidationError, path: str) -> Response:
    v2 = path.startswith("/v2")
    status, detail = (status_of(error), error.detail) if isinstance(error, Rejection) else (422, _explained(error))
    status = 400 if v2 and status == 422 else status
    headers = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}, 503: {"retry-after": "1"}}.get(status)
    return Response(orjson.dumps({"error" if v2 else "detail": detail}), status, headers, "application/json")


def _explained(error: ValidationError) -> str:
    problems = error.errors(include_url=False, include_input=False)
    kind, location = problems[0]["type"], problems[0]["loc"]
    if kind in ("json_invalid", "model_type"):
        return f"The body must be a JSON object. {problems[0]['msg']}."
    for depth, name in enumerate(location[:-1]):
        if name in _TENSORS:
            where = ".".join(map(str, location[: depth + 1 + (name == "observations")]))
            parts = (own["loc"][depth + 1 + (name == "observations") :] for own in problems)
            where += next((f".{own[1]:.64}" for own in parts if len(own) > 1 and str(own[0]).startswith("dict")), "")
            return f"{where}: must hold only finite numbers, or only text"
    in_a_row = error.title.endswith("Batch") and len(location) > 1 and isinstance(location[1], int)
    return f"Row {location[1]}: {explain(problems[:1])}" if in_a_row else explain(problems)
