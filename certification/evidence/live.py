"""What the sources that read live episodes have in common."""

import math
import time
from abc import abstractmethod
from collections.abc import Callable, Generator, Iterable, Iterator
from dataclasses import replace
from functools import cached_property
from itertools import pairwise
from typing import Any

import numpy as np

from spar.arrays import Array
from spar.certification.breaches import out_of_range
from spar.certification.comparing import Asked
from spar.certification.drawing import draw
from spar.certification.evidence.base import Certifying, EvidenceSource, Start
from spar.certification.evidence.too_late import TooLateRewards
from spar.certification.judge import Judge
from spar.certification.off_policy import Log
from spar.certification.outcomes import Batches, Ending, candidates_own, flag, unknowns
from spar.certification.plan import Pilot
from spar.certification.screening import FEWEST_EPISODES
from spar.certification.simulator.pool import RolloutPool
from spar.claims import Certificate, Claim
from spar.columns import Table, numbers, taken
from spar.errors import Refused, SimulatorFault
from spar.joining.checkpoint import EPISODES
from spar.joining.clock import SECOND, nanoseconds
from spar.joining.joined import Cursor, Joined
from spar.joining.outcomes import Outcomes, reported, under_terms
from spar.joining.start_order import StartOrder
from spar.policy.spec import Policy
from spar.workspace import Workspace

WAIT_SECONDS, _STEPS_PER_BATCH = 0.1, 20_000
_MOST_ROWS = 2_000_000
"""A trial that must run for a set time takes about this many episodes at most."""
Timed = Iterator[tuple[Array, Array]]
"""Outcomes, and when the episode of each began."""


class Live(EvidenceSource):
    def __init__(self, workspace: Workspace, pool: RolloutPool, interrupt: Callable[[], None]) -> None:
        self._workspace, self._settings, self._pool, self._interrupt = workspace, workspace.settings, pool, interrupt
        self._starts: list[Array] = []
        """When each episode of the evidence that was last read began."""

    @cached_property
    def joined(self) -> Joined:
        return self._workspace.joined()

    def now(self) -> float:
        self.joined.reload()
        return self.joined.clock.now() / SECOND

    def check(self, policy: Policy) -> Iterable[object]:
        if self._settings.requirements.needed_metrics:
            self.joined.refresh()
            self._require_reported(self.recent())
        return ()

    def pilot(self, policy: Policy, claim: Claim, incumbent: Policy | None, asked: Asked | None) -> Pilot:
        """The pilot is the incumbent's recent episodes, which also give the rate of traffic."""
        assert incumbent
        assert asked
        self.joined.catch_up()
        if (count := len(rows := self.recent())) < FEWEST_EPISODES:
            raise Refused(f"A plan needs {FEWEST_EPISODES} live episodes of the incumbent, and has {count}.")
        return self._pilot_on(rows, policy, incumbent, claim, asked)._replace(seconds_per_episode=pace_of(rows))

    def evidence(self, policy: Policy, claim: Claim | None, start: Start) -> Batches:
        return after(start.recorded, self._timed(policy, claim, start, None))

    def certify(self, policy: Policy, claim: Claim, start: Start) -> Certifying:
        certificate, evidence = yield from super().certify(policy, claim, start)
        if certificate.verdict == "pass" and (why := (yield from self._late_doubt(policy, certificate, start))):
            certificate = certificate.replace(verdict="inconclusive", reason=why, interruption=why)
        elif certificate.verdict != "pass" and (hint := unknowns_hint(evidence, claim)):
            certificate = certificate.replace(reason=f"{certificate.reason} {hint}")
        return certificate, evidence

    def recent(self) -> Table:
        """The incumbent's latest episodes."""
        incumbent = self._workspace.ledger.state().head.incumbent
        return self.joined.latest(self._settings.gate.screening_steps, FEWEST_EPISODES, incumbent)

    @abstractmethod
    def _pilot_on(self, rows: Table, policy: Policy, incumbent: Policy, claim: Claim, asked: Asked) -> Pilot: ...

    @abstractmethod
    def _outcomes(self, policy: Policy, claim: Claim | None, start: Start, late: TooLateRewards | None) -> Timed:
        """All of the trial's outcomes in start order, with the `late` rewards if they are given."""

    def _timed(self, policy: Policy, claim: Claim | None, start: Start, late: TooLateRewards | None) -> Batches:
        self._starts = []
        for outcomes, starts in self._outcomes(policy, claim, start, late):
            self._starts += [starts.copy()] if len(starts) else []
            yield np.ascontiguousarray(outcomes)

    def _require_reported(self, rows: Table) -> None:
        outcomes = Outcomes(rows, self._settings.task)
        for name, metric in self._settings.requirements.needed_metrics.items() if outcomes.complete.any() else ():
            if metric.default is None and np.isnan(reported(rows, name)).all():
                raise Refused(
                    f"None of the last {len(rows):,} live episodes reported the metric {name!r}. Have clients send it "
                    f"in `metrics`, or if no report means zero, give it `default = 0` in requirements.metrics."
                )

    def _log(self, rows: Table, policy: Policy, late: TooLateRewards | None = None) -> Log:
        """An episode outside a declared range counts as unknown, so as the worst. The controller records the breach."""
        terms = self._settings.terms
        rows = under_terms(rows, terms)
        episodes = Outcomes(rows, terms.task).episodes(terms.requirements)
        episodes = late.added_to(episodes, rows) if late else episodes
        if (broken := out_of_range(episodes, terms)).any():
            rewards = np.where(np.repeat(broken, episodes.lengths), np.nan, episodes.rewards)
            metrics = {name: np.where(broken, np.nan, values) for name, values in episodes.metrics.items()}
            episodes = replace(episodes, rewards=rewards, complete=episodes.complete & ~broken, metrics=metrics)
        return Log.of(episodes, policy.spec, terms)

    def _since(self, start: Start) -> int:
        """Episodes count from after the risk was spent, so that none has trained or screened the policy."""
        return int(start.time * SECOND) + nanoseconds(self._workspace.shared * self._settings.storage.lag_seconds)

    def _in_order(
        self, since: int, dtype: np.dtype[Any], wanted: Callable[[Table], Array], make: Callable[[Table], Array]
    ) -> Iterator[tuple[Array, Array, int]]:
        """Yields what is made of the wanted episodes, when each began, and a time before which no more will come."""
        joined = self.joined
        joined.refresh()
        cursor, order = Cursor(joined, EPISODES, joined.row_at(EPISODES, since)), StartOrder(None)
        kind, reached, complete = np.dtype([("made", dtype), ("started", np.int64), ("wanted", bool)]), 0, 0
        while True:
            for rows in (part for block in cursor.read() for part in _in_parts(block)):
                rows = taken(
                    rows, np.flatnonzero(~numbers(rows, "fragment", False) & (numbers(rows, "started") >= since))
                )
                places, items = numbers(rows, "number"), np.zeros(len(rows), kind)
                for first in places[numbers(rows, "previous_start") < since]:
                    order.next = int(first)
                items["started"], items["wanted"] = numbers(rows, "started"), wanted(rows)
                if items["wanted"].any():
                    items["made"][items["wanted"]] = make(taken(rows, np.flatnonzero(items["wanted"])))
                ready = order.add(places, items)
                complete, ready = int(ready["started"].max(initial=complete)), ready[ready["wanted"]]
                yield ready["made"], ready["started"], complete
            if cursor.skipped:
                raise SimulatorFault("Some of its episodes have been deleted from the table of episodes.")
            complete = max(complete, reached) if order.next == joined.checkpoint.begun else complete
            yield np.zeros(0, dtype), np.zeros(0, np.int64), complete
            reached = joined.reached()
            if not joined.refresh():
                time.sleep(WAIT_SECONDS)

    def _late_doubt(self, policy: Policy, certificate: Certificate, start: Start) -> Generator[int, None, str | None]:
        """Why a pass does not hold with the rewards that came after their window, if it does not."""
        claim, joined = certificate.claim, self.joined
        late = TooLateRewards(joined, claim.terms, int(start.time * SECOND))
        patience, judged, last = late.patience(_lead(certificate)), None, np.iinfo(np.int64).max
        while (patience and judged is None) or late.count(last) != (judged or 0):
            trial = Judge(claim)
            amended = yield from draw(trial, self._timed(policy, claim, start, late), lambda *_: None)
            if amended.verdict != "pass":
                return (
                    f"It passed, but not with the {late.count(last):,} rewards in stray_rewards/ that came after "
                    f"server.reward_window or did not fit. It then averages {amended.mean or 0:.4g}. {amended.reason}"
                )
            last = int(np.concatenate(self._starts)[trial.episodes - 1])
            judged = late.count(last)
            while joined.reached() < last + patience:
                yield certificate.episodes
                if not joined.refresh():
                    time.sleep(WAIT_SECONDS)
            joined.reload()
            late.update()
        return None


