"""The operator API, and the page that calls it."""

import asyncio
import logging
import socket
import tempfile
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from inspect import Signature, signature
from pathlib import Path
from typing import Annotated, Any

import uvicorn
from fastapi import APIRouter, Depends, FastAPI, Query, Request, Response
from fastapi.concurrency import run_in_threadpool
from fastapi.exceptions import RequestValidationError
from fastapi.responses import HTMLResponse, JSONResponse

from spar.controller import actions
from spar.controller.operator import metrics, page
from spar.controller.operator.service import ActionRequest, Kind, Service
from spar.controller.terminal import Report
from spar.errors import BadInput, Refused, SparError
from spar.ledger.access import OPERATING, Keys, is_local_caller, listen
from spar.policy.loading import MAX_GRAPH_BYTES
from spar.record import explain
from spar.system import telemetry
from spar.system.processes import raise_file_limit
from spar.workspace import Workspace

log = logging.getLogger(__name__)
DEFAULT_PORT = 8400
_MAX_REQUEST_BYTES = 2**16
_PUBLIC = ("/", "/healthz", "/openapi.json")
"""These paths need no token, because they reveal nothing about the workspace."""
QUERIES: dict[str, Callable[..., Report]] = {
    "status": Service.status,
    "overview": Service.overview,
    "versions/{number}": Service.version,
    "audit/deployed": Service.deployed_at,
    "audit/verify": Service.verify,
}
router = APIRouter()


def _service(request: Request) -> Service:
    return Service(request.app.state.workspace.reloaded(), request.state.actor)


Caller = Annotated[Service, Depends(_service)]


@router.get("/", include_in_schema=False)
def shell() -> HTMLResponse:
    return HTMLResponse(page.shell(), headers={"content-security-policy": f"{page.policy()}; frame-ancestors 'none'"})


@router.get("/board", include_in_schema=False)
def board(service: Caller, request: Request) -> HTMLResponse:
    return HTMLResponse(page.board(service.overview(), may_act=request.state.may_act))


@router.get("/healthz")
async def healthz() -> Report:
    """The process is alive."""
    return {"status": "ok"}


@router.get("/metrics", response_class=Response)
def prometheus(service: Caller) -> Response:
    """For Prometheus."""
    text = telemetry.prometheus_text(lambda: metrics.families(service.workspace))
    return Response(text, media_type="text/plain; version=0.0.4")


@router.get("/v1/audit")
def audit(
    service: Caller,
    after: Annotated[int, Query(ge=0, lt=2**31)] = 0,
    count: Annotated[int, Query(ge=1, le=5000)] = 5000,
) -> Report:
    """Events in full, oldest first, and how many there are."""
    return {"events": list(service.events(after, count)), "revision": service.revision()}


for path, query in QUERIES.items():
    first, *rest = signature(query).parameters.values()
    endpoint: Any = partial(query)  # the same method, with FastAPI supplying `self`
    endpoint.__signature__ = Signature([first.replace(annotation=Caller), *rest])
    router.get(f"/v1/{path}", name=query.__name__, description=query.__doc__)(endpoint)


@router.post("/v1/candidates")
async def submit(
    service: Caller,
    request: Request,
    model: Annotated[str | None, Query(pattern=r"^models:/[\w. @/-]+$")] = None,
    name: Annotated[str, Query(pattern=r"^[^\x00]{1,255}$")] = "upload",
    margin: Annotated[str | None, Query(max_length=40)] = None,
    parent: Annotated[int | None, Query(ge=1, lt=2**31)] = None,
) -> Report:
    """Submit the ONNX graph that is the body, or a registered model."""
    with tempfile.TemporaryDirectory() as folder:
        with (path := Path(folder, "policy.onnx")).open("wb") as file:
            async for chunk in request.stream():
                file.write(chunk)
        try:
            async with request.app.state.submissions:
                return await run_in_threadpool(service.submit, model or str(path), name, margin, parent)
        except BadInput as error:
            lines = [str(error).replace(str(path), name), *getattr(error, "__notes__", ())]
            raise BadInput(" ".join(lines)) from None


