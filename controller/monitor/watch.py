"""Holding one version's live episodes to its own level, to the floor and to its requirements."""

from typing import Any, Literal, NamedTuple

import numpy as np
from pydantic import BaseModel

from spar.arrays import Array
from spar.certification.stats.detector import Detector
from spar.controller.monitor.level import Level
from spar.controller.monitor.sightings import FAULTED, requirement_checks
from spar.controller.monitor.standard import Standard, false_alarm_episodes
from spar.controller.terminal import number
from spar.settings import Settings

_CAP_SAMPLE, _CAP_QUANTILE, _QUOTED = 50, 0.9, 1000
RETURNS, CAPPED = "returns", "capped returns"


class Concern(NamedTuple):
    kind: Literal["tripped", "broken", "dropped", "unknown"]
    """Events broke the tripwire, or a requirement; returns dropped; or only the unknown breaks a requirement."""
    reason: str
    requirement: str | None = None
    abandoned: bool = False
    """Whether a drop comes only from abandoned episodes."""


class Memory(BaseModel):
    """What a watch must remember."""

    range: tuple[float, float] | None = None
    level: Level = Level()
    capped: Level = Level()
    """The level of returns that are capped well under a heavy tail, in which a drop shows far sooner."""
    cap: float | None = None
    sample: list[float] = []
    floor_missed: bool = False
    missed: list[str] = []
    """Requirements whose alarms have been answered, and which are now standing alerts."""
    reported: list[str] = []
    """Requirements that live episodes have been seen to report."""
    wealths: dict[str, list[float]] = {}
    streak: int = 0
    concerns: dict[str, Concern] = {}

    def calmed(self) -> "Memory":
        return self.model_copy(update={"wealths": {}, "streak": 0, "concerns": {}}, deep=True)

    def lowered(self) -> "Memory":
        """After a drop that was no fault of the version."""
        missed = [
            *self.missed,
            *(own.requirement for own in self.concerns.values() if own.kind == "dropped" and own.requirement),
        ]
        changes: dict[str, Any] = {
            "level": self.level.afresh(),
            "capped": Level(),
            "cap": None,
            "sample": [],
            "floor_missed": True,
        }
        return self.calmed().model_copy(update=changes | {"missed": missed})


