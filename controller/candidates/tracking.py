"""Reaching MLflow."""

import os
from pathlib import Path
from typing import TYPE_CHECKING

from spar.errors import BadInput, Unavailable, first_line
from spar.workspace import Workspace

if TYPE_CHECKING:
    from mlflow import MlflowClient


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
        transient = "API request to" in str(error)  # MLflow's message for a server that is down or failing
        raise (Unavailable if transient else BadInput)(f"MLflow cannot give {model_uri}: {first_line(error)}") from None
    if "onnx" not in flavors:
        raise BadInput(f"{model_uri} is not an ONNX model. Its flavors are: {', '.join(flavors)}.")
    return root / Path(flavors["onnx"]["data"]).name
