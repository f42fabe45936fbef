"""Submitting a policy from a file or from MLflow, and waiting for its verdict."""

import tempfile
from functools import partial
from pathlib import Path

from certification.outcomes import OUTCOME
from controller import acts, registry, terminal
from controller.loop import control
from controller.rules import events, floors
from spar.errors import Refused
from spar.graphs import read_policy
from spar.ledger import Stage, Version
from spar.workspace import Workspace


def submit(workspace: Workspace, source: str) -> Version:
    """The policy takes its action limits from the incumbent, and its exploration from the settings."""
    state = workspace.ledger.state()
    read = partial(
        read_policy, settings=workspace.settings.policy, spaces=workspace.policy(state.head.incumbent).spec.spaces
    )
    if source.startswith("models:/"):
        with tempfile.TemporaryDirectory() as folder:
            policy, origin = read(registry.download(workspace, source, Path(folder))), source
    else:
        policy, origin = read(Path(source)), f"file {Path(source).name}"
    if why := floors.mismatch(acts.commit(workspace, events.SettingsRead(), acts.operator()), workspace.settings):
        raise Refused(why)
    state = acts.commit(workspace, events.Submit(workspace.policies.put(policy), origin), acts.operator())
    return next(version for version in state.candidates if version.digest == policy.digest)


def wait_for_verdict(workspace: Workspace, number: int) -> Version:
    """If no controller is running, this process does its work meanwhile."""
    ledger = workspace.ledger
    with terminal.progress(f"Examining version {number}", "episodes of evidence") as advance:

        def decided() -> bool:
            version = ledger.state().versions[number]
            advance(ledger.evidence_size(version.trial) // OUTCOME.itemsize if version.trial else 0)
            return verdict(version) is not None

        control(workspace, until=decided)
    return ledger.state().versions[number]


def verdict(version: Version) -> str | None:
    """As the submitter sees it: being refused in screening is a fail too. None while it is examined."""
    match version.state:
        case Stage.SCREENING | Stage.CERTIFYING:
            return None
        case Stage.REFUSED | Stage.FAILED | Stage.REJECTED | Stage.REVOKED:
            return "fail"
        case Stage.INCONCLUSIVE | Stage.STALE | Stage.CANCELLED:
            return "inconclusive"
    return "pass"
