"""MLflow as a mirror of the ledger, and a way in for candidates. It may lag or be down; nothing waits for it."""

import hashlib
import json
import logging
import math
import re
import tempfile
import time
from collections.abc import Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from spar.controller import actions
from spar.controller.candidates.submitting import read, submit
from spar.controller.candidates.tracking import connect, tracking_uri
from spar.controller.rules import alarms
from spar.errors import BadInput, Refused
from spar.ledger import Stage, State, Version
from spar.policy.exported import CERTIFIED, exploration_of, exported, needs_export
from spar.policy.spec import Policy
from spar.workspace import Workspace

log = logging.getLogger(__name__)
CHAMPION, CHALLENGER, ACTOR = "champion", "challenger", "mlflow"
_CURVES = ("learner_return", "updates", "live_steps", "simulator_steps")
_CERTIFIED = ("lower_bound", "floor", "delta", "episodes", "lift", "lift_lower_bound", "margin", "verdict")
"""The verdict is written last, so that whoever waits for it finds the rest."""
_POLL_SECONDS = 1
_EXPLORATION = "spar.exploration"
"""Only a model version that acts as its policy was certified has this tag."""


@dataclass
class _Mirrored:
    """The MLflow run and model versions that mirror one version in the ledger."""

    run: str
    rows: dict[str, str] = field(default_factory=dict)
    """For each of its model versions, the hash of the ledger's row as it was last written there."""
    acting: str | None = None
    """The model version whose graph acts exactly as the certified policy does."""


