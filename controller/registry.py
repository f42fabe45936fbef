"""MLflow as a mirror of the ledger. It may lag or be down; nothing waits for it."""

import hashlib
import json
import logging
import os
import tempfile
import threading
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING, Any

from spar.errors import BadInput, first_line
from spar.ledger import State, Version
from spar.ledger.lease import Lease
from spar.workspace import Workspace

if TYPE_CHECKING:
    from mlflow import MlflowClient

log = logging.getLogger(__name__)
CHAMPION = "champion"
_CURVES = ("learner_return", "updates", "live_steps", "simulator_steps")
_POLL_SECONDS, _RETRY_SECONDS, _LAST_SYNC_SECONDS = 0.2, 5, 20


def tracking_uri(workspace: Workspace) -> str:
    return os.environ.get("MLFLOW_TRACKING_URI") or workspace.settings.registry.uri or _embedded(workspace)


def _embedded(workspace: Workspace) -> str:
    return f"sqlite:///{workspace.folder / 'mlflow.db'}"


def connect(workspace: Workspace) -> "MlflowClient":
    # By default its client retries for minutes, and draws progress bars.
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_MAX_RETRIES", "1")
    os.environ.setdefault("MLFLOW_HTTP_REQUEST_TIMEOUT", "15")
    os.environ.setdefault("MLFLOW_ENABLE_ARTIFACTS_PROGRESS_BAR", "false")
    os.environ.setdefault("MLFLOW_LOGGING_LEVEL", "ERROR")
    import mlflow

    uri = tracking_uri(workspace)
    mlflow.set_tracking_uri(uri)  # `models:/` sources resolve through the global one
    return mlflow.MlflowClient(uri)


def download(workspace: Workspace, model_uri: str, folder: Path) -> Path:
    """The ONNX file of a registered model."""
    try:
        connect(workspace)
        import mlflow

        root = Path(mlflow.artifacts.download_artifacts(model_uri, dst_path=str(folder)))
        flavors = mlflow.models.Model.load(str(root)).flavors
    except Exception as error:
        raise BadInput(f"MLflow cannot give {model_uri}: {first_line(error)}") from None
    if "onnx" not in flavors:
        raise BadInput(f"{model_uri} is not an ONNX model. Its flavors are: {', '.join(flavors)}.")
    return root / Path(flavors["onnx"]["data"]).name


