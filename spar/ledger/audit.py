"""The audit log. Each event holds the rows that it wrote and the hash of the event before it."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from datetime import UTC, datetime
from typing import Any

from sqlalchemy import Connection, Table, select

from spar.errors import Refused
from spar.ledger import schema
from spar.ledger.records import Change, State

GENESIS = "0" * 64
Event = dict[str, Any]


def append(connection: Connection, change: Change, state: State, actor: str, now: float) -> None:
    """Record the change that led to `state`. The id is a key, so two writers cannot both follow one state."""
    table = schema.audit_events
    writes = [(schema.TABLE_OF[type(row)].name, row.model_dump(mode="json")) for row in change.rows]
    event = {
        "id": state.revision,
        "time": datetime.fromtimestamp(now, UTC).isoformat(timespec="microseconds"),
        "kind": change.kind,
        "actor": actor,
        "version": change.version,
        "deployed": state.head.incumbent,
        "reason": change.reason,
        "writes": json.dumps(writes),
        "previous_hash": connection.scalar(select(table.c.hash).where(table.c.id == state.revision - 1)) or GENESIS,
    }
    connection.execute(table.insert(), event | {"hash": _hash(event)})


def events(connection: Connection, after: int = 0) -> Iterator[Event]:
    table = schema.audit_events
    return map(dict, connection.execute(select(table).where(table.c.id > after).order_by(table.c.id)).mappings())


def verify(connection: Connection) -> Event:
    """Check the chain, and that the other tables hold just what it wrote. Returns the last event."""
    written: dict[str, dict[Any, Any]] = {table.name: {} for table in schema.TABLE_OF.values()}
    last: Event = {"id": 0, "hash": GENESIS}
    for event in events(connection):
        if event["id"] != last["id"] + 1 or event["previous_hash"] != last["hash"]:
            raise Refused(f"The audit log is broken: event {event['id']} does not follow event {last['id']}.")
        if event["hash"] != _hash(event):
            raise Refused(f"The audit log is broken: event {event['id']} was edited.")
        for name, row in json.loads(event["writes"]):
            written[name][row[key_of(schema.metadata.tables[name])]] = row
        last = event
    for table in schema.TABLE_OF.values():
        expected = written[table.name]
        try:
            stored = {row[key_of(table)]: dict(row) for row in connection.execute(select(table)).mappings()}
        except ValueError:
            raise Refused(f"The table {table.name} was edited: it holds text that is not JSON.") from None
        for key in stored.keys() | expected.keys():
            if stored.get(key) != expected.get(key):
                raise Refused(
                    f"Row {key} of the table {table.name} is not what the audit log wrote: "
                    "it was edited, or the log's last events were removed."
                )
    return last


def key_of(table: Table) -> str:
    return table.primary_key.columns[0].name


def _hash(event: Mapping[str, Any]) -> str:
    content = {name: value for name, value in event.items() if name != "hash"}
    return hashlib.sha256(json.dumps(content, sort_keys=True, default=repr).encode()).hexdigest()
