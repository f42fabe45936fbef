"""An operator's commands. In a workspace each commits to the ledger itself, so none needs MLflow or the controller."""

import time
from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer
from typer import Argument, Option

from controller import logs, terminal
from controller.commands.options import EXIT_CODES, HERE, Controller, Dir, Json, Reason, VersionNumber, desk_at

if TYPE_CHECKING:
    from controller.desk import Desk
    from controller.remote import RemoteDesk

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
    from controller import status
    from controller.commands.run import stop_on_signals

    stop_on_signals()
    desk = desk_at(folder, controller)
    version = desk.submit(source)
    if wait:
        version = _wait_for_verdict(desk, version["version"])
    verdict = status.verdict(version["state"])
    if as_json:
        terminal.emit(version | {"verdict": verdict})
    else:
        terminal.say(f"Version {version['version']} is {_stage(version)}. {version['reason']}".strip())
        if version["verdict"] == "pass":
            bound, floor = terminal.number(version["lower_bound"]), terminal.number(version["floor"])
            terminal.say(f"Its lower bound is {bound}, against a floor of {floor}.")
    raise typer.Exit(EXIT_CODES[verdict] if wait and verdict else 0)


def _wait_for_verdict(desk: "Desk | RemoteDesk", number: int) -> dict[str, Any]:
    """In a workspace where no controller is running, this process does its work meanwhile."""
    from controller import status
    from controller.desk import Desk

    with terminal.progress(f"Examining version {number}", "episodes of evidence") as advance:

        def decided() -> bool:
            advance((version := desk.version(number))["episodes"])
            return status.verdict(version["state"]) is not None

        if isinstance(desk, Desk):
            from controller.loop import control

            logs.start("control")
            control(desk.workspace, until=decided)
        while not decided():
            time.sleep(0.3)
    return desk.version(number)


@app.command()
def status(folder: Dir = HERE, controller: Controller = None, as_json: Json = False) -> None:
    """Show what is deployed, its live returns, the floor, the risk left and the candidates."""
    report = desk_at(folder, controller).status()
    if as_json:
        return terminal.emit(report)
    from controller.status import show

    return show(report)


@app.command()
def report(
    out: Annotated[Path, Option(help="The file to write.")] = Path("spar-report.html"),
    folder: Dir = HERE,
    controller: Controller = None,
    as_json: Json = False,
) -> None:
    """Write the operator's page as one HTML file."""
    from controller import page

    out.write_text(page.report(desk_at(folder, controller).overview()), encoding="utf-8")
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
    result = desk_at(folder, controller).act("approve", version=version, switch=switch and switch.value, reason=reason)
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
    result = desk_at(folder, controller).act("reject", version=version, reason=reason)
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
    result = desk_at(folder, controller).act("rollback", version=to, reason=reason)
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
    result = desk_at(folder, controller).act("clear", version=version, reason=reason)
    terminal.tell(result, f"Version {version} is cleared, and {_stage(result)}.", as_json)


@app.command()
def pause(reason: Reason = "", folder: Dir = HERE, controller: Controller = None, as_json: Json = False) -> None:
    """Stop promotions and canaries. Serving, certification, the monitor and rollback go on."""
    terminal.tell(desk_at(folder, controller).act("pause", reason=reason), "Promotion is paused.", as_json)


@app.command()
def resume(reason: Reason = "", folder: Dir = HERE, controller: Controller = None, as_json: Json = False) -> None:
    """Allow promotions again, after a pause, an alarm or a restore."""
    terminal.tell(desk_at(folder, controller).act("resume", reason=reason), "Promotion is allowed.", as_json)


@app.command()
def dismiss(
    breach: Annotated[int, Argument(metavar="BREACH", help="Its number, from `spar status`.")],
    reason: Reason = "",
    folder: Dir = HERE,
    controller: Controller = None,
    as_json: Json = False,
) -> None:
    """Set aside an episode outside the declared range, because it was misreported."""
    result = desk_at(folder, controller).act("dismiss", breach=breach, reason=reason)
    terminal.tell(result, f"Breach {breach} is dismissed.", as_json)


def _stage(version: dict[str, Any]) -> str:
    return str(version["state"]).replace("_", " ")
