"""Deleting old experience."""

import time
from collections.abc import Callable

from spar.controller.monitor.place import PLACE_TOPIC, Place
from spar.experience.segments import SEGMENT_SECONDS, Start, names_among
from spar.joining.checkpoint import EPISODES, STRAY_REWARDS
from spar.joining.clock import SECOND
from spar.joining.joined import RECENT_FILES
from spar.joining.tables import file_name
from spar.ledger import Stage
from spar.ledger.notes import JOIN_TOPIC, JoinNote
from spar.workspace import Workspace


def start(workspace: Workspace) -> Callable[[], None] | None:
    days = workspace.settings.storage.retention_days
    return None if days is None else lambda: prune(workspace, time.time() - days * 86_400)


def prune(workspace: Workspace, before: float) -> None:
    """Keeps what has not been joined or watched, and what an open trial reads again on resuming."""
    ledger, store, joined = workspace.ledger, workspace.store, workspace.joined()
    health, place = (
        ledger.read_note(JOIN_TOPIC, JoinNote) or JoinNote(),
        ledger.read_note(PLACE_TOPIC, Place) or Place(),
    )
    before = min(before, health.noted_at - health.lag)
    cutoff, spare = joined.clock.at_wall(before), 0
    for version in ledger.state().versions.in_stage({Stage.CERTIFYING}):
        if (
            version.trial and not version.traits.simulated
        ):  # the files before its start have the episodes that fit its value model
            cutoff, spare = min(cutoff, int(ledger.trial(version.trial).started_at * SECOND)), RECENT_FILES
    for table in (EPISODES, STRAY_REWARDS):
        end = joined.first_file(table, lambda footer: footer.closed >= cutoff) - spare
        if table == EPISODES:
            unread = place.held_from if place.seed == joined.checkpoint.seed else 0
            if unread < joined.checkpoint.extents[table].sealed:
                end = min(end, joined.file_with(table, lambda footer: footer.rows > unread))  # noqa: B023
        for file in store.names(table) if end > 0 else ():
            if f"{table}/{file}" < file_name(table, end):
                store.delete(f"{table}/{file}")
    for folder in ("experience", "open"):
        for file in store.names(folder):
            names = names_among([file.partition("~")[0] + ".log" if folder == "open" else file])
            if any(Start.of(name).wall / SECOND + SEGMENT_SECONDS < before for name in names):
                store.delete(f"{folder}/{file}")
