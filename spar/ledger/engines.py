"""What differs between SQLite and PostgreSQL."""

import sqlite3
import time
from pathlib import Path
from typing import Any

from sqlalchemy import URL, Connection, Engine, create_engine, event, make_url, text
from sqlalchemy.exc import ArgumentError

from spar.errors import BadInput, require_extra

_WRITERS_LOCK = int.from_bytes(b"spar")
_POSTGRES_LIMITS = "SET LOCAL lock_timeout = '30s'; SET LOCAL idle_in_transaction_session_timeout = '15s'"
"""A writer that freezes must not keep a rollback waiting."""


def engine_for(place: Path | str) -> Engine:
    """For a SQLite file or a PostgreSQL URL."""
    if isinstance(place, Path):
        url = URL.create("sqlite", database=str(place))
        engine = create_engine(url, connect_args={"timeout": 30, "isolation_level": None}, max_overflow=-1)
        event.listen(engine, "connect", _configure_sqlite)
        return engine
    try:
        url = make_url(place)
        if url.get_backend_name() not in ("postgresql", "postgres"):
            raise ValueError
    except (ArgumentError, ValueError):
        raise BadInput("storage.ledger must be a URL such as postgresql://USER@HOST/DATABASE.") from None
    require_extra("psycopg", "postgres")
    timeouts = {"connect_timeout": "5", "keepalives_idle": "5", "tcp_user_timeout": "10000"}
    return create_engine(url.set(drivername="postgresql+psycopg", query=timeouts | dict(url.query)), pool_pre_ping=True)


def begin(connection: Connection, write: bool) -> None:
    """A reader gets one snapshot. Writers take turns from the start, so what one read still holds as it commits."""
    if connection.dialect.name == "sqlite":
        connection.exec_driver_sql("BEGIN IMMEDIATE" if write else "BEGIN")
    elif write:
        level = "SET TRANSACTION ISOLATION LEVEL READ COMMITTED"
        connection.exec_driver_sql(f"{level}; {_POSTGRES_LIMITS}; SELECT pg_advisory_xact_lock({_WRITERS_LOCK})")
    else:
        connection.exec_driver_sql("SET TRANSACTION ISOLATION LEVEL REPEATABLE READ READ ONLY")


def clock(connection: Connection) -> float:
    """The database's time, on which all machines agree."""
    if connection.dialect.name == "sqlite":
        return time.time()
    return float(connection.scalar(text("SELECT extract(epoch FROM clock_timestamp())")))


def _configure_sqlite(connection: sqlite3.Connection, _: Any) -> None:
    connection.execute("PRAGMA journal_mode=WAL")
    connection.execute("PRAGMA synchronous=FULL")
