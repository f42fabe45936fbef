"""However spar is installed, it takes only the name `spar`, and works beside a user's modules of its folders' names."""

import json
import os
import shutil
import subprocess
import sys
import sysconfig

import pytest

from tests import rig, tasks

PROGRAM = "import spar; print(spar.__file__, spar.certify_returns([1] * 99, floor=0.5, return_range=(0, 1)).verdict)"


def run(*words, **options):
    done = subprocess.run(list(map(str, words)), capture_output=True, text=True, **options)
    assert done.returncode == 0, done.stderr
    return done.stdout


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    folder = tmp_path_factory.mktemp("packaging") / "checkout"
    shutil.copytree(
        rig.ROOT, folder, symlinks=True, ignore=shutil.ignore_patterns(".venv", ".git", ".*_cache", "__pycache__")
    )
    for words in (
        ["init"],
        ["add", "."],
        ["-c", "user.name=test", "-c", "user.email=test@example.com", "commit", "-m", "."],
    ):
        run("git", *words, cwd=folder)
    return folder


@pytest.mark.parametrize("way", ["source archive", "git", "checkout", "editable"])
def test_it_installs_one_name_and_runs_a_user_s_simulators(tmp_path, checkout, way):
    run(sys.executable, "-m", "venv", "--without-pip", venv := tmp_path / "venv")
    python, site = venv / "bin" / "python", next(venv.glob("lib/*/site-packages"))
    # It borrows the libraries of the tests' own environment, but none of its .pth files, so not that spar.
    (site / "zz_libraries.pth").write_text(sysconfig.get_path("purelib"))
    what = {"git": [f"git+{checkout.as_uri()}"], "checkout": [checkout], "editable": ["-e", checkout]}.get(way)
    if what is None:
        run(
            sys.executable, "-m", "build", "--no-isolation", "--outdir", tmp_path, checkout
        )  # the wheel, from the archive
        what = list(tmp_path.glob("*.whl"))
    run(python, "-m", "pip", "install", "--no-deps", "--no-index", "--no-build-isolation", "--ignore-installed", *what)

    names = ("controller", "training", "certification", "policy_server", "tests", "benchmarks")
    found = f"import importlib.util as u; print([n for n in {names} if u.find_spec(n)])"
    clean = {"env": {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}}
    assert run(python, "-c", found, cwd=site, **clean).strip() == "[]"
    for file in ("controller.py", "controller/pid.py", "training/cart.py"):
        (module := (folder := tmp_path / file.replace("/", "-").removesuffix(".py")) / file).parent.mkdir(parents=True)
        module.write_text((rig.ROOT / "tests" / "tasks.py").read_text())
        policy, env = (
            tasks.save(tasks.linear(1), folder / "p.onnx"),
            file.removesuffix(".py").replace("/", ".") + ":Copy",
        )
        options = "--env", env, "--floor", 6, "--return-range", 0, 10, "--workers", 1, "--json"
        assert (
            json.loads(run(venv / "bin" / "spar", "certify", policy, *options, cwd=folder, **clean))["verdict"]
            == "pass"
        )
        location, verdict = run(python, "-c", PROGRAM, cwd=folder, **clean).split()
        assert (location.startswith(str(checkout if way == "editable" else site)), verdict) == (True, "pass")
    run(venv / "bin" / "spar", "init", "--policy", policy, *options[:7], cwd=folder, **clean)  # it needs the migrations
    run(venv / "bin" / "spar", "report", cwd=folder, **clean)  # and this the page's files
