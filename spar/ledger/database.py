"""Reading the ledger, and changing it one audited transaction at a time."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from datetime import datetime
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

from pydantic import BaseModel, TypeAdapter
from pydantic_core import to_jsonable_python
from sqlalchemy import Connection, bindparam, func, inspect, select, text
from sqlalchemy.exc import DBAPIError

from spar.claims import FIRST_COLUMNS
from spar.errors import BadInput, Unavailable, first_line
from spar.ledger import audit, engines, schema
from spar.ledger.records import Breach, CalibrationTrial, Change, Event, Floor, Head, Row, State, Token, Trial, stored
from spar.record import Record

if TYPE_CHECKING:
    from spar.arrays import Array

Decision = Callable[[State, float], Change | None]
"""A pure function of the state and the time. None changes nothing."""
Note = TypeVar("Note", bound=BaseModel | str | int)
Notes = Mapping[str, BaseModel | str | int | None]
_NOTE = select(schema.notes.c.content).where(schema.notes.c.topic == bindparam("topic"))
_REVISION = select(func.max(schema.audit_events.c.id))
_adapter: Callable[[Any], TypeAdapter[Any]] = cache(TypeAdapter)
_FEW_EVENTS = 100


class Ledger:
    def __init__(self, place: Path | str) -> None:
        """A SQLite file, or a PostgreSQL URL."""
        self._engine = engines.engine_for(place)
        self._state = State()
        with self.transaction() as connection:
            revision = _revision(connection)
        if revision != schema.REVISION:
            self._migrate()

    def close(self) -> None:
        self._engine.dispose()

    @contextmanager
    def transaction(self, *, write: bool = False) -> Iterator[Connection]:
        try:
            with self._engine.begin() as connection:
                engines.begin(connection, write)
                yield connection
        except DBAPIError as error:
            raise Unavailable(f"The ledger cannot be used: {first_line(error.orig or error).rstrip('.')}.") from None

    def state(self) -> State:
        """Cheap when nothing has changed, so that processes can poll it."""
        with self.transaction() as connection:
            return self._read(connection)

    def apply(self, decide: Decision, actor: str) -> State:
        """Commit what `decide` makes of the current state, together with its audit event."""
        with self.transaction(write=True) as connection:
            state, now = self._read(connection), engines.clock(connection)
            change = decide(state, now)
            if change is None:
                return state
            for row in change.rows:
                _write(connection, row)
            state = state.after(change)
            audit.append(connection, change, state, actor, now)
        self._state = state
        return state

    def trial(self, number: int | None) -> Trial:
        """A version's certification, by its field `trial`."""
        with self.transaction() as connection:
            query = select(schema.trials).where(schema.trials.c.number == number)
            return stored(Trial, connection.execute(query).one())

    def calibrations(self, version: int) -> list[CalibrationTrial]:
        """The version's calibrations, latest first."""
        table = schema.trials
        query = select(table).where(table.c.version == version, table.c.purpose == "calibration")
        with self.transaction() as connection:
            return [stored(CalibrationTrial, row) for row in connection.execute(query.order_by(table.c.number.desc()))]

    def add_evidence(self, trial: int, first_episode: int, outcomes: "Array") -> None:
        row = {"trial": trial, "first_episode": first_episode, "episodes": len(outcomes)}
        with self.transaction(write=True) as connection:
            content = {"outcomes": outcomes.tobytes(), "columns": outcomes.dtype.descr}
            connection.execute(schema.evidence.insert(), row | content)

    def evidence(self, trial: int) -> "list[Array]":
        """Its batches, each with the columns that it was stored with."""
        import numpy as np

        table = schema.evidence
        with self.transaction() as connection:
            rows = connection.execute(select(table).where(table.c.trial == trial).order_by(table.c.first_episode))
            return [np.frombuffer(row.outcomes, [*map(tuple, row.columns or FIRST_COLUMNS)]) for row in rows]

    def episodes_drawn(self, trial: int) -> int:
        table = schema.evidence
        with self.transaction() as connection:
            return connection.scalar(select(func.sum(table.c.episodes)).where(table.c.trial == trial)) or 0

    def events(self, after: int = 0, count: int | None = None, version: int | None = None) -> Iterator[Event]:
        with self.transaction() as connection:
            yield from audit.events(connection, after, count, version)

    def deployed_at(self, moment: datetime) -> int | None:
        with self.transaction() as connection:
            return audit.deployed_at(connection, moment)

    def verify(self, earlier_head: str | None = None) -> Event:
        with self.transaction() as connection:
            return audit.verify(connection, earlier_head)

    def notes(self, kind: type[Note], prefix: str) -> dict[str, Note]:
        """What the controller has left for other processes, by the rest of each topic. Notes are not audited."""
        with self.transaction() as connection:
            rows = connection.execute(select(schema.notes).where(schema.notes.c.topic.startswith(prefix))).all()
        return {row.topic.removeprefix(prefix): _adapter(kind).validate_python(row.content) for row in rows}

    def note(self, topic: str, content: Record | str | int | None) -> None:
        """Sets the note on a topic. A `content` of None removes it."""
        self.set_notes({topic: content})

    def set_notes(self, notes: Notes) -> None:
        """Sets them all in one transaction."""
        with self.transaction(write=True) as connection:
            _set_notes(connection, notes)

    def swap_notes(self, topic: str, expected: str | None, notes: Notes) -> bool:
        """Sets the notes only if the one on `topic` is as expected. Returns whether it was."""
        with self.transaction(write=True) as connection:
            if unchanged := connection.scalar(_NOTE, {"topic": topic}) == expected:
                _set_notes(connection, notes)
        return bool(unchanged)

    def read_note(self, topic: str, kind: type[Note]) -> Note | None:
        with self.transaction() as connection:
            content = connection.scalar(_NOTE, {"topic": topic})
        return None if content is None else cast(Note, _adapter(kind).validate_python(content))

    def copy_to(self, other: "Ledger") -> None:
        """Copies one consistent snapshot into an empty ledger, in SQLite or PostgreSQL."""
        with self.transaction() as source, other.transaction(write=True) as target:
            if other._read(target).revision:
                raise BadInput("The ledger that storage.ledger names already holds a workspace.")
            for table in (*schema.AUDITED, schema.evidence, schema.audit_events):
                rows = source.execute(select(table).execution_options(yield_per=1000)).mappings()
                for part in rows.partitions():
                    target.execute(table.insert(), [dict(row) for row in part])

    def _read(self, connection: Connection) -> State:
        state = self._state
        revision = connection.scalar(_REVISION) or 0
        if revision != state.revision:
            head = stored(Head, connection.execute(select(schema.head)).one())
            floor = connection.execute(select(schema.floors).where(schema.floors.c.id == head.floor_id)).first()
            tokens = {row.name: stored(Token, row) for row in connection.execute(select(schema.tokens))}
            known, query = State().versions, select(schema.versions).order_by(schema.versions.c.number)
            if 0 < revision - state.revision <= _FEW_EVENTS and head.workspace == state.head.workspace:
                news = audit.events(connection, state.revision, _FEW_EVENTS)
                touched = {row.number for event in news for row in audit.written(event)}
                known, query = state.versions, query.where(schema.versions.c.number.in_(touched))
            versions = known.updated(connection.execute(query).all())
            rows = connection.execute(select(schema.breaches).order_by(schema.breaches.c.number))
            breaches = {row.number: stored(Breach, row) for row in rows}
            in_force = stored(Floor, floor) if floor else None
            self._state = state = State(revision, head, in_force, versions, tokens, breaches)
        return state

    def _migrate(self) -> None:
        from alembic import command
        from alembic.config import Config
        from alembic.util import CommandError

        config = Config()
        config.set_main_option("script_location", "spar.ledger:migrations")
        with self.transaction(write=True) as connection:
            config.attributes["connection"] = connection
            if _revision(connection) is None:
                schema.metadata.create_all(connection, checkfirst=False)
                command.stamp(config, "head")
            try:
                command.upgrade(config, "head")
            except CommandError:
                raise BadInput("This database was written by a newer spar, or by another program.") from None


def _revision(connection: Connection) -> str | None:
    made = inspect(connection).has_table("alembic_version")
    return str(connection.scalar(text("SELECT version_num FROM alembic_version"))) if made else None


def _set_notes(connection: Connection, notes: Notes) -> None:
    connection.execute(schema.notes.delete().where(schema.notes.c.topic.in_(notes)))
    if rows := [
        {"topic": topic, "content": to_jsonable_python(own)} for topic, own in notes.items() if own is not None
    ]:
        connection.execute(schema.notes.insert(), rows)


def _write(connection: Connection, row: Row) -> None:
    table, values = schema.TABLE_OF[type(row)], row.model_dump(mode="json")
    key = audit.key_of(table)
    if not connection.execute(table.update().where(table.c[key] == values[key]).values(values)).rowcount:
        connection.execute(table.insert(), values)
