import csv
import io
import json
import os
from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest
from fastapi.testclient import TestClient

from spar.controller import actions
from spar.controller.operator import api
from spar.controller.rules.tokens import RevokeToken
from spar.errors import BadInput
from spar.ledger.access import ACTING, OPERATING, listen
from spar.workspace import Workspace
from tests import rig, tasks


@pytest.fixture
def http(workspace):
    rig.offer(workspace, tasks.linear(0.9))
    rig.settle(workspace)
    return TestClient(api.create_app(Workspace(workspace.folder)), base_url="http://127.0.0.1:8400")


def approve(http, headers=None):
    return http.post("/v1/approve", json={"version": 2}, headers=headers)


@pytest.mark.parametrize(
    "headers",
    [
        {"origin": "http://example.com"},
        {"origin": "null"},
        {"origin": "http://127.0.0.1:9999"},
        {"origin": "http://rebound.example:8400", "host": "rebound.example:8400"},
        {"host": "localhost.example"},
    ],
)
def test_a_page_from_another_origin_can_neither_act_nor_read(workspace, headers):
    http = TestClient(api.create_app(workspace), base_url="http://127.0.0.1:8400", headers=headers)
    assert [http.post("/v1/pause").status_code, http.get("/v1/status").status_code] == [403, 403]
    assert not workspace.ledger.state().head.paused


def test_roles_and_the_actor_in_the_log(workspace, http):
    tokens = {role: rig.token(workspace, f"a-{role}", role) for role in ("client", "viewer", "operator")}
    callers = [None, {"authorization": "Bearer wrong"}, *tokens.values()]
    for path in ("/v1/status", "/v1/audit", "/board", "/metrics"):
        assert [http.get(path, headers=headers).status_code for headers in callers] == [401, 401, 403, 200, 200]
    assert [approve(http, headers).status_code for headers in callers] == [401, 401, 403, 403, 200]
    assert list(workspace.ledger.events())[-1]["actor"] == "token:a-operator"
    assert "secret-of" not in json.dumps(list(workspace.ledger.events()))
    for name in ("a-operator", "a-viewer"):
        actions.commit(workspace, RevokeToken(name))
    assert {http.post("/v1/rollback", headers=headers).status_code for headers in (None, tokens["operator"])} == {401}


def test_two_approvers_take_effect_from_an_edit_of_the_settings(workspace, http):
    rig.edit(workspace, promotion={"approvers": 2})
    assert approve(http).status_code == 409
    one, other = (rig.token(workspace, name, "operator") for name in ("one", "other"))
    assert approve(http, one).json()["deployed"] == 1
    assert approve(http, one).status_code == 409
    assert approve(http, other).json()["deployed"] == 2


def test_a_repeated_rollback_goes_back_once_even_with_broken_settings(workspace, http):
    approve(http)
    rig.promote(workspace, 1)
    (workspace.folder / "spar.toml").write_text("[gate")
    assert [http.post("/v1/rollback", json={"leaving": 3}).status_code for _ in range(2)] == [200, 409]
    assert workspace.ledger.state().head.incumbent == 2


def test_bad_requests_are_named(http):
    for body, cause in (({}, "Name the version"), ({"version": 2**70}, "no version"), ({"reason": "\0"}, "reason")):
        reply = http.post("/v1/approve", json=body)
        assert (reply.status_code, cause in reply.json()["detail"]) == (422, True)
    assert http.post("/v1/pause", json={"reason": "x" * 2**17}).status_code == 413
    assert http.post("/v1/candidates?name=mine.onnx", content=b"junk").json()["detail"].startswith("mine.onnx is not")


@pytest.mark.parametrize(("roles", "useless"), [(ACTING, "viewer"), (OPERATING, "client")])
def test_nothing_listens_beyond_loopback_without_a_token(workspace, roles, useless):
    rig.token(workspace, "other", useless)
    with pytest.raises(BadInput, match="needs a token"):
        listen("0.0.0.0", 0, workspace.ledger.state(), roles)


@pytest.mark.usefixtures("database")
def test_twenty_approvals_through_two_controllers_make_one_switch(workspace):
    with rig.controlling(workspace.folder) as (_, one), rig.controlling(workspace.folder) as (_, other):
        rig.offer(workspace, tasks.linear(0.9))
        rig.eventually(lambda: rig.version(workspace, 2).verdict)
        with ThreadPoolExecutor(20) as pool, httpx.Client(trust_env=False, timeout=60) as http:
            replies = list(pool.map(lambda url: http.post(f"{url}/v1/approve", json={"version": 2}), [one, other] * 10))
    assert sorted(reply.status_code for reply in replies) == [200] + [409] * 19
    assert [rig.kinds(workspace).count(kind) for kind in ("risk_spent", "promoted")] == [1, 1]


def test_the_commands_work_against_a_remote_controller(workspace, tmp_path_factory):
    elsewhere, reason = tmp_path_factory.mktemp("elsewhere"), '=HYPERLINK("x");@SUM(1)\x1b[2J\r\n<script>é'
    token = rig.spar("token", "create", "on-call", "--role", "operator", "--dir", workspace.folder).stdout.strip()
    with (elsewhere / "log").open("w") as log, rig.controlling(workspace.folder, stderr=log) as (_, url):

        def spar(*arguments, token=token):
            return rig.spar(*arguments, cwd=elsewhere, env=os.environ | {"SPAR_CONTROLLER": url, "SPAR_TOKEN": token})

        assert (refused := spar("status", token="")).returncode == 1
        assert "SPAR_TOKEN" in refused.stderr
        head = spar("audit", "verify", "--json").json["head"]
        assert spar("submit", tasks.save(tasks.linear(0.9), elsewhere / "p.onnx"), "--wait").returncode == 0
        assert spar("approve", 7).returncode == 2
        assert spar("approve", 2, "--reason", reason, "--json").json["deployed"] == 2
        assert url in spar("status").stdout
        assert "\x1b" not in spar("audit", "show").stdout
        assert [spar("audit", "verify", "--head", given).returncode for given in (head, "0" * 64)] == [0, 1]
        last = list(csv.DictReader(io.StringIO(spar("audit", "export", "--format", "csv").stdout)))[-1]
        assert last["reason"] == "'=HYPERLINK(\"x\");'@SUM(1)\\x1b[2J\\r\\n<script>é"
        assert json.loads(spar("audit", "export").stdout.splitlines()[-1])["reason"] == reason
        spar("report")
    report = (elsewhere / "spar-report.html").read_text()
    assert ("&lt;script&gt;é" in report, "<script" in report, "<button" in report) == (True, False, False)
    assert spar("status").returncode == 1
    assert not any(
        token.encode() in path.read_bytes() for path in (elsewhere / "log", *workspace.folder.glob("ledger*"))
    )
