"""An operator's commands. In a workspace each commits to the ledger itself, so none needs MLflow or the controller."""

import time
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from spar.controller import terminal
from spar.controller.cli import logs
from spar.controller.cli.options import EXIT_CODES, HERE, Controller, Dir, Json, Reason, VersionNumber, service_at

if TYPE_CHECKING:
    from spar.controller.operator.remote import RemoteService
    from spar.controller.operator.service import Service

app = typer.Typer()


class SwitchName(StrEnum):
    hard = "hard"
    polyak = "polyak"
    trust_region = "trust_region"


@app.command()
def submit(
    source: Annotated[str, Argument(metavar="FILE|models:/name/version")],
    wait: Annotated[bool, Option("--wait", help="Wait for the verdict, and exit with it.")] = False,
    folder: Dir = HERE,
    controller: Controller = None,
    as_json: Json = False,
) -> None:
    """Register a policy as a candidate."""
    from spar.controller.cli.run import stop_on_signals
    from spar.controller.operator import status

    stop_on_signals()
    service = service_at(folder, controller)
    version = service.submit(source)
    if wait:
        version = _wait_for_verdict(service, version["version"])
    verdict = status.verdict(version["state"])
    if as_json:
        terminal.emit(version | {"verdict": verdict})
    else:
        terminal.say(f"Version {version['version']} is {_stage(version)}. {version['reason']}".strip())
        if version["verdict"] == "pass":
            bound, floor = terminal.number(version["lower_bound"]), terminal.number(version["floor"])
            terminal.say(f"Its lower bound is {bound}, against a floor of {floor}.")
    raise typer.Exit(EXIT_CODES[verdict] if wait and verdict else 0)


def _wait_for_verdict(service: "Service | RemoteService", number: int) -> dict[str, Any]:
    """In a workspace where no controller is running, this process does its work meanwhile."""
    from spar.controller.operator import status
    from spar.controller.operator.service import Service

    with terminal.progress(f"Examining version {number}", "episodes of evidence") as advance:

        def decided() -> bool:
            advance((version := service.version(number))["episodes"])
            return status.verdict(version["state"]) is not None

        if isinstance(service, Service):
            from spar.controller.loop import control

            logs.start("control")
            control(service.workspace, until=decided)
        while not decided():
            time.sleep(0.3)
    return service.version(number)


@app.command()
def status(folder: Dir = HERE, controller: Controller = None, as_json: Json = False) -> None:
    """Show what is deployed, its live returns, the floor, the risk left and the candidates."""
    report = service_at(folder, controller).status()
    if as_json:
        return terminal.emit(report)
    from spar.controller.operator.status import show

    return show(report)


@app.command()
def report(
    out: Annotated[Path, Option(help="The file to write.")] = Path("spar-report.html"),
    folder: Dir = HERE,
    controller: Controller = None,
    as_json: Json = False,
) -> None:
    """Write the operator's page as one HTML file."""
    from spar.controller.operator import page

    out.write_text(page.report(service_at(folder, controller).overview()), encoding="utf-8")
    terminal.tell({"file": str(out)}, f"Wrote {out}.", as_json)


@app.command()
def approve(
    version: VersionNumber,
    switch: Annotated[SwitchName | None, Option(help="[default: promotion.switch, hard]")] = None,
    reason: Reason = "",
    folder: Dir = HERE,
    controller: Controller = None,
    as_json: Json = False,
) -> None:
    """Deploy a candidate that has passed."""
    result = service_at(folder, controller).act(
        "approve", version=version, switch=switch and switch.value, reason=reason
    )
    done = {
        "deployed": "is deployed.",
        "switching": "is approved. The controller climbs its ladder.",
        "awaiting_approval": "has your approval, and waits for another operator's.",
    }
    terminal.tell(result, f"Version {version} {done[result['state']]}", as_json)


@app.command()
def reject(
    version: VersionNumber,
    reason: Reason = "",
    folder: Dir = HERE,
    controller: Controller = None,
    as_json: Json = False,
) -> None:
    """Turn a candidate down."""
    result = service_at(folder, controller).act("reject", version=version, reason=reason)
    terminal.tell(result, f"Version {version} is rejected.", as_json)


@app.command()
def rollback(
    to: Annotated[int | None, Option(metavar="VERSION", help="[default: the one before]")] = None,
    reason: Reason = "",
    folder: Dir = HERE,
    controller: Controller = None,
    as_json: Json = False,
) -> None:
    """Revoke the deployed version, go back to an earlier one, and cancel open candidates."""
    result = service_at(folder, controller).act("rollback", version=to, reason=reason)
    terminal.tell(result, f"Version {result['deployed']} is deployed again. The one it replaces is revoked.", as_json)


@app.command()
def clear(
    version: VersionNumber,
    reason: Reason = "",
    folder: Dir = HERE,
    controller: Controller = None,
    as_json: Json = False,
) -> None:
    """Lift a version's revocation."""
    result = service_at(folder, controller).act("clear", version=version, reason=reason)
    terminal.tell(result, f"Version {version} is cleared, and {_stage(result)}.", as_json)


@app.command()
def pause(reason: Reason = "", folder: Dir = HERE, controller: Controller = None, as_json: Json = False) -> None:
    """Stop promotions and canaries. Serving, certification, the monitor and rollback go on."""
    terminal.tell(service_at(folder, controller).act("pause", reason=reason), "Promotion is paused.", as_json)


@app.command()
def resume(reason: Reason = "", folder: Dir = HERE, controller: Controller = None, as_json: Json = False) -> None:
    """Allow promotions again, after a pause, an alarm or a restore."""
    terminal.tell(service_at(folder, controller).act("resume", reason=reason), "Promotion is allowed.", as_json)


@app.command()
def dismiss(
    breach: Annotated[int, Argument(metavar="BREACH", help="Its number, from `spar status`.")],
    reason: Reason = "",
    folder: Dir = HERE,
    controller: Controller = None,
    as_json: Json = False,
) -> None:
    """Set aside an episode outside the declared range, because it was misreported."""
    result = service_at(folder, controller).act("dismiss", breach=breach, reason=reason)
    terminal.tell(result, f"Breach {breach} is dismissed.", as_json)


def _stage(version: dict[str, Any]) -> str:
    return str(version["state"]).replace("_", " ")
