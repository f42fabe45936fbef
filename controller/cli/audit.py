"""Reading and checking the audit log."""

import csv
import json
import re
import sys
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import IO, Annotated, Any, Literal

import typer
from typer import Option

from spar.controller import terminal
from spar.controller.cli.call import Call, commands
from spar.errors import Refused

app = typer.Typer(help="Read, check and export the audit log.", no_args_is_help=True)
command = commands(app, "folder", "controller", "as_json")
_SHOWN = 1000


@command
def show(
    call: Call,
    at: Annotated[str | None, Option(metavar="TIME", help="Say what was deployed at this ISO time.")] = None,
    last: Annotated[int | None, Option(min=1, help="Only the latest. [default: 1000, or all in JSON]")] = None,
) -> None:
    """List the events, each with the version that was deployed after it."""
    if at is not None:
        then = call.service.deployed_at(at)
        what = f"version {then['deployed']}" if then["deployed"] else "nothing"
        return call.tell(then, f"At {then['time']}, {what} was deployed.")
    events = call.service.events(0 if call.as_json and not last else max(call.service.revision() - (last or _SHOWN), 0))
    if call.as_json:
        return terminal.emit([{k: v for k, v in e.items() if k not in ("writes", "previous_hash")} for e in events])
    names = ("kind", "version", "deployed", "actor", "reason")
    rows = [(e["id"], e["time"][:19].replace("T", " "), *(dict(e)[name] or "" for name in names)) for e in events]
    return terminal.say(*terminal.table(["Id", "Time (UTC)", "Event", "Version", "Deployed", "Actor", "Reason"], rows))


@command
def verify(
    call: Call,
    head: Annotated[str | None, Option(metavar="HASH", help="An earlier check's last hash, to look for.")] = None,
) -> None:
    """Check the hash chain, and that the ledger holds just what the log wrote."""
    result = call.service.verify(head)
    if call.as_json:
        terminal.emit(result)
    if not result["ok"]:
        raise Refused(result["problem"])
    if not call.as_json:
        terminal.say(f"All {result['events']:,} events are intact. The last hash is {result['head']}.")


@command
def export(
    call: Call,
    out: Annotated[Path | None, Option(help="A new file. [default: standard output]")] = None,
    form: Annotated[Literal["jsonl", "csv"] | None, Option("--format", help="[default: as --out ends]")] = None,
) -> None:
    """Write every event in full, hashes included. With --json they are one array, and otherwise each is a line."""
    call.service.revision()  # so that a refusal leaves no empty file
    events: Iterable[Any] = call.service.events()
    with out.open("x", encoding="utf-8", newline="") if out else nullcontext(sys.stdout) as file:
        if form == "csv" or (form is None and out and out.suffix.lower() == ".csv"):
            _write_csv(events, file)
        else:
            file.writelines(json.dumps(item) + "\n" for item in ([list(events)] if call.as_json else events))


def _write_csv(events: Iterable[Mapping[str, object]], file: IO[str]) -> None:
    writer = csv.writer(file, quoting=csv.QUOTE_NONNUMERIC)
    for event in events:
        if event["id"] == 1:
            writer.writerow(event)
        writer.writerow(_escaped(value) if isinstance(value, str) else value for value in event.values())


def _escaped(text: str) -> str:
    """Escapes terminal control codes and spreadsheet formulas, including formulas after a semicolon."""
    return re.sub(r"(^|;)(?=[\s\"]*[=+@-])", r"\1'", terminal.plain(text))
