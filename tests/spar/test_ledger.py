import sqlite3
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from functools import partial

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from spar.errors import BadInput, Refused
from spar.ledger import Ledger, lease, schema
from spar.ledger.submission import submit
from tests.rig import eventually


def run_sql(workspace, statement):
    with closing(sqlite3.connect(workspace.folder / "ledger.db")) as connection, connection:
        connection.execute(statement)


def test_the_migrations_make_the_schema(workspace):
    with workspace.ledger.transaction() as connection:
        context = MigrationContext.configure(connection)
        assert context.get_current_revision() == schema.REVISION
        assert compare_metadata(context, schema.metadata) == []


def test_a_ledger_from_a_newer_spar_is_refused(workspace):
    run_sql(workspace, "UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(BadInput, match="newer spar"):
        Ledger(workspace.folder / "ledger.db")


@pytest.mark.parametrize(
    "statement",
    [
        "UPDATE audit_events SET actor = 'someone' WHERE id = 1",
        "UPDATE audit_events SET reason = 'other' WHERE id = 3",
        "DELETE FROM audit_events WHERE id = 2",
        "DELETE FROM audit_events WHERE id = 3",
        "UPDATE versions SET state = 'awaiting_approval' WHERE number = 2",
        "UPDATE head SET incumbent = 2",
        "UPDATE floors SET value = 0",
        "UPDATE floors SET terms = 'x'",
    ],
)
def test_verification_finds_an_edit(workspace, statement):
    workspace.ledger.apply(partial(submit, digest="abc", origin="test"), "test")
    assert workspace.ledger.verify()["id"] == 3
    run_sql(workspace, statement)
    with pytest.raises(Refused):
        workspace.ledger.verify()


def test_writers_at_once_each_see_the_others_change(workspace):
    def write(number):
        Ledger(workspace.folder / "ledger.db").apply(partial(submit, digest=str(number), origin="test"), "test")

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(write, range(16)))
    assert list(workspace.ledger.state().versions) == list(range(1, 18))
    assert workspace.ledger.verify()["id"] == 18


def test_a_role_has_one_holder_until_its_lease_expires(workspace):
    run_sql(workspace, "INSERT INTO leases VALUES ('controller', 'a dead process', 1e12)")
    with lease.Lease(workspace.ledger, "controller") as second:
        assert not second.held
        run_sql(workspace, "UPDATE leases SET expires_at = 0")
        eventually(lambda: second.held)
    assert lease.roles_held(workspace.ledger) == []
