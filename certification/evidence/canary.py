"""Evidence from a split of live traffic between a canary and the incumbent. It also calibrates the incumbent."""

import math
import time
from collections.abc import Iterator
from contextlib import closing

import numpy as np

from spar.arrays import Array
from spar.certification.calibration import require_known
from spar.certification.comparing import Asked
from spar.certification.drawing import Harm
from spar.certification.evidence.base import Screened, Start
from spar.certification.evidence.live import WAIT_SECONDS, Live, Timed
from spar.certification.evidence.split_design import design_for, predictor, unit_hashes
from spar.certification.evidence.too_late import TooLateRewards
from spar.certification.judge import Judge
from spar.certification.off_policy.return_bounds import own_outcomes
from spar.certification.outcomes import NOTHING, Batches, outcome_type
from spar.certification.plan import Pilot
from spar.certification.screening import FEWEST_EPISODES, FEWEST_LOGGED_EPISODES, Screening
from spar.certification.split import SplitRows, enrolled_type
from spar.claims import Claim
from spar.columns import Table, numbers
from spar.errors import Refused
from spar.joining.clock import SECOND, nanoseconds
from spar.joining.outcomes import LONGEST_ANSWER, coin_times
from spar.policy.spec import Policy
from spar.scoring import score

_RECENT_SECONDS, _GRACE_SECONDS = 3600, 2
_CLIMB, _FEWEST_TO_CLIMB = math.log(3), 20
"""A canary takes each further share once its wealth has trebled again, and it has played this many more episodes."""
_PLANNED_ROWS = 20_000


class Canary(Live):
    def screen(self, candidate: Policy, incumbent: Policy, claim: Claim, asked: Asked) -> Screened:
        """Nothing is known of a canary yet. The incumbent's episodes set the margin, and are awaited if due."""
        joined, until = self.joined, self.now() + self._settings.server.reward_window + _GRACE_SECONDS
        while joined.refresh():
            yield
        while len(rows := self.recent()) < FEWEST_EPISODES and self.now() < until:
            if joined.checkpoint.begun - joined.checkpoint.health.totals.get("episodes", 0) < FEWEST_LOGGED_EPISODES:
                break
            yield
            time.sleep(0 if joined.refresh() else WAIT_SECONDS)
        outcomes = own_outcomes(self._log(rows, incumbent), claim.terms.task)
        mean = float(outcomes["low"].mean()) if len(outcomes) else math.inf
        return design_for(claim, asked, rows, outcomes, self._settings.gate, joined.rate()), Screening(NOTHING, mean)

    def await_calibration(self, policy: Policy, since: float) -> Iterator[None]:
        """Refuses, before any risk is spent, a calibration of the incumbent that could not finish."""
        settings, joined = self._settings, self.joined
        while joined.refresh():
            yield
        recent = self.recent()
        if (
            len(
                recent := recent.filter(numbers(recent, "closed") > (since - _RECENT_SECONDS) * SECOND)
                if len(recent)
                else recent
            )
            >= FEWEST_EPISODES
        ):
            require_known(own_outcomes(self._log(recent, policy), settings.task), settings.task, settings.gate)
        seconds = settings.gate.calibration_seconds
        while joined.checkpoint.last_start < since * SECOND:
            if self.now() > since + seconds + 2 * settings.storage.lag_seconds * self._workspace.shared:
                raise Refused(f"No live episode began in {seconds:g} s. Send traffic, or allow more with --seconds.")
            yield
            time.sleep(0 if joined.refresh() else WAIT_SECONDS)

    def _outcomes(self, policy: Policy, claim: Claim | None, start: Start, late: TooLateRewards | None) -> Timed:
        return self._split(policy, claim, start, late) if claim else self._own(policy, start)

    def _own(self, policy: Policy, start: Start) -> Timed:
        """For a calibration, which takes returns capped."""

        def capped(rows: Table) -> Array:
            outcomes = own_outcomes(self._log(rows, policy), self._settings.task)
            outcomes["return"] = outcomes["low"]
            return outcomes

        columns = outcome_type(self._settings.requirements)
        ordered = self._in_order(
            self._since(start), columns, lambda rows: numbers(rows, "version") == start.version, capped
        )
        return ((outcomes, starts) for outcomes, starts, _ in ordered)

    def _split(self, policy: Policy, claim: Claim, start: Start, late: TooLateRewards | None) -> Timed:
        assert claim.split
        began, task, predict = int(start.time * SECOND), claim.terms.task, None
        grace = nanoseconds(_GRACE_SECONDS) + 2 * (self._since(start) - began)
        if claim.split.predicted:
            steps = self._settings.gate.screening_steps
            earlier = self.joined.catch_up().latest(steps, FEWEST_EPISODES, start.incumbent_version, began)
            predict = predictor(earlier, own_outcomes(self._log(earlier, policy), task))

        def wanted(rows: Table) -> Array:
            units = unit_hashes(rows)
            kept = np.where(units == 0, numbers(rows, "number"), units) % claim.every == 0
            return np.asarray((numbers(rows, "split") == start.split) & kept)

        def enrolled(rows: Table) -> Array:
            log, episodes = self._log(rows, policy, late), np.zeros(len(rows), kind)
            own = episodes["episode"]
            own["outcome"], own["most"] = (
                own_outcomes(log, task),
                score(log.rewards, log.lengths, log.complete, log.faulted, task).most,
            )
            own["chosen"], own["share"] = log.versions == start.version, numbers(rows, "share", 0.0)
            own["unit"], own["prediction"] = unit_hashes(rows), predict(rows) if predict else 0
            own["early"] = numbers(rows, "started") < began + nanoseconds(claim.min_duration)
            episodes["window"], episodes["drawn"] = numbers(rows, "window"), coin_times(rows)
            return episodes

        kind = np.dtype(
            [("episode", enrolled_type(claim.terms.requirements)), ("window", np.int64), ("drawn", np.int64)]
        )
        return _by_window(_by_coin(self._in_order(began - grace, kind, wanted, enrolled)), claim, began, grace)

    def _followed(self, batches: Batches, judge: Judge, start: Start) -> Batches:
        shares, reached, played = judge.claim.split.shares if judge.claim.split else (), 0, 0
        with closing(batches):
            for batch in batches:
                earned = min(int(judge.checks[0].test.lead / _CLIMB), len(shares) - 1)
                if earned > reached and judge.played >= played + _FEWEST_TO_CLIMB:
                    start.climb(shares[reached := reached + 1])
                    played = judge.played
                yield batch

    def _pilot_on(self, rows: Table, policy: Policy, incumbent: Policy, claim: Claim, asked: Asked) -> Pilot:
        """The incumbent's episodes stand in for both arms, as the canary's do not exist yet."""
        outcomes, rng = own_outcomes(self._log(rows, incumbent), claim.terms.task), np.random.default_rng(0)
        claim = design_for(
            claim, asked, rows.drop_columns(["unit"] * ("unit" in rows.schema.names)), outcomes, self._settings.gate
        )
        assert claim.comparison
        assert claim.split
        drawn, episodes = (
            rng.integers(len(rows), size=_PLANNED_ROWS),
            np.zeros(_PLANNED_ROWS, enrolled_type(claim.terms.requirements)),
        )
        episodes["outcome"], episodes["share"] = outcomes[drawn], claim.canary_share
        episodes["most"], episodes["chosen"] = outcomes["low"][drawn], rng.random(_PLANNED_ROWS) < episodes["share"]
        if claim.split.predicted:
            episodes["prediction"] = predictor(rows, outcomes)(rows)[drawn]
        pilot = SplitRows(claim).add(episodes, np.zeros(_PLANNED_ROWS, int))
        pilot["lift"] += claim.comparison.margin - pilot["lift"].mean()
        return Pilot(claim, pilot, None, "This is for a canary that is better by the margin, at its largest share.")


