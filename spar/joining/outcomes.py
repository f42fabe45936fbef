"""What rows of the table mean under a task: the one place where missing rewards and endings are interpreted."""

import zlib
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spar.arrays import Array
from spar.columns import Table, cells, entries, matrix, numbers, present
from spar.episodes import Episodes
from spar.feature_columns import observations_in
from spar.joining import endings
from spar.joining.endings import End
from spar.scoring import UNBOUNDED, Scores, score
from spar.task import Metric, Requirements, Task, Terms

SCORED = ("steps", "ending", "fragment", "ambiguous", "rewards", "repeated_rewards")
"""The columns that `Outcomes` needs for scores."""


LONGEST_ANSWER = 2
"""The seconds after its coin within which an episode's first step is taken to be logged."""


def combining_rules(terms: Terms) -> int:
    """Stands for the settings by which several rewards, or several values of a metric, become one."""
    ways = {
        name: own.aggregation for name, own in sorted(terms.requirements.metrics.items()) if own.aggregation != "sum"
    }
    return 1 + zlib.crc32(repr((terms.task.reward_aggregation, ways)).encode())


def under_terms(rows: Table, terms: Terms) -> Table:
    """A row whose values were combined under other settings is ambiguous."""
    rules = numbers(rows, "combined_by")
    if not (other := (rules != 0) & (rules != combining_rules(terms))).any():
        return rows
    ambiguous = other | numbers(rows, "ambiguous", False)
    return rows.select([name for name in rows.schema.names if name != "ambiguous"]).append_column(
        "ambiguous", [ambiguous]
    )


