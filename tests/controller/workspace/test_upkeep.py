import shutil
import time

import numpy as np
import pytest

from spar.controller import actions
from spar.controller.monitor import Monitor
from spar.controller.rules import promotion
from spar.controller.workspace import backup, retention
from spar.errors import BadInput
from spar.training import checkpoints
from spar.workspace import Workspace
from tests import rig, tasks


def episodes(workspace):
    return [episode.rewards.tolist() for episode in rig.joined(workspace)]


def test_a_backup_moves_a_running_workspace_to_shared_storage_and_back(workspace, tmp_path, postgres, monkeypatch):
    rig.promote(workspace)
    with rig.served(workspace) as client:
        rig.play(client, tasks.Copy(), 0)
    with rig.served(workspace) as client:
        rig.play(client, tasks.Copy(), 1)
        assert rig.spar("backup", tmp_path / "one.tar", "--dir", tmp_path).returncode == 0
    head, played = workspace.ledger.verify()["hash"], episodes(workspace)
    with monkeypatch.context() as patch:
        patch.setenv("SPAR_STORAGE__LEDGER", postgres.new_database())
        patch.setenv("SPAR_STORAGE__FILES", str(tmp_path / "share"))
        assert rig.spar("restore", tmp_path / "one.tar", "--dir", tmp_path / "moved", "--json").json["paused"]
        with pytest.raises(BadInput, match="already holds"):
            backup.restore(tmp_path / "one.tar", tmp_path / "twice")
        assert not (tmp_path / "moved" / "ledger.db").exists()
        backup.back_up(Workspace(tmp_path / "moved"), tmp_path / "two.tar", experience=True)
    again = backup.restore(tmp_path / "two.tar", tmp_path / "again")
    assert again.ledger.verify(head)["kind"] == "restored"
    assert (episodes(again), len(played)) == (played, 2)
    assert np.array_equal(*(np.concatenate(w.ledger.evidence(1)) for w in (again, workspace)))
    assert again.ledger.state().head.risk_spent == workspace.ledger.state().head.risk_spent
    assert actions.rollback(again, None, "", "test").head.incumbent == 1


def test_a_backup_and_a_restore_overwrite_nothing_and_half_an_archive_leaves_nothing(workspace, tmp_path):
    backup.back_up(workspace, archive := tmp_path / "b.tar", experience=False)
    for overwrite in (lambda: backup.back_up(workspace, archive, False), lambda: backup.restore(archive, tmp_path)):
        with pytest.raises(BadInput, match="already exists"):
            overwrite()
    content = archive.read_bytes()
    for end in (100, len(content) // 2, content.index(b"spares/")):
        archive.write_bytes(content[:end])
        with pytest.raises(BadInput):
            backup.restore(archive, tmp_path / "new")
        assert not (tmp_path / "new").exists()


def test_retention_deletes_old_experience_but_none_that_is_unwatched_or_that_an_open_trial_needs(tmp_path, clock):
    workspace = rig.make_workspace(
        tmp_path, base={"task": {"return_range": (0, 10)}}, gate={"floor": 6, "evidence": "canary"}
    )

    def left():
        retention.prune(workspace, time.time() - 60)
        return [len(workspace.store.names(folder)) for folder in ("experience", "episodes")]

    with rig.served(workspace) as client:
        rig.play(client, tasks.Copy(), 0)
    clock.passes(3600)
    assert left() == [1, 0]
    joined = workspace.joined()
    rig.eventually(lambda: not joined.join(seal=True))
    assert left() == [0, 1]
    Monitor(workspace).tick()
    number = rig.offer(workspace, tasks.linear(0.9))
    rig.tick_until(rig.Controller(workspace), lambda: rig.version(workspace, number).trial)
    assert left() == [0, 1]
    actions.commit(workspace, promotion.Reject(number))
    assert (left(), episodes(workspace)) == ([0, 0], [])


@pytest.mark.usefixtures("database")
@pytest.mark.parametrize(
    "archive", sorted((rig.ROOT / "tests" / "stored").glob("format-*.tar.xz")), ids=lambda path: path.name
)
def test_a_workspace_of_each_released_format_opens_whole(archive, tmp_path):
    """Each holds a first policy, a deployed one that the trainer made, a token and three episodes. Never remake one."""
    workspace = backup.restore(archive, tmp_path)
    state = workspace.ledger.state()
    assert (state.incumbent.verdict, state.incumbent.origin, list(state.tokens)) == ("pass", "trainer", ["robot"])
    assert list(map(len, episodes(workspace))) == [10] * 3
    trial = workspace.ledger.trial(state.incumbent.trial)
    assert workspace.ledger.episodes_drawn(trial.number) == trial.result.episodes
    assert checkpoints.read(workspace.checkpoint)[0].updates > 0
    rig.spar("export", "--dir", tmp_path, "--out", tmp_path / "exported")
    assert rig.spar("verify", tmp_path / "exported").returncode == 0
    with rig.served(workspace) as client:
        client.headers["authorization"] = "Bearer secret-of-robot"
        assert rig.play(client, tasks.Copy(), 0)[0]["version"] == state.head.incumbent


def test_a_folder_that_the_first_release_exported_verifies(tmp_path):
    shutil.unpack_archive(rig.ROOT / "tests" / "stored" / "export-1.tar.xz", tmp_path, filter="data")
    assert rig.spar("verify", tmp_path / "version-2", "--json").json["verdict"] == "pass"
