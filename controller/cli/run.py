"""Commands that run until they are stopped."""

import os
import signal
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Annotated

import typer
from typer import Option

from spar.controller.cli import logs, options
from spar.system.processes import kill_descendants, stopping

app = typer.Typer()
OperatorPort = Annotated[
    int | None, Option(min=1, max=65535, help="The port of the operator's API and page. [default: operator.port, 8400]")
]


def stop_on_signals() -> None:
    """The first signal unwinds the process, so that it stops its children. A second must not cut that short."""
    stops = signal.SIGINT, signal.SIGTERM, signal.SIGHUP

    def stop(*_: object) -> None:
        stopping.set()
        for number in stops:
            signal.signal(number, lambda *_: None)  # SIG_IGN makes Python complain of one that is already on its way
        raise KeyboardInterrupt

    for number in stops:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup stays in force
            signal.signal(number, stop)


@contextmanager
def running(role: str) -> Iterator[None]:
    with suppress(KeyboardInterrupt):
        stop_on_signals()
        logs.start(role)
        yield


@app.command()
def up(
    port: options.Port = None,
    operator_port: OperatorPort = None,
    train: Annotated[bool, Option(help="Run the trainer too.")] = True,
    folder: options.Dir = options.HERE,
) -> None:
    """Run the server, the controller and the trainer, until Ctrl-C."""
    with running("up"):
        from spar.controller.supervisor import Supervisor
        from spar.errors import require_extra
        from spar.ledger.access import ACTING, OPERATING, listen

        workspace = options.workspace_in(folder)
        state, settings = workspace.ledger.state(), workspace.settings
        workspace.policy(state.head.incumbent)
        listen(settings.server.host, port := port or settings.server.port, state, ACTING).close()
        listen(settings.operator.host, operator_port or settings.operator.port or 0, state, OPERATING).close()
        if train:
            require_extra("torch", "train", otherwise="Or run with --no-train.")
        with Supervisor(workspace.folder, port, train, operator_port=operator_port) as supervisor:
            while not stopping.is_set():
                time.sleep(0.2)
                supervisor.tend()


@app.command()
def serve(
    port: options.Port = None,
    workers: Annotated[int, Option(min=1, max=256, help="Processes. With several, clients must send `step`.")] = 1,
    folder: options.Dir = options.HERE,
) -> None:
    """Run the policy server alone."""
    with running("serve"):
        from spar.policy_server.process import serve

        serve(options.workspace_in(folder), port, workers)


@app.command()
def control(port: OperatorPort = None, folder: options.Dir = options.HERE) -> None:
    """Run the controller alone: it certifies, watches live returns, keeps MLflow in step and serves the page."""
    with running("control"):
        from spar.controller.loop import control
        from spar.controller.operator import api
        from spar.controller.operator.narration import Narrator

        workspace = options.workspace_in(folder)
        narrator = Narrator(workspace.ledger)

        def narrate() -> bool:
            narrator.log_news()
            return False

        with api.serving(workspace.folder, port) as page:
            control(workspace, narrate, page)


@app.command()
def train(folder: options.Dir = options.HERE) -> None:
    """Run the trainer alone."""
    with running("train"):
        workspace = options.workspace_in(folder)
        from spar.training.trainer import train

        try:
            train(workspace)
        finally:
            kill_descendants(os.getpid())  # any that the simulator started
