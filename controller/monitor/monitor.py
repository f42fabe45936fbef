"""Feeding new episodes to the watch in the order that they began, and acting on what it finds."""

import time
from contextlib import suppress
from copy import deepcopy
from dataclasses import replace

import numpy as np
from pydantic import BaseModel

from spar.arrays import Array
from spar.columns import Table, numbers
from spar.controller import actions
from spar.controller.live_breaches import BreachScan
from spar.controller.monitor.chart import Chart
from spar.controller.monitor.standard import standard_of
from spar.controller.monitor.watch import FALLEN, SIGHTING, Suspicion, Watch, sightings
from spar.controller.rules import alarms
from spar.controller.rules.trials import Overtaken
from spar.errors import BadInput
from spar.joining.checkpoint import EPISODES
from spar.joining.joined import Cursor
from spar.joining.outcomes import SCORED, Outcomes
from spar.joining.start_order import StartOrder
from spar.ledger import Stage, State
from spar.ledger.notes import MONITOR_TOPIC, MonitorNote
from spar.scoring import UNBOUNDED
from spar.workspace import Workspace

ACTOR, PLACE_TOPIC = "monitor", "place of the monitor"
_COLUMNS = (*SCORED, "repeated_fault", "number", "version", "started", "closed")
_PREVIEWED, _MOST_HELD = 4096, 2_000_000
_ALERT_SECONDS = 3600
_MUCH_ASTRAY = 0.1
"""With this share of rewards going astray, a drop may be the fault of their delivery, and revokes nothing."""


class Place(BaseModel):
    """All that the monitor needs to go on where it stopped."""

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
    suspicion: Suspicion = Suspicion()
    chart: Chart = Chart()
    episodes: int = 0
    unknown: int = 0
    unknown_alerted: int = 0
    alerted_at: float = 0
    too_late: int = 0
    too_late_alerted: tuple[int, float] = (0, 0)
    """The version that was last named in an alert about rewards that came too late, and when."""


