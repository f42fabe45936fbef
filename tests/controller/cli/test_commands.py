import os
import signal
import socket
import sqlite3
import subprocess
import sys
from contextlib import closing
from datetime import UTC, datetime

import pytest

from spar import Client
from tests import graphs, rig, tasks
from tests.rig import spar

COPY = ["--env", "tests.tasks:Copy", "--return-range", 0, 10]


def policy(folder, gain):
    return tasks.save(tasks.linear(gain), folder / f"gain {gain}.onnx")


def test_a_new_users_first_day(tmp_path, monkeypatch):
    folder = tmp_path / "workspace"
    made = spar("init", "--policy", policy(tmp_path, 0.3), *COPY, "--dir", folder, "--json")
    assert (made.json["deployed"]["certified"], 6.1 < made.json["floor"] < 6.5) == (False, True)
    monkeypatch.setenv("SPAR_DIR", str(folder))
    with rig.serving(folder, "up", "--no-train") as (up, url), Client(url) as client:
        assert spar("serve", "--port", url.rpartition(":")[2]).returncode == 2
        refused = spar("submit", policy(tmp_path, 0), "--wait", "--json")
        assert (refused.returncode, refused.json["verdict"]) == (1, "fail")
        passed = spar("submit", policy(tmp_path, 0.9), "--wait", "--json")
        assert (passed.returncode, passed.json["version"], passed.json["verdict"]) == (0, 3, "pass")
        assert spar("status", "--json").json["candidates"][-1]["state"] == "awaiting_approval"
        assert [spar(*act).returncode for act in (["approve", 2], ["approve", 9], ["pause"], ["approve", 3])] == [
            1,
            2,
            0,
            1,
        ]
        assert spar("resume").returncode == spar("approve", 3, "--reason", "\x1b[2Jlooks good").returncode == 0
        rig.eventually(lambda: client.start([1.0]).version == 3)
        while_three = datetime.now(UTC).isoformat()
        assert spar("rollback", "--json").json["deployed"] == 1
        rig.eventually(lambda: client.start([1.0]).version == 1)
        assert spar("submit", policy(tmp_path, 0.9)).returncode == 1
        assert spar("clear", 3).returncode == spar("reject", 3).returncode == 0

        os.killpg(up.pid, signal.SIGINT)
        assert up.wait(60) == 0
        with pytest.raises(ProcessLookupError):
            os.killpg(up.pid, 0)

    assert spar("audit", "show", "--at", while_three, "--json").json["deployed"] == 3
    assert "\\x1b[2Jlooks good" in spar("audit", "show").stdout
    assert len(spar("audit", "export").stdout.splitlines()) == spar("audit", "verify", "--json").json["events"]
    assert spar("export", 1).returncode == 1
    assert spar("export", 3, "--out", tmp_path / "three").returncode == 0
    assert spar("verify", tmp_path / "three", "--json").json["lower_bound"] == passed.json["lower_bound"]
    tasks.save(tasks.linear(5), tmp_path / "three" / "policy.onnx")
    assert spar("verify", tmp_path / "three").returncode == 1

    spent = spar("status", "--json").json["risk"]["spent"]
    assert 5 < spar("plan", policy(tmp_path, 0.9), "--json").json["episodes"] < 25
    assert spar("calibrate", "--floor", 7, "--json").json["risk"]["spent"] == spent
    assert spar("calibrate", "--json").json["risk"]["spent"] > spent
    with closing(sqlite3.connect(folder / "ledger.db")) as ledger, ledger:
        ledger.execute("UPDATE audit_events SET reason = 'nothing happened' WHERE kind = 'rolled_back'")
    assert spar("audit", "verify").returncode == 1


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["--policy", "README.md", *COPY], "not a readable ONNX model"),
        (["--policy", "{policy}", "--env", "Hopper-v5"], "observations have shape [11]"),
        (["--policy", "{policy}", "--env", "Hoper-v5"], "Hoper"),
        (["--policy", "{policy}", "--env", "tests.tasks:Copy"], "--return-range"),
        (["--policy", "{policy}", *COPY, "--floor", 11], "under the top"),
        (["--policy", "{policy}", "--env", "tests.tasks:Copy", "--return-range", 0, 2], "outside the declared range"),
        (["--dataset", "README.md", *COPY], "lacks the column"),
        ([*COPY], "--policy"),
    ],
)
def test_a_bad_init_gives_one_message_and_leaves_nothing(tmp_path, arguments, cause):
    file = policy(tmp_path, 1)
    done = spar("init", *(str(word).format(policy=file) for word in arguments), "--dir", tmp_path / "new")
    assert (done.returncode, len(done.stderr.splitlines()), done.stdout) == (2, 1, "")
    assert cause in done.stderr
    assert list(tmp_path.iterdir()) == [file]


