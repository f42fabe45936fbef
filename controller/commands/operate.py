"""An operator's commands. Each commits to the ledger itself, so none needs MLflow or the controller."""

from enum import StrEnum
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, cast

import typer
from typer import Argument, Option

from controller import terminal
from controller.commands import options

if TYPE_CHECKING:
    from controller.rules import Event
    from spar.ledger import State
    from spar.settings import Switch

app = typer.Typer()


class SwitchName(StrEnum):
    hard = "hard"
    polyak = "polyak"
    trust_region = "trust_region"


@app.command()
def submit(
    source: Annotated[str, Argument(metavar="FILE|models:/name/version")],
    wait: Annotated[bool, Option("--wait", help="Wait for the verdict, and exit with it.")] = False,
    folder: options.Dir = options.HERE,
    as_json: options.Json = False,
) -> None:
    """Register a policy as a candidate."""
    from controller import status, submitting
    from controller.commands.run import stop_on_signals

    stop_on_signals()
    workspace = options.workspace_in(folder)
    version = submitting.submit(workspace, source)
    if wait:
        terminal.start_logging("control")
        version = submitting.wait_for_verdict(workspace, version.number)
    verdict = submitting.verdict(version)
    if as_json:
        terminal.emit(status.describe(version) | {"verdict": verdict})
    else:
        terminal.say(f"Version {version.number} is {version.state.replace('_', ' ')}. {version.reason}".strip())
        if version.verdict == "pass":
            bound, floor = terminal.number(version.lower_bound), terminal.number(version.floor)
            terminal.say(f"Its lower bound is {bound}, against a floor of {floor}.")
    raise typer.Exit(options.EXIT_CODES[verdict] if wait and verdict else 0)


@app.command()
def status(folder: options.Dir = options.HERE, as_json: options.Json = False) -> None:
    """Show what is deployed, the floor, the risk left and the candidates."""
    from controller import status

    (terminal.emit if as_json else status.show)(status.status(options.workspace_in(folder)))


@app.command()
def approve(
    version: options.VersionNumber,
    switch: Annotated[SwitchName | None, Option(help="[default: promotion.switch, hard]")] = None,
    reason: options.Reason = "",
    folder: options.Dir = options.HERE,
    as_json: options.Json = False,
) -> None:
    """Deploy a candidate that has passed."""
    from controller import acts

    chosen = cast("Switch | None", switch and switch.value)
    state = acts.approve(options.workspace_in(folder), version, chosen, reason, acts.operator())
    done = "is deployed." if state.head.incumbent == version else "is approved. The controller climbs its ladder."
    _report(state, version, f"Version {version} {done}", as_json)


@app.command()
def reject(
    version: options.VersionNumber,
    reason: options.Reason = "",
    folder: options.Dir = options.HERE,
    as_json: options.Json = False,
) -> None:
    """Turn a candidate down."""
    from controller.rules import events

    _report(_commit(folder, events.Reject(version, reason)), version, f"Version {version} is rejected.", as_json)


@app.command()
def rollback(
    to: Annotated[int | None, Option(metavar="VERSION", help="[default: the one before]")] = None,
    reason: options.Reason = "",
    folder: options.Dir = options.HERE,
    as_json: options.Json = False,
) -> None:
    """Revoke the deployed version, go back to an earlier one, and cancel open candidates."""
    from controller import acts

    state = acts.rollback(options.workspace_in(folder), to, reason, acts.operator())
    back = state.head.incumbent
    _report(state, back, f"Version {back} is deployed again. The one it replaces is revoked.", as_json)


@app.command()
def clear(
    version: options.VersionNumber,
    reason: options.Reason = "",
    folder: options.Dir = options.HERE,
    as_json: options.Json = False,
) -> None:
    """Lift a version's revocation."""
    from controller.rules import events

    state = _commit(folder, events.Clear(version, reason))
    stage = state.versions[version].state.replace("_", " ")
    _report(state, version, f"Version {version} is cleared, and {stage}.", as_json)


@app.command()
def pause(reason: options.Reason = "", folder: options.Dir = options.HERE, as_json: options.Json = False) -> None:
    """Stop promotions and canaries. Serving, certification and rollback go on."""
    from controller.rules import events

    _report(_commit(folder, events.Pause(True, reason)), None, "Promotion is paused.", as_json)


@app.command()
def resume(reason: options.Reason = "", folder: options.Dir = options.HERE, as_json: options.Json = False) -> None:
    """Allow promotions again."""
    from controller.rules import events

    _report(_commit(folder, events.Pause(False, reason)), None, "Promotion is allowed.", as_json)


def _commit(folder: Path, event: "Event") -> "State":
    from controller import acts

    return acts.commit(options.workspace_in(folder), event, acts.operator())


def _report(state: "State", version: int | None, message: str, as_json: bool) -> None:
    if not as_json:
        return terminal.say(message)
    stage = version and state.versions[version].state
    return terminal.emit(
        {"version": version, "state": stage, "deployed": state.head.incumbent, "paused": state.head.paused}
    )
