"""Options that several commands share."""

import inspect
import os
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, TypeAlias

from typer import Argument, Option

from spar.errors import BadInput

if TYPE_CHECKING:
    from spar.controller.operator.remote import RemoteService
    from spar.controller.operator.service import Service
    from spar.workspace import Workspace

AnyService: TypeAlias = "Service | RemoteService"
HERE, _SECTIONS = Path(), ("task", "gate", "policy", "requirements")
EXIT_CODES = {"pass": 0, "fail": 1, "inconclusive": 3}

Dir = Annotated[Path, Option("--dir", envvar="SPAR_DIR", help="The workspace.")]
Controller = Annotated[
    str | None,
    Option(metavar="URL", envvar="SPAR_CONTROLLER", help="Ask this controller, with the token in SPAR_TOKEN."),
]
Json = Annotated[bool, Option("--json", help="Print only JSON on standard output.")]
Reason = Annotated[str, Option(help="Why, for the audit log.")]
VersionNumber = Annotated[int, Argument(metavar="VERSION")]
Port = Annotated[int | None, Option(min=1, max=65535, help="The server's port. [default: server.port, 8000]")]
Env = Annotated[str | None, Option(metavar="ID|module:factory", help="The simulator.")]
Floor = Annotated[float | None, Option(help="The mean return that a candidate must be shown to reach.")]
ReturnRange = Annotated[
    tuple[float, float] | None,
    Option(metavar="LO HI", help="The least and most that an episode can return. Well-known tasks have presets."),
]
RewardRange = Annotated[
    tuple[float, float] | None, Option(metavar="LO HI", help="The least and most that a step can earn.")
]
Horizon = Annotated[int | None, Option(help="Steps that count towards a return.")]
Gamma = Annotated[float | None, Option(help="The discount of a return. [default: 1]")]
Delta = Annotated[float | None, Option(help="The risk of a false pass. [default: 0.05]")]
Output = Annotated[str | None, Option(help="The graph's output that holds the action, if it has several.")]
Column = Annotated[
    list[str] | None,
    Option(metavar="ROLE=NAME", help="A table's own name for a column, such as observation=x,y,speed_*. Repeatable."),
]
Exploration = Annotated[
    str | None, Option(metavar="KIND:SCALE", help="Such as gaussian:0.1, epsilon_greedy:0.05 or softmax:1.")
]


def workspace_in(folder: Path) -> "Workspace":
    from spar.workspace import Workspace

    return Workspace(folder)


def with_service(command: Callable[..., None]) -> Callable[..., None]:
    """Gives a command --dir, --controller and --json. Its first two parameters get the service, and `as_json`."""

    def run(*, folder: Dir = HERE, controller: Controller = None, as_json: Json = False, **own: object) -> None:
        command(_service_at(folder, controller), as_json, **own)

    own, shared = (list(inspect.signature(function).parameters.values()) for function in (command, run))
    parameters = own[2:] + shared[:3]
    run.__name__, run.__doc__ = command.__name__, command.__doc__
    run.__annotations__ = {parameter.name: parameter.annotation for parameter in parameters}
    run.__signature__ = inspect.Signature(parameters)  # type: ignore[attr-defined]
    return run


def _service_at(folder: Path, controller: str | None) -> AnyService:
    if controller and folder != HERE:
        raise BadInput("Name a workspace (--dir, SPAR_DIR) or a controller (--controller, SPAR_CONTROLLER), not both.")
    if controller:
        from spar.controller.operator.remote import RemoteService

        return RemoteService(controller, os.environ.get("SPAR_TOKEN"))
    from spar.controller.actions import operator
    from spar.controller.operator.service import Service
    from spar.workspace import Workspace

    return Service(Workspace(folder, rescue=True), operator())


def column_mapping(pairs: list[str] | None) -> dict[str, str]:
    if any("=" not in pair for pair in pairs or ()):
        raise BadInput("Give each --column as ROLE=NAME, such as reward=click.")
    return {role.strip(): name for role, _, name in (pair.partition("=") for pair in pairs or ())}


def exploration_settings(text: str | None) -> dict[str, Any]:
    if text is None:
        return {}
    kind, _, scale = text.replace("-", "_", text.startswith("epsilon-")).partition(":")
    if kind != "none" and not scale:
        raise BadInput("Give exploration as KIND:SCALE, such as gaussian:0.1.")
    return {"exploration": kind} | ({"exploration_scale": scale} if scale else {})


def as_settings(given: Mapping[str, Any]) -> dict[str, dict[str, Any]]:
    """A command's options, each in the section that has a setting of its name."""
    from spar.settings import Settings

    given = {**given, **exploration_settings(given["exploration"])}
    sections = {name: type(section).model_fields for name, section in Settings().sections() if name in _SECTIONS}
    return {name: {key: given[key] for key in keys if key in given} for name, keys in sections.items()}
