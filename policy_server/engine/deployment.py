"""Which versions may answer. The engine is told this, and does not ask where it comes from."""

from collections.abc import Callable
from typing import NamedTuple, Protocol

from spar.policy.runner import Runner
from spar.split import Split

SLOW_ROW_SECONDS = 0.0002


class Served(NamedTuple):
    version: int
    runner: Runner
    row_seconds: float = 0
    """What one observation took during its warm-up."""

    @property
    def may_stall(self) -> bool:
        """A graph outside the sandbox costs the same for every observation."""
        return self.runner.sandboxed or self.row_seconds > SLOW_ROW_SECONDS


class Canary(NamedTuple):
    """The other side of a split: a candidate, or after an alarm the fallback."""

    served: Served
    split: Split


class View(NamedTuple):
    """A snapshot of the deployment. It is replaced atomically, so a request never sees a mix of two."""

    incumbent: Served
    may_serve: Callable[[int], bool]
    horizon: int | None = None
    canary: Canary | None = None

    @property
    def canary_version(self) -> int | None:
        return self.canary.served.version if self.canary else None

    def require_current(self, version: int) -> None:
        if version != self.incumbent.version and not self.may_serve(version) and version != self.canary_version:
            raise Withdrawn


class Withdrawn(Exception):
    """Ends a batch whose version has been rolled back, or is no longer the canary."""


class Deployment(Protocol):
    view: View

    def pinned(self, view: View, version: int) -> Served:
        """That version if it may serve, and otherwise the incumbent."""
