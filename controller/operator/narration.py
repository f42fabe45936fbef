"""Logging each new audit event as a sentence."""

import logging
from contextlib import suppress

from spar.errors import Unavailable
from spar.ledger import Ledger
from spar.ledger.records import Event

log = logging.getLogger(__name__)


def sentence(event: Event) -> str:
    kind, version, reason = event["kind"].replace("_", " "), event["version"], event["reason"]
    what = kind.capitalize() if version is None else f"Version {version} {kind}"
    if event["kind"] == "risk_spent":
        return f"Version {version}: risk spent, {reason}"
    if event["kind"] in ("halted", "rewards_missing", "rewards_too_late"):
        what = f"{'Alarm' if event['kind'] == 'halted' else 'Alert'} for version {version}"
    if event["kind"] in ("returns_dropped", "world_changed", "split_changed"):
        what = f"{'Split' if event['kind'] == 'split_changed' else 'Alarm'} for version {version}"
    if event["kind"] == "range_breached":
        return str(reason)
    if event["kind"] == "rolled_back":
        what = f"Rolled back from version {version} to {event['deployed']}"
    return f"{what}: {reason}" if reason else what


class Narrator:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._last_id = ledger, ledger.state().revision

    def events(self) -> list[Event]:
        """Returns the audit events since the last call."""
        events = list(self._ledger.events(self._last_id))
        self._last_id += len(events)
        return events

    def log_news(self) -> None:
        with suppress(Unavailable):  # the controller's loop logs that error
            for event in self.events():
                fields = {key: event[key] for key in ("kind", "version", "deployed", "actor") if event[key] is not None}
                alarming = event["actor"] == "monitor" or event["kind"] == "registry_drift"
                log.log(logging.WARNING if alarming else logging.INFO, "%s", sentence(event), extra={"fields": fields})
