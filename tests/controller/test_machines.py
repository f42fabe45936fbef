"""Several machines, each played by a folder of its own that holds only spar.toml."""

import os
import shutil
import subprocess
import sys
import time
from pathlib import Path

import numpy as np
import pytest

from spar import Client
from spar.certification.evidence.live import after
from spar.certification.outcomes import of_returns
from spar.controller import actions
from spar.controller.operator.status import status
from spar.errors import BadInput, SimulatorFault
from spar.workspace import Workspace
from tests import rig, services, tasks


@pytest.fixture(params=["folder", "s3"])
def shared(request, tmp_path, postgres, monkeypatch):
    monkeypatch.setenv("SPAR_STORAGE__LEDGER", postgres.new_database())
    monkeypatch.setenv("SPAR_STORAGE__LAG_SECONDS", "3")
    monkeypatch.setenv("SPAR_STORAGE__FILES", "s3://bucket/team" if request.param == "s3" else str(tmp_path / "share"))
    if request.param == "folder":
        yield
        return
    with services.minio(tmp_path / "minio") as variables:
        for name, value in variables.items():
            monkeypatch.setenv(name, value)
        yield


def machine(workspace, name):
    (folder := workspace.folder.with_name(name)).mkdir()
    shutil.copy(workspace.folder / "spar.toml", folder)
    return folder


@pytest.mark.usefixtures("shared")
def test_a_policy_reaches_other_machines_and_their_episodes_raise_an_alarm(tmp_path):
    workspace = rig.make_workspace(tmp_path / "home")
    assert "hunter2" not in (workspace.folder / "spar.toml").read_text()
    with (
        rig.serving(machine(workspace, "one")) as (_, url),
        rig.serving(machine(workspace, "other")) as (_, other_url),
        Client(url) as one,
        Client(other_url) as other,
    ):
        rig.promote(workspace)
        rig.eventually(lambda: one.decide([1.0]).version == other.decide([1.0]).version == 2)
        with rig.controlling(machine(workspace, "controller")):
            while workspace.ledger.state().head.incumbent == 2:  # the second version does badly, and the first well
                reply = other.step(one.start([1.0]), [1.0], 0.25)
                one.end(reply, [1.0], 0.5 if reply.version == 2 else 7, terminated=True)
                time.sleep(0.05)
            rig.eventually(lambda: one.decide([1.0]).version == other.decide([1.0]).version == 1)
    late = Workspace(machine(workspace, "late"))  # it takes the join over, with none of the joiner's files

    def whole():
        return [episode.rewards.tolist() for episode in rig.joined(late) if episode.complete and episode.version == 2]

    rig.eventually(lambda: len(whole()) >= 20 and not workspace.store.names("open"))
    assert {*map(tuple, whole())} == {(0.25, 0.5)}


def test_actions_go_on_while_the_database_is_down_and_all_recovers(tmp_path, postgres, monkeypatch):
    monkeypatch.setenv("SPAR_STORAGE__LEDGER", postgres.new_database())
    workspace = rig.make_workspace(tmp_path)
    rig.promote(workspace)
    with rig.serving(tmp_path) as (_, url), rig.controlling(tmp_path) as (process, _), Client(url, retries=0) as client:
        postgres.stop()
        try:
            refusal = rig.spar("rollback", "--dir", tmp_path)
            assert (refusal.returncode, "cannot be used" in refusal.stderr, "hunter2" in refusal.stderr) == (
                1,
                True,
                False,
            )
            for _ in range(20):
                client.end(reply := client.start([1.0]), [1.0], 0, terminated=True)
                assert reply.version == 2
        finally:
            postgres.start()
        rig.eventually(lambda: "returns_dropped" in rig.kinds(workspace))
        rig.eventually(lambda: not status(workspace)["troubles"])
        assert process.poll() is None


def test_a_second_workspace_cannot_take_a_store_that_has_no_episodes_yet(tmp_path, monkeypatch):
    monkeypatch.setenv("SPAR_STORAGE__FILES", str(tmp_path / "share"))
    rig.make_workspace(tmp_path / "first")
    with pytest.raises(BadInput, match="already holds"):
        rig.make_workspace(tmp_path / "second")


def test_a_damaged_policy_is_made_again_from_its_spare(workspace):
    rig.promote(workspace)
    (path := workspace.folder / "policies" / rig.version(workspace, 1).digest / "policy.onnx").write_bytes(b"junk")
    assert actions.rollback(workspace, None, "", "test").head.incumbent == 1
    assert path.read_bytes() == (workspace.folder / "first.onnx").read_bytes()


def test_live_evidence_that_comes_back_in_another_order_is_not_resumed():
    outcomes = of_returns(np.arange(5.0), (0, 10))
    assert np.concatenate(list(after(outcomes[:3], [outcomes[:2], outcomes[2:]])))["return"].tolist() == [3, 4]
    with pytest.raises(SimulatorFault):
        list(after(outcomes[1:3], [outcomes]))


def test_ray_gives_the_same_certificate_as_local_workers(tmp_path):
    policy = tasks.save(tasks.linear(0.6), tmp_path / "policy.onnx")
    flags = ["--env", "tests.tasks:Copy", "--return-range", 0, 10, "--floor", 7.5, "--seed", 3, "--json"]
    local = rig.spar("certify", policy, *flags, "--workers", 1).json
    with services.ray_cluster() as (address, quiet):
        remote = rig.spar("certify", policy, *flags, "--workers", 2, "--ray", address, env=os.environ | quiet).json
    assert (remote, local["verdict"]) == (local, "pass")


def test_the_manifests_are_valid():
    validate = Path(sys.executable).with_name("kubernetes-validate")
    subprocess.run([validate, "--strict", "deploy/kubernetes.yaml"], check=True)
    compose = [services.program("docker-compose"), "--file", "deploy/compose.yaml", "config", "--quiet"]
    subprocess.run(compose, check=True, env=os.environ | {"POSTGRES_PASSWORD": "for-tests"})
