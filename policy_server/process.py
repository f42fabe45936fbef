"""The server's processes."""

import asyncio
import gc
import logging
import os
import secrets
import signal
from contextlib import nullcontext
from pathlib import Path
from typing import Any

import uvicorn

from policy_server import shared
from policy_server.app import create_app
from policy_server.connection import Connection
from policy_server.front import Front
from spar.access import ACTING, listen
from spar.experience.sharing import shipping
from spar.workspace import Workspace

log = logging.getLogger(__name__)
_MEMORY = "_SPAR_SHARED_MEMORY"


def serve(workspace: Workspace, port: int | None = None, workers: int = 1) -> None:
    """Until SIGINT or SIGTERM; then finish the requests in hand and close the log."""
    state, settings = workspace.ledger.state(), workspace.settings.server
    workspace.policy(incumbent := state.head.incumbent)  # a damaged one gets a message, and not a worker's traceback
    with listen(settings.host, port or settings.port, state, ACTING) as probe:
        host, number = probe.getsockname()[:2]
    log.info("Serving version %d on http://%s:%d", incumbent, host, number)
    os.environ["SPAR_DIR"] = str(workspace.folder)
    os.environ[_MEMORY] = f"/proc/{os.getpid()}/fd/{shared.allocate()}"
    os.environ["PYTHONHASHSEED"] = str(1 + secrets.randbelow(2**32 - 1))  # workers find an episode by its id's hash
    with shipping(workspace.store, workspace.outbox) if workspace.shared else nullcontext():
        _run(host, number, workers)


def _run(host: str, port: int, workers: int) -> None:
    uvicorn.run(
        f"{__name__}:worker_app",
        factory=True,
        host=host,
        port=port,
        workers=workers,
        http=Connection,
        interface="asgi3",
        ws="none",
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_graceful_shutdown=5,
    )


def worker_app() -> Front:
    """Called in the worker's event loop, once uvicorn has taken the signals."""
    workspace, loop = Workspace(Path(os.environ["SPAR_DIR"])), asyncio.get_running_loop()
    stop: Any = signal.getsignal(signal.SIGTERM)
    draining = asyncio.Event()

    def drain(*arguments: object) -> None:
        draining.set()
        loop.call_soon_threadsafe(loop.call_later, workspace.settings.server.drain_seconds, stop, *arguments)

    signal.signal(signal.SIGTERM, drain)
    app = create_app(workspace, os.open(os.environ[_MEMORY], os.O_RDWR), draining.is_set)
    # Requests leave no cycles, and a batch's many lists would set off a search of all that was imported.
    gc.freeze()
    gc.set_threshold(50_000)
    return app
