"""Commands, the controller's endpoints and `certify_returns`, timed at a usual size and ten times it."""

import subprocess
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

from benchmarks import table
from benchmarks.lifetime import certify
from benchmarks.readers import seconds
from benchmarks.serving.contestants import SPAR
from benchmarks.serving.load import started, status_of
from benchmarks.steering import linear_policy
from spar import certify_returns
from spar.controller.actions import commit
from spar.controller.rules import promotion
from spar.controller.workspace.init import create_workspace
from spar.settings import PolicySettings, Settings

VERSIONS, ROWS = 100, 100_000


def timings(folder: Path, scale: int) -> Iterator[tuple[str, float]]:
    def spar(words: str) -> float:
        began = time.perf_counter()
        done = subprocess.run([*SPAR, *words.split()], cwd=folder, capture_output=True, text=True, check=False)
        assert done.returncode in (0, 3), done.stderr
        return time.perf_counter() - began

    rng, rows = np.random.default_rng(0), ROWS * scale
    (folder / "p.onnx").write_bytes(linear_policy([0, 1], PolicySettings()).graph)
    returns = rng.random(rows) < 0.02
    (folder / "r.csv").write_text("return\n" + "\n".join(map(str, returns.astype(int))))
    steps = {"observation": rng.random(rows), "action": rng.integers(2, size=rows), "reward": returns * 1.0}
    pq.write_table(pa.table(steps | {"probability": np.full(rows, 0.5)}), folder / "s.parquet")
    claim = "--floor 0.0199 --return-range 0 1"
    yield "certify_returns", seconds(partial(certify_returns, returns, floor=0.0199, return_range=(0, 1), delta=0.05))
    for name, words in {
        "certify --returns": f"certify --returns r.csv {claim} --out certificate",
        "verify": "verify certificate",
        "certify --logs": f"certify p.onnx --logs s.parquet --horizon 1 {claim}",
        "plan --logs": f"plan p.onnx --logs s.parquet --horizon 1 {claim}",
        "inspect": "inspect s.parquet --horizon 1",
    }.items():
        yield name, spar(words)

    settings = Settings.layered({"task": {"return_range": (0, 200)}, "gate": {"floor": 90, "evidence": "shadow"}})
    workspace = create_workspace(folder, settings, folder / "p.onnx")
    for number in range(2, (last := VERSIONS * scale) + 1):
        certify(workspace, workspace.policies.put(linear_policy([0, number], PolicySettings())), rng)
        if number < last:
            commit(workspace, promotion.Approve(number))
    acts = ("status", f"approve {last}", "rollback", f"clear {last}", f"reject {last}", "pause", "resume")
    rest = ("submit p.onnx", "export", "report", "audit show", "audit export", "audit verify", "backup b.tar")
    for words in (*acts, *rest, "restore b.tar --dir new"):
        yield words if words.startswith("audit") else words.split()[0], spar(words)
    with started([*SPAR, "control", "--dir", folder, "--port", "PORT"], "/healthz") as controller:
        for path in ("/v1/status", "/board", "/metrics", "/v1/audit"):
            yield (
                f"GET {path}",
                float(np.median([seconds(partial(status_of, controller.port, path)) for _ in range(9)])),
            )


def main() -> None:
    with tempfile.TemporaryDirectory() as usual, tempfile.TemporaryDirectory() as large:
        small, big = dict(timings(Path(usual), 1)), dict(timings(Path(large), 10))
    table(["Seconds for", "Usual", "Ten times"], [(name, f"{small[name]:.3f}", f"{big[name]:.3f}") for name in small])


if __name__ == "__main__":
    main()
