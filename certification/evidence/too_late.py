"""Rewards that came after their window, or did not fit their episode. A pass must hold with them too."""

from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spar.arrays import Array
from spar.columns import EMPTY, Table, concatenated, numbers
from spar.episodes import Episodes
from spar.joining.checkpoint import EPISODES, STRAY_REWARDS
from spar.joining.clock import SECOND
from spar.joining.closing import combined
from spar.joining.joined import Cursor, Joined
from spar.joining.outcomes import LONGEST_ANSWER, Outcomes, reported
from spar.joining.runs import MOST
from spar.task import Terms

_LOOK_BACK, _MOST_PATIENCE, _LOOK_BACK_ROWS = 7 * 86_400 * SECOND, 86_400 * SECOND, 1_000_000
_FATES = ("too_late", "no_such_step", "conflict")
_NEGLIGIBLE = 0.05
"""Earlier late rewards are no reason to wait if they took less than this share of a candidate's lead over the floor."""


class TooLateRewards:
    def __init__(self, joined: Joined, terms: Terms, since: int) -> None:
        """For the episodes that began at `since` or later."""
        self._joined, self._terms, self._since = joined, terms, since
        joined.reload()
        first = max(
            joined.row_at(STRAY_REWARDS, since - _LOOK_BACK), joined.row_at(STRAY_REWARDS, since) - _LOOK_BACK_ROWS
        )
        self._cursor = Cursor(joined, STRAY_REWARDS, first, ("fate", "step", "value", "metrics", "started", "closed"))
        self._rows: Table = EMPTY
        self.update()

    def update(self) -> None:
        news = (
            rows.filter(pc.is_in(rows["fate"], pa.array(_FATES))).drop_columns("fate") for rows in self._cursor.read()
        )
        self._rows = rows = concatenated([self._rows, *news]).combine_chunks()
        self._started, self._values = numbers(rows, "started"), numbers(rows, "value", 0.0)
        self._losses = np.maximum(max(self._terms.task.default_reward or 0, 0) - self._values, 0)
        """How far each may lower a return."""
        self._measured = np.zeros(len(rows), bool)
        for name, metric in self._terms.requirements.needed_metrics.items():
            self._measured |= ~np.isnan(values := reported(rows, name)) & (values != metric.default)

    def count(self, last: int) -> int:
        """How many could count against a trial whose last episode began then. It was logged a little later."""
        harmful = ((self._losses > 0) | self._measured) & (self._started >= self._since)
        return int((harmful & (self._started - LONGEST_ANSWER * SECOND <= last)).sum())

    def patience(self, lead: float) -> int:
        """How long after an episode's start to wait for its late penalties: a quarter over what 95% of them took."""
        closed = numbers(self._rows, "closed")
        if not (harmful := ((self._losses > 0) | self._measured) & (closed > self._since - _LOOK_BACK)).any():
            return 0
        joined = self._joined
        episodes = joined.checkpoint.extents[EPISODES].rows - joined.row_at(EPISODES, self._started[harmful].min())
        if not self._measured[harmful].any() and self._losses[harmful].sum() < _NEGLIGIBLE * lead * episodes:
            return 0
        return min(int(1.25 * np.quantile((closed - self._started)[harmful], 0.95)), _MOST_PATIENCE)

    def added_to(self, episodes: Episodes, rows: Table) -> Episodes:
        """The episodes of these rows of the table, as they would be had these rewards been in time."""
        task, started = self._terms.task, numbers(rows, "started")
        late = np.flatnonzero(np.isin(self._started, started))
        order = np.argsort(started)
        owners, steps = (
            order[np.searchsorted(started[order], self._started[late])],
            numbers(self._rows, "step", -1)[late],
        )
        fit = episodes.lengths[owners] > 0
        late, owners, steps = late[fit], owners[fit], steps[fit]
        if not len(late):
            return episodes
        places = episodes.starts[owners] + np.minimum(np.where(steps < 0, MOST, steps), episodes.lengths[owners] - 1)
        came = Outcomes(rows, task.replace(default_reward=None)).sure_rewards
        given = np.flatnonzero(~np.isnan(came))
        values = np.append(came[given], self._values[late])
        rewards = combined(values, np.append(given, places), len(came), task.reward_aggregation)
        # What was unknown stays so: these are only to take a pass away.
        rewards = np.where(np.isnan(rewards) | np.isnan(episodes.rewards), episodes.rewards, rewards)
        metrics, requirements = dict(episodes.metrics), self._terms.requirements
        for name, metric in requirements.needed_metrics.items():
            metrics[name] = _with_reports(metrics[name], reported(self._rows, name)[late], owners, metric.aggregation)
        flagged = episodes.flagged | (metrics.get(requirements.bad_event or "", 0) != 0)
        return replace(episodes, rewards=rewards, metrics=metrics, flagged=flagged)


def _with_reports(values: Array, reports: Array, owners: Array, aggregation: str) -> Array:
    """A mean cannot take one more report, so it becomes unknown."""
    values, made = values.copy(), ~np.isnan(reports)
    with np.errstate(invalid="ignore"):
        (np.maximum if aggregation == "max" else np.add).at(
            values, owners[made], np.nan if aggregation == "mean" else reports[made]
        )
    return values