class Monitor:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace, self._joined = workspace, workspace.joined()
        self._noted = workspace.ledger.read_note(PLACE_TOPIC, Place) or Place()
        self._place, self._seed = self._noted.model_copy(deep=True), -1
        self._preview: Watch | None = None

    def tick(self) -> bool:
        """Returns whether the join is behind, so that the next tick should come at once."""
        behind = self._joined.join()
        state = self._workspace.ledger.state()  # after the join, so that it knows of every version in the table
        if self._seed != self._joined.checkpoint.seed:
            self._resume()
        if state.revision != self._revision:
            self._follow(state)
        for rows in self._cursor.read():
            self._take(rows)
        if self._preview is None:
            self._preview = self._previewed()
            self._place.suspicion = self._watch.remembered
        self._raise(state, self._preview)
        self._breaches.advance()
        self._alert(state)
        self._note(self._preview)
        return behind

    def _resume(self) -> None:
        self._seed, self._revision = self._joined.checkpoint.seed, 0
        if self._place.seed != self._seed:
            self._place = Place(seed=self._seed)
        self._cursor = Cursor(self._joined, EPISODES, self._place.held_from, _COLUMNS)
        self._order = StartOrder(self._place.awaited)
        self._breaches = BreachScan(self._workspace, self._joined, ACTOR)

    def _follow(self, state: State) -> None:
        place, watched = self._place, (state.head.incumbent, state.head.watched_since)
        if place.watched != watched:
            kept = place.model_dump(include={"seed", "row", "held_from", "awaited", "too_late", "too_late_alerted"})
            since = self._joined.clock.at_wall(watched[1]) if watched[1] else 0
            self._place = place = Place(watched=watched, since=since, **kept)
        self._standard, self._revision, self._preview = standard_of(self._workspace, state), state.revision, None
        self._watch = Watch(self._standard, self._workspace.settings.monitor, place.suspicion)

    def _take(self, rows: Table) -> None:
        place, order, task = self._place, self._order, self._standard.task
        outcomes, places = Outcomes(rows, task), numbers(rows, "number")
        seen = sightings(outcomes, task)
        seen["row"] = np.arange(self._cursor.row - len(rows), self._cursor.row)
        new = ~outcomes.fragment & (seen["row"] >= place.row)
        own = new & self._is_watched(seen) & ~numbers(rows, "repeated_fault", False)
        place.episodes += int(own.sum())
        place.unknown += int((own & ~outcomes.faulted & (~outcomes.complete | (outcomes.observed.unknown > 0))).sum())
        place.chart.add(seen["least"][own & (np.abs(seen["least"]) < UNBOUNDED / 1e9)])
        seen["most"][numbers(rows, "closed") < self._joined.watched_from] = np.nan
        if not (wanted := new | (~outcomes.fragment & (places >= place.awaited))).all():
            places, seen = places[wanted], seen[wanted]
        if self._cursor.skipped and len(places):
            order.next, self._cursor.skipped = max(int(places.min()), order.next or 0), False
        if len(order.numbers) > _MOST_HELD:  # give up on the order of the oldest, and take them as they come
            order.next = int(order.numbers[_MOST_HELD // 4])
        ready = order.add(places, seen)
        self._watch.add(ready if (watched := self._is_watched(ready)).all() else ready[watched])
        place.row, place.awaited, self._preview = max(place.row, self._cursor.row), order.next or 0, None
        place.held_from = int(order.held["row"].min()) if order.held is not None and len(order.held) else place.row

    def _is_watched(self, seen: Array) -> Array:
        return np.asarray((seen["version"] == self._place.watched[0]) & (seen["started"] >= self._place.since))

    def _previewed(self) -> Watch:
        """The watch as it would be if every unfinished episode earned the most. An alarm in that would come anyway."""
        order, (_, task) = self._order, self._standard
        if order.held is None or not len(order.held):
            return self._watch
        last, awaited = int(order.numbers[-1]), order.next or 0
        first = max(awaited, last + 1 - 2 * _PREVIEWED)
        line = np.zeros(last + 1 - first, SIGHTING)
        line["least"] = line["most"] = task.return_range[1] if task.return_range else UNBOUNDED
        # If there are more, a long run of the best stands for those that are left out.
        shown = order.numbers.searchsorted(first if first == awaited else first + _PREVIEWED)
        held = order.held[shown:].copy()
        held["most"][~self._is_watched(held)] = np.nan
        line[order.numbers[shown:] - first] = held
        (watch := deepcopy(self._watch)).add(line)
        return watch

    def _raise(self, state: State, watch: Watch) -> None:
        reason, unsure = watch.alarm or watch.unsure_alarm, not watch.alarm
        shares = self._joined.checkpoint.health.shares
        astray = max(shares["too_late_share"] + shares["unmatched_share"], shares["ambiguous_share"])
        if reason and reason.startswith(FALLEN) and astray >= _MUCH_ASTRAY:
            reason, unsure = f"{reason} But {astray:.0%} of recent rewards were too late, unmatched or ambiguous.", True
        if not reason or not alarms.may_raise(state.head, unsure):
            return
        alarm = alarms.Alarm(*self._place.watched, reason, self._workspace.settings.monitor.rollback, unsure)
        with suppress(Overtaken):
            try:
                actions.go_back(self._workspace, alarm, ACTOR)
            except BadInput as error:
                stuck = replace(alarm, reason=f"{alarm.reason} {error}", may_roll_back=False)
                actions.commit(self._workspace, stuck, ACTOR)

    def _alert(self, state: State) -> None:
        place, now, window = self._place, time.time(), self._workspace.settings.server.reward_window
        if place.unknown > place.unknown_alerted and abs(now - place.alerted_at) > _ALERT_SECONDS:
            reason = (
                f"{place.unknown:,} of {place.episodes:,} live episodes were abandoned, or lacked a reward after "
                f"{window:g} s. Set task.default_reward if no reward means zero."
            )
            actions.commit(self._workspace, alarms.Alert("rewards_missing", place.watched[0], reason), ACTOR)
            place.unknown_alerted, place.alerted_at = place.unknown, now
        total = self._joined.checkpoint.health.totals.get("too_late", 0)
        if total > place.too_late:
            passed = [state.incumbent, *state.versions.in_stage({Stage.AWAITING_APPROVAL, Stage.SWITCHING})]
            for version in [own.number for own in passed if own.verdict == "pass" and not own.traits.simulated][-1:]:
                if version != place.too_late_alerted[0] or abs(now - place.too_late_alerted[1]) > _ALERT_SECONDS:
                    reason = (
                        f"{total - place.too_late:,} rewards have come after the window of {window:g} s, and its "
                        "certificate does not count them. They are in stray_rewards/. Lengthen server.reward_window."
                    )
                    actions.commit(self._workspace, alarms.Alert("rewards_too_late", version, reason), ACTOR)
                    place.too_late_alerted = version, now
            place.too_late = total

    def _note(self, watch: Watch) -> None:
        if (place := self._place) != self._noted:
            note = MonitorNote(
                version=place.watched[0],
                alerted_at=place.alerted_at,
                level=self._standard.level,
                episodes=place.episodes,
                missing_rewards=place.unknown,
                suspicion=watch.suspicion,
                mean=place.chart.mean,
                points=place.chart.points,
                episodes_per_point=place.chart.per_point,
            )
            self._workspace.ledger.set_notes({PLACE_TOPIC: place, MONITOR_TOPIC: note})
            self._noted = place.model_copy(deep=True)
