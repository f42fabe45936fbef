"""What docs/architecture.md says: a kind of action, or a source of evidence, is one new file and one changed line."""

import json
import os
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import onnxruntime
import pytest

from tests import rig, tasks

LAMPS = """
import gymnasium

class Lamps(gymnasium.Env):
    observation_space, action_space = gymnasium.spaces.Box(-1, 1, (2,)), gymnasium.spaces.MultiBinary(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.x = self.np_random.uniform(-1, 1, 2).astype("f")
        return self.x, {}

    def step(self, action):
        assert self.action_space.contains(action)
        return self.x, float((action == (self.x > 0)).mean()), True, False, {}
"""
SERVE = """
import sys, pathlib, starlette.testclient, spar.workspace, spar.policy_server.http.app as app
with starlette.testclient.TestClient(app.create_app(spar.workspace.Workspace(pathlib.Path()))) as client:
    print(client.post("/v1/act", json={"observation": [0.5, -0.5]}).text)
"""


@pytest.fixture
def extended(tmp_path):
    """Changes a copy of spar, and gives a way to run Python with it."""
    package = shutil.copytree(rig.ROOT / "spar", tmp_path / "copy" / "spar")

    def python(*words):
        environment = os.environ | {"PYTHONPATH": os.pathsep.join([str(package.parent), str(rig.ROOT)])}
        done = subprocess.run([sys.executable, *map(str, words)], cwd=tmp_path, env=environment, capture_output=True)
        assert done.returncode == 0, done.stderr.decode()
        return json.loads(done.stdout)

    def extend(file, folder, changed, old, new):
        shutil.copy(Path(__file__).with_name(file), package / folder)
        text = (package / changed).read_text()
        assert text.count(old) == 1
        (package / changed).write_text(text.replace(old, new))
        return lambda *words: python("-m", "spar", *words, "--json"), python

    return extend


def test_a_new_kind_of_action_is_certified_served_and_exported(tmp_path, extended):
    folder = "policy/actions"
    spar, python = extended(
        "switches.py", folder, f"{folder}/__init__.py", "_NAMES = (", '_NAMES = ("switches:Switches", '
    )
    (tmp_path / "lamps.py").write_text(LAMPS)
    first, better = (tasks.save(tasks.linear(sign * np.eye(2)), tmp_path / f"{sign}.onnx") for sign in (-1, 1))
    spar("init", "--policy", first, "--env", "lamps:Lamps", "--floor", 0.7, "--return-range", 0, 1)
    assert spar("submit", better, "--wait")["verdict"] == "pass"
    spar("approve", 2)
    assert python("-c", SERVE)["action"] == [1, 0]
    spar("export", "--out", "out")
    session = onnxruntime.InferenceSession(tmp_path / "out" / "policy.onnx")
    assert session.run(None, {"obs": np.float32([[0.5, -0.5]])})[0].tolist() == [[1, 0]]


def test_a_new_source_of_evidence_plans_and_certifies(tmp_path, extended):
    line = '    "cautious": SourceTraits(simulated=True),\n'
    spar, _ = extended("cautious.py", "certification/evidence", "settings.py", "SOURCES = {\n", "SOURCES = {\n" + line)
    (tmp_path / "spar.toml").write_text('[gate]\nevidence = "cautious"')
    first, better = (tasks.save(tasks.linear(gain), tmp_path / f"{gain}.onnx") for gain in (0.3, 1))
    spar("init", "--policy", first, "--env", "tests.tasks:Copy", "--floor", 6, "--return-range", 0, 10)
    assert spar("plan", better)["episodes"] > 0
    assert spar("submit", better, "--wait")["source"] == "cautious"
    spar("export", 2, "--out", "out")
    assert spar("verify", "out")["mean"] == pytest.approx(9)