class Outcomes:
    def __init__(self, rows: Table, task: Task) -> None:
        self.rows, self._task = rows, task
        self.lengths, self.ending = numbers(rows, "steps"), endings.codes(cells(rows, "ending"), len(rows))
        self.fragment, self.ambiguous = numbers(rows, "fragment", False), numbers(rows, "ambiguous", False)
        self.faulted, self.decision = self.ending == End.FAULT, self.ending == End.DECISION
        ended = (self.ending == End.TERMINATED) | (self.ending == End.UNSTATED)
        # With a horizon, time runs out there and no sooner: a client that stops earlier has cut its episode short.
        ended |= self.lengths >= task.horizon if task.horizon else (self.ending == End.TRUNCATED) | self.decision
        self.ended: Array = ended & ~self.faulted & ~self.fragment
        self.abandoned = ~ended & ~self.faulted & ~self.fragment & ~self.decision
        self.lasts = np.cumsum(self.lengths) - 1
        """The index of each episode's last step."""
        self.rewards = self._of_steps("rewards", np.nan)
        """As observed, with the default for those that never came. NaN where there is no default."""
        if task.default_reward is not None:
            due = np.repeat(~self.fragment, self.lengths)  # a fragment takes no late rewards
            due[self.lasts[~self.ended & (self.lengths > 0)]] = False
            self.rewards = np.where(np.isnan(self.rewards) & due, task.default_reward, self.rewards)

    @cached_property
    def complete(self) -> Array:
        """With no horizon, a decision with no reward may also be the first step of a client that then crashed."""
        if self._task.horizon or not self.decision.any():
            return self.ended
        return np.asarray(self.ended & ~(self.decision & np.isnan(self.rewards[self.lasts])))

    @cached_property
    def sure_rewards(self) -> Array:
        """What a certificate may count: nothing that another episode could have earned, or that may be a retry."""
        rewards, doubted = self.rewards, self.ambiguous | self.faulted
        if "repeated_rewards" in self.rows.schema.names:
            rewards = rewards - self._of_steps("repeated_rewards", 0.0)
        return np.where(np.repeat(doubted, self.lengths), np.nan, rewards) if doubted.any() else rewards

    @cached_property
    def observed(self) -> Scores:
        return score(self.rewards, self.lengths, self.complete, self.faulted, self._task)

    @cached_property
    def sure(self) -> Scores:
        if self.sure_rewards is self.rewards:
            return self.observed
        return score(self.sure_rewards, self.lengths, self.complete, self.faulted, self._task)

    def metric(self, name: str, metric: Metric) -> Array:
        """NaN where it is unknown. Metrics come beside rewards, so an episode that lacks a reward may lack a value."""
        values = reported(self.rows, name)
        values = values if metric.default is None else np.nan_to_num(values, nan=metric.default)
        return np.where(self.complete & (self.sure.unknown == 0), values, np.nan)

    def episodes(self, requirements: Requirements) -> Episodes:
        """With the sure rewards. It needs all columns of the table."""
        rows, steps = self.rows, len(self.rewards)

        def wide(name: str, absent: Any = 0) -> Array | None:
            if (column := cells(rows, name)) is None:
                return None
            given = matrix(column.flatten(), absent)
            return self._spread(given, column, absent) if given.shape[1] else None

        actions = np.zeros((steps, 0)) if (own := wide("actions")) is None else own
        seen, finals = cells(rows, "observations"), cells(rows, "final_observation")
        if seen is not None and pa.types.is_struct(seen.type.value_type):
            observations = observations_in(seen.flatten())
        else:
            observations = np.zeros((steps, 0)) if (own := wide("observations")) is None else own
        finals = (
            np.zeros((len(rows), *observations.shape[1:]), observations.dtype)
            if finals is None
            else observations_in(finals)
        )
        metrics = {name: self.metric(name, metric) for name, metric in requirements.needed_metrics.items()}
        if requirements.bad_event in metrics:
            flagged = metrics[requirements.bad_event] != 0
        else:
            flagged = (self.ending == End.UNSTATED) & (self.lengths < (self._task.horizon or 0))
        contexts = cells(rows, "context") if requirements.context_floors else None
        return Episodes(
            *(
                observations,
                actions,
                self.sure_rewards,
                self._of_steps("log_probs", np.nan),
                wide("action_masks", True),
            ),
            lengths=self.lengths,
            final_observations=finals,
            has_final=present(rows, "final_observation"),
            terminated=self.ending == End.TERMINATED,
            complete=self.complete,
            faulted=self.faulted,
            flagged=flagged,
            versions=numbers(rows, "version"),
            contexts=None if contexts is None else contexts.to_numpy(zero_copy_only=False),
            metrics=metrics,
        )

    def _of_steps(self, name: str, absent: float) -> Array:
        if (column := cells(self.rows, name)) is None:
            return np.full(self.lengths.sum(), absent)
        return self._spread(column.flatten().to_numpy(zero_copy_only=False), column, absent)

    def _spread(self, values: Array, column: Any, absent: Any) -> Array:
        """The values of a column of lists, with `absent` for the steps of each episode that has a null."""
        if not column.null_count:
            return values
        result = np.full((self.lengths.sum(), *values.shape[1:]), absent, values.dtype)
        result[np.repeat(column.is_valid().to_numpy(zero_copy_only=False), self.lengths)] = values
        return result


def reported(rows: Table, name: str) -> Array:
    """Each row's value of a metric, or NaN if it reported none."""
    values = np.full(len(rows), np.nan)
    if (maps := cells(rows, "metrics")) is not None:
        owners, names, reports = entries(maps)
        own = pc.equal(names, name).to_numpy(zero_copy_only=False)
        values[owners[own]] = reports[own]
    return values


def coin_times(rows: Table) -> Array:
    """When each episode's side of a split was drawn, on the joiner's clock. It was logged only after its answer."""
    waited = np.nan_to_num(numbers(rows, "time", np.nan) - numbers(rows, "drawn", np.nan))
    return np.asarray(numbers(rows, "started") - (1e9 * np.clip(waited, -1, LONGEST_ANSWER)).astype(np.int64))


def with_scores(outcomes: Outcomes) -> Table:
    """The rows, with their returns under the task as it is now. A fragment has none."""
    observed, sure = outcomes.observed, outcomes.sure
    least = np.where(sure.least <= -UNBOUNDED / 1e9, -np.inf, sure.least)
    most = np.maximum(observed.most, sure.most)
    scores = {"return": observed.observed, "least": least, "most": np.where(most >= UNBOUNDED / 1e9, np.inf, most)}
    rows, mask = outcomes.rows, outcomes.fragment if outcomes.fragment.any() else None
    for name, column in scores.items():
        rows = rows.append_column(name, pa.array(column, mask=mask))
    return rows.append_column("missing_rewards", pa.array(observed.unknown))
