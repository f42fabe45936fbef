"""Taking a certified version out of its workspace."""

from pathlib import Path

from spar.certification.folder import export
from spar.certification.outcomes import with_columns
from spar.errors import Refused
from spar.ledger import Version
from spar.policy.exported import exploration_of
from spar.workspace import Workspace


def export_version(workspace: Workspace, number: int | None, folder: Path | None) -> tuple[Version, Path, str]:
    """By default the incumbent. Returns the version, its folder, and the exploration that it was certified with."""
    ledger, state = workspace.ledger, workspace.ledger.state()
    version = state.incumbent if number is None else state.version(number)
    if version.trial is None or (certificate := ledger.trial(version.trial).result) is None:
        raise Refused(f"Version {version.number} has no certificate.")
    folder, policy = folder or Path(f"version-{version.number}"), workspace.policy(version.number)
    export(folder, certificate, with_columns(*ledger.evidence(version.trial)), policy)
    for stage, trial in enumerate(map(ledger.trial, version.passed or ()), 1):
        if trial.result:
            export(folder / f"stage-{stage}", trial.result, with_columns(*ledger.evidence(trial.number)), policy)
    return version, folder, exploration_of(policy.spec)
