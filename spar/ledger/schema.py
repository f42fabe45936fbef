"""The ledger's tables. A change here or in a record needs a migration, and a new `REVISION`."""

from types import NoneType, UnionType
from typing import Any, Union, get_args, get_origin

from sqlalchemy import JSON, BigInteger, Boolean, Column, Double, Integer, LargeBinary, MetaData, Table, Text

from spar.ledger.records import Breach, CalibrationTrial, Event, Floor, Head, Row, Token, Trial, Version
from spar.record import Record

REVISION = "0002"
metadata = MetaData()


def _table(name: str, record: type, *indexed: str) -> Table:
    """A column for each of the record's fields. The first is the key."""
    columns: list[Column[Any]] = []
    hints = {k: f.annotation for k, f in record.model_fields.items()} if issubclass(record, Record) else None
    for key, hint in (hints or record.__annotations__).items():
        kinds = get_args(hint) if get_origin(hint) in (Union, UnionType) else (hint,)
        kind, optional = get_origin(kinds[0]) or kinds[0], NoneType in kinds
        nested = isinstance(kind, type) and issubclass(kind, Record | tuple)
        plain: dict[Any, Any] = {int: BigInteger if key.endswith("seed") else Integer, float: Double, bool: Boolean}
        stored = JSON(none_as_null=optional) if nested else plain.get(kind, Text)
        options: Any = {"primary_key": not columns, "nullable": optional, "index": key in indexed}
        columns.append(Column(key, stored, autoincrement=False, **options))
    return Table(name, metadata, *columns)


head, versions, floors = _table("head", Head), _table("versions", Version), _table("floors", Floor)
trials, tokens, breaches = _table("trials", Trial, "version"), _table("tokens", Token), _table("breaches", Breach)
AUDITED = head, versions, floors, trials, tokens, breaches
TABLE_OF: dict[type[Row], Table] = dict(zip((Head, Version, Floor, Trial, Token, Breach), AUDITED, strict=True))
TABLE_OF[CalibrationTrial] = trials

evidence = Table(
    "evidence",
    metadata,
    Column("trial", Integer, primary_key=True),
    Column("first_episode", Integer, primary_key=True),
    Column("outcomes", LargeBinary, nullable=False),
    Column("episodes", Integer),
    Column("columns", JSON),
)
audit_events = _table("audit_events", Event, "time", "version")
leases = Table(
    "leases",
    metadata,
    Column("role", Text, primary_key=True),
    Column("holder", Text, nullable=False),
    Column("expires_at", Double, nullable=False),
)
notes = Table("notes", metadata, Column("topic", Text, primary_key=True), Column("content", JSON, nullable=False))
