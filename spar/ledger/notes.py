"""What the joiner and the monitor leave in the ledger for `spar status`."""

import time
from collections.abc import Mapping

from spar.record import Record

JOIN_TOPIC, MONITOR_TOPIC = "joiner health", "monitor"
HEARTBEAT_SECONDS = 5
_HALF_LIFE_SECONDS = 600
_SHARES = {
    "missing": ("steps", "missing"),
    "too_late": ("rewards", "too_late"),
    "unmatched": ("rewards", "unmatched", "no_such_step", "conflict"),
    "abandoned": ("episodes", "abandoned"),
    "ambiguous": ("episodes", "ambiguous"),
}


class JoinNote(Record):
    """How well spar can see. Its times are the wall clock's."""

    began_at: float = 0
    noted_at: float = 0
    lag: float = 0
    last_episode_at: float | None = None
    totals: dict[str, int] = {}
    """Counts of `episodes`, of their `steps`, of `rewards`, and of each way in which one can be lost."""
    recent: dict[str, float] = {}
    """The same counts, halved every ten minutes of the log."""
    reached: float = 0
    """The time up to which the log is joined, on the joiner's clock."""
    counted_at: float = 0

    def after(self, counts: Mapping[str, int], lag: float, reached: float, last_episode_at: float | None) -> "JoinNote":
        last_episode_at = last_episode_at or self.last_episode_at
        now = time.time()
        note = self.replace(
            began_at=self.began_at or now, noted_at=now, lag=lag, reached=reached, last_episode_at=last_episode_at
        )
        if not any(counts.values()):
            return note
        kept, names = 0.5 ** (max(reached - self.counted_at, 0) / _HALF_LIFE_SECONDS), {*self.totals, *counts}
        totals = {name: self.totals.get(name, 0) + counts.get(name, 0) for name in names}
        recent = {name: kept * self.recent.get(name, 0) + counts.get(name, 0) for name in names}
        return note.replace(totals=totals, recent=recent, counted_at=reached)

    @property
    def shares(self) -> dict[str, float]:
        """Of the recent counts."""
        return {
            f"{name}_share": min(sum(self.recent.get(part, 0) for part in parts) / (self.recent.get(whole) or 1), 1.0)
            for name, (whole, *parts) in _SHARES.items()
        }

    @property
    def current_lag(self) -> float:
        """It grows while the joiner is silent."""
        return self.lag + max(time.time() - self.noted_at - HEARTBEAT_SECONDS, 0)


class MonitorNote(Record):
    """What the monitor has seen of the deployed version."""

    version: int
    alerted_at: float = 0
    level: float | None = None
    episodes: int = 0
    missing_rewards: int = 0
    """Episodes that lack a reward or an end."""
    suspicion: float | None = None
    mean: float | None = None
    points: list[float] = []
    episodes_per_point: int = 1
    notices: list[str] = []
    """Standing alerts, such as a floor that is being missed."""
