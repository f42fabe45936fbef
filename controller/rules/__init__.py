"""The promotion rules: a pure function of state and event. Nothing here reads a clock, a file or a socket."""

from dataclasses import replace

from spar.controller.rules.event import Event
from spar.ledger import Change, Head, State
from spar.settings import Settings


def decide(state: State, event: Event, settings: Settings, now: float) -> Change | None:
    change = event.rule(state, settings, now)
    if change is None:
        return None
    # Whatever changes the incumbent, or lifts a halt, gives the monitor a fresh start.
    was, rows = state.head, list(change.rows)
    for at, row in enumerate(rows):
        if isinstance(row, Head) and (row.incumbent != was.incumbent or (was.halt and not row.halt)):
            rows[at] = row.replace(watched_since=now, split=row.split if row.incumbent == was.incumbent else None)
    return replace(change, rows=tuple(rows))
