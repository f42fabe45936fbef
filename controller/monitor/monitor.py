"""Feeding new episodes to the watch and to any split, in the order that they began."""

from copy import copy

import numpy as np

from spar.arrays import Array
from spar.columns import Table, numbers
from spar.controller.live_breaches import BreachScan
from spar.controller.monitor import responses
from spar.controller.monitor.contest import Contest
from spar.controller.monitor.place import PLACE_TOPIC, Place, Seen
from spar.controller.monitor.sightings import COLUMNS, leave_out, requirement_checks, sightings
from spar.controller.monitor.standard import Standard, standard_of
from spar.controller.monitor.watch import Watch
from spar.controller.terminal import number
from spar.joining.checkpoint import EPISODES
from spar.joining.joined import Cursor
from spar.joining.outcomes import Outcomes
from spar.joining.start_order import StartOrder
from spar.ledger import State
from spar.ledger.notes import MONITOR_TOPIC, MonitorNote
from spar.scoring import UNBOUNDED
from spar.workspace import Workspace

_PREVIEWED, _MOST_HELD = 4096, 2_000_000


class Monitor:
    def __init__(self, workspace: Workspace) -> None:
        self._workspace, self._joined = workspace, workspace.joined()
        self._noted = workspace.ledger.read_note(PLACE_TOPIC, Place) or Place()
        self._place, self._revision = self._noted.model_copy(deep=True), 0
        self._standards: dict[object, Standard] = {}
        self._reading: object = None
        self._foreseen: tuple[Watch, Contest | None] | None = None

    def tick(self) -> bool:
        """Returns whether the join is behind, so that the next tick should come at once."""
        behind, workspace = self._joined.join(), self._workspace
        state = workspace.ledger.state()  # after the join, so that it knows of every version in the table
        if self._place.seed != self._joined.checkpoint.seed:
            self._place, self._revision = Place(seed=self._joined.checkpoint.seed), 0
        if state.revision != self._revision:
            self._follow(state)
        for rows in self._cursor.read():
            self._take(rows)
        place, (watch, contest) = self._place, self._foreseen or self._foresee()
        if watch.concern:
            responses.answer(workspace, state, place, watch.concern)
            self._watch.memory, self._foreseen = place.seen.memory, None
        if place.contest and contest:
            responses.settle(workspace, state, place.contest, contest)
        responses.look_for_a_slide(workspace, state, place)
        responses.look_after_a_collapse(workspace, state, place)
        self._breaches.advance()
        responses.alert(workspace, state, place, self._joined.checkpoint.health.totals.get("too_late", 0))
        self._note(watch)
        return behind

    def _follow(self, state: State) -> None:
        place, head = self._place, state.head
        if place.watched != (watched := (head.incumbent, head.watched_since)):
            self._turn_to(state)
            place.watched, place.since = watched, self._joined.clock.at_wall(watched[1]) if watched[1] else 0
        elif place.contest and not head.split:  # the fallback was no better, so the world has changed
            place.seen.collapse = _collapse(place.contest, place.seen)
            place.seen.memory, place.best = place.seen.memory.lowered(), None
        if (
            key := (head.incumbent, head.floor_id, None if state.incumbent.trial else head.trials)
        ) not in self._standards:
            self._standards = {key: standard_of(self._workspace, state)}
        self._standard, self._revision, self._foreseen = self._standards[key], state.revision, None
        self._watch = Watch(self._standard, self._workspace.settings, place.seen.memory)
        place.seen.memory = self._watch.memory
        if place.seen.memory.level.value is None and not place.seen.memory.floor_missed:
            place.seen.memory.level.value = self._standard.estimate
        if (place.contest and place.contest.split) != (head.split and head.split.number):
            level, mean = self._watch.memory.level.value or self._standard.floor or 0, place.seen.chart.latest
            place.contest = (
                None
                if head.split is None
                else Contest(
                    split=head.split.number,
                    fallback=head.split.version,
                    first=self._joined.checkpoint.begun,
                    margin=self._workspace.settings.gate.slack(level),
                    centre=level if mean is None else (level + mean) / 2,
                )
            )
        if (reading := (place.seed, self._standard.terms)) != self._reading:  # what is held back is read again
            self._reading, self._checks = reading, requirement_checks(self._standard.terms)
            self._cursor, self._order = (
                Cursor(self._joined, EPISODES, place.held_from, COLUMNS),
                StartOrder(place.awaited),
            )
            self._breaches = BreachScan(self._workspace, self._joined, responses.ACTOR)

    def _turn_to(self, state: State) -> None:
        """After a `resume` the version keeps its level, so that no watch is ever turned off."""
        place, (version, _) = self._place, self._place.watched
        level = place.seen.memory.level
        if version == state.head.incumbent:
            place.seen = Seen(memory=place.seen.memory.calmed())
            return
        if (
            level.value is not None
            and level.seen
            and state.may_serve(version)
            and level.value > (place.best or (0, -np.inf))[1]
        ):
            place.best = version, level.value
        place.seen = Seen()
        place.best = None if place.best and place.best[0] == state.head.incumbent else place.best

    def _take(self, rows: Table) -> None:
        place, order, counts = self._place, self._order, self._place.seen
        outcomes, places = Outcomes(rows, self._standard.terms.task), numbers(rows, "number")
        seen = sightings(outcomes, self._standard.terms, self._checks)
        seen["row"] = np.arange(self._cursor.row - len(rows), self._cursor.row)
        new = ~outcomes.fragment & (seen["row"] >= place.row)
        own = new & self._is_watched(seen) & ~numbers(rows, "repeated_fault", False)
        counts.episodes += int(own.sum())
        counts.unknown += int((own & ~outcomes.faulted & (~outcomes.complete | (outcomes.observed.unknown > 0))).sum())
        counts.chart.add(seen["least"][own & (np.abs(seen["least"]) < UNBOUNDED / 1e9)])
        leave_out(seen, numbers(rows, "closed") < self._joined.watched_from)
        if not (wanted := new | (~outcomes.fragment & (places >= place.awaited))).all():
            places, seen = places[wanted], seen[wanted]
        if self._cursor.skipped and len(places):
            order.next, self._cursor.skipped = max(int(places.min()), order.next or 0), False
        if len(order.numbers) > _MOST_HELD:  # give up on the order of the oldest, and take them as they come
            order.next = int(order.numbers[_MOST_HELD // 4])
        ready = order.add(places, seen)
        self._watch.add(
            ready if (watched := self._is_watched(ready)).all() else ready[watched], drops=not place.contest
        )
        if place.contest:
            self._weigh(place.contest, ready)
        place.row, place.awaited, self._foreseen = max(place.row, self._cursor.row), order.next or 0, None
        place.held_from = int(order.held["row"].min()) if order.held is not None and len(order.held) else place.row

    def _is_watched(self, seen: Array) -> Array:
        return np.asarray((seen["version"] == self._place.watched[0]) & (seen["started"] >= self._place.since))

    def _weigh(self, contest: Contest, episodes: Array, unseen: int = 0) -> None:
        budget = self._workspace.settings.episode_budget("canary")
        contest.add(episodes, self._standard.terms.task.declared_range, budget, unseen)

    def _foresee(self) -> tuple[Watch, Contest | None]:
        """As if every unfinished episode went the deployed version's way. What is found then would be found anyway."""
        order, contest, watch = self._order, self._place.contest, self._watch
        if order.held is not None and len(order.held):
            last, awaited, limits = int(order.numbers[-1]), order.next or 0, self._standard.terms.task.return_range
            first = max(awaited, last + 1 - 2 * _PREVIEWED)
            line = np.zeros(last + 1 - first, order.held.dtype)
            line["least"] = line["most"] = limits[1] if limits else UNBOUNDED
            # If there are more, a long run of the best stands for those that are left out.
            shown = order.numbers.searchsorted(first if first == awaited else first + _PREVIEWED)
            held = order.held[shown:].copy()
            leave_out(held, ~self._is_watched(held))
            line[order.numbers[shown:] - first], line["started"] = held, held["started"][-1]
            (watch := copy(watch)).memory = watch.memory.model_copy(deep=True)
            watch.add(line, learning=False, drops=not contest)
            if contest and len(order.held) < 2**16:
                unseen = last + 1 - (begins := max(awaited, contest.first)) - int((order.numbers >= begins).sum())
                self._weigh(contest := contest.model_copy(), order.held, max(unseen, 0))
        self._foreseen = watch, contest
        return self._foreseen

    def _note(self, watch: Watch) -> None:
        if (place := self._place) == self._noted:
            return
        seen, floor = place.seen, self._standard.floor
        notices = [f"Version {place.watched[0]} breaks its limit on the {name}." for name in seen.memory.missed]
        if seen.memory.floor_missed and floor is not None and seen.chart.mean is not None and seen.chart.mean < floor:
            notices.append(
                f"Live returns average {number(seen.chart.mean)}, which is under the floor of {number(floor)}."
            )
        note = MonitorNote(
            version=place.watched[0],
            alerted_at=seen.alerted_at,
            level=self._watch.threshold,
            episodes=seen.episodes,
            missing_rewards=seen.unknown,
            suspicion=watch.suspicion,
            mean=seen.chart.mean,
            points=seen.chart.points,
            episodes_per_point=seen.chart.per_point,
            notices=notices,
        )
        self._workspace.ledger.set_notes({PLACE_TOPIC: place, MONITOR_TOPIC: note})
        self._noted = place.model_copy(deep=True)


def _collapse(contest: Contest, seen: Seen) -> tuple[int, float, float] | None:
    level = seen.collapse[1] if seen.collapse else seen.memory.level.value
    mean = max(total / max(count, 1) for total, count in zip(contest.totals, contest.counts, strict=True))
    return (contest.fallback, level, mean) if level is not None and mean < level - 0.75 * abs(level) else None
