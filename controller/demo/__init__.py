"""`spar demo`: the whole loop on Hopper, with the real server, trainer, gate and MLflow."""

import os
import tempfile
from contextlib import nullcontext
from pathlib import Path

from spar.controller.terminal import Report
from spar.errors import require_extra


def run_demo(folder: Path | None, seed: int, seconds: int, promotions: int | None) -> tuple[Report, list[str]]:
    for module, extra in (("mujoco", "mujoco"), ("torch", "train"), ("matplotlib", "train")):
        require_extra(module, extra)
    # Settings meant for real work must not reach the demo: it would move `champion` in a real registry.
    for name in list(os.environ):
        if name.upper().startswith(("SPAR_", "MLFLOW_TRACKING_", "MLFLOW_REGISTRY_")):
            del os.environ[name]
    from spar.controller.demo import report
    from spar.controller.demo.script import perform

    with nullcontext(folder) if folder else tempfile.TemporaryDirectory(prefix="spar-demo-") as directory:
        story = perform(Path(directory).resolve(), seed, seconds, promotions)
        return report.summary(story, (folder or Path()) / "spar-demo.png", kept=folder is not None)