def pace_of(rows: Table) -> float:
    """The mean seconds between these episodes."""
    return float(np.ptp(numbers(rows, "started"))) / SECOND / (len(rows) - 1) if len(rows) > 1 else 0


def thinning(rate: float, seconds: float) -> int:
    """One in how many episodes can be evidence, if they come at this rate for this long."""
    return max(math.ceil(rate * seconds / _MOST_ROWS), 1)


def unknowns_hint(outcomes: Array, claim: Claim) -> str | None:
    """What would help, unless the episodes that are known speak against the candidate too."""
    outcomes = outcomes[~flag(outcomes, "unit_total")]
    known = outcomes[outcomes["ending"] != Ending.INCOMPLETE]
    if len(known) >= 0.999 * len(outcomes):
        return None
    if claim.floor is not None and len(own := known[candidates_own(known)]) and own["low"].mean() < claim.floor:
        return None
    return f"Unknown returns count against it. {unknowns(outcomes)}"


def _lead(certificate: Certificate) -> float:
    """The least that it passed by, as a return."""
    leads = [] if certificate.floor is None else [(certificate.mean or 0) - certificate.floor]
    return min([*leads, (certificate.lift or 0) + certificate.margin] if certificate.margin is not None else leads)


def after(recorded: Array, batches: Iterable[Array]) -> Batches:
    """Skips the recorded outcomes. Raises if the table has others, as it may once it has been made anew."""
    for batch in batches:
        again, before, recorded = batch[: len(recorded)], recorded[: len(batch)], recorded[len(batch) :]
        same = all((again[name] == before[name]).all() for name in ("steps", "bad"))
        if not (same and np.allclose(again["return"], before["return"])):
            raise SimulatorFault("The table of episodes no longer begins with the evidence that was recorded.")
        yield batch[len(again) :]


def _in_parts(rows: Table) -> Iterable[Table]:
    """Small enough that the controller soon attends to other things."""
    parts = np.cumsum(numbers(rows, "steps")) // _STEPS_PER_BATCH
    edges = [*np.flatnonzero(np.diff(parts, prepend=-1)).tolist(), len(rows)]
    return (rows.slice(first, end - first) for first, end in pairwise(edges))
