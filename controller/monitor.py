"""The live monitor: holds the deployed version's returns to its floor, and raises alarms."""

import time
from collections.abc import Sequence
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace
from datetime import UTC, datetime
from itertools import islice
from typing import NamedTuple

import numpy as np

from spar.arrays import Array
from spar.certification.breaches import under_minimum
from spar.certification.stats.detector import Detector
from spar.controller import actions
from spar.controller.candidates.calibration import breach_of
from spar.controller.rules import alarms
from spar.controller.rules.trials import Overtaken
from spar.controller.terminal import number
from spar.episodes import Episode
from spar.errors import BadInput
from spar.ledger import State
from spar.ledger.records import MonitorNote
from spar.rounding import without_rounding
from spar.settings import MonitorSettings
from spar.task import Task
from spar.workspace import Workspace

ACTOR = TOPIC = "monitor"
_REPLAYED_SEGMENTS = 12
"""How far back a controller that has just started reads."""
_BATCH, _SHOWN_EPISODES, _SHOWN_POINTS = 4096, 30_000, 150
_ALERT_SECONDS, _NOTE_SECONDS = 3600, 1


class Standard(NamedTuple):
    """What a version is held to. With no level, only the tripwire watches it."""

    level: float | None
    task: Task


def standard_of(workspace: Workspace, state: State) -> Standard:
    """A certified version is held to its floor. Version 1 may be under it, and gets its calibrated lower bound − ε."""
    version = state.incumbent
    if version.trial is not None:
        return Standard(version.floor, workspace.ledger.trial(version.trial).claim.terms.task)
    for trial in workspace.ledger.calibrations(version.number):
        if trial.result:
            bound = trial.result.lower_bound
            return Standard(bound - workspace.settings.gate.slack(bound), trial.result.task)
    if state.floor and state.head.fell_back_to == version.number:  # an alarm of a fallback only pauses promotion
        return Standard(state.floor.value, state.floor.terms.task)
    return Standard(None, workspace.settings.task)


def false_alarm_episodes(settings: MonitorSettings, task: Task) -> int:
    """The default is far higher at horizon 1, where episodes arrive by the million."""
    return settings.false_alarm_episodes or (10**9 if task.horizon == 1 else 20_000)


