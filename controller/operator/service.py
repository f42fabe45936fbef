"""Operator queries and actions. The CLI calls this service directly, and the HTTP API exposes it."""

from collections.abc import Iterator
from datetime import UTC, datetime
from pathlib import Path
from typing import Annotated, Any, Literal, Self

from pydantic import Field

from spar.controller import actions
from spar.controller.operator import status
from spar.controller.rules import breaches, promotion
from spar.controller.terminal import Report
from spar.errors import BadInput, Refused
from spar.ledger.records import Event
from spar.record import Record
from spar.settings import Switch
from spar.workspace import Workspace

Kind = Literal["approve", "reject", "rollback", "clear", "pause", "resume", "dismiss"]


class ActionRequest(Record):
    version: int | None = None
    """The version to approve, reject or clear, or to roll back to."""
    reason: Annotated[str, Field(max_length=10_000, pattern=r"^[^\x00]*$")] = ""
    switch: Switch | None = None
    leaving: int | None = None
    """A rollback is refused unless this version is the one deployed."""
    breach: int | None = None
    """The number of the breach to dismiss."""


class Service:
    def __init__(self, workspace: Workspace, actor: str) -> None:
        self.workspace, self._actor = workspace, actor

    @classmethod
    def at(cls, folder: Path) -> Self:
        """For a command in the workspace. It opens even without good settings, so that a rollback always works."""
        return cls(Workspace(folder, rescue=True), actions.operator())

    def status(self) -> Report:
        """As `spar status --json` gives it."""
        return status.status(self.workspace)

    def overview(self) -> Report:
        """The status, with each candidate's bound as evidence arrived and the latest audit events."""
        from spar.controller.operator.overview import overview

        return overview(self.workspace)

    def act(self, kind: Kind, **fields: Any) -> Report:
        workspace, actor, request = self.workspace, self._actor, ActionRequest.checked(**fields)
        version, reason = request.version, request.reason
        if kind == "rollback":
            state = actions.rollback(workspace, version, reason, actor, request.leaving)
            version = state.head.incumbent
        elif kind in ("pause", "resume"):
            state, version = actions.commit(workspace, promotion.Pause(kind == "pause", reason), actor), None
        elif kind == "dismiss":
            state, version = actions.commit(workspace, breaches.Dismiss(request.breach or 0, reason), actor), None
        elif version is None:
            raise BadInput(f"Name the version to {kind}.")
        elif kind == "approve":
            state = actions.approve(workspace, version, request.switch, reason, actor)
        else:
            event = promotion.Reject if kind == "reject" else promotion.Clear
            state = actions.commit(workspace, event(version, reason), actor)
        stage = version and state.versions[version].state
        return {"version": version, "state": stage, "deployed": state.head.incumbent, "paused": state.head.paused}

    def submit(
        self, source: str, name: str | None = None, margin: str | None = None, parent: int | None = None
    ) -> Report:
        from spar.controller.candidates.submitting import submit

        return self.version(submit(self.workspace, source, self._actor, name, margin, parent).number)

    def version(self, number: int) -> Report:
        ledger = self.workspace.ledger
        version = ledger.state().version(number)
        episodes = ledger.episodes_drawn(version.trial) if version.trial else 0
        return status.describe(version) | {"episodes": episodes}

    def revision(self) -> int:
        return self.workspace.ledger.state().revision

    def events(self, after: int = 0, count: int | None = None) -> Iterator[Event]:
        return self.workspace.ledger.events(after, count)

    def deployed_at(self, at: str) -> Report:
        """Which version was deployed at an ISO time."""
        try:
            moment = datetime.fromisoformat(at)
            moment = moment if moment.tzinfo else moment.replace(tzinfo=UTC)  # as the log's own times are shown
            return {"time": moment.isoformat(), "deployed": self.workspace.ledger.deployed_at(moment)}
        except (ValueError, OverflowError):
            raise BadInput(f"{at!r} is not a time such as 2027-01-31T14:05:00Z.") from None

    def verify(self, head: str | None = None) -> Report:
        """Check the hash chain, and that it still holds an earlier head."""
        try:
            last = self.workspace.ledger.verify(None if head is None else head.strip().lower())
        except Refused as error:
            return {"ok": False, "problem": str(error)}
        return {"ok": True, "events": last["id"], "head": last["hash"]}
