"""Reading the ledger, and changing it one audited transaction at a time."""

import sqlite3
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from pydantic import ValidationError
from sqlalchemy import URL, Connection, create_engine, event, func, inspect, select, text
from sqlalchemy.exc import DatabaseError

from spar.errors import BadInput, SparError, first_line
from spar.ledger import audit, schema
from spar.ledger.records import Change, Floor, Head, Row, State, Trial, Version

Decision = Callable[[State, float], Change | None]
"""A pure function of the state and the time. None changes nothing."""


class LedgerUnavailable(SparError):
    """The database is locked, damaged or out of space."""


class Ledger:
    def __init__(self, path: Path) -> None:
        url = URL.create("sqlite", database=str(path))
        self._engine = create_engine(url, connect_args={"timeout": 30, "isolation_level": None})
        event.listen(self._engine, "connect", _configure)
        self._state = State()
        if self._format() != schema.REVISION:
            self._migrate()

    def close(self) -> None:
        self._engine.dispose()

    @contextmanager
    def transaction(self, *, write: bool = False) -> Iterator[Connection]:
        """One consistent view. Writers take turns from the start, so what one read still holds as it commits."""
        try:
            with self._engine.begin() as connection:
                connection.exec_driver_sql("BEGIN IMMEDIATE" if write else "BEGIN")
                yield connection
        except DatabaseError as error:
            raise LedgerUnavailable(f"The ledger cannot be used: {first_line(error.orig or error)}.") from None

    def state(self) -> State:
        """Cheap when nothing has changed, so that processes can poll it."""
        with self.transaction() as connection:
            return self._read(connection)

    def apply(self, decide: Decision, actor: str) -> State:
        """Commit what `decide` makes of the current state, together with its audit event."""
        with self.transaction(write=True) as connection:
            state, now = self._read(connection), time.time()
            change = decide(state, now)
            if change is None:
                return state
            for row in change.rows:
                _write(connection, row)
            state = state.after(change)
            audit.append(connection, change, state, actor, now)
        self._state = state
        return state

    def trial(self, number: int) -> Trial:
        with self.transaction() as connection:
            query = select(schema.trials).where(schema.trials.c.number == number)
            return Trial(**connection.execute(query).mappings().one())

    def trials_of(self, version: int) -> list[Trial]:
        table = schema.trials
        with self.transaction() as connection:
            rows = connection.execute(select(table).where(table.c.version == version).order_by(table.c.number))
            return [Trial(**row) for row in rows.mappings()]

    def add_evidence(self, trial: int, first_episode: int, outcomes: bytes) -> None:
        with self.transaction(write=True) as connection:
            row = {"trial": trial, "first_episode": first_episode, "outcomes": outcomes}
            connection.execute(schema.evidence.insert(), row)

    def evidence(self, trial: int) -> bytes:
        table = schema.evidence
        with self.transaction() as connection:
            query = select(table.c.outcomes).where(table.c.trial == trial).order_by(table.c.first_episode)
            return b"".join(connection.scalars(query))

    def evidence_size(self, trial: int) -> int:
        """In bytes."""
        table = schema.evidence
        with self.transaction() as connection:
            return connection.scalar(select(func.sum(func.length(table.c.outcomes))).where(table.c.trial == trial)) or 0

    def events(self, after: int = 0) -> Iterator[audit.Event]:
        with self.transaction() as connection:
            yield from audit.events(connection, after)

    def verify(self) -> audit.Event:
        with self.transaction() as connection:
            return audit.verify(connection)

    def _read(self, connection: Connection) -> State:
        state = self._state
        revision = connection.scalar(select(func.max(schema.audit_events.c.id))) or 0
        if revision != state.revision:
            try:
                head = Head(**connection.execute(select(schema.head)).mappings().one())
                floors = connection.execute(select(schema.floors).where(schema.floors.c.id == head.floor_id))
                floor = next((Floor(**row) for row in floors.mappings()), None)
                rows = connection.execute(select(schema.versions).order_by(schema.versions.c.number)).mappings()
                state = State(revision, head, floor, {row["number"]: Version(**row) for row in rows})
            except ValidationError:
                raise LedgerUnavailable(
                    "The ledger holds a row that spar did not write. Run `spar audit verify`."
                ) from None
            self._state = state
        return state

    def _format(self) -> str | None:
        with self.transaction() as connection:
            if not inspect(connection).has_table("alembic_version"):
                return None
            return str(connection.scalar(text("SELECT version_num FROM alembic_version")))

    def _migrate(self) -> None:
        from alembic import command
        from alembic.config import Config
        from alembic.util import CommandError

        config = Config()
        config.set_main_option("script_location", "spar.ledger:migrations")
        with self.transaction(write=True) as connection:
            config.attributes["connection"] = connection
            try:
                command.upgrade(config, "head")
            except CommandError:
                raise BadInput("This ledger was written by a newer spar. Upgrade spar to open it.") from None


def _configure(connection: sqlite3.Connection, _: Any) -> None:
    connection.execute("PRAGMA journal_mode=WAL")
    connection.execute("PRAGMA synchronous=FULL")


def _write(connection: Connection, row: Row) -> None:
    table, values = schema.TABLE_OF[type(row)], row.model_dump(mode="json")
    key = audit.key_of(table)
    if not connection.execute(table.update().where(table.c[key] == values[key]).values(values)).rowcount:
        connection.execute(table.insert(), values)
