"""The server's process."""

import logging

import uvicorn

from policy_server.address import listen
from policy_server.app import create_app
from spar.workspace import Workspace

log = logging.getLogger(__name__)


def serve(workspace: Workspace, port: int | None = None) -> None:
    """Until SIGINT or SIGTERM; then finish the requests in hand and close the log."""
    with listen(workspace.settings.server, port) as listener:
        app = create_app(workspace)
        config = uvicorn.Config(
            app, log_level="warning", access_log=False, proxy_headers=False, timeout_graceful_shutdown=5
        )
        log.info(
            "Serving version %d on http://%s:%d", workspace.ledger.state().head.incumbent, *listener.getsockname()[:2]
        )
        uvicorn.Server(config).run([listener])