@router.post("/v1/{kind}")
def act(service: Caller, kind: Kind, order: ActionRequest | None = None) -> Report:
    """Perform an operator action. It is committed to the ledger before the reply."""
    return service.act(kind, **dict(order or ()))


def create_app(workspace: Workspace) -> FastAPI:
    app = FastAPI(title="spar controller", version="1", docs_url=None, redoc_url=None, redirect_slashes=False)
    # Submissions take turns, so that slow ones never hold all of the threads that a rollback needs.
    app.state.workspace, app.state.submissions = workspace, asyncio.Semaphore(2)
    app.include_router(router)
    app.add_exception_handler(RequestValidationError, lambda _, error: _refusal(422, explain(error.errors())))

    @app.middleware("http")
    async def guard(request: Request, proceed: Callable[[Request], Awaitable[Response]]) -> Response:
        try:
            refusal = None if request.scope["path"] in _PUBLIC else await run_in_threadpool(_admit, request, workspace)
            response = refusal or await proceed(request)
        except (SparError, OSError) as error:
            code = 422 if isinstance(error, BadInput) else 409 if isinstance(error, Refused) else 503
            response = _refusal(code, str(error))
        response.headers.update({"cache-control": "no-store", "x-content-type-options": "nosniff"})
        return response

    return app


def _admit(request: Request, workspace: Workspace) -> Response | None:
    """Checks the caller's token and the body's size, before the body is read. Returns the refusal, if any."""
    headers, keys = dict(request.headers.raw), Keys(workspace.ledger.state(), OPERATING)
    request.state.actor, request.state.may_act = actions.ANONYMOUS, True
    if keys.required:
        if (token := keys.bearer(headers)) is None:
            return _refusal(401, "This controller needs a valid token.")
        request.state.actor, request.state.may_act = f"token:{token.name}", token.role == "operator"
        if token.role == "client":
            return _refusal(403, "A client's token may only ask for actions.")
    elif not is_local_caller(headers):
        return _refusal(403, "With no tokens, only programs on this machine and the controller's own page may call it.")
    if request.method == "GET":
        return None
    if not request.state.may_act:
        return _refusal(403, "A viewer's token may only read.")
    limit = MAX_GRAPH_BYTES if request.scope["path"] == "/v1/candidates" else _MAX_REQUEST_BYTES
    if b"transfer-encoding" in headers or int(headers.get(b"content-length", 0)) > limit:
        return _refusal(413, f"The body must have a Content-Length of at most {limit:,} bytes.")
    return None


def _refusal(status: int, detail: str) -> Response:
    return JSONResponse({"detail": detail}, status, {"www-authenticate": "Bearer"} if status == 401 else None)


def listener_for(workspace: Workspace, port: int | None) -> socket.socket:
    settings, state = workspace.settings.operator, workspace.ledger.state()
    if not (port := port or settings.port):
        with suppress(BadInput):
            return listen(settings.host, DEFAULT_PORT, state, OPERATING)
    return listen(settings.host, port or 0, state, OPERATING)


@contextmanager
def serving(folder: Path, port: int | None) -> Iterator[str]:
    """Serves the API on a thread, whether or not this controller is the active one. Yields its URL."""
    workspace = Workspace(folder)
    raise_file_limit()
    with (
        listener_for(workspace, port) as listener,
        telemetry.exporting_metrics("control", lambda: metrics.families(workspace)),
    ):
        config = uvicorn.Config(
            create_app(workspace), log_level="warning", ws="none", proxy_headers=False, timeout_graceful_shutdown=2
        )
        server = uvicorn.Server(config)
        host, port = listener.getsockname()[:2]
        host = socket.gethostname() if host in ("0.0.0.0", "::") else f"[{host}]" if ":" in host else host
        (thread := threading.Thread(target=server.run, args=[[listener]], daemon=True)).start()
        log.info("The operator's page is at %s", url := f"http://{host}:{port}")
        try:
            yield url
        finally:
            server.should_exit = True
            thread.join(5)
