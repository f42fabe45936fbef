"""Commands that run until they are stopped."""

import logging
import signal
import time
from contextlib import suppress
from typing import Annotated

import typer
from typer import Option

from controller import terminal
from controller.commands import options

app = typer.Typer()
log = logging.getLogger(__name__)


def stop_on_signals() -> None:
    """The first signal unwinds the process, so that it stops its children. A second must not cut that short."""
    stops = signal.SIGINT, signal.SIGTERM, signal.SIGHUP

    def stop(*_: object) -> None:
        for number in stops:
            signal.signal(number, signal.SIG_IGN)
        raise KeyboardInterrupt

    for number in stops:
        if number != signal.SIGHUP or signal.getsignal(number) != signal.SIG_IGN:  # nohup stays in force
            signal.signal(number, stop)


@app.command()
def up(
    port: options.Port = None,
    train: Annotated[bool, Option(help="Run the trainer too.")] = True,
    folder: options.Dir = options.HERE,
) -> None:
    """Run the server, the controller and the trainer, until Ctrl-C."""
    with suppress(KeyboardInterrupt):
        stop_on_signals()
        from controller.supervisor import Supervisor
        from policy_server.address import listen
        from spar.errors import require_extra

        terminal.start_logging("up")
        workspace = options.workspace_in(folder)
        workspace.policy(workspace.ledger.state().head.incumbent)
        port = port or workspace.settings.server.port
        listen(workspace.settings.server, port).close()
        if train:
            require_extra("torch", "train", otherwise="Or run with --no-train.")
        with Supervisor(workspace.folder, port, train) as supervisor:
            while True:
                time.sleep(0.2)
                supervisor.tend()


@app.command()
def serve(
    port: options.Port = None,
    workers: Annotated[int, Option(min=1, max=256, help="Processes. With several, clients must send `step`.")] = 1,
    folder: options.Dir = options.HERE,
) -> None:
    """Run the policy server alone."""
    with suppress(KeyboardInterrupt):
        stop_on_signals()
        from policy_server.process import serve

        terminal.start_logging("serve")
        serve(options.workspace_in(folder), port, workers)


@app.command()
def control(folder: options.Dir = options.HERE) -> None:
    """Run the controller alone: it certifies candidates and keeps MLflow in step."""
    with suppress(KeyboardInterrupt):
        stop_on_signals()
        from controller.loop import control
        from controller.narration import Narrator

        terminal.start_logging("control")
        workspace = options.workspace_in(folder)
        narrator = Narrator(workspace.ledger)

        def narrate() -> bool:
            for line in narrator.news():
                log.info("%s", line)
            return False

        control(workspace, until=narrate)


@app.command()
def train(folder: options.Dir = options.HERE) -> None:
    """Run the trainer alone."""
    with suppress(KeyboardInterrupt):
        stop_on_signals()
        terminal.start_logging("train")
        workspace = options.workspace_in(folder)
        from training import train

        train(workspace)