def _by_coin(ordered: Iterator[tuple[Array, Array, int]]) -> Iterator[tuple[Array, Array, int]]:
    """In the order that their coins were drawn. That of the log depends on the side, as one may answer later."""
    held: list[Array] = []
    for items, _, complete in ordered:
        items, complete = np.concatenate([*held, items]), complete - nanoseconds(LONGEST_ANSWER)
        items = items[np.argsort(items["drawn"], kind="stable")]
        count = int(items["drawn"].searchsorted(complete))
        held = [items[count:]]
        yield items[:count], items["drawn"][:count], complete


def _by_window(ordered: Iterator[tuple[Array, Array, int]], claim: Claim, began: int, grace: int) -> Timed:
    """Puts each window's units after the last episode that began before it closed."""
    assert claim.split
    split, length, ends = SplitRows(claim), nanoseconds(claim.split.unit_window or 0), dict[int, int]()
    closed, seen, look_at = list[int](), 0, _FEWEST_TO_CLIMB
    for items, starts, complete in ordered:
        with_unit = np.flatnonzero(items["episode"]["unit"])
        for window, first in zip(*np.unique(items["window"][with_unit], return_index=True), strict=True):
            if window not in closed:  # by a server's clock, which may be wrong
                due, start = began + (int(window) + 1) * length, int(starts[with_unit[first]])
                ends.setdefault(
                    int(window), (min(due, start + length) if due + grace > start else start + length) + grace
                )
        while True:
            end, window = min(((end, window) for window, end in ends.items()), default=(math.inf, 0))
            count = int(starts.searchsorted(end))
            counts = (items["episode"]["unit"][:count] == 0) | ~np.isin(items["window"][:count], closed)
            yield split.add(items["episode"][:count][counts], items["window"][:count][counts]), starts[:count][counts]
            items, starts = items[count:], starts[count:]
            if end > complete:
                break
            closed.append(window)
            rows = split.close(window, ends.pop(window) - grace < began + nanoseconds(claim.min_duration))
            yield rows, np.full(len(rows), end)
        if (seen := seen + len(with_unit)) >= look_at:
            look_at = int(1.1 * seen) + 1
            if split.harm():
                raise Harm(
                    "The evidence is against it: the units of its open window are doing worse than the incumbent's."
                )


create = Canary