class Watch:
    """One version's episodes, in start order. What is unknown counts as the best, so it never raises an alarm."""

    def __init__(self, standard: Standard, settings: MonitorSettings) -> None:
        self._standard, self._settings = standard, settings
        level, task = standard
        self._detector = None
        if level is not None:
            self._detector = Detector(level, task.declared_range, false_alarm_episodes(settings, task))
        self.episodes = self.unknown = self._streak = 0
        self._known: Array = np.zeros(0)
        self.alarm: str | None = None

    def add(self, episodes: Sequence[Episode | None]) -> None:
        """None stands for an episode that has not ended."""
        level, task = self._standard
        worst, best = task.return_range or (-np.inf, np.inf)
        returns = np.array([np.nan if e is None else worst if e.faulted else _return_of(e, task) for e in episodes])
        known = ~np.isnan(returns)
        self.episodes += len(episodes)
        self.unknown += sum(episode is not None for episode in episodes) - int(known.sum())
        self._known = np.concatenate([self._known, returns[np.isfinite(returns)]])[-_SHOWN_EPISODES:]
        if self._settings.tripwire:
            under = self._settings.tripwire_under
            for episode, value in zip(episodes, returns, strict=True):
                fell = episode is not None and (episode.terminated if under is None else value < under)
                bad = fell or (episode is not None and episode.faulted)
                self._streak = self._streak + 1 if bad else 0
                if self._streak >= self._settings.tripwire:
                    what = "ended in a terminal state" if under is None else f"returned under {number(under)}"
                    self.alarm = self.alarm or f"{self._streak} live episodes in a row {what}."
        if self._detector and self._detector.add(np.where(known, returns, best)):
            latest = self._known[-20 if task.horizon != 1 else -1000 :]
            self.alarm = self.alarm or (
                f"Live returns have fallen under {number(level)}: the last {len(latest):,} average "
                f"{number(float(latest.mean()))}."
            )

    def summary(self, version: int, alerted_at: float) -> MonitorNote:
        size = max(len(self._known) // _SHOWN_POINTS, 1)
        count = min(len(self._known) // size, _SHOWN_POINTS)
        points = self._known[len(self._known) - size * count :].reshape(count, size).mean(axis=1)
        return MonitorNote(
            version=version,
            alerted_at=alerted_at,
            level=self._standard.level,
            episodes=self.episodes,
            missing_rewards=self.unknown,
            suspicion=self._detector and self._detector.suspicion,
            mean=float(points[-30:].mean()) if count else None,
            points=points.tolist(),
            episodes_per_point=size,
        )


def _return_of(episode: Episode, task: Task) -> float:
    return episode.total(task) if episode.complete else np.nan


class Monitor:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace = workspace
        self._revision, self._noted_at = 0, 0.0
        self._watched: tuple[int, float, Standard] | None = None
        self._breach: Episode | None = None
        self._noted = workspace.ledger.notes(MonitorNote, TOPIC).get("")

    def tick(self) -> None:
        workspace = self._workspace
        state = workspace.ledger.state()
        if state.revision != self._revision:
            self._follow(state)
        episodes = self._reader.poll()
        while batch := list(islice(episodes, _BATCH)):
            self._watch.add(batch)
            self._record_breaches(batch, state)
            if self._watch.alarm and not state.head.halt:  # whatever comes of it ends this watch
                break
        # An episode that drags on holds back those that began after it. It can only turn out worse than the best, so
        # an alarm that counts it as the best would come anyway.
        held, none_omitted = self._reader.held_back(_BATCH)
        watch = self._watch
        if any(episode is not None for episode in held):
            watch = deepcopy(watch)
            watch.add(held if none_omitted else [None] * _BATCH + held)
            watch.episodes = self._watch.episodes + sum(episode is not None for episode in held)
        if watch.alarm and not state.head.halt:
            self._raise(alarms.Alarm(state.head.incumbent, state.head.watched_since, watch.alarm))
        self._record_breaches([episode for episode in held if episode is not None], state)
        self._note(state, watch)

    def _follow(self, state: State) -> None:
        workspace, head = self._workspace, state.head
        watched = head.incumbent, head.watched_since, (standard := standard_of(workspace, state))
        if watched != self._watched:
            since, horizon = max(head.watched_since, workspace.recently(_REPLAYED_SEGMENTS)), standard.task.horizon
            self._reader = workspace.reader(
                since=since, horizon=horizon, version=head.incumbent, in_start_order=True, rewards_only=True
            )
            self._watch = Watch(standard, workspace.settings.monitor)
        self._watched, self._revision = watched, state.revision

    def _record_breaches(self, episodes: Sequence[Episode], state: State) -> None:
        """Records only the lowest return among these episodes, so that a flood of breaches delays no rollback."""
        task = self._workspace.settings.task
        if task.return_range and episodes:
            returns = np.nan_to_num([_return_of(episode, task) for episode in episodes], nan=np.inf)
            low, at = task.return_range[0], int(returns.argmin())
            if without_rounding(returns[at], task.return_range) < low and episodes[at] is not self._breach:
                self._breach = episode = episodes[at]
                when = datetime.fromtimestamp(episode.ended_at, UTC).isoformat(timespec="seconds")
                name = f"the live episode {episode.id!r}, at {when},"
                outlier = under_minimum(at, float(returns[at]), low)
                actions.commit(self._workspace, breach_of(state.head.incumbent, name, outlier), ACTOR)

    def _raise(self, alarm: alarms.Alarm) -> None:
        with suppress(Overtaken):
            try:
                actions.go_back(
                    self._workspace, replace(alarm, may_roll_back=self._workspace.settings.monitor.rollback), ACTOR
                )
            except BadInput as error:
                stuck = replace(alarm, reason=f"{alarm.reason} {error}", may_roll_back=False)
                actions.commit(self._workspace, stuck, ACTOR)

    def _note(self, state: State, watch: Watch) -> None:
        now, version, before = time.time(), state.head.incumbent, self._noted
        before = before if before and before.version == version else None
        if before and now < self._noted_at + _NOTE_SECONDS:
            return
        note = watch.summary(version, before.alerted_at if before else 0)
        if watch.unknown > (before.missing_rewards if before else 0) and now > note.alerted_at + _ALERT_SECONDS:
            reason = (
                f"{watch.unknown:,} of {watch.episodes:,} live episodes lack a reward or an end, and count as the best."
            )
            actions.commit(self._workspace, alarms.Alert("rewards_missing", version, reason), ACTOR)
            note = note.replace(alerted_at=now)
        if note != before:
            self._workspace.ledger.note(TOPIC, note)
        self._noted, self._noted_at = note, now
