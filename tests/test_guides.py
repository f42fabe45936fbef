"""Each guide is run from its own text. Only its ports and the addresses of its servers are changed."""

import os
import re
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

from tests import rig, services


def follow(guide, folder, addresses=()):
    text, script = (rig.ROOT / "docs" / "guides" / f"{guide}.md").read_text(encoding="utf-8"), []
    changes = dict(addresses) | {port: str(rig.free_port()) for port in ("8000", "8001", "8400")}
    text = re.sub("|".join(map(re.escape, changes)), lambda match: changes[match[0]], text)
    for language, block in re.findall(r"```(\w+)\n(.*?)```", text, re.DOTALL):
        if language == "sh":
            script.append(block)
        else:
            (folder / block.split()[1]).write_text(block, encoding="utf-8")
    environment = os.environ | {"PATH": f"{Path(sys.executable).parent}:{os.environ['PATH']}", "no_proxy": "127.0.0.1"}
    with (folder / "output").open("w+") as output:
        command = ["bash", "-eu", "-c", "".join([*script, "wait"])]
        shell = subprocess.Popen(
            command, cwd=folder, env=environment, stdout=output, stderr=output, start_new_session=True
        )
        try:
            with suppress(subprocess.TimeoutExpired):
                shell.wait(400)
        finally:
            with suppress(ProcessLookupError):
                os.killpg(shell.pid, signal.SIGKILL)
    said = (folder / "output").read_text()
    assert (shell.wait(), "Traceback" in said) == (0, False), said
    return said


def test_the_robots_guide(tmp_path):
    said = follow("robot", tmp_path)
    before, after = map(float, re.findall(r"The robot averages (\d+\.\d)", said))
    assert after > before
    assert "Version 1 is deployed again" in said


def test_the_recommenders_guide(tmp_path):
    said = follow("recommender", tmp_path)
    assert ("Version 2 is deployed" in said, "give the same verdict again" in said) == (True, True)


def test_the_teams_guide(tmp_path, postgres):
    (store := tmp_path / "mlflow-server").mkdir()
    with services.mlflow_server(store, port := rig.free_port()):
        addresses = {
            "postgresql://spar@db.example.com/spar": postgres.new_database(),
            "https://mlflow.example.com": f"http://127.0.0.1:{port}",
        }
        said = follow("team", tmp_path, addresses)
    assert "Stopped, with exit code 1." in said
    assert re.search(r"promoted +2 +2 +token:on-call", said)
    assert said.count('"version":2') == 2
