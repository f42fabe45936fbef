"""The audit log, told as it happens."""

from collections.abc import Iterator

from spar.ledger import Ledger
from spar.ledger.audit import Event


def sentence(event: Event) -> str:
    kind, version, reason = event["kind"].replace("_", " "), event["version"], event["reason"]
    what = kind.capitalize() if version is None else f"Version {version} {kind}"
    if event["kind"] == "risk_spent":
        return f"Version {version}: risk spent, {reason}"
    if event["kind"] == "rolled_back":
        what = f"Rolled back from version {version} to {event['deployed']}"
    return f"{what}: {reason}" if reason else what


class Narrator:
    def __init__(self, ledger: Ledger) -> None:
        self._ledger, self._told = ledger, ledger.state().revision

    def events(self) -> list[Event]:
        """Those since the last call."""
        events = list(self._ledger.events(self._told))
        self._told += len(events)
        return events

    def news(self) -> Iterator[str]:
        return map(sentence, self.events())
