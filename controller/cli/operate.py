"""An operator's commands. In a workspace each commits to the ledger itself, so none needs MLflow or the controller."""

import time
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any, Literal

import typer
from typer import Argument, Option

from spar.controller import terminal
from spar.controller.cli import logs
from spar.controller.cli.call import Call, commands
from spar.controller.cli.options import EXIT_CODES, Margin, Reason, VersionNumber

if TYPE_CHECKING:
    from spar.controller.operator.remote import RemoteService
    from spar.controller.operator.service import Service

_Switch = Literal["hard", "polyak", "trust_region"]
app = typer.Typer()
command = commands(app, "folder", "controller", "as_json")


@command
def submit(
    call: Call,
    source: Annotated[str, Argument(metavar="FILE|models:/name/version")],
    wait: Annotated[bool, Option("--wait", help="Wait for the verdict, and exit with it.")] = False,
    margin: Margin = None,
    parent: Annotated[int | None, Option(min=1, help="The version that it was trained from.")] = None,
) -> None:
    """Register a policy as a candidate. With --margin, it may pass though it is measurably worse, within that."""
    from spar.controller.operator import status

    version = call.service.submit(source, margin=margin, parent=parent)
    if wait:
        version = _wait_for_verdict(call.service, version["version"])
    verdict = status.verdict(version["state"])
    lines = [f"Version {version['version']} is {_stage(version)}. {version['reason']}".strip()]
    if version["verdict"] == "pass":
        lines.append(f"It is certified {status.standing(version)}.")
    call.tell(version | {"verdict": verdict}, *lines)
    raise typer.Exit(EXIT_CODES[verdict] if wait and verdict else 0)


def _wait_for_verdict(service: "Service | RemoteService", candidate: int) -> dict[str, Any]:
    """In a workspace where no controller is running, this process does its work meanwhile."""
    from spar.controller.operator import status
    from spar.controller.operator.service import Service

    with terminal.progress(f"Evaluating version {candidate}", "episodes of evidence") as advance:

        def decided() -> bool:
            advance((version := service.version(candidate))["episodes"])
            return status.verdict(version["state"]) is not None

        if isinstance(service, Service):
            from spar.controller.loop import control

            logs.start("control")
            control(service.workspace, until=decided)
        while not decided():
            time.sleep(0.3)
    return service.version(candidate)


@command
def status(call: Call) -> None:
    """Show what is deployed, its live returns, the floor, the risk left and the candidates."""
    from spar.controller.operator.status import lines_of

    report = call.service.status()
    call.tell(report, *lines_of(report))


@command
def report(call: Call, out: Annotated[Path, Option(help="The file to write.")] = Path("spar-report.html")) -> None:
    """Write the operator's page as one HTML file."""
    from spar.controller.operator import page

    out.write_text(page.report(call.service.overview()), encoding="utf-8")
    call.tell({"file": str(out)}, f"Wrote {out}.")


@command
def approve(
    call: Call,
    version: VersionNumber,
    switch: Annotated[_Switch | None, Option(help="[default: promotion.switch]")] = None,
    reason: Reason = "",
) -> None:
    """Deploy a candidate that has passed."""
    result = call.service.act("approve", version=version, switch=switch, reason=reason)
    done = {
        "deployed": "is deployed.",
        "switching": "is approved. The controller climbs its ladder.",
        "awaiting_approval": "has your approval, and waits for another operator's.",
    }
    call.tell(result, f"Version {version} {done[result['state']]}")


@command
def reject(call: Call, version: VersionNumber, reason: Reason = "") -> None:
    """Turn a candidate down."""
    result = call.service.act("reject", version=version, reason=reason)
    call.tell(result, f"Version {version} is rejected.")


@command
def rollback(
    call: Call,
    to: Annotated[int | None, Option(metavar="VERSION", help="[default: the one before]")] = None,
    reason: Reason = "",
) -> None:
    """Revoke the deployed version, go back to an earlier one, and cancel open candidates."""
    result = call.service.act("rollback", version=to, reason=reason)
    call.tell(result, f"Version {result['deployed']} is deployed again. The one it replaces is revoked.")


@command
def clear(call: Call, version: VersionNumber, reason: Reason = "") -> None:
    """Lift a version's revocation."""
    result = call.service.act("clear", version=version, reason=reason)
    call.tell(result, f"Version {version} is cleared, and {_stage(result)}.")


@command
def pause(call: Call, reason: Reason = "") -> None:
    """Stop promotions and canaries. Serving, certification, the monitor and rollback go on."""
    call.tell(call.service.act("pause", reason=reason), "Promotion is paused.")


@command
def resume(call: Call, reason: Reason = "") -> None:
    """Allow promotions again, after a pause, an alarm or a restore."""
    call.tell(call.service.act("resume", reason=reason), "Promotion is allowed.")


@command
def dismiss(
    call: Call,
    breach: Annotated[int, Argument(metavar="BREACH", help="Its number, from `spar status`.")],
    reason: Reason = "",
) -> None:
    """Set aside an episode outside the declared range, because it was misreported."""
    result = call.service.act("dismiss", breach=breach, reason=reason)
    call.tell(result, f"Breach {breach} is dismissed.")


def _stage(version: dict[str, Any]) -> str:
    return str(version["state"]).replace("_", " ")