class Registry:
    """Keeps no state of its own: each model version is tagged with the ledger row that it last mirrored."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace, self._name = workspace, workspace.settings.registry.model
        self._client = connect(workspace)
        self._mirrored: dict[int, tuple[str, str, str]] = {}  # version → model version, run, row's hash
        self._revision = 0
        self._curves: tuple[str, int] | None = None
        self._experiment = self._ensure_experiment()
        if not any(model.name == self._name for model in self._client.search_registered_models(self._named())):
            self._client.create_registered_model(self._name)
        identity, token = workspace.ledger.state().head.workspace, None
        while True:
            page = self._client.search_model_versions(f"tags.`spar.workspace` = '{identity}'", 1000, page_token=token)
            for found in (found for found in page if found.name == self._name):
                row = found.tags.get("spar.row", "")
                self._mirrored[int(found.tags["spar.version"])] = str(found.version), found.run_id or "", row
            if not (token := page.token):
                break

    def sync(self) -> None:
        state = self._workspace.ledger.state()
        if state.revision != self._revision:
            self._mirror_versions(state)
        self._mirror_curves(state)

    def _mirror_versions(self, state: State) -> None:
        self._mirror(state, state.incumbent)
        self._client.set_registered_model_alias(self._name, CHAMPION, self._mirrored[state.head.incumbent][0])
        for version in state.versions.values():
            self._mirror(state, version)
        self._revision = state.revision

    def _mirror_curves(self, state: State) -> None:
        """The trainer's metrics, in a run of their own that is tagged with how far into their file it is."""
        from mlflow.entities import Metric, RunTag

        path = self._workspace.metrics
        if not path.exists():
            return
        if self._curves is None:
            tag = {"spar.trainer": state.head.workspace}
            runs = self._client.search_runs([self._experiment], f"tags.`spar.trainer` = '{state.head.workspace}'")
            run = runs[0] if runs else self._client.create_run(self._experiment, tags=tag, run_name="trainer")
            self._curves = run.info.run_id, int(run.data.tags.get("spar.read", 0))
        run_id, offset = self._curves
        with path.open("rb") as file:
            file.seek(offset)
            for row in _rows(file):
                at, step = int(row["time"] * 1000), row["live_steps"] + row["simulator_steps"]
                metrics = [Metric(name, row[name], at, step) for name in _CURVES if row[name] is not None]
                self._client.log_batch(run_id, metrics, tags=[RunTag("spar.read", str(file.tell()))])
                self._curves = run_id, file.tell()

    def _mirror(self, state: State, version: Version) -> None:
        # In the ledger's order, so that in a fresh registry the numbers agree.
        for earlier in range(len(self._mirrored) + 1, version.number + 1):
            self._register(state, state.versions[earlier])
        if version.number not in self._mirrored:
            self._register(state, version)
        number, run, mirrored = self._mirrored[version.number]
        row = hashlib.sha256(version.model_dump_json().encode()).hexdigest()[:16]
        if row == mirrored:
            return
        tags = {"spar.state": version.state.value, "spar.reason": version.reason[:1000]}
        if version.trial and (certificate := self._workspace.ledger.trial(version.trial).result):
            self._client.log_dict(run, certificate, "certificate.json")
            tags |= {
                f"spar.{key}": str(certificate[key]) for key in ("verdict", "lower_bound", "floor", "delta", "episodes")
            }
            tags["spar.rule"] = str(version.rule)
        for key, value in (tags | {"spar.row": row}).items():
            self._client.set_model_version_tag(self._name, number, key, value)
        self._mirrored[version.number] = number, run, row

    def _register(self, state: State, version: Version) -> None:
        import mlflow.onnx
        import onnx

        if version.number in self._mirrored:
            return
        tags = {
            "spar.workspace": state.head.workspace,
            "spar.version": str(version.number),
            "spar.digest": version.digest,
        }
        policy = self._workspace.policy(version.number)
        run = self._client.create_run(self._experiment, tags=tags, run_name=f"version {version.number}").info
        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "model")
            # By default it would infer requirements in a subprocess, and split the weights off.
            mlflow.onnx.save_model(
                onnx.load_from_string(policy.graph),
                str(path),
                pip_requirements=["onnxruntime"],
                save_as_external_data=False,
            )
            (path / "policy.json").write_text(json.dumps(policy.spec.model_dump(mode="json"), indent=2))
            self._client.log_artifacts(run.run_id, str(path), "model")
        self._client.set_terminated(run.run_id)
        made = self._client.create_model_version(
            self._name, f"{run.artifact_uri}/model", run.run_id, tags=tags, description=version.origin
        )
        self._mirrored[version.number] = str(made.version), run.run_id, ""

    def _ensure_experiment(self) -> str:
        name = f"spar/{self._name}"
        if experiment := self._client.get_experiment_by_name(name):
            return str(experiment.experiment_id)
        # A database has no artifact store of its own, and the default is the current directory.
        local = not tracking_uri(self._workspace).startswith(("http", "databricks"))
        return str(
            self._client.create_experiment(name, (self._workspace.folder / "mlartifacts").as_uri() if local else None)
        )

    def _named(self) -> str:
        return f"name = '{self._name}'"


@contextmanager
def mirroring(workspace: Workspace, lease: Lease) -> Iterator[None]:
    """Mirror in the background while the lease is held, and once more on leaving."""
    leaving = threading.Event()

    def mirror() -> None:
        registry, complaint, last = None, "", False
        while not last:
            last = leaving.wait(_RETRY_SECONDS if complaint else _POLL_SECONDS)
            if last and complaint:
                return
            try:
                registry = (registry or Registry(workspace)) if lease.held else None
                if registry:
                    registry.sync()
                complaint = ""
            except Exception as error:
                if not complaint:
                    log.warning("MLflow is behind the ledger, and will catch up: %s", first_line(error))
                registry, complaint = None, first_line(error)

    thread = threading.Thread(target=mirror, daemon=True)
    thread.start()
    try:
        yield
    finally:
        leaving.set()
        thread.join(_LAST_SYNC_SECONDS)


def _rows(lines: Iterable[bytes]) -> Iterator[dict[str, Any]]:
    """A line that the trainer has not finished, or that a crash tore, is skipped."""
    for line in lines:
        if line.endswith(b"\n"):
            with suppress(ValueError):
                yield json.loads(line)
