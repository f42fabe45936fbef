"""Deleting old experience."""

import time
from collections.abc import Callable

from spar.certification.evidence.live import RECENT_SEGMENTS
from spar.experience.segments import SEGMENT_SECONDS, names_among, start_of
from spar.ledger import Stage
from spar.workspace import Workspace


def start(workspace: Workspace) -> Callable[[], None] | None:
    days = workspace.settings.storage.retention_days
    return None if days is None else lambda: prune(workspace, time.time() - days * 86_400)


def prune(workspace: Workspace, before: float) -> None:
    """Keeps what an open trial reads again on resuming: its live episodes, and those that fit its value model."""
    certifying = workspace.ledger.state().versions.in_stage({Stage.CERTIFYING})
    if any(not version.traits.simulated for version in certifying):
        began = min(workspace.ledger.trial(version.trial).started_at for version in certifying)
        before = min(before, began, workspace.recently(RECENT_SEGMENTS))
    for folder in ("experience", "open"):
        for file in workspace.store.names(folder):
            names = names_among([file.partition("~")[0] + ".log" if folder == "open" else file])
            if any(start_of(name) + SEGMENT_SECONDS < before for name in names):
                workspace.store.delete(f"{folder}/{file}")