class Registry:
    """Keeps no state of its own: tags in MLflow say which ledger row, and which `champion`, it last wrote."""

    def __init__(self, workspace: Workspace) -> None:
        self._workspace, self._name = workspace, workspace.settings.registry.model
        self._client = connect(workspace)
        self._mirrored: dict[int, _Mirrored] = {}
        self._revision, self._polled_at, self._challenger = 0, -math.inf, ""
        self._curves: tuple[str, int] | None = None
        self._experiment = self._ensure_experiment()
        if self._name not in (model.name for model in self._client.search_registered_models(f"name = '{self._name}'")):
            self._client.create_registered_model(self._name)
        identity, token = workspace.ledger.state().head.workspace, None
        versions = workspace.ledger.state().versions
        while True:
            page = self._client.search_model_versions(f"tags.`spar.workspace` = '{identity}'", 1000, page_token=token)
            for found in (found for found in page if found.name == self._name):
                tags, number = found.tags, int(found.tags["spar.version"])
                # A restored ledger reuses the version numbers issued after its backup, so the digest must match too.
                if number in versions and versions[number].digest == tags["spar.digest"]:
                    mirrored = self._mirrored.setdefault(number, _Mirrored(tags["spar.run"]))
                    mirrored.rows[str(found.version)] = tags.get("spar.row", "")
                    mirrored.acting = str(found.version) if _EXPLORATION in tags else mirrored.acting
            if not (token := page.token):
                break

    def sync(self) -> None:
        state = self._workspace.ledger.state()
        changed = state.revision != self._revision
        self._mirror(state, state.incumbent)
        model = None
        if changed or time.monotonic() > self._polled_at + _POLL_SECONDS:
            model, self._polled_at = self._client.get_registered_model(self._name), time.monotonic()
            if ours := model.tags.get("spar.workspace", state.head.workspace) == state.head.workspace:
                self._set_champion(state, model)
        for version in state.versions.values() if changed else ():
            self._mirror(state, version)
        self._revision = state.revision
        self._mirror_curves(state)
        if model and not ours:
            raise Refused(
                f"The aliases of the model {self._name} belong to another workspace. Set registry.model, or to take "
                "them over, delete the model's tag spar.workspace."
            )
        if model and str(model.aliases.get(CHALLENGER, self._challenger)) != self._challenger:
            self._submit_challenger(str(model.aliases[CHALLENGER]))

    def _set_champion(self, state: State, model: Any) -> None:
        mirrored, found = self._mirrored[state.head.incumbent], str(model.aliases.get(CHAMPION, ""))
        if not (wanted := mirrored.acting):  # it is a user's bare graph, which lacks its limits or its choice of action
            wanted = self._upload(state, state.incumbent, mirrored)
            self._mirror(state, state.incumbent)
        last_set = model.tags.get("spar.champion", "")
        if found != wanted:
            self._client.set_registered_model_alias(self._name, CHAMPION, wanted)
        if found not in (wanted, last_set):
            what = f"moved to model version {found}" if found else "deleted"
            reason = f"The alias {CHAMPION} was {what} by hand. It is put back on model version {wanted}."
            actions.commit(self._workspace, alarms.Alert("registry_drift", None, reason))
        for key, value in {"spar.champion": wanted, "spar.workspace": state.head.workspace}.items():
            if model.tags.get(key) != value:
                self._client.set_registered_model_tag(self._name, key, value)

    def _submit_challenger(self, number: str) -> None:
        """Submits the challenger, once for each model version. A refused version is tagged with the reason."""
        if "spar.state" not in self._client.get_model_version(self._name, number).tags:
            try:
                version = submit(self._workspace, source := f"models:/{self._name}/{number}", ACTOR)
                if version.origin != source:
                    raise Refused(f"This policy is already a candidate, as version {version.number}.")
            except (BadInput, Refused) as error:
                log.warning("The %s, model version %s, is refused: %s", CHALLENGER, number, error)
                self._tag(number, {"spar.reason": str(error)[:1000], "spar.state": Stage.REFUSED.value})
        self._challenger = number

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
        if version.number not in self._mirrored:
            # In the ledger's order, so that in a fresh registry the numbers agree.
            for number in (*range(len(self._mirrored) + 1, version.number), version.number):
                self._register(state, state.versions[number])
        mirrored = self._mirrored[version.number]
        row = hashlib.sha256(version.model_dump_json().encode()).hexdigest()[:16]
        if not (behind := [number for number, written in mirrored.rows.items() if written != row]):
            return
        run, tags = mirrored.run, {"spar.reason": version.reason[:1000]}
        if version.trial and (certificate := self._workspace.ledger.trial(version.trial).result):
            self._client.log_dict(run, certificate.model_dump(mode="json"), "certificate.json")
            tags |= {"spar.certificate": f"runs:/{run}/certificate.json", "spar.rule": str(version.rule)}
            tags |= {f"spar.{key}": str(getattr(certificate, key)) for key in _CERTIFIED}
        for number in behind:
            self._tag(number, tags | {"spar.state": version.state.value, "spar.row": row})
            mirrored.rows[number] = row

    def _tag(self, number: str, tags: dict[str, str]) -> None:
        for key, value in tags.items():
            self._client.set_model_version_tag(self._name, number, key, value)

    def _register(self, state: State, version: Version) -> None:
        if version.number in self._mirrored:
            return
        tags = {"spar.version": str(version.number), "spar.digest": version.digest}
        run = self._client.create_run(self._experiment, tags=tags, run_name=f"version {version.number}").info
        mirrored, policy = _Mirrored(run.run_id), self._workspace.policy(version.number)
        if number := self._source_version(version):
            acting = {} if needs_export(policy) else {_EXPLORATION: exploration_of(policy.spec)}
            self._tag(number, acting | _identity(state, version, run.run_id))
            mirrored.rows[number], mirrored.acting = "", number if acting else None
        else:
            self._upload(state, version, mirrored)
        self._client.set_terminated(run.run_id)
        self._mirrored[version.number] = mirrored

    def _upload(self, state: State, version: Version, mirrored: _Mirrored) -> str:
        policy, run = self._workspace.policy(version.number), self._client.get_run(mirrored.run).info
        with tempfile.TemporaryDirectory() as folder:
            _save(policy, Path(folder, "model"))
            self._client.log_artifacts(run.run_id, str(Path(folder, "model")), "policy")
        tags = {_EXPLORATION: exploration_of(policy.spec)} | _identity(state, version, run.run_id)
        source = f"{run.artifact_uri}/policy"
        made = self._client.create_model_version(self._name, source, run.run_id, tags, description=version.origin)
        mirrored.acting = number = str(made.version)
        mirrored.rows[number] = ""
        return number

    def _source_version(self, version: Version) -> str | None:
        """The model version that it was submitted from, if that still holds this policy and is not yet a mirror."""
        match = re.fullmatch(rf"models:/{re.escape(self._name)}/(\d+)", version.origin)
        with suppress(BadInput):
            if match and read(self._workspace, version.origin).digest == version.digest:
                tags = self._client.get_model_version(self._name, match[1]).tags
                return None if "spar.workspace" in tags else match[1]
        return None

    def _ensure_experiment(self) -> str:
        name = f"spar/{self._name}"
        if experiment := self._client.get_experiment_by_name(name):
            return str(experiment.experiment_id)
        # A database has no artifact store of its own, and the default is the current directory.
        local = not tracking_uri(self._workspace).startswith(("http", "databricks"))
        artifacts = (self._workspace.folder / "mlartifacts").as_uri() if local else None
        return str(self._client.create_experiment(name, artifacts))


def _identity(state: State, version: Version, run: str) -> dict[str, str]:
    """The tags that link a model version to the ledger. Searches use `spar.workspace`, so it is written last."""
    own = {"spar.version": str(version.number), "spar.digest": version.digest}
    return own | {"spar.run": run, "spar.workspace": state.head.workspace}


def _save(policy: Policy, path: Path) -> None:
    import mlflow.onnx

    # By default it would infer requirements in a subprocess, and split the weights off.
    mlflow.onnx.save_model(exported(policy), str(path), pip_requirements=["onnxruntime"], save_as_external_data=False)
    (path / CERTIFIED).write_bytes(policy.graph)
    (path / "policy.json").write_text(policy.spec.model_dump_json(indent=2))


def _rows(lines: Iterable[bytes]) -> Iterator[dict[str, Any]]:
    """A line that the trainer has not finished, or that a crash tore, is skipped."""
    for line in lines:
        if line.endswith(b"\n"):
            with suppress(ValueError):
                yield json.loads(line)
