"""What the monitor keeps in the ledger, so that it never loses its place."""

from pydantic import BaseModel

from spar.controller.monitor.chart import Chart
from spar.controller.monitor.contest import Contest
from spar.controller.monitor.watch import Memory

PLACE_TOPIC = "place of the monitor"


class Seen(BaseModel):
    """Of the version that is watched."""

    memory: Memory = Memory()
    chart: Chart = Chart()
    episodes: int = 0
    unknown: int = 0
    collapse: tuple[int, float, float] | None = None
    """After a split in which neither side earned much: the fallback, the level before, and the better side's mean."""
    unknown_alerted: int = 0
    alerted_at: float = 0


class Place(BaseModel):
    seed: int = 0
    row: int = 0
    """The rows before this one have been counted."""
    held_from: int = 0
    """The first of them that may still wait for an earlier episode."""
    awaited: int = 0
    watched: tuple[int, float] = (0, 0)
    """The version, and the ledger's `watched_since`."""
    since: int = 0
    """That time, on the joiner's clock."""
    seen: Seen = Seen()
    contest: Contest | None = None
    best: tuple[int, float] | None = None
    """The earlier version that held the best level, and that level."""
    too_late: int = 0
    too_late_alerted: tuple[int, float] = (0, 0)
    """The version that was last named in an alert about rewards that came too late, and when."""
