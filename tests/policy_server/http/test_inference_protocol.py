from contextlib import closing, contextmanager

import numpy as np
import pytest
from tritonclient.http import InferenceServerClient, InferInput, InferRequestedOutput
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

from tests import graphs, rig, tasks


@contextmanager
def triton(folder, model, **sections):
    workspace = rig.make_workspace(folder, model, {}, **sections)
    with rig.serving(folder) as (_, url), closing(InferenceServerClient(url.removeprefix("http://"))) as client:
        yield client, workspace


def inputs(binary=True, **arrays):
    return [
        InferInput(name, array.shape, np_to_triton_dtype(array.dtype)).set_data_from_numpy(array, binary)
        for name, array in arrays.items()
    ]


def test_tritonclient_gets_health_metadata_and_actions(tmp_path):
    with triton(tmp_path, graphs.two_parts()) as (client, _):
        assert (client.is_server_live(), client.is_server_ready(), client.is_model_ready("policy", "1")) == (True,) * 3
        assert not client.is_model_ready("other")
        assert not client.is_model_ready("policy", "2")
        assert client.get_server_metadata()["extensions"] == ["binary_tensor_data"]
        metadata = client.get_model_metadata("policy")
        assert metadata["inputs"][1] == {"name": "goal", "datatype": "INT64", "shape": [-1, 1]}
        assert metadata["outputs"][0] == {"name": "action", "datatype": "FP32", "shape": [-1, 1]}
        arrays = {"position": np.float32([[2, 0], [1, 0]]), "goal": np.int64([[5], [7]])}
        for binary in (True, False):
            for outputs in (None, [InferRequestedOutput(name, binary) for name in ("action", "episode_id")]):
                result = client.infer("policy", inputs(binary, **arrays), outputs=outputs, request_id="7")
                assert (result.as_numpy("action").tolist(), result.as_numpy("action").dtype) == ([[3], [6]], "float32")
                assert len(set(result.as_numpy("episode_id"))) == 2
                assert (result.get_response()["id"], result.get_response()["model_version"]) == ("7", "1")
        with pytest.raises(InferenceServerException, match="needs goal, position"):
            client.infer("policy", inputs(goal=arrays["goal"]))
        with pytest.raises(InferenceServerException, match="finite"):
            client.infer("policy", inputs(**arrays | {"position": np.float32([[np.nan, 0], [1, 0]])}))


def test_a_sequence_is_an_episode_and_state_may_travel_with_the_client(tmp_path):
    one = np.ones((1, 1), np.float32)
    with triton(tmp_path, graphs.summing(shape="1, N, 1")) as (client, _):
        results = [client.infer("policy", inputs(obs=one), sequence_id=5, sequence_start=at == 0) for at in range(3)]
        assert [result.as_numpy("action").item() for result in results] == [1, 2, 3]
        result = client.infer("policy", inputs(obs=np.float32([[1], [2]]), memory_in=np.float32([[[10], [20]]])))
        assert result.as_numpy("memory_out").tolist() == [[[11], [22]]]


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        ({"data": [1, 2]}, "fill the shape"),
        ({"data": None}, "fill the shape"),
        ({"data": ["a"]}, "finite"),
        ({"datatype": "BYTES"}, "datatype"),
        ({"shape": [1]}, "shape"),
        ({"shape": []}, "batch"),
        ({"parameters": {"binary_data_size": 4}}, "fill the shape"),
        ({"name": "x"}, "needs obs"),
    ],
)
def test_a_bad_tensor_gets_the_protocol_s_error(workspace, change, cause):
    tensor = {"name": "obs", "shape": [1, 1], "datatype": "FP32", "data": [1]} | change
    with rig.served(workspace) as client:
        response = client.post("/v2/models/policy/infer", json={"inputs": [tensor]})
    assert response.status_code == 400
    assert cause in response.json()["error"]


def test_scores_become_an_action_with_its_log_prob(tmp_path):
    workspace = rig.make_workspace(tmp_path, tasks.threshold(0), {}, policy={"exploration": "epsilon_greedy"})
    tensors = [
        {"name": "obs", "shape": [1, 1], "datatype": "FP32", "data": [[1]]},
        {"name": "action_mask", "shape": [1, 2], "datatype": "BOOL", "data": [True, False]},
    ]
    with rig.served(workspace) as client:
        action, _, log_prob = client.post("/v2/models/policy/infer", json={"inputs": tensors}).json()["outputs"]
    assert action == {"name": "action", "shape": [1], "datatype": "INT64", "data": [0]}
    assert log_prob["data"] == [pytest.approx(0)]
