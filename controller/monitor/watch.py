"""Judging one version's live episodes. It certifies nothing, so it takes what was observed."""

from typing import Any

import numpy as np
from pydantic import BaseModel

from spar.arrays import Array
from spar.certification.stats.detector import Detector
from spar.columns import numbers
from spar.controller.monitor.standard import Standard, false_alarm_episodes
from spar.controller.terminal import number
from spar.joining.endings import End
from spar.joining.outcomes import Outcomes
from spar.scoring import UNBOUNDED
from spar.settings import MonitorSettings
from spar.task import Task

SIGHTING = np.dtype(
    [("least", "<f8"), ("most", "<f8"), ("started", "<i8"), ("row", "<i8"), ("version", "<i4"), ("fell", "u1")]
)
"""An episode as the monitor sees it. Its returns differ only if it was abandoned, and are NaN if it is left out."""
_FELL, _FAULTED = 1, 2
FALLEN = "Live returns have fallen"


def sightings(outcomes: Outcomes, task: Task) -> Array:
    """A lost reward is left out. The rest stand for it if they are most of the episode's, and include the last."""
    scores, rows, lengths = outcomes.observed, outcomes.rows, outcomes.lengths
    least, most = scores.least, scores.most
    if (lost := ~outcomes.abandoned & ~outcomes.faulted & (~outcomes.complete | (scores.unknown > 0))).any():
        steps = np.minimum(lengths, task.horizon) if task.horizon else lengths
        known = steps - scores.unknown
        enough = (
            outcomes.complete & (2 * known >= steps) & ~np.isnan(np.append(outcomes.rewards, np.nan)[outcomes.lasts])
        )
        estimate = np.clip(
            scores.observed * steps / np.maximum(known, 1), *task.return_range or (-UNBOUNDED, UNBOUNDED)
        )
        least, most = (np.where(lost, np.where(enough, estimate, np.nan), own) for own in (least, most))
    seen = np.empty(len(rows), SIGHTING)
    again = numbers(rows, "repeated_fault", False)
    seen["least"], seen["most"] = np.where(again, np.nan, least), np.where(again, np.nan, most)
    seen["started"], seen["version"] = numbers(rows, "started"), numbers(rows, "version")
    seen["fell"] = _FELL * (outcomes.ending == End.TERMINATED) + _FAULTED * outcomes.faulted
    return seen


class Suspicion(BaseModel):
    """What a watch must remember."""

    standard: tuple[float | None, tuple[float, float] | None] = (None, None)
    """The level and the range that the wealths are for."""
    wealths: tuple[list[float], list[float]] | None = None
    streak: int = 0
    alarm: str | None = None
    unsure_alarm: str | None = None


class Watch:
    """Two detectors see abandoned episodes at their most and at their least. Only the first can revoke a version."""

    def __init__(self, standard: Standard, settings: MonitorSettings, before: Suspicion) -> None:
        self._standard, self._settings, (level, task) = standard, settings, standard
        before = before if before.standard == (level, task.return_range) else Suspicion(streak=before.streak)
        self._streak, self.alarm, self.unsure_alarm = before.streak, before.alarm, before.unsure_alarm
        self._detectors: list[Detector] = []
        self._latest = np.zeros(0, SIGHTING)
        for wealth in () if level is None else before.wealths or (None, None):
            self._detectors.append(
                Detector(level or 0, task.declared_range, false_alarm_episodes(settings, task), wealth)
            )

    @property
    def suspicion(self) -> float | None:
        if not self._detectors:
            return None
        return 1.0 if self.alarm or self.unsure_alarm else max(detector.suspicion for detector in self._detectors)

    @property
    def remembered(self) -> Suspicion:
        wealths: Any = tuple(detector.log_wealth.tolist() for detector in self._detectors) or None
        standard, alarms = (
            (self._standard.level, self._standard.task.return_range),
            {"alarm": self.alarm, "unsure_alarm": self.unsure_alarm},
        )
        return Suspicion(standard=standard, wealths=wealths, streak=self._streak, **alarms)

    def add(self, episodes: Array) -> None:
        """In the order that they began."""
        if np.isnan(episodes["most"]).any():
            episodes = episodes[~np.isnan(episodes["most"])]
        if not len(episodes):
            return
        self._trip(episodes)
        level, task = self._standard
        count = 1000 if task.horizon == 1 else 20
        if self._detectors:
            sure, cautious = self._detectors
            least, most = (np.clip(episodes[name], *task.declared_range) for name in ("least", "most"))
            apart = (least < most).any() or (np.maximum(sure.log_wealth, 0) != np.maximum(cautious.log_wealth, 0)).any()
            if not self.alarm and (took := sure.add(most)):
                mean = self._last(episodes[:took], count, "most")
                self.alarm = f"{FALLEN} under {number(level)}: {mean}."
            if not apart:
                cautious.log_wealth = sure.log_wealth
            elif not self.unsure_alarm and (took := cautious.add(least)):
                mean = self._last(episodes[:took], count, "least")
                self.unsure_alarm = (
                    f"Episodes are being abandoned. At their least, returns are under {number(level)}: {mean}."
                )
        self._latest = np.concatenate([self._latest, episodes[-count:]])[-count:]

    def _last(self, episodes: Array, count: int, column: str) -> str:
        """The run of the latest returns that is most plainly under the level."""
        latest = np.concatenate([self._latest, episodes[-count:]])[-count:]
        returns = latest[column][latest["started"] > 0][::-1]
        if not len(returns):
            return "episodes that are still open cannot make up for that"
        shortfalls = np.cumsum((self._standard.level or 0) - returns) / np.sqrt(np.arange(len(returns)) + 5)
        size = int(shortfalls.argmax()) + 1
        return f"the last {size:,} average {number(float(returns[:size].mean()))}"

    def _trip(self, episodes: Array) -> None:
        if not (length := self._settings.tripwire):
            return
        under = self._settings.tripwire_under
        bad = episodes["fell"] > 0 if under is None else (episodes["most"] < under) | (episodes["fell"] == _FAULTED)
        places = np.arange(len(bad))
        streaks = places - np.maximum.accumulate(np.where(bad, -1 - self._streak, places))
        self._streak = int(streaks[-1])
        if streaks.max() >= length:
            what = "ended in a terminal state" if under is None else f"returned under {number(under)}"
            self.alarm = self.alarm or f"{length} live episodes in a row {what}."