def test_other_bad_input_changes_nothing(workspace):
    def refused(*arguments):
        done = spar(*arguments, "--dir", workspace.folder)
        assert (done.returncode, len(done.stderr.splitlines())) == (2, 1)
        return done.stderr

    assert "already exists" in refused("init", "--policy", "x")
    assert "ONNX" in refused("submit", "README.md")
    with socket.create_server(("127.0.0.1", 0)) as busy:
        assert "already in use" in refused("up", "--port", busy.getsockname()[1])
    (workspace.folder / "spar.toml").write_text("[gate]\nflor = 1")
    assert "gate.flor" in spar("status", "--dir", workspace.folder).stderr
    (workspace.folder / ".spar.toml.last-good").unlink()
    assert "gate.flor" in refused("approve", 1)
    assert workspace.ledger.state().revision == 2


@pytest.mark.parametrize(("floor", "verdict", "code"), [(5, "pass", 0), (9.9, "fail", 1), (8.99, "inconclusive", 3)])
def test_certify_exits_with_its_verdict(tmp_path, floor, verdict, code):
    (tmp_path / "returns.csv").write_text("return\n" + "9\n" * 50)
    terms = ["--floor", floor, "--return-range", 0, 10, "--json"]
    on_table = spar("certify", "--returns", "returns.csv", *terms, cwd=tmp_path)
    in_simulator = spar("certify", policy(tmp_path, 0.8), *COPY[:2], *terms, "--max-episodes", 20, "--seed", 0)
    for done in (on_table, in_simulator):
        assert (done.returncode, done.json["verdict"]) == (code, verdict)
        assert {"lower_bound", "floor", "delta", "episodes", "mean"} <= done.json.keys()


def test_certify_takes_requirements_and_writes_a_folder_that_verifies(tmp_path):
    more = ["--cvar", 0.2, 5, "--bad-event", "miss", 0.1, "--context", "left=7", "--out", tmp_path / "out"]
    done = spar("certify", policy(tmp_path, 0.9), *COPY, "--floor", 7, *more, "--json")
    assert [finding["met"] for finding in done.json["findings"]] == [True] * 3
    assert spar("verify", tmp_path / "out", "--json").json == done.json


def test_an_operators_commands_import_no_heavy_library(workspace):
    heavy = {"numpy", "torch", "mlflow", "onnxruntime", "alembic"}
    for arguments, unwanted in ((["--help"], heavy | {"pydantic", "sqlalchemy"}), (["status"], heavy)):
        command = [sys.executable, "-X", "importtime", "-m", "spar", *arguments]
        done = subprocess.run(command, cwd=workspace.folder, capture_output=True, text=True, check=True)
        assert not unwanted & {line.rpartition("|")[2].strip() for line in done.stderr.splitlines()}


def test_the_lines_that_an_unclear_graph_asks_for_work_for_init_and_certify(tmp_path):
    policy = tasks.save(graphs.summing("carry", "kept"), tmp_path / "policy.onnx")
    task = ["--env", "tests.tasks:Copy", "--return-range", 0, 10, "--floor", 1]
    refused = spar("init", "--policy", policy, *task, "--dir", tmp_path)
    assert refused.returncode == 2
    own = "# Mine.\n" + refused.stderr[refused.stderr.index("[policy]") :]
    (tmp_path / "spar.toml").write_text(own)
    assert spar("certify", policy, *task, "--settings", tmp_path / "spar.toml").returncode == 0
    assert spar("init", "--policy", policy, *task, "--dir", tmp_path).returncode == 0
    assert (tmp_path / "spar.toml").read_text().startswith(own)
    assert spar("status", "--dir", tmp_path, "--json").json["floor"] == 1
    assert spar("init", "--policy", policy, *task, "--dir", tmp_path).returncode == 2
