"""Candidates, settings, clients and simulators that must not stop serving, watching or a rollback."""

import os
import resource
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, closing

import httpx
import numpy as np
import psutil
import pytest

from spar import Client
from spar.controller.loop import Controller
from tests import graphs, rig, tasks
from tests.outside.ways import BANDIT, canary_of, certify, env_of, table

WIDE = tasks.chain(("MatMul", np.ones((1, 900_000))), ("Relu",), ("MatMul", np.full((900_000, 1), 1e-6)))


def http_to(url):
    return httpx.Client(base_url=url, trust_env=False, timeout=120)


def log_of(folder, observations):
    actions = np.random.default_rng(0).normal(size=len(observations))
    columns = {"observation": observations, "action": observations + 0.3 * actions, "reward": [1] * len(actions)}
    return "--logs", table(folder / "log.csv", **columns, log_prob=0.285 - actions**2 / 2), "--horizon", 1


@pytest.mark.parametrize("model", [graphs.looping(), graphs.greedy()], ids=["time", "memory"])
def test_a_canary_that_overruns_keeps_no_other_request_waiting_and_fails(tmp_path, model):
    workspace = rig.make_workspace(
        tmp_path, base=BANDIT, gate={"floor": 0.5, "evidence": "canary", "canary_share": 0.5}
    )
    with (
        rig.serving(tmp_path) as (server, url),
        rig.controlling(tmp_path),
        http_to(url) as http,
        ThreadPoolExecutor(1) as pool,
    ):
        number, answered = canary_of(workspace, model), threading.Event()
        rig.eventually(
            lambda: http.post("/v1/act", json={"observation": [0], "episode_id": "a"}).json()["version"] == 2
        )
        (sandbox,) = [child for child in psutil.Process(server.pid).children() if "sandbox" in str(child.cmdline())]
        sandbox.suspend()  # so that the canary's request is sure to be open while the others are answered
        pinned = pool.submit(http.post, "/v1/act", json={"observation": [2], "episode_id": "a", "step": 1})
        pinned.add_done_callback(lambda _: answered.set())
        for _ in range(50):
            assert http.post("/v1/act", json={"observation": [2], "version": 1}).json()["version"] == 1
        assert not answered.is_set()
        sandbox.resume()
        assert "limits on time and memory" in pinned.result().json()["detail"]
        rig.eventually(
            lambda: http.post("/v1/act", json={"observation": [0]}) and rig.version(workspace, number).verdict
        )
    assert rig.version(workspace, number).verdict == "fail"


def test_a_rollback_gets_past_a_deployed_version_that_loops(workspace):
    rig.offer(workspace, graphs.looping())
    rig.settle(workspace)
    assert rig.spar("approve", 2, "--dir", workspace.folder).returncode == 0
    with rig.serving(workspace.folder) as (_, url), http_to(url) as http, ThreadPoolExecutor(1) as pool:
        assert [http.post("/v1/act", json={"observation": [x]}).status_code for x in (2, 1)] == [422, 200]
        stuck = pool.submit(http.post, "/v1/act/batch", json={"observations": [[2]] * 4000})
        assert rig.spar("rollback", "--dir", workspace.folder).returncode == 0
        assert stuck.result().status_code in (200, 503)
        assert rig.eventually(lambda: http.post("/v1/act", json={"observation": [2]}).json().get("version")) == 1


def test_a_candidate_that_loops_is_at_fault_at_submission_in_a_simulator_and_on_logs(tmp_path):
    options = "--env", "tests.tasks:Copy", "--workers", 1, "--floor", 6, "--return-range", 0, 10, "--json"
    always, sometimes = (tasks.save(graphs.looping(over), tmp_path / f"{over}.onnx") for over in (-1.0, 0.5))
    assert "took too long" in rig.spar("certify", always, *options, timeout=120).stderr
    simulated = rig.spar("certify", sometimes, *options, timeout=120).json
    logged = certify(
        tmp_path,
        graphs.looping(),
        *log_of(tmp_path, np.linspace(2, 0, 500)),
        "--exploration",
        "gaussian:0.3",
        floor=0.5,
    )
    assert (simulated["verdict"], simulated["policy_faults"] > 0) == ("fail", True)
    assert logged.returncode in (1, 3)


def test_a_wide_graph_is_run_a_few_rows_at_a_time(tmp_path):
    options = *log_of(tmp_path, np.linspace(0, 1, 1000)), "--exploration", "gaussian:0.3", "--return-range", 0, 1
    command = [rig.SPAR, "certify", tasks.save(WIDE, tmp_path / "wide.onnx"), *options, "--floor", 0.5]
    peak = "import resource, subprocess, sys; subprocess.check_call(sys.argv[1:]); print(resource.getrusage(-1)[2])"
    kilobytes = subprocess.check_output([sys.executable, "-c", peak, *map(str, command)], text=True).split()[-1]
    assert int(kilobytes) < 2**20 * (1024 if sys.platform == "darwin" else 1)


