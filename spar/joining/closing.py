"""Making the rows of episodes that have become final."""

from typing import Any

import numpy as np
import pyarrow as pa

from spar.arrays import Array
from spar.columns import EMPTY, Table, cells, entries, nested, numbers, offsets_of, present, table_of
from spar.joining import endings
from spar.joining.endings import End
from spar.joining.late_rewards import Fate, strays
from spar.joining.outcomes import combining_rules
from spar.joining.requests import FIRST_RECORD
from spar.joining.runs import keys_of
from spar.joining.waiting import Waiting
from spar.metrics import aggregated
from spar.scoring import UNBOUNDED
from spar.task import Terms


def combined(values: Array, places: Array, count: int, how: str) -> Array:
    """The reward of each of `count` steps, from rewards in the order that they came. NaN where it has none."""
    result, values = np.full(count, np.nan), np.clip(values, -UNBOUNDED, UNBOUNDED)
    result[places[::-1]] = values[::-1]
    if how == "max":
        np.fmax.at(result, places, values)
    elif how == "sum" and (given := ~np.isnan(result)).sum() < len(places):
        result = np.where(given, np.bincount(places, values, count), np.nan)
    return result


class Closing:
    def __init__(self, waiting: Waiting, episodes: Array, due: Array, terms: Terms) -> None:
        self._waiting, self._episodes, self._due, self._terms = waiting, episodes, due, terms
        self._records = records = waiting.steps.rows(episodes)
        self._late = waiting.rewards.rows(episodes)
        begins = np.diff(keys_of(records), prepend=0) > 0
        self._firsts, self._owners = np.flatnonzero(begins), np.cumsum(begins) - 1
        self._lasts = np.append(self._firsts[1:], len(records)) - 1
        step, ends = numbers(records, "step"), numbers(records, "ending")
        self._step = step - step[self._firsts][self._owners]
        self._first_step, self._stated = step[self._firsts], ends[self._lasts]
        asked_again = np.append(~begins[1:] & (step[1:] == step[:-1]), False)
        self._acted = np.flatnonzero((ends == End.NONE) & ~asked_again)
        self._lengths = np.bincount(self._owners[self._acted], minlength=len(episodes))
        self._starts = np.cumsum(self._lengths) - self._lengths
        self._late_owners = np.searchsorted(episodes, keys_of(self._late))
        self._combined = np.zeros(len(episodes), bool)
        """Whether a step had several rewards, or a metric several values."""
        self._late_step = numbers(self._late, "step").astype(np.int64)
        self._fits = np.maximum(self._late_step, 0) < self._lengths[self._late_owners]

    def rows(self) -> Table:
        """All but the columns that score them."""
        records, firsts, lengths = self._records, self._firsts, self._lengths
        ending, fragment = self._ending(), numbers(records, "fragment", False)[firsts]
        rewards, repeated, ambiguous = self._rewards()
        of_steps = {
            name: cells(records, name, self._acted) for name in ("observation", "action", "action_mask", "log_prob")
        }
        return table_of(
            started=self._episodes,
            closed=self._due,
            **{name: cells(records, name, firsts) for name in FIRST_RECORD},
            version=numbers(records, "version")[firsts].astype(np.int64),
            steps=lengths,
            ending=endings.NAMES.take(ending),
            fragment=fragment,
            first_step=self._first_step.astype(np.int64),
            ambiguous=ambiguous,
            repeated_fault=numbers(records, "repeated_fault", False)[firsts],
            metrics=self._metrics(),
            combined_by=self._combined * combining_rules(self._terms),
            rewards=nested(pa.array(rewards, from_pandas=True), lengths),
            repeated_rewards=nested(repeated, lengths),
            **{f"{name}s": nested(column, lengths) for name, column in of_steps.items()},
            final_observation=cells(records, "observation", self._lasts, self._stated != End.NONE),
            **{name: numbers(records, name)[firsts] for name in ("number", "previous_start")},
        )

    def strays(self) -> Table:
        """The late rewards that name a step which their episode does not have."""
        if not len(rows := np.flatnonzero(~self._fits)):
            return EMPTY
        owners, fates = self._late_owners[rows], np.full(len(rows), Fate.NO_SUCH_STEP)
        sent = {name: cells(self._late, name, rows) for name in ("value", "metrics")}
        ids = cells(self._records, "episode_id", self._firsts[owners])
        return strays(fates, self._due[owners], self._episodes[owners], self._late_step[rows], episode_id=ids, **sent)

    def _ending(self) -> Array:
        single = numbers(self._records, "single", False)[self._firsts] & (self._lengths == 1)
        unended = (self._stated == End.NONE) | (self._stated == End.ABANDONED)
        whole = (self._lengths == self._terms.task.horizon) & (self._first_step == 0)  # it needs no end, only rewards
        return np.select([~unended, single, whole], [self._stated, End.DECISION, End.HORIZON], End.ABANDONED)

    def _rewards(self) -> tuple[Array, Array | None, Array]:
        """Each step's reward; the part of it that may be a retry; and the episodes whose rewards may be another's."""
        count, total, task = len(self._episodes), len(self._acted), self._terms.task
        sent = numbers(self._records, "previous_reward", np.nan)
        paid = np.flatnonzero(~np.isnan(sent))
        sent_places = self._starts[self._owners[paid]] + self._step[paid] - 1
        late = np.flatnonzero(self._fits)
        owners, values = self._late_owners[late], numbers(self._late, "value", np.nan)[late]
        places, unplaced = self._placed(owners, self._late_step[late], sent_places)
        rewards = combined(
            np.append(sent[paid], values), np.append(sent_places, places), total, task.reward_aggregation
        )

        def any_of(owners: Array) -> Array:
            return np.bincount(owners, minlength=count) > 0

        has_late, lacks = any_of(owners), np.bincount(self._owners[paid], minlength=count) < self._lengths
        retried = any_of(self._owners[numbers(self._records, "retried", False)])
        retried |= any_of(self._late_owners[numbers(self._late, "retried", False)])
        # Identical visits under one id look like retries of one decision, which any one of them could reward.
        pooled = np.bincount(owners, minlength=count) > (self._stated != End.NONE)
        ambiguous = (retried & (self._lengths == 1) & (pooled | (task.horizon == 1))) | any_of(unplaced)
        again = _sent_again(places, values, numbers(self._late, "unnamed", False)[late])
        ambiguous |= any_of(owners[again[present(self._late, "metrics")[late[again]]]])  # they may count double
        again = again[(values[again] > 0) & (task.reward_aggregation == "sum")]
        repeated = np.bincount(places[again], values[again].clip(max=UNBOUNDED), total) if len(again) else None
        self._combined |= np.bincount(np.append(self._owners[paid], owners), minlength=count) > np.add.reduceat(
            np.append(~np.isnan(rewards), 0), self._starts
        ) * (self._lengths > 0)
        return rewards, repeated, ambiguous | (self._in_doubt() & (lacks | has_late))

    def _placed(self, owners: Array, steps: Array, sent_places: Array) -> tuple[Array, Array]:
        """A reward that names no step goes to the last that lacks one. Also returns where that is a guess."""
        places, unnamed = self._starts[owners] + steps, steps < 0
        if not unnamed.any():
            return places, np.zeros(0, int)
        lacking = np.ones(len(self._acted), bool)
        lacking[sent_places] = lacking[places[~unnamed]] = False
        lacking, owners = np.flatnonzero(lacking), owners[unnamed]
        starts, lengths = self._starts[owners], self._lengths[owners]
        first, end = np.searchsorted(lacking, [starts, starts + lengths])
        places[unnamed] = np.where(end > first, np.append(lacking, 0)[end - 1], starts + lengths - 1)
        went_on = np.isin(
            self._stated[owners], (End.HORIZON, End.SWITCHED, End.CUT_OFF)
        )  # later steps may lack one too
        return places, owners[((end - first != 1) & (lengths > 1)) | went_on]

    def _in_doubt(self) -> Array:
        """Whether, while each episode was open, a reward came under its id that several episodes could have earned."""
        if self._waiting.doubts.empty:
            return np.zeros(len(self._episodes), bool)
        keys = numbers(self._records, "key")[self._firsts]
        doubts = self._waiting.doubts.rows(np.unique(keys))
        pair = [("key", np.int64), ("time", np.int64)]
        marks = np.rec.fromarrays([keys_of(doubts), numbers(doubts, "time")], pair)
        found, among = np.zeros(len(keys), bool), np.isin(keys, marks["key"])
        first, last = (np.rec.fromarrays([keys[among], times[among]], pair) for times in (self._episodes, self._due))
        found[among] = marks.searchsorted(last, "right") > marks.searchsorted(first)
        return found

    def _metrics(self) -> Any:
        """For each episode, a map from each name that it reported to the aggregate of its values."""
        reports = [
            (cells(own, "metrics"), owners)
            for own, owners in (
                (self._records, self._owners),
                (self._late, np.where(self._fits, self._late_owners, -1)),
            )
        ]
        parts = [(*entries(maps), owners) for maps, owners in reports if maps is not None]
        if not parts:
            return None
        names = pa.concat_arrays([names for _, names, _, _ in parts]).dictionary_encode()
        owners = np.concatenate([owners[rows] for rows, _, _, owners in parts])
        values = np.concatenate([values for _, _, values, _ in parts]).clip(-UNBOUNDED, UNBOUNDED)[owners >= 0]
        width = max(len(names.dictionary), 1)
        pairs, which = np.unique((owners * width + names.indices.to_numpy())[owners >= 0], return_inverse=True)
        result = np.bincount(which, values, len(pairs))
        self._combined[(pairs // width)[np.bincount(which) > 1]] = True
        for name, metric in self._terms.requirements.metrics.items():
            if metric.aggregation != "sum":
                own = pairs % width == names.dictionary.index(name).as_py()
                result[own] = aggregated(values, which, len(pairs), metric)[own]
        counts = np.bincount(pairs // width, minlength=len(self._episodes))
        return pa.MapArray.from_arrays(
            offsets_of(counts), names.dictionary.take(pairs % width), result, mask=pa.array(counts == 0)
        )


def _sent_again(places: Array, values: Array, unnamed: Array) -> Array:
    """Equal rewards for one step, with no event id, may be one that was sent again. These are all but the first."""
    if not len(rows := np.flatnonzero(unnamed)) or np.bincount(places[rows]).max() < 2:
        return rows[:0]
    rows = rows[np.lexsort([values[rows], places[rows]])]
    return np.asarray(rows[1:][(np.diff(places[rows]) == 0) & (values[rows[1:]] == values[rows[:-1]])])
