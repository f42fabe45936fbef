"""The server's processes."""

import logging
import os
from pathlib import Path

import uvicorn
from fastapi import FastAPI

from policy_server.address import listen
from policy_server.app import create_app
from spar.workspace import Workspace

log = logging.getLogger(__name__)


def serve(workspace: Workspace, port: int | None = None, workers: int = 1) -> None:
    """Until SIGINT or SIGTERM; then finish the requests in hand and close the log."""
    incumbent = workspace.ledger.state().head.incumbent
    workspace.policy(incumbent)  # a damaged one gets its message here, and not a worker's traceback
    with listen(workspace.settings.server, port) as probe:
        host, number = probe.getsockname()[:2]
    log.info("Serving version %d on http://%s:%d", incumbent, host, number)
    os.environ["SPAR_DIR"] = str(workspace.folder)
    uvicorn.run(
        f"{__name__}:worker_app",
        factory=True,
        host=host,
        port=number,
        workers=workers,
        log_level="warning",
        access_log=False,
        proxy_headers=False,
        timeout_graceful_shutdown=5,
    )


def worker_app() -> FastAPI:
    return create_app(Workspace(Path(os.environ["SPAR_DIR"])))