@pytest.mark.parametrize(
    "text", ["[gate]\nflor = 3", "[gate", "", "[task]\nreturn_range = [0, 10]\n[gate]\nfloor = 11", None]
)
@pytest.mark.parametrize("copy", [True, False], ids=["with the last good settings", "without"])
def test_status_and_rollback_work_whatever_the_settings_file_holds(workspace, text, copy):
    rig.promote(workspace)
    for file in [] if copy else workspace.folder.glob(".spar.toml*"):
        file.unlink()
    (workspace.folder / "spar.toml").unlink() if text is None else (workspace.folder / "spar.toml").write_text(text)
    report = rig.spar("status", "--json", "--dir", workspace.folder).json
    assert (report["deployed"]["version"], report["floor"]) == (2, 6)
    assert any("last good settings" in warning for warning in report["warnings"]) == copy
    assert rig.spar("rollback", "--json", "--dir", workspace.folder).json["deployed"] == 1


def test_the_controller_and_the_server_start_and_work_under_a_typo_and_say_so(workspace):
    number = rig.offer(workspace, tasks.linear(0.9))
    with (workspace.folder / "spar.toml").open("a") as file:
        file.write("retension_days = 3\n")
    with rig.controlling(workspace.folder) as (_, url), rig.serving(workspace.folder), http_to(url) as http:
        rig.eventually(lambda: rig.version(workspace, number).verdict == "pass")
        assert "storage.retension_days" in http.get("/v1/status").json()["troubles"]["settings"]
        assert "retension_days" in http.get("/board").text


@pytest.mark.parametrize("written", [0, 0.03, 0.5, "a wrong floor"])
def test_a_pass_outlives_a_half_written_settings_file(tmp_path, written):
    workspace = rig.make_workspace(tmp_path, requirements={"cvar_floor": 1})
    number, whole = rig.offer(workspace, tasks.linear(0.9)), (file := tmp_path / "spar.toml").read_text()
    with closing(Controller(workspace)) as controller:
        rig.tick_until(controller, lambda: rig.version(workspace, number).verdict)
        half = (
            whole[: int(written * whole.index("[promotion]"))]
            if written != "a wrong floor"
            else whole.replace("6.0", "7")
        )
        for text in (half, whole):
            file.write_text(text)
            for _ in range(3):
                controller.tick()
    assert rig.spar("approve", number, "--dir", tmp_path).returncode == 0
    assert workspace.ledger.state().head.trials == 1


def test_a_file_that_is_cut_short_at_a_line_drops_no_safeguard(workspace):
    start = "[task]\nreturn_range = [0, 10]\n"
    (file := workspace.folder / "spar.toml").write_text(start + "[promotion]\napprovers = 2\n")
    for text, warned in ((None, False), (start, True), (start + "# One approver will do.\n", False)):
        if text:
            file.write_text(text)
        assert ("cut short" in str(rig.spar("status", "--json", "--dir", workspace.folder).json["warnings"])) == warned


def test_an_edit_shows_in_the_api_as_it_does_in_the_command(workspace):
    with rig.controlling(workspace.folder) as (_, url), http_to(url) as http:
        http.get("/v1/status")
        rig.edit(workspace, gate={"floor": 7.0}, task={"return_range": (-1, 10)})
        rig.eventually(lambda: workspace.ledger.state().floor.value == 7)
        remote, local = http.get("/v1/status").json(), rig.spar("status", "--json", "--dir", workspace.folder).json
    for name in ("floor", "floor_problem", "return_range"):
        assert remote[name] == local[name]


@pytest.mark.parametrize("workers", [1, 2])
def test_serving_needs_nothing_that_only_some_builds_of_python_have(workspace, workers):
    (workspace.folder / "sitecustomize.py").write_text("import os\nos.__dict__.pop('memfd_create', None)\n")
    path = os.pathsep.join([str(workspace.folder), os.environ.get("PYTHONPATH", "")])
    flags = "--dir", workspace.folder, "--port", (port := rig.free_port()), "--workers", workers
    with rig.running("serve", *flags, env=os.environ | {"PYTHONPATH": path}) as server:
        rig.eventually(lambda: server.poll() is not None or rig.answers(f"http://127.0.0.1:{port}/readyz"))
        assert Client(f"http://127.0.0.1:{port}", timeout=300).decide([1.0]).version == 1


