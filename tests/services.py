"""Real servers for the tests, each on loopback."""

import os
import shutil
import subprocess
import sys
import tempfile
import threading
from contextlib import contextmanager
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import psycopg
import pytest

from tests import rig


def program(name):
    """Without it a test is skipped. `.ci/run` installs them all, and lets none be missing."""
    folders = [*map(str, Path("/usr/lib/postgresql").glob("*/bin")), str(Path(sys.prefix, "programs", "bin"))]
    found = shutil.which(name, path=os.pathsep.join([os.environ["PATH"], *folders]))
    if not found:
        (pytest.fail if name in os.environ.get("REQUIRED_PROGRAMS", "").split() else pytest.skip)(f"no {name}")
    return found


@contextmanager
def started(command, ready, **options):
    process = subprocess.Popen(list(map(str, command)), start_new_session=True, **options)
    try:
        rig.eventually(lambda: process.poll() is not None or ready(), seconds=150, pause=0.2)
        assert process.poll() is None
        yield process
    finally:
        if process.poll() is None:
            process.terminate()
            process.wait(60)


class Postgres:
    def __init__(self, folder):
        self._folder, self._port, self._databases = folder, rig.free_port(), 0
        self._user = {"user": "nobody"} if os.geteuid() == 0 else {}  # it refuses to run as root
        if self._user:
            shutil.chown(folder, "nobody")
        self._run("initdb", "--username=spar", "--auth=trust", "--encoding=UTF8", "--no-locale", "--no-sync")

    def start(self):
        options = f"-p {self._port} -h 127.0.0.1 -k {self._folder}"
        self._run("pg_ctl", "start", "--wait", "--log", self._folder / "log", "--options", options)

    def stop(self):
        self._run("pg_ctl", "stop", "--wait", "--mode=immediate")

    def new_database(self):
        self._databases += 1
        url = f"postgresql://spar:hunter2@127.0.0.1:{self._port}"
        with psycopg.connect(f"{url}/postgres", autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE ledger{self._databases}")
        return f"{url}/ledger{self._databases}"

    def _run(self, name, *arguments):
        command = [program(name), "--pgdata", self._folder / "data", *arguments]
        subprocess.run(command, check=True, cwd=self._folder, stdout=subprocess.DEVNULL, **self._user)


@contextmanager
def postgres():
    with tempfile.TemporaryDirectory() as folder:
        (server := Postgres(Path(folder))).start()
        try:
            yield server
        finally:
            server.stop()


@contextmanager
def minio(folder):
    """Gives the variables that reach it. It has the bucket `bucket`."""
    (folder / "bucket").mkdir(parents=True)
    address = f"127.0.0.1:{rig.free_port()}"
    own = {
        "MINIO_ROOT_USER": "tester",
        "MINIO_ROOT_PASSWORD": "for-tests",
        "MINIO_UPDATE": "off",
        "HOME": str(folder.parent),
    }
    command = [program("minio"), "server", folder, "--address", address, "--quiet"]
    with started(
        command, lambda: rig.answers(f"http://{address}/minio/health/cluster"), env=own | {"MINIO_BROWSER": "off"}
    ):
        yield {
            "AWS_ENDPOINT_URL": f"http://{address}",
            "AWS_ACCESS_KEY_ID": "tester",
            "AWS_SECRET_ACCESS_KEY": "for-tests",
            "AWS_REGION": "us-east-1",
        }


@contextmanager
def mlflow_server(folder, port):
    command = [
        Path(sys.executable).with_name("mlflow"),
        "server",
        "--host",
        "127.0.0.1",
        "--port",
        port,
        "--workers",
        1,
    ]
    command += ["--backend-store-uri", f"sqlite:///{folder}/store.db", "--artifacts-destination", folder / "artifacts"]
    environment = os.environ | {"MLFLOW_SERVER_ENABLE_JOB_EXECUTION": "false", "MLFLOW_MODEL_CATALOG_URI": ""}
    environment.pop("MLFLOW_TRACKING_URI", None)
    url = f"http://127.0.0.1:{port}/health"
    with started(command, lambda: rig.answers(url), cwd=folder, env=environment) as process:
        yield
        os.killpg(process.pid, 15)
    rig.eventually(lambda: not rig.answers(url))


@contextmanager
def ray_cluster():
    """Gives its address, and the variables that keep Ray on loopback."""
    with tempfile.TemporaryDirectory() as folder:
        # Without this file, Ray asks the clouds' metadata services where it runs, even with its statistics off.
        Path(folder, "ray_bootstrap_config.yaml").write_text("cluster_name: tests\n")
        quiet = {"HOME": folder, "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_AUTH_MODE": "disabled"}
        port, ray = rig.free_port(), Path(sys.executable).with_name("ray")
        command = [ray, "start", "--head", "--block", "--node-ip-address=127.0.0.1", f"--port={port}", "--num-cpus=2"]
        command += ["--disable-usage-stats", "--include-dashboard=false", f"--temp-dir={folder}"]
        command += ["--object-store-memory=100000000"]
        with started(command, Path(folder, "ray_current_cluster").exists, env=os.environ | quiet):
            yield f"127.0.0.1:{port}", quiet


@contextmanager
def receiver():
    """An HTTP server that keeps each POST that it takes as (path, headers, body). It answers with its `status`."""

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            body, status = self.rfile.read(int(self.headers["content-length"])), server.status
            (server.taken if status == 200 else server.refused).append((self.path, self.headers, body))
            self.send_response(status)
            self.end_headers()

        def log_message(self, *_):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.taken, server.refused, server.status, server.url = [], [], 200, f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
