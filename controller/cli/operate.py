"""An operator's commands. In a workspace each commits to the ledger itself, so none needs MLflow or the controller."""

import time
from pathlib import Path
from typing import Annotated, Any, Literal

import typer
from typer import Argument, Option

from spar.controller import terminal
from spar.controller.cli import logs
from spar.controller.cli.options import EXIT_CODES, AnyService, Reason, VersionNumber, with_service
from spar.controller.cli.run import stop_on_signals

app = typer.Typer()


@app.command()
@with_service
def submit(
    service: AnyService,
    as_json: bool,
    source: Annotated[str, Argument(metavar="FILE|models:/name/version")],
    wait: Annotated[bool, Option("--wait", help="Wait for the verdict, and exit with it.")] = False,
) -> None:
    """Register a policy as a candidate."""
    from spar.controller.operator import status

    stop_on_signals()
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


def _wait_for_verdict(service: AnyService, number: int) -> dict[str, Any]:
    """In a workspace where no controller is running, this process does its work meanwhile."""
    from spar.controller.operator import status
    from spar.controller.operator.service import Service

    with terminal.progress(f"Evaluating version {number}", "episodes of evidence") as advance:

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
@with_service
def status(service: AnyService, as_json: bool) -> None:
    """Show what is deployed, its live returns, the floor, the risk left and the candidates."""
    from spar.controller.operator.status import show

    (terminal.emit if as_json else show)(service.status())


@app.command()
@with_service
def report(
    service: AnyService,
    as_json: bool,
    out: Annotated[Path, Option(help="The file to write.")] = Path("spar-report.html"),
) -> None:
    """Write the operator's page as one HTML file."""
    from spar.controller.operator import page

    out.write_text(page.report(service.overview()), encoding="utf-8")
    terminal.tell({"file": str(out)}, f"Wrote {out}.", as_json)


@app.command()
@with_service
def approve(
    service: AnyService,
    as_json: bool,
    version: VersionNumber,
    switch: Annotated[
        Literal["hard", "polyak", "trust_region"] | None, Option(help="[default: promotion.switch]")
    ] = None,
    reason: Reason = "",
) -> None:
    """Deploy a candidate that has passed."""
    result = service.act("approve", version=version, switch=switch, reason=reason)
    done = {
        "deployed": "is deployed.",
        "switching": "is approved. The controller climbs its ladder.",
        "awaiting_approval": "has your approval, and waits for another operator's.",
    }
    terminal.tell(result, f"Version {version} {done[result['state']]}", as_json)


@app.command()
@with_service
def reject(service: AnyService, as_json: bool, version: VersionNumber, reason: Reason = "") -> None:
    """Turn a candidate down."""
    result = service.act("reject", version=version, reason=reason)
    terminal.tell(result, f"Version {version} is rejected.", as_json)


@app.command()
@with_service
def rollback(
    service: AnyService,
    as_json: bool,
    to: Annotated[int | None, Option(metavar="VERSION", help="[default: the one before]")] = None,
    reason: Reason = "",
) -> None:
    """Revoke the deployed version, go back to an earlier one, and cancel open candidates."""
    result = service.act("rollback", version=to, reason=reason)
    terminal.tell(result, f"Version {result['deployed']} is deployed again. The one it replaces is revoked.", as_json)


@app.command()
@with_service
def clear(service: AnyService, as_json: bool, version: VersionNumber, reason: Reason = "") -> None:
    """Lift a version's revocation."""
    result = service.act("clear", version=version, reason=reason)
    terminal.tell(result, f"Version {version} is cleared, and {_stage(result)}.", as_json)


@app.command()
@with_service
def pause(service: AnyService, as_json: bool, reason: Reason = "") -> None:
    """Stop promotions and canaries. Serving, certification, the monitor and rollback go on."""
    terminal.tell(service.act("pause", reason=reason), "Promotion is paused.", as_json)


@app.command()
@with_service
def resume(service: AnyService, as_json: bool, reason: Reason = "") -> None:
    """Allow promotions again, after a pause, an alarm or a restore."""
    terminal.tell(service.act("resume", reason=reason), "Promotion is allowed.", as_json)


@app.command()
@with_service
def dismiss(
    service: AnyService,
    as_json: bool,
    breach: Annotated[int, Argument(metavar="BREACH", help="Its number, from `spar status`.")],
    reason: Reason = "",
) -> None:
    """Set aside an episode outside the declared range, because it was misreported."""
    result = service.act("dismiss", breach=breach, reason=reason)
    terminal.tell(result, f"Breach {breach} is dismissed.", as_json)


def _stage(version: dict[str, Any]) -> str:
    return str(version["state"]).replace("_", " ")
