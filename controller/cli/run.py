"""Commands that run until they are stopped."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import Annotated

import typer
from typer import Option

from spar.controller.cli import logs, options
from spar.controller.cli.call import Call, commands
from spar.system.processes import kill_descendants

app = typer.Typer()
command = commands(app, "folder")
OperatorPort = Annotated[int | None, Option(min=1, max=65535, help="The page's port. [default: operator.port, 8400]")]


@contextmanager
def running(role: str) -> Iterator[None]:
    with suppress(KeyboardInterrupt):
        logs.start(role)
        yield


@command
def up(
    call: Call,
    port: options.Port = None,
    operator_port: OperatorPort = None,
    train: Annotated[bool, Option(help="Run the trainer too.")] = True,
) -> None:
    """Run the server, the controller and the trainer, until Ctrl-C."""
    with running("up"):
        from spar.controller.supervisor import run_all

        run_all(call.workspace, port, operator_port, train)


@command
def serve(
    call: Call,
    port: options.Port = None,
    workers: Annotated[int, Option(min=1, max=256, help="Processes. With several, clients must send `step`.")] = 1,
) -> None:
    """Run the policy server alone."""
    with running("serve"):
        from spar.policy_server.process import serve

        serve(call.workspace, port, workers)


@command
def control(call: Call, port: OperatorPort = None) -> None:
    """Run the controller alone: it certifies, watches live returns, keeps MLflow in step and serves the page."""
    with running("control"):
        from spar.controller.loop import control
        from spar.controller.operator import api

        with api.serving(call.workspace.folder, port) as page:
            control(call.workspace, page=page)


@command
def train(call: Call) -> None:
    """Run the trainer alone."""
    with running("train"):
        workspace = call.workspace  # a wrong folder is refused before torch is loaded
        from spar.training.trainer import train

        try:
            train(workspace)
        finally:
            kill_descendants(os.getpid())  # any that the simulator started
