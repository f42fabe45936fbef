"""The audit log. Each event holds the rows that it wrote and the hash of the event before it."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from typing import Any, cast

from sqlalchemy import Connection, Table, select

from spar.errors import Refused
from spar.ledger import schema
from spar.ledger.records import Change, Event, State, Version

GENESIS = "0" * 64


def append(connection: Connection, change: Change, state: State, actor: str, now: float) -> None:
    """Record the change that led to `state`. The id is a key, so two writers cannot both follow one state."""
    table = schema.audit_events
    writes = [(schema.TABLE_OF[type(row)].name, row.model_dump(mode="json")) for row in change.rows]
    last = connection.execute(select(table.c.hash, table.c.time).where(table.c.id == state.revision - 1)).first()
    event = {
        "id": state.revision,
        "time": max(_stamp(datetime.fromtimestamp(now, UTC)), last.time if last else ""),  # a clock may be set back
        "kind": change.kind,
        "actor": actor,
        "version": change.version,
        "deployed": state.head.incumbent,
        "reason": change.reason,
        "writes": json.dumps(writes),
        "previous_hash": last.hash if last else GENESIS,
    }
    connection.execute(table.insert(), event | {"hash": _hash(event)})


def events(
    connection: Connection, after: int = 0, count: int | None = None, version: int | None = None
) -> Iterator[Event]:
    table = schema.audit_events
    query = select(table).where(table.c.id > after).order_by(table.c.id).limit(count)
    if version is not None:
        query = query.where(table.c.version == version)
    rows = connection.execute(query if count else query.execution_options(yield_per=1000))
    names = tuple(map(str, rows.keys()))
    return (cast(Event, dict(zip(names, row, strict=True))) for row in rows)


def written(event: Event) -> list[Version]:
    """The versions, as this event left them."""
    return [Version(**row) for name, row in json.loads(event["writes"]) if name == schema.versions.name]


def deployed_at(connection: Connection, moment: datetime) -> int | None:
    table = schema.audit_events
    query = select(table.c.deployed).where(table.c.time <= _stamp(moment))
    version: int | None = connection.scalar(query.order_by(table.c.time.desc(), table.c.id.desc()).limit(1))
    return version


def verify(connection: Connection, earlier_head: str | None) -> Event:
    """Check the chain, and that the other tables hold just what it wrote. Returns the last event."""
    keys = {table.name: key_of(table) for table in schema.AUDITED}
    rows: dict[str, dict[Any, Any]] = {name: {} for name in keys}
    last = cast(Event, {"id": 0, "hash": GENESIS})
    reached = earlier_head is None
    for event in events(connection):
        if event["id"] != last["id"] + 1 or event["previous_hash"] != last["hash"]:
            raise Refused(f"The audit log is broken: event {event['id']} does not follow event {last['id']}.")
        if event["hash"] != _hash(event):
            raise Refused(f"The audit log is broken: event {event['id']} was edited.")
        for name, row in json.loads(event["writes"]):
            rows[name][row[keys[name]]] = row
        last, reached = event, reached or event["hash"] == earlier_head
    if not reached:
        raise Refused("No event has that earlier hash: the audit log was cut short or rewritten since.")
    for table in schema.AUDITED:
        expected = rows[table.name]
        try:
            stored = {row[key_of(table)]: dict(row) for row in connection.execute(select(table)).mappings()}
        except ValueError:
            raise Refused(f"The table {table.name} was edited: it holds text that is not JSON.") from None
        for key in stored.keys() | expected.keys():
            if _given(stored.get(key)) != _given(expected.get(key)):
                raise Refused(
                    f"Row {key} of the table {table.name} is not what the audit log wrote: "
                    "it was edited, or the log's last events were removed."
                )
    return last


def _given(row: Mapping[str, Any] | None) -> dict[str, Any]:
    """A column that a migration added is null in rows that earlier events wrote without it."""
    return {name: value for name, value in (row or {}).items() if value is not None}


def key_of(table: Table) -> str:
    return table.primary_key.columns[0].name


def _stamp(moment: datetime) -> str:
    """A timestamp of fixed length, so that sorting the text sorts by time."""
    return moment.astimezone(UTC).isoformat(timespec="microseconds")


def _hash(event: Mapping[str, Any]) -> str:
    content = {name: value for name, value in event.items() if name != "hash"}
    return hashlib.sha256(json.dumps(content, sort_keys=True, default=repr).encode()).hexdigest()
