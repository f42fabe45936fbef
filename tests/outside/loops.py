"""The steps of the whole loop, for any kind of policy."""

from contextlib import closing

import numpy as np
import onnxruntime
import pandas as pd

from spar.controller import actions
from spar.controller.loop import Controller
from spar.policy_server.http.tensors import DATATYPE_OF
from tests import rig

SHOP = {"task": {"return_range": (0, 1), "horizon": 1}}


def posted(client, path, **body):
    while (response := client.post(path, json=body)).status_code == 503:  # as a canary ends
        pass
    assert response.status_code == 200, response.text
    return response.json()


def inferred(client, **inputs):
    """The first output of the Open Inference Protocol."""
    tensors = [
        {"name": name, "shape": own.shape, "datatype": DATATYPE_OF[own.dtype], "data": own.ravel().tolist()}
        for name, own in inputs.items()
    ]
    output = posted(client, "/v2/models/policy/infer", inputs=tensors)["outputs"][0]
    return np.reshape(output["data"], output["shape"]).tolist()


def decided_live(workspace, client, clock, candidate, visits, reward):
    """Offers a candidate, and sends decisions until its trial is over. `visits` gives a batch of observations."""

    def minute():
        reply = posted(client, "/v1/act/batch", observations=(seen := visits()))
        values = [float(reward(*pair)) for pair in zip(seen, reply["actions"], strict=True)]
        posted(client, "/v1/rewards/batch", episode_ids=reply["episode_ids"], values=values)
        clock.passes(61)

    minute()
    number = rig.offer(workspace, candidate)
    with closing(Controller(workspace)) as controller:
        while rig.version(workspace, number).state in ("screening", "certifying"):
            for _ in range(4):
                controller.tick()
            minute()
    return rig.version(workspace, number)


def exported(workspace, client, number):
    """Approves a version, and returns a session of the graph that `spar export` gives for it."""
    actions.approve(workspace, number, None, "", "test")
    rig.eventually(lambda: client.get("/readyz").json()["version"] == number)
    out = workspace.folder / "out"
    assert rig.spar("export", number, "--out", out, "--dir", workspace.folder).returncode == 0
    assert rig.spar("verify", out).returncode == 0
    return onnxruntime.InferenceSession(out / "policy.onnx")


def tables(workspace):
    """The log and the table of episodes, as users open them."""
    joined = workspace.joined()
    while joined.join(seal=True):
        pass
    return pd.read_parquet(workspace.experience), pd.read_parquet(workspace.folder / "episodes")
