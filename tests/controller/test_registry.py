import json

import mlflow
import numpy as np
import onnxruntime

from controller import acts, registry, submitting
from tests import rig, tasks


def test_mlflow_mirrors_the_ledger_and_catches_up(workspace, tmp_path):
    refused, passed = (rig.offer(workspace, tasks.linear(gain)) for gain in (0, 0.9))
    registry.Registry(workspace).sync()
    client = registry.connect(workspace)

    def champion():
        return client.get_model_version_by_alias("policy", "champion")

    assert champion().tags["spar.version"] == "1"
    rig.settle(workspace)
    acts.approve(workspace, passed, None, "", "test")
    mirror = registry.Registry(workspace)
    mirror.sync()
    assert len(client.search_model_versions("name = 'policy'")) == 3
    assert client.get_model_version("policy", refused).tags["spar.state"] == "refused"
    assert (int(champion().version), champion().tags["spar.verdict"]) == (passed, "pass")
    with open(client.download_artifacts(champion().run_id, "certificate.json", str(tmp_path))) as file:  # noqa: PTH123
        assert json.load(file) == workspace.ledger.trial(1).result
    session = onnxruntime.InferenceSession(mlflow.onnx.load_model("models:/policy@champion").SerializeToString())
    assert session.run(None, {"obs": np.ones((1, 1), np.float32)})[0] == np.float32(0.9)

    acts.rollback(workspace, None, "", "test")
    mirror.sync()
    assert champion().tags["spar.version"] == "1"
    again = submitting.submit(workspace, f"models:/policy/{refused}")
    assert again.digest == rig.version(workspace, refused).digest
    assert not (rig.ROOT / "mlflow.db").exists()


def test_the_trainers_curves_reach_mlflow_once(workspace):
    workspace.metrics.parent.mkdir()
    for steps, value in ((10, 1.5), (20, 2.5)):
        row = {"time": 1, "updates": 3, "live_steps": steps, "simulator_steps": 0, "learner_return": value}
        with workspace.metrics.open("a") as file:
            print(json.dumps(row), file=file)
        registry.Registry(workspace).sync()
    client = registry.connect(workspace)
    (run,) = client.search_runs([client.get_experiment_by_name("spar/policy").experiment_id], "run_name = 'trainer'")
    curve = client.get_metric_history(run.info.run_id, "learner_return")
    assert [(point.step, point.value) for point in curve] == [(10, 1.5), (20, 2.5)]


def test_an_unreachable_mlflow_stops_no_verdict(workspace, monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_URI", f"http://127.0.0.1:{rig.free_port()}")
    number = rig.offer(workspace, tasks.linear(0.9))
    assert submitting.wait_for_verdict(workspace, number).verdict == "pass"
