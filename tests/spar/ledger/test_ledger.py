import os
import shutil
import subprocess
from concurrent.futures import ThreadPoolExecutor
from datetime import UTC, datetime, timedelta, timezone
from functools import partial

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext
from sqlalchemy import MetaData

from spar.controller import actions
from spar.errors import BadInput, Refused
from spar.ledger import Ledger, lease, schema
from spar.ledger.engines import engine_for
from spar.ledger.submission import submit
from spar.workspace import Workspace
from tests import rig
from tests.rig import eventually

pytestmark = pytest.mark.usefixtures("database")


def run_sql(workspace, statement):
    with workspace.ledger.transaction(write=True) as connection:
        connection.exec_driver_sql(statement)


def add_version(ledger, digest):
    return ledger.apply(partial(submit, digest=digest, origin="test"), "test")


def test_the_migrations_bring_a_released_ledger_to_the_schema(tmp_path):
    shutil.unpack_archive(rig.ROOT / "tests" / "stored" / "format-1.tar.xz", tmp_path, filter="data")
    place, released = os.environ.get("SPAR_STORAGE__LEDGER") or tmp_path / "copy.db", MetaData()
    with engine_for(tmp_path / "ledger.db").begin() as source, engine_for(place).begin() as target:
        released.reflect(source)
        for table in released.tables.values():
            for column in table.columns:
                column.type, column.autoincrement = column.type.as_generic(), False
            table.create(target)
            for row in source.execute(table.select()).mappings():
                target.execute(table.insert(), {k: v for k, v in row.items() if v is not None})
    with (ledger := Ledger(place)).transaction() as connection:
        context = MigrationContext.configure(connection)
        assert context.get_current_revision() == schema.REVISION
        assert compare_metadata(context, schema.metadata) == []
    assert ledger.verify()["id"] == ledger.state().revision > 3


def test_a_ledger_from_a_newer_spar_is_refused(workspace):
    run_sql(workspace, "UPDATE alembic_version SET version_num = '9999'")
    with pytest.raises(BadInput, match="newer spar"):
        Workspace(workspace.folder).ledger.state()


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
        "UPDATE floors SET terms = '1'",
    ],
)
def test_verification_finds_an_edit(workspace, statement):
    add_version(workspace.ledger, "abc")
    assert workspace.ledger.verify()["id"] == 3
    run_sql(workspace, statement)
    with pytest.raises(Refused):
        workspace.ledger.verify()


def test_writers_at_once_each_see_the_others_change(workspace):
    def write(number):
        add_version(Workspace(workspace.folder).ledger, str(number))

    with ThreadPoolExecutor(8) as pool:
        list(pool.map(write, range(16)))
    assert list(workspace.ledger.state().versions) == list(range(1, 18))
    assert workspace.ledger.verify()["id"] == 18


def test_a_role_has_one_holder_until_its_lease_expires(workspace):
    run_sql(workspace, "INSERT INTO leases VALUES ('controller', 'elsewhere 1 a', 1e12)")
    with lease.Lease(workspace.ledger, "controller") as second:
        assert not second.held
        run_sql(workspace, "UPDATE leases SET expires_at = 0")
        eventually(lambda: second.held)
    assert lease.roles_held(workspace.ledger) == []


def test_a_holder_that_died_on_this_machine_is_replaced_at_once(workspace):
    with subprocess.Popen(["sleep", "60"]) as process:
        run_sql(workspace, f"INSERT INTO leases VALUES ('controller', '{lease._machine()} {process.pid} a', 1e12)")
        assert lease.roles_held(workspace.ledger) == ["controller"]
        process.kill()
    with lease.Lease(workspace.ledger, "controller") as second:
        assert second.held


def test_an_earlier_head_shows_a_tail_that_was_cut_off_with_its_rows(workspace):
    earlier = workspace.ledger.verify()["hash"]
    add_version(workspace.ledger, "abc")
    head = workspace.ledger.verify(earlier)["hash"]
    run_sql(workspace, "DELETE FROM audit_events WHERE id = 3")
    run_sql(workspace, "DELETE FROM versions WHERE number = 2")
    assert workspace.ledger.verify()["id"] == 2
    with pytest.raises(Refused, match="cut short"):
        workspace.ledger.verify(head)


def test_the_log_says_which_version_served_at_a_time(workspace):
    moments = [datetime(2000, 1, 1, tzinfo=UTC), datetime.now(timezone(timedelta(hours=9)))]
    rig.promote(workspace)
    moments.append(datetime.now(timezone(timedelta(hours=-7))))
    actions.rollback(workspace, None, "", "test")
    assert list(map(workspace.ledger.deployed_at, [*moments, datetime.now(UTC)])) == [None, 1, 2, 1]


def test_a_reader_that_follows_sees_what_a_new_one_does(workspace):
    follower = Workspace(workspace.folder).ledger
    for step in (lambda: rig.promote(workspace), lambda: actions.rollback(workspace, None, "", "test")):
        follower.state()
        step()
        assert follower.state() == Workspace(workspace.folder).ledger.state()
