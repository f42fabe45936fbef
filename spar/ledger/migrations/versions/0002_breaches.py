"""Episodes that fell outside a declared range are remembered."""

from alembic import op
from sqlalchemy import JSON, Boolean, Column, Double, Integer, Text

revision = "0002"
down_revision = "0001"


def upgrade() -> None:
    op.create_table(
        "breaches",
        Column("number", Integer, primary_key=True, autoincrement=False),
        Column("version", Integer, nullable=False),
        Column("description", Text, nullable=False),
        Column("value", Double),
        Column("reward_range", JSON),
        Column("dismissed", Boolean, nullable=False),
    )