@pytest.mark.parametrize(
    "variables",
    [
        {"TRACES_EXPORTER": "otlp,console", "LOGS_EXPORTER": "NONE", "METRICS_EXPORTER": "prometheus"},
        {
            "TRACES_EXPORTER": "zipkin",
            "LOGS_EXPORTER": "console",
            "METRICS_EXPORTER": "console",
            "METRIC_EXPORT_INTERVAL": "1m",
        },
        {"TRACES_EXPORTER": "console", "PROPAGATORS": "xray", "BSP_MAX_QUEUE_SIZE": "-1"},
        {"EXPORTER_OTLP_PROTOCOL": "grpc", "EXPORTER_OTLP_TIMEOUT": "soon", "EXPORTER_OTLP_COMPRESSION": "zip"},
    ],
)
def test_no_setting_of_telemetry_stops_serving(workspace, variables):
    nowhere = {"OTEL_EXPORTER_OTLP_ENDPOINT": f"http://127.0.0.1:{rig.free_port()}"}
    environment = os.environ | nowhere | {f"OTEL_{name}": value for name, value in variables.items()}
    with rig.running("serve", "--dir", workspace.folder, "--port", port := rig.free_port(), env=environment) as server:
        rig.eventually(lambda: server.poll() is not None or rig.answers(f"http://127.0.0.1:{port}/readyz"))
        assert Client(f"http://127.0.0.1:{port}", timeout=300).decide([1.0]).version == 1


@pytest.mark.parametrize(("path", "field"), [("/v1/act", "observation"), ("/v1/act/batch", "observations")])
def test_huge_bodies_leave_no_memory_behind(workspace, path, field):
    with rig.serving(workspace.folder) as (server, url), http_to(url) as http:
        before = psutil.Process(server.pid).memory_info().rss
        for _ in range(2):
            assert http.post(path, content=b'{"%s": [[%s0]]}' % (field.encode(), b"0," * 8_000_000)).status_code == 422
        assert psutil.Process(server.pid).memory_info().rss < before + 100 * 2**20


def test_idle_connections_keep_out_neither_probes_nor_the_log(workspace):
    def few_files():
        resource.setrlimit(resource.RLIMIT_NOFILE, (400, 400))

    with rig.serving(workspace.folder, preexec_fn=few_files) as (_, url), ExitStack() as stack:
        for _ in range(500):
            stack.enter_context(socket.create_connection(("127.0.0.1", url.rpartition(":")[2])))
        with http_to(url) as http:
            assert http.post("/v1/act", json={"observation": [1]}).status_code == 200
            assert http.get("/readyz").json()["records_lost"] == 0


@pytest.mark.parametrize("command", ["certify", "inspect", "init"])
def test_a_simulator_that_prints_and_forks_spoils_no_json_and_leaves_no_child(tmp_path, command):
    env, policy = (
        env_of(tmp_path, "Rowdy", pids=str(tmp_path / "pids")),
        tasks.save(tasks.threshold(0), tmp_path / "p.onnx"),
    )
    options = {
        "certify": [policy, "--floor", 0.5, "--workers", 1],
        "inspect": [policy],
        "init": ["--policy", policy, "--floor", 0.5],
    }
    limits = ["--return-range", 0, 1] * (command != "inspect")
    with (tmp_path / "out").open("w+") as output:
        words = [rig.SPAR, command, *options[command], "--env", env, *limits, "--json"]
        subprocess.run(list(map(str, words)), cwd=tmp_path, stdout=output, stderr=subprocess.DEVNULL, check=True)
    children = [int(pid) for pid in (tmp_path / "pids").read_text().split()]

    def alive():
        return [
            child
            for child in psutil.process_iter(["status"])
            if child.pid in children and child.info["status"] != "zombie"
        ]

    try:
        assert (tmp_path / "out").read_text().startswith("{")
        rig.eventually(lambda: not alive(), seconds=30)
    finally:
        for child in alive():
            child.kill()


@pytest.mark.parametrize(
    ("constant", "how"),
    [("value_float = 0.5", "converted"), ("value_floats = [0.5]", "converted"), ("value_int = 1", "converted")],
)
def test_a_graph_with_any_kind_of_constant_trains(tmp_path, caplog, monkeypatch, constant, how):
    from spar.training import warm_start
    from spar.training.trainer import Trainer

    monkeypatch.setattr(warm_start, "DISTILLATION_UPDATES", 10)
    scale = "Mul(x, c)" if "float" in constant else "Pow(x, c)"
    model = graphs.graph(
        "(float[N, 1] obs) => (float[N, 1] action) <float[1, 1] w = {0.6}>",
        f"c = Constant<{constant}>() x = MatMul(obs, w) action = {scale}",
    )
    trainer = Trainer(rig.make_workspace(tmp_path, model))
    with caplog.at_level("INFO"):
        rig.eventually(lambda: trainer.tick() and trainer.learner and trainer.learner.updates, pause=0)
    assert how in caplog.text
