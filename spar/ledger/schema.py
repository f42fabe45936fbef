"""The ledger's tables. A change here needs a migration, and a new `REVISION`."""

from sqlalchemy import JSON, BigInteger, Boolean, Column, Double, Integer, LargeBinary, MetaData, Table, Text

from spar.ledger.records import Breach, CalibrationTrial, Floor, Head, Row, Token, Trial, Version

REVISION = "0002"

metadata = MetaData()
OptionalJSON = JSON(none_as_null=True)

head = Table(
    "head",
    metadata,
    Column("workspace", Text, primary_key=True),
    Column("incumbent", Integer, nullable=False),
    Column("paused", Boolean, nullable=False),
    Column("floor_id", Integer),
    Column("trials", Integer, nullable=False),
    Column("risk_budget", Double),
    Column("risk_spent", Double, nullable=False),
    Column("next_seed", BigInteger, nullable=False),
    Column("watched_since", Double, nullable=False),
    Column("alarms", Integer, nullable=False),
    Column("fell_back_to", Integer),
    Column("halt", Text),
)
versions = Table(
    "versions",
    metadata,
    Column("number", Integer, primary_key=True, autoincrement=False),
    Column("digest", Text, nullable=False),
    Column("state", Text, nullable=False),
    Column("origin", Text, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("reason", Text, nullable=False),
    Column("screened_against", Integer),
    Column("trial", Integer),
    Column("source", Text),
    Column("rule", Text),
    Column("floor_id", Integer),
    Column("floor", Double),
    Column("verdict", Text),
    Column("lower_bound", Double),
    Column("fallback", Integer),
    Column("switch", Text),
    Column("rung_of", Integer),
    Column("tau", Double),
    Column("approved_by", Text),
)
floors = Table(
    "floors",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),
    Column("value", Double, nullable=False),
    Column("basis", Text, nullable=False),
    Column("setting", Double),
    Column("terms", JSON, nullable=False),
    Column("calibration", OptionalJSON),
)
trials = Table(
    "trials",
    metadata,
    Column("number", Integer, primary_key=True, autoincrement=False),
    Column("purpose", Text, nullable=False),
    Column("version", Integer, nullable=False, index=True),
    Column("delta", Double, nullable=False),
    Column("first_seed", BigInteger, nullable=False),
    Column("started_at", Double, nullable=False),
    Column("claim", JSON, nullable=False),
    Column("result", OptionalJSON),
)
evidence = Table(
    "evidence",
    metadata,
    Column("trial", Integer, primary_key=True),
    Column("first_episode", Integer, primary_key=True),
    Column("outcomes", LargeBinary, nullable=False),
    Column("episodes", Integer),
    Column("columns", OptionalJSON),
)
audit_events = Table(
    "audit_events",
    metadata,
    Column("id", Integer, primary_key=True, autoincrement=False),
    Column("time", Text, nullable=False, index=True),
    Column("kind", Text, nullable=False),
    Column("actor", Text, nullable=False),
    Column("version", Integer, index=True),
    Column("deployed", Integer, nullable=False),
    Column("reason", Text, nullable=False),
    Column("writes", Text, nullable=False),
    Column("previous_hash", Text, nullable=False),
    Column("hash", Text, nullable=False),
)
leases = Table(
    "leases",
    metadata,
    Column("role", Text, primary_key=True),
    Column("holder", Text, nullable=False),
    Column("expires_at", Double, nullable=False),
)
tokens = Table(
    "tokens",
    metadata,
    Column("name", Text, primary_key=True),
    Column("role", Text, nullable=False),
    Column("sha256", Text, nullable=False),
    Column("created_at", Double, nullable=False),
    Column("revoked", Boolean, nullable=False),
)
breaches = Table(
    "breaches",
    metadata,
    Column("number", Integer, primary_key=True, autoincrement=False),
    Column("version", Integer, nullable=False),
    Column("description", Text, nullable=False),
    Column("value", Double),
    Column("reward_range", OptionalJSON),
    Column("dismissed", Boolean, nullable=False),
)
notes = Table(
    "notes",
    metadata,
    Column("topic", Text, primary_key=True),
    Column("content", JSON, nullable=False),
)

TABLE_OF: dict[type[Row], Table] = {
    Head: head,
    Version: versions,
    Floor: floors,
    Trial: trials,
    CalibrationTrial: trials,
    Token: tokens,
    Breach: breaches,
}
AUDITED = tuple(dict.fromkeys(TABLE_OF.values()))
