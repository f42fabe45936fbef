import json

import mlflow
import numpy as np
import onnxruntime
import pytest

from spar.controller import actions
from spar.controller.candidates import submitting, tracking
from spar.controller.integrations import registry
from spar.controller.operator.status import status
from spar.errors import Refused
from tests import rig, services, tasks


def test_mlflow_mirrors_the_ledger_and_catches_up(workspace, tmp_path):
    refused, passed = (rig.offer(workspace, tasks.linear(gain)) for gain in (0, 0.9))
    registry.Registry(workspace).sync()
    client = tracking.connect(workspace)

    def champion():
        return client.get_model_version_by_alias("policy", "champion")

    assert champion().tags["spar.version"] == "1"
    rig.settle(workspace)
    actions.approve(workspace, passed, None, "", "test")
    mirror = registry.Registry(workspace)
    mirror.sync()
    assert len(client.search_model_versions("name = 'policy'")) == 3
    assert client.get_model_version("policy", refused).tags["spar.state"] == "refused"
    assert (int(champion().version), champion().tags["spar.verdict"]) == (passed, "pass")
    with open(client.download_artifacts(champion().run_id, "certificate.json", str(tmp_path))) as file:  # noqa: PTH123
        assert json.load(file) == workspace.ledger.trial(1).result.model_dump(mode="json")
    session = onnxruntime.InferenceSession(mlflow.onnx.load_model("models:/policy@champion").SerializeToString())
    assert session.run(None, {"obs": np.ones((1, 1), np.float32)})[0] == np.float32(0.9)

    actions.rollback(workspace, None, "", "test")
    mirror.sync()
    assert champion().tags["spar.version"] == "1"
    again = submitting.submit(workspace, f"models:/policy/{refused}", "test")
    assert again.digest == rig.version(workspace, refused).digest
    assert not (rig.ROOT / "mlflow.db").exists()


def test_the_trainers_curves_reach_mlflow_once(workspace):
    workspace.metrics.parent.mkdir()
    for steps, value in ((10, 1.5), (20, 2.5)):
        row = {"time": 1, "updates": 3, "live_steps": steps, "simulator_steps": 0, "learner_return": value}
        with workspace.metrics.open("a") as file:
            print(json.dumps(row), file=file)
        registry.Registry(workspace).sync()
    client = tracking.connect(workspace)
    (run,) = client.search_runs([client.get_experiment_by_name("spar/policy").experiment_id], "run_name = 'trainer'")
    curve = client.get_metric_history(run.info.run_id, "learner_return")
    assert [(point.step, point.value) for point in curve] == [(10, 1.5), (20, 2.5)]


def test_an_unreachable_mlflow_stops_no_verdict(workspace, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://me:hunter2@127.0.0.1:{rig.free_port()}")
    policy = tasks.save(tasks.linear(0.9), workspace.folder / "better.onnx")
    assert rig.spar("submit", policy, "--wait", "--dir", workspace.folder).returncode == 0
    assert "MLflow is behind" in (notes := str(workspace.ledger.notes(str, "error in ")))
    assert "hunter2" not in notes


def test_a_second_workspace_leaves_the_firsts_champion_alone(workspace, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", tracking.tracking_uri(workspace))
    registry.Registry(workspace).sync()
    with pytest.raises(Refused, match="another workspace"):
        registry.Registry(rig.make_workspace(tmp_path / "other")).sync()
    assert str(tracking.connect(workspace).get_model_version_by_alias("policy", "champion").version) == "1"


def test_a_challenger_on_a_real_server_through_an_outage(workspace, tmp_path, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{(port := rig.free_port())}")
    client = tracking.connect(workspace)

    def champion():
        return str(client.get_registered_model("policy").aliases.get("champion"))

    def challenge(model):
        with mlflow.start_run():
            info = mlflow.onnx.log_model(model, name="mine", registered_model_name="policy", pip_requirements=[])
        client.set_registered_model_alias("policy", "challenger", number := str(info.registered_model_version))
        return number, lambda: client.get_model_version("policy", number).tags

    with rig.controlling(workspace.folder):
        with services.mlflow_server(tmp_path, port):
            rig.eventually(lambda: client.search_registered_models() and champion() == "1")
            _, tags = challenge(tasks.linear(np.ones((3, 1))))
            assert "cannot be used" in rig.eventually(lambda: tags().get("spar.reason"))
            number, tags = challenge(tasks.linear(0.9))
            rig.eventually(lambda: tags().get("spar.verdict") == "pass")
            assert mlflow.artifacts.load_dict(tags()["spar.certificate"]) == workspace.ledger.trial(
                1
            ).result.model_dump(mode="json")
            client.set_registered_model_alias("policy", "champion", number)
            rig.eventually(lambda: "registry_drift" in rig.kinds(workspace))
            assert (champion(), workspace.ledger.state().head.incumbent) == ("1", 1)
        actions.approve(workspace, 2, None, "", "test")
        rig.eventually(lambda: "mlflow" in status(workspace)["troubles"])
        with services.mlflow_server(tmp_path, port):
            rig.eventually(lambda: champion() == "4" and not status(workspace)["troubles"])
            assert (len(client.search_model_versions()), tags()["spar.state"]) == (4, "deployed")
            assert client.get_model_version("policy", "4").tags["spar.version"] == tags()["spar.version"] == "2"
            acting = mlflow.pyfunc.load_model("models:/policy@champion").predict(np.float32([[1], [9]]))
            assert acting["action"].ravel().tolist() == pytest.approx([0.9, 1])
    assert (rig.kinds(workspace).count("registry_drift"), len(workspace.ledger.state().versions)) == (1, 2)
