"""The server's processes."""

import asyncio
import gc
import logging
import os
import secrets
import signal
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any

import uvicorn
from uvicorn.supervisors import Multiprocess

from spar.experience.sharing import shipping
from spar.ledger.access import ACTING, listen
from spar.policy_server.http.app import create_app
from spar.policy_server.http.connection import MAX_CONNECTIONS, Connection
from spar.policy_server.http.router import Router
from spar.policy_server.shared_memory import SharedFile
from spar.system.processes import raise_file_limit
from spar.workspace import Workspace

log = logging.getLogger(__name__)
_RESERVED_FILES = 256
"""File descriptors reserved for the log, the ledger, policies, and connections that are being accepted."""
_WORKER_TIMEOUT_SECONDS = 120
"""On a busy machine a worker is slow to start, and uvicorn would kill it after five."""


def serve(workspace: Workspace, port: int | None = None, workers: int = 1) -> None:
    """Until SIGINT or SIGTERM; then finish the requests in hand and close the log."""
    state, settings = workspace.ledger.state(), workspace.settings.server
    workspace.policy(incumbent := state.head.incumbent)  # a damaged one gets a message, and not a worker's traceback
    with listen(settings.host, port or settings.port, state, ACTING) as probe:
        host, number = probe.getsockname()[:2]
    log.info("Serving version %d on http://%s:%d", incumbent, host, number)
    os.environ["PYTHONHASHSEED"] = str(1 + secrets.randbelow(2**32 - 1))  # workers find an episode by its id's hash
    config = uvicorn.Config(
        partial(_worker_app, workspace.folder, SharedFile() if workers > 1 else None),
        factory=True,
        host=host,
        port=number,
        workers=workers,
        http=Connection,
        interface="asgi3",
        ws="none",
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        server_header=False,
        timeout_graceful_shutdown=5,
        timeout_worker_healthcheck=_WORKER_TIMEOUT_SECONDS,
    )
    with shipping(workspace.store, workspace.outbox) if workspace.shared else nullcontext():
        if workers > 1:
            Multiprocess(config, sockets=[config.bind_socket()]).run()
        else:
            uvicorn.Server(config).run()


def _worker_app(folder: Path, memory: SharedFile | None) -> Router:
    """Called in the worker's event loop, once uvicorn has taken the signals."""
    workspace, loop = Workspace(folder), asyncio.get_running_loop()
    Connection.limit = max(min(raise_file_limit() - _RESERVED_FILES, MAX_CONNECTIONS), 16)
    stop: Any = signal.getsignal(signal.SIGTERM)
    draining = asyncio.Event()

    def drain(*arguments: object) -> None:
        draining.set()
        loop.call_soon_threadsafe(loop.call_later, workspace.settings.server.drain_seconds, stop, *arguments)

    signal.signal(signal.SIGTERM, drain)
    app = create_app(workspace, memory, draining.is_set)
    # Requests create no cycles, and a batch's many lists would make the collector scan every imported object.
    gc.freeze()
    gc.set_threshold(50_000)
    return app
