"""A workspace's beginning, and the arrival of candidates."""

from spar.controller.rules.event import Event
from spar.ledger import Change, Head, Stage, State, Version
from spar.ledger.submission import submit
from spar.settings import Settings


class Created(Event):
    workspace: str
    digest: str
    origin: str
    first_seed: int

    def rule(self, state: State, settings: Settings, now: float) -> Change:
        head = Head(workspace=self.workspace, incumbent=1, next_seed=self.first_seed)
        first = Version(number=1, digest=self.digest, state=Stage.DEPLOYED, origin=self.origin, created_at=now)
        return Change("founded", 1, self.origin, (head, first))


class Restored(Event):
    reason: str
    seed_gap: int

    def rule(self, state: State, settings: Settings, now: float) -> Change:
        head = state.head.replace(paused=True, next_seed=state.head.next_seed + self.seed_gap)
        return Change("restored", None, self.reason, (head,))


class Submit(Event):
    digest: str
    origin: str
    margin: str | None = None
    parent: int | None = None

    def rule(self, state: State, settings: Settings, now: float) -> Change | None:
        return submit(state, now, digest=self.digest, origin=self.origin, margin=self.margin, parent=self.parent)
