"""Each server's command, and the requests that it takes."""

import json
import sys
from contextlib import AbstractContextManager
from pathlib import Path

import numpy as np
import onnx

from benchmarks.serving.load import Post, Server, free_port, started
from spar.controller.workspace.init import create_workspace
from spar.policy.spec import Spaces
from spar.settings import Settings
from spar.training.onnx.initial_graph import initial_graph
from spar.workspace import Workspace

Running = AbstractContextManager[Server]
BIN = Path(sys.executable).parent
SPAR = [sys.executable, "-m", "spar"]
OBSERVATION = np.random.default_rng(0).normal(size=17).tolist()
BATCH = 256


def perceptron(inputs: int = 17, hidden: int = 256, seed: int = 0) -> bytes:
    spaces = Spaces(observation_shape=(inputs,), action_shape=(6,), low=(-1,) * 6, high=(1,) * 6)
    return initial_graph(spaces, np.zeros(inputs), np.ones(inputs), hidden, np.random.default_rng(seed))


def convolutional() -> bytes:
    """The network of the Atari DQN papers, on four frames of 84 × 84 bytes."""
    model = onnx.parser.parse_model("""<ir_version: 9, opset_import: ["" : 18]>
        policy (uint8[N, 4, 84, 84] observation) => (float[N, 6] logits) {
            x = Cast<to = 1>(observation)
            a = Conv<strides = [4, 4]>(x, w0) b = Relu(a)
            c = Conv<strides = [2, 2]>(b, w1) d = Relu(c)
            e = Conv(d, w2) f = Relu(e) g = Flatten(f)
            h = MatMul(g, w3) i = Relu(h) logits = MatMul(i, w4)
        }""")
    for at, shape in enumerate([(32, 4, 8, 8), (64, 32, 4, 4), (64, 64, 3, 3), (3136, 512), (512, 6)]):
        weights = np.random.default_rng(at).normal(0, 0.02, shape).astype(np.float32)
        model.graph.initializer.append(onnx.numpy_helper.from_array(weights, f"w{at}"))
    return bytes(model.SerializeToString())


def as_json(path: str, episodes: int = 64, **body: object) -> Post:
    return Post(path, json.dumps(body).encode(), episodes=episodes)


def act(observation: object = OBSERVATION, episodes: int = 64) -> Post:
    return as_json("/v1/act", episodes, observation=observation, episode_id="EPISODE", reward=1.0)


def act_batch() -> Post:
    ids = [f"EPISODE-{row}" for row in range(BATCH)]
    return as_json("/v1/act/batch", 8, observations=[OBSERVATION] * BATCH, episode_ids=ids, rewards=[1.0] * BATCH)


def infer() -> Post:
    tensor = {"name": "observation", "shape": [1, 17], "datatype": "FP32", "data": OBSERVATION}
    return as_json("/v2/models/policy/infer", inputs=[tensor])


def infer_image() -> Post:
    image = np.random.default_rng(0).bytes(4 * 84 * 84)
    tensor = {"name": "observation", "shape": [1, 4, 84, 84], "datatype": "UINT8"}
    head = json.dumps({"inputs": [tensor | {"parameters": {"binary_data_size": len(image)}}]}).encode()
    return Post("/v2/models/policy/infer", head + image, {"Inference-Header-Content-Length": str(len(head))})


def workspace_of(folder: Path, graph: bytes, exploration: str = "none", **sections: object) -> Workspace:
    folder.mkdir()
    (first := folder / "first.onnx").write_bytes(graph)
    return create_workspace(folder, Settings.layered({"policy": {"exploration": exploration}}, sections), first)


def spar(workspace: Workspace, environment: dict[str, str] | None = None, counting: bool = True) -> Running:
    program = SPAR if counting else [sys.executable, "-m", "benchmarks.serving.peers.uncounted"]
    return started([*program, "serve", "--dir", workspace.folder, "--port", "PORT"], "/readyz", environment)


def on_uvicorn(module: str, policy: Path) -> Running:
    command = [BIN / "uvicorn", f"benchmarks.serving.peers.{module}:app", "--port", "PORT"]
    return started([*command, "--no-access-log", "--lifespan", "off"], "/docs", _peer(policy))


def mlserver(program: Path, policy: Path, batching: bool) -> Running:
    """With no pool of workers, which is the faster on one core."""
    (folder := policy.with_name(f"mlserver-{batching}")).mkdir()
    model = {"name": "policy", "implementation": "benchmarks.serving.peers.with_mlserver.Policy"}
    batches = {"max_batch_size": 64, "max_batch_time": 0.002} if batching else {}
    ports = {"grpc_port": free_port(), "metrics_port": free_port(), "metrics_dir": str(folder)}
    (folder / "model-settings.json").write_text(json.dumps(model | batches))
    (folder / "settings.json").write_text(
        json.dumps({"host": "127.0.0.1", "parallel_workers": 0, "debug": False} | ports)
    )
    return started(
        [program, "start", folder], "/v2/models/policy/ready", _peer(policy) | {"MLSERVER_HTTP_PORT": "PORT"}
    )


def bentoml(program: Path, policy: Path) -> Running:
    command = [
        program,
        "serve",
        "benchmarks.serving.peers.with_bentoml:Policy",
        "--host",
        "127.0.0.1",
        "--port",
        "PORT",
    ]
    home = {"BENTOML_DO_NOT_TRACK": "True", "BENTOML_HOME": str(policy.with_name("bentoml"))}
    return started([*command], "/readyz", _peer(policy) | home)


def mlflow(policy: Path) -> Running:
    import mlflow.onnx
    from mlflow.models import infer_signature

    folder, signature = policy.with_name("mlflow"), infer_signature({"observation": np.zeros((1, 17), np.float32)})
    options = {"intra_op_num_threads": 1, "inter_op_num_threads": 1}
    mlflow.onnx.save_model(
        onnx.load(policy), folder, signature=signature, pip_requirements=[], onnx_session_options=options
    )
    command = [BIN / "mlflow", "models", "serve", "-m", folder, "--env-manager", "local", "--port", "PORT"]
    return started(
        [*command], "/ping", {"PATH": f"{BIN}:/usr/bin:/bin", "MLFLOW_TRACKING_URI": f"sqlite:///{folder}.db"}
    )


def _peer(policy: Path) -> dict[str, str]:
    return {"POLICY": str(policy), "PYTHONPATH": str(Path(__file__).parents[2])}
