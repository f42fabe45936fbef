"""Submitting a policy from a file or from MLflow."""

import tempfile
from pathlib import Path

from spar.certification.simulator.pool import RolloutPool
from spar.controller import actions
from spar.controller.candidates import tracking
from spar.controller.rules import floors, workspaces
from spar.errors import Refused
from spar.ledger import Version
from spar.policy.loading import read_policy
from spar.policy.spec import Policy
from spar.settings import parsed_margin
from spar.workspace import Workspace


def read(workspace: Workspace, source: str) -> Policy:
    """Reads a policy, with the incumbent's action limits and the exploration in the settings."""
    spaces = workspace.policy(workspace.ledger.state().head.incumbent).spec.spaces
    settings = workspace.settings
    if len(spaces.parts) > 1 and settings.task.env and not settings.policy.parts:
        with RolloutPool(settings.terms, settings.gate, workspace.folder) as pool:
            spaces = spaces.replace(gymnasium_order=pool.spaces().gymnasium_order)
    with tempfile.TemporaryDirectory() as folder:
        path = tracking.download(workspace, source, Path(folder)) if source.startswith("models:/") else Path(source)
        return read_policy(path, settings.policy, spaces)


def submit(
    workspace: Workspace,
    source: str,
    actor: str,
    name: str | None = None,
    margin: str | None = None,
    parent: int | None = None,
) -> Version:
    """Submits a policy as a candidate. `name` is the original file name of an upload."""
    margin = margin and str(parsed_margin(margin))
    policy = read(workspace, source)
    origin = source if source.startswith("models:/") else f"file {name or Path(source).name}"
    if why := floors.mismatch(actions.commit(workspace, floors.SettingsRead(), actor), workspace.settings):
        raise Refused(why)
    state = actions.commit(workspace, workspaces.Submit(workspace.policies.put(policy), origin, margin, parent), actor)
    return next(version for version in state.candidates if version.digest == policy.digest)
