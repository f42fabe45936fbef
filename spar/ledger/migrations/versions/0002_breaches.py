"""Episodes that fell outside a declared range are remembered, evidence names its columns, and versions are compared."""

from alembic import op
from sqlalchemy import JSON, Boolean, Column, Double, Integer, Text

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.add_column("evidence", Column("episodes", Integer))
    op.add_column("evidence", Column("columns", JSON))
    op.execute("UPDATE evidence SET episodes = length(outcomes) / 46")  # the bytes in a row of the first columns
    op.add_column("head", Column("halt_unsure", Boolean))
    op.add_column("head", Column("split", JSON))
    for name in ("mean", "lift", "lift_lower_bound", "margin"):
        op.add_column("versions", Column(name, Double))
    op.add_column("versions", Column("asked_margin", Text))
    op.add_column("versions", Column("per_unit", Boolean))
    op.add_column("versions", Column("parent", Integer))
    for name in ("stages", "passed", "split"):
        op.add_column("versions", Column(name, JSON))
    op.create_table(
        "breaches",
        Column("number", Integer, primary_key=True, autoincrement=False),
        Column("version", Integer, nullable=False),
        Column("description", Text, nullable=False),
        Column("value", Double),
        Column("reward_range", JSON),
        Column("dismissed", Boolean, nullable=False),
        Column("episode_id", Text),
        Column("metric", Text),
    )
