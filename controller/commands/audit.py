"""Reading and checking the audit log."""

import json
import sys
from pathlib import Path
from typing import Annotated, Any

import typer
from typer import Option

from controller import terminal
from controller.commands import options
from spar.errors import BadInput, Refused

app = typer.Typer(help="Read, check and export the audit log.", no_args_is_help=True)


@app.command()
def show(
    at: Annotated[
        str | None, Option(metavar="TIME", help="Only say which version was deployed at this ISO time.")
    ] = None,
    folder: options.Dir = options.HERE,
    as_json: options.Json = False,
) -> None:
    """List the events, each with the version that was deployed after it."""
    events = [_brief(event) for event in options.workspace_in(folder).ledger.events()]
    if at is not None:
        return _show_deployed(events, at, as_json)
    if as_json:
        return terminal.emit(events)
    rows = [
        (
            e["id"],
            e["time"][:19].replace("T", " "),
            e["kind"],
            e["version"] or "",
            e["deployed"],
            e["actor"],
            e["reason"],
        )
        for e in events
    ]
    return terminal.table(["Id", "Time (UTC)", "Event", "Version", "Deployed", "Actor", "Reason"], rows)


@app.command()
def verify(folder: options.Dir = options.HERE, as_json: options.Json = False) -> None:
    """Check the hash chain, and that the ledger holds just what the log wrote."""
    try:
        last = options.workspace_in(folder).ledger.verify()
    except Refused as error:
        if as_json:
            terminal.emit({"ok": False, "problem": str(error)})
        raise
    if as_json:
        return terminal.emit({"ok": True, "events": last["id"], "head": last["hash"]})
    return terminal.say(f"All {last['id']:,} events are intact. The last hash is {last['hash']}.")


@app.command()
def export(
    out: Annotated[Path | None, Option(help="A new file. [default: standard output]")] = None,
    folder: options.Dir = options.HERE,
    as_json: Annotated[bool, Option("--json", help="One JSON array, not a line for each event.")] = False,
) -> None:
    """Write every event in full, hashes included, as JSON lines."""
    from contextlib import nullcontext

    events = options.workspace_in(folder).ledger.events()
    with out.open("x") if out else nullcontext(sys.stdout) as file:
        file.writelines(json.dumps(item) + "\n" for item in ([list(events)] if as_json else events))


def _brief(event: dict[str, Any]) -> dict[str, Any]:
    return {key: value for key, value in event.items() if key not in ("writes", "previous_hash")}


def _show_deployed(events: list[dict[str, Any]], at: str, as_json: bool) -> None:
    from datetime import UTC, datetime

    try:
        moment = datetime.fromisoformat(at)
    except ValueError:
        raise BadInput(f"{at!r} is not a time such as 2027-01-31T14:05:00Z.") from None
    moment = moment if moment.tzinfo else moment.replace(tzinfo=UTC)  # as the log's own times are shown
    version = next((e["deployed"] for e in reversed(events) if datetime.fromisoformat(e["time"]) <= moment), None)
    if as_json:
        return terminal.emit({"time": moment.isoformat(), "deployed": version})
    return terminal.say(f"At {moment.isoformat()}, {f'version {version}' if version else 'nothing'} was deployed.")
