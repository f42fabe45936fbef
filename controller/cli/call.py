"""What every command starts from: where it acts, how it prints, and how it stops."""

import inspect
import os
import signal
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any

import typer

from spar.controller import terminal
from spar.controller.cli.options import HERE, Controller, Dir, Json
from spar.errors import BadInput
from spar.system.processes import stopping

if TYPE_CHECKING:
    from spar.controller.operator.remote import RemoteService
    from spar.controller.operator.service import Service
    from spar.controller.rules.event import Event
    from spar.workspace import Workspace


@dataclass
class Call:
    """One run of a command. Its fields are the options that commands share."""

    folder: Dir = HERE
    controller: Controller = None
    as_json: Json = False

    @cached_property
    def workspace(self) -> "Workspace":
        from spar.workspace import Workspace

        return Workspace(self.folder)

    @cached_property
    def service(self) -> "Service | RemoteService":
        if self.controller and self.folder != HERE:
            raise BadInput(
                "Name a workspace (--dir, SPAR_DIR) or a controller (--controller, SPAR_CONTROLLER), not both."
            )
        if self.controller:
            from spar.controller.operator.remote import RemoteService

            return RemoteService(self.controller, os.environ.get("SPAR_TOKEN"))
        from spar.controller.operator.service import Service

        return Service.at(self.folder)

    def commit(self, event: "Event") -> None:
        from spar.controller import actions

        actions.commit(self.workspace, event, actions.operator())

    def tell(self, content: object, *lines: str) -> None:
        terminal.emit(content) if self.as_json else terminal.say(*lines)


def commands(app: typer.Typer, *shared: str) -> Callable[[Callable[..., None]], object]:
    """A decorator for commands whose first parameter is a `Call`. `shared` names the options of it that they take."""

    def register(command: Callable[..., None]) -> object:
        def run(**given: Any) -> None:
            stop_on_signals()
            command(Call(**{name: given.pop(name) for name in shared}), **given)

        _, *parameters = inspect.signature(command).parameters.values()
        parameters += [inspect.signature(Call).parameters[name] for name in shared]
        run.__doc__, run.__annotations__ = command.__doc__, {own.name: own.annotation for own in parameters}
        run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
        return app.command(command.__name__.rstrip("_"))(run)

    return register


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