class Watch:
    def __init__(self, standard: Standard, settings: Settings, memory: Memory) -> None:
        task = standard.terms.task
        self._floor, self._task, self._settings, self._slack = (
            standard.floor,
            task,
            settings.monitor,
            settings.gate.slack,
        )
        self._checks = requirement_checks(standard.terms)
        self._spacing = false_alarm_episodes(settings.monitor, task) * 2 * (1 + len(self._checks))  # each gets its part
        if memory.range != task.return_range:
            memory = Memory(range=task.return_range, level=Level(value=standard.estimate))
        self.memory, self._latest = memory, np.zeros((0, 2))

    @property
    def concern(self) -> Concern | None:
        """The gravest."""
        concerns = self.memory.concerns
        return next((concerns[kind] for kind in ("tripped", "broken", "dropped", "unknown") if kind in concerns), None)

    @property
    def floor(self) -> float:
        return -np.inf if self._floor is None or self.memory.floor_missed else self._floor

    @property
    def threshold(self) -> float | None:
        """The mean return that it is held to, over a whole day."""
        level = self.memory.level.value
        held = max(self.floor, -np.inf if level is None else level - self._slack(level))
        return max(held, self._task.return_range[0]) if np.isfinite(held) and self._task.return_range else None

    @property
    def suspicion(self) -> float | None:
        if self.memory.concerns:
            return 1.0
        nearness = (Detector(0, (0, 1), self._spacing, wealth).suspicion for wealth in self.memory.wealths.values())
        return max(nearness, default=None if self.threshold is None else 0)

    def add(self, episodes: Array, *, learning: bool = True, drops: bool = True) -> None:
        """In the order that they began. With no `drops`, only events are watched."""
        self._hold_to_requirements(episodes["breaks"], drops, learning)
        if np.isnan(episodes["least"]).any():
            episodes = episodes[~np.isnan(episodes["least"])]
        if len(episodes):
            self._trip(episodes)
        while len(episodes) and drops and self._task.return_range and "dropped" not in self.memory.concerns:
            count = self.memory.level.stride if learning else len(episodes)
            self._hold_to_levels(episodes[:count], learning)
            episodes = episodes[count:]

    def _detect(self, name: str, values: Array, levels: Array, limits: tuple[float, float]) -> int | None:
        detector = Detector(0, limits, self._spacing, self.memory.wealths.get(name))
        took = detector.add(values, levels)
        self.memory.wealths[name] = detector.log_wealth.tolist()
        return took

    def _hold_to_levels(self, episodes: Array, learning: bool) -> None:
        memory, (low, high), times = self.memory, self._task.declared_range, episodes["started"]
        returns = np.clip(episodes["least"], low, high)
        gauges = [(RETURNS, memory.level, high, self.floor)]
        if memory.cap is not None and low < memory.cap < high:
            gauges.append((CAPPED, memory.capped, memory.cap, -np.inf))
        pairs = np.column_stack([returns, np.clip(episodes["most"], low, high)])
        for name, level, top, floor in gauges:
            levels = np.maximum(level.expected(times) - self._slack(level.value or 0), floor)
            if levels[0] > -np.inf and (took := self._detect(name, np.minimum(returns, top), levels, (low, top))):
                latest = np.concatenate([self._latest, pairs[:took]])[-_QUOTED:]
                memory.concerns["dropped"] = _dropped(
                    np.minimum(latest, top), float(levels[took - 1]), top if name == CAPPED else None
                )
                return
        self._latest = np.concatenate([self._latest, pairs[-_QUOTED:]])[-_QUOTED:]
        if learning:
            for _, level, top, _ in gauges:
                level.learn(np.minimum(returns, top), times, low, self._slack)
            self._choose_cap(returns)
            memory.floor_missed &= self._floor is not None and (
                memory.level.value is None or memory.level.value < self._floor
            )

    def _choose_cap(self, returns: Array) -> None:
        if (memory := self.memory).cap is None:
            memory.sample += returns[returns != np.clip(0, *self._task.declared_range)][:_CAP_SAMPLE].tolist()
            if len(memory.sample) >= _CAP_SAMPLE:
                memory.cap, memory.sample = float(np.quantile(memory.sample, _CAP_QUANTILE)), []

    def _hold_to_requirements(self, breaks: Array, drops: bool, learning: bool) -> None:
        memory = self.memory
        for at, check in enumerate(self._checks):
            of_returns = check.name.startswith("mean ")  # a worse world explains those as well as a worse policy does
            if check.name in memory.missed or (of_returns and not drops):
                continue
            best, worst = breaks[~np.isnan(breaks[:, 0, at]), :, at].T
            if check.name not in memory.reported and learning and (best == worst).any():
                memory.reported.append(check.name)
            sides: dict[Any, Array] = {"dropped": best} if of_returns else {"broken": best, "unknown": worst}
            for kind, values in sides.items():
                if len(values) and kind not in memory.concerns and (kind != "unknown" or check.name in memory.reported):
                    limit = np.full(len(values), 1 - check.opposite_test.m[0])
                    if self._detect(f"{check.name}, {kind}", 1 - values.astype(float), limit, (0, 1)):
                        said = "Unknown values could break" if kind == "unknown" else "Live episodes break"
                        memory.concerns[kind] = Concern(
                            kind, f"{said} the limit of {check.required:g} on the {check.name}.", check.name
                        )

    def _trip(self, episodes: Array) -> None:
        if not (length := self._settings.tripwire):
            return
        under, memory = self._settings.tripwire_under, self.memory
        bad = episodes["fell"] > 0 if under is None else (episodes["most"] < under) | (episodes["fell"] == FAULTED)
        places = np.arange(len(bad))
        streaks = places - np.maximum.accumulate(np.where(bad, -1 - memory.streak, places))
        memory.streak = int(streaks[-1])
        if streaks.max() >= length:
            what = "ended in a terminal state" if under is None else f"returned under {number(under)}"
            memory.concerns.setdefault("tripped", Concern("tripped", f"{length} live episodes in a row {what}."))


def _dropped(latest: Array, level: float, cap: float | None) -> Concern:
    """It quotes the run of the latest returns that is most plainly under the level."""
    shortfalls = np.cumsum(level - latest[::-1, 0]) / np.sqrt(np.arange(len(latest)) + 5)
    least, most = latest[-(size := int(shortfalls.argmax()) + 1) :].mean(axis=0)
    capped = "" if cap is None else f", capped at {number(cap)},"
    reason = f"Live returns{capped} have fallen under {number(level)}: the last {size:,} average {number(least)}."
    if abandoned := bool(least < most and most >= level):
        reason += " That comes from episodes that were abandoned."
    return Concern("dropped", reason, None, abandoned)
