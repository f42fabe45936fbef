"""Evidence: one row of numbers for each episode, in the order that the episodes started."""

import hashlib
from collections.abc import Generator, Iterable, Sequence
from enum import IntEnum
from typing import Any

import numpy as np
from numpy.lib.recfunctions import require_fields

from spar.arrays import Array
from spar.claims import Columns
from spar.episodes import Episode
from spar.rounding import without_rounding
from spar.task import Requirements, Terms


class Ending(IntEnum):
    COMPLETE = 0
    INCOMPLETE = 1
    """Abandoned, or a reward is missing. What is unknown is scored as the worst."""
    POLICY_FAULT = 2
    REWARD_OUT_OF_RANGE = 3


OUTCOME = np.dtype(
    [
        ("return", "<f8"),  # as scored, and not yet capped
        ("low", "<f8"),  # its mean is at most the candidate's mean return; it has a known minimum
        ("high", "<f8"),  # its mean is at least the candidate's mean scored return; it has a known maximum
        ("weight", "<f8"),  # the whole episode's importance weight; 1 if the candidate itself acted
        ("bad", "u1"),
        ("context", "<i4"),  # its index among the declared contexts, sorted; -1 for any other
        ("ending", "u1"),
        ("steps", "<i8"),
    ]
)
"""Evidence stored without a newer column reads it as zero, so zero must be every new column's neutral value."""
_COMPARED = [
    ("lift", "<f8"),  # its mean over spar's own randomness is at most the candidate's lift
    ("stake", "<f8"),  # what the boldest bet stakes on it: at most 1 / B, where the lift cannot be under -B
    ("lift_high", "<f8"),  # the same two for the opposite test, which needs a maximum
    ("counter_stake", "<f8"),
    ("control", "<f8"),  # the incumbent's return on the same seed
    ("share", "<f8"),  # in a split, the chance with which this row's coin chose the candidate
    ("in_control", "u1"),  # it chose the incumbent
    ("unit_total", "u1"),  # the row is a unit's total, and no episode
    ("early", "u1"),  # no pass comes at this row: the trial's least duration, or a window, is not over
]
NOTHING = np.zeros(0, OUTCOME)
Batches = Generator[Array, None, None]
"""Outcomes in start order. A batch is empty while there is nothing new, so the caller can attend to other things."""


def metric_column(number: int) -> str:
    """The column of a limited metric, by its place among them. NaN there is unknown, and counts as the worst."""
    return f"metric_{number}"


def comparison_columns(metric: int | None = None) -> tuple[str, str]:
    """Where a row's lift and its stake are: those of the return, or of a metric that is held to the incumbent's."""
    return ("lift", "stake") if metric is None else (f"lift_{metric}", f"stake_{metric}")


def outcome_type(requirements: Requirements, compared: bool = False) -> np.dtype[Any]:
    metrics = [(metric_column(at), "<f8") for at in range(len(requirements.limited_metrics))]
    held = [(name, "<f8") for at in requirements.held_metrics for name in comparison_columns(at)]
    return np.dtype([*OUTCOME.descr, *metrics, *([*_COMPARED, *held] if compared else [])])


def for_comparison(outcomes: Array, requirements: Requirements) -> Array:
    """With the columns of a comparison added."""
    rows = np.zeros(len(outcomes), outcome_type(requirements, compared=True))
    rows[list(outcomes.dtype.names or ())] = outcomes
    rows["control"] = np.nan
    return rows


def flag(outcomes: Array, name: str) -> Array:
    """A flag that only a comparison's evidence has."""
    return np.asarray(outcomes[name] > 0) if name in (outcomes.dtype.names or ()) else np.zeros(len(outcomes), bool)


def candidates_own(outcomes: Array) -> Array:
    """Which rows are episodes of the candidate, or estimates of them."""
    return ~(flag(outcomes, "in_control") | flag(outcomes, "unit_total"))


def with_columns(*batches: Array, columns: Columns | None = None) -> Array:
    """The batches as one array, by default with the current columns and their own. Any that a batch lacks are zero."""
    types = dict.fromkeys([OUTCOME, *(batch.dtype for batch in batches)])
    dtype = np.dtype([*dict(columns or (column for own in types for column in own.descr)).items()])  # type: ignore[misc]
    return np.concatenate([np.zeros(0, dtype), *(b if b.dtype == dtype else require_fields(b, dtype) for b in batches)])


def of_returns(returns: Array, limits: tuple[float, float], metrics: Sequence[Array] = ()) -> Array:
    """`metrics` has the values of each limited metric."""
    outcomes = np.zeros(len(returns), [*OUTCOME.descr, *((metric_column(at), "<f8") for at in range(len(metrics)))])
    outcomes["return"] = without_rounding(returns, limits)
    outcomes["low"] = outcomes["high"] = np.clip(outcomes["return"], *limits)
    outcomes["weight"], outcomes["context"] = 1, -1
    for at, values in enumerate(metrics):
        outcomes[metric_column(at)] = np.where(np.isnan(values), np.nan, values)  # one NaN, for the evidence's hash
    return outcomes


def of_rollouts(played: Sequence[Episode], terms: Terms) -> Array:
    """An episode that the policy's fault ended scores the worst return, and counts as a bad event."""
    limits, requirements = terms.task.declared_range, terms.requirements
    returns = np.array([episode.total(terms.task) if episode.complete else limits[0] for episode in played])
    metrics = [
        np.array([episode.metrics.get(name, np.nan) if episode.complete else np.nan for episode in played])
        for name in requirements.limited_metrics
    ]
    outcomes, falls = of_returns(returns, limits, metrics), requirements.bad_event == "terminated"
    outcomes["bad"] = [not episode.complete or episode.flagged or (falls and episode.terminated) for episode in played]
    outcomes["context"] = context_numbers([episode.context for episode in played], requirements)
    outcomes["ending"] = [Ending.COMPLETE if episode.complete else Ending.POLICY_FAULT for episode in played]
    outcomes["steps"] = [len(episode) for episode in played]
    return outcomes


def context_numbers(contexts: Iterable[str | None], requirements: Requirements) -> list[int]:
    numbers: dict[str | None, int] = {name: at for at, name in enumerate(sorted(requirements.context_floors))}
    return [numbers.get(context, -1) for context in contexts]


def unknowns(outcomes: Array) -> str:
    """How many live episodes have an unknown return, and what would help."""
    return (
        f"{(outcomes['ending'] == Ending.INCOMPLETE).sum():,} of {len(outcomes):,} episodes lack a reward or an end. "
        "Set task.default_reward if no reward means zero, lengthen server.reward_window, or end every episode."
    )


def effective_sample_size(outcomes: Array) -> float:
    weights = outcomes["weight"] / (outcomes["weight"].max(initial=0) or 1)
    return float(weights.sum() ** 2 / ((weights**2).sum() or 1))


def fingerprint(outcomes: Array) -> str:
    return hashlib.sha256(outcomes.tobytes()).hexdigest()


def fault_share(outcomes: Array) -> float:
    return float(np.mean(outcomes["ending"] == Ending.POLICY_FAULT))


FAULTY = "gave no finite action in {:.0%} of its episodes, or none within its limits. Those score the worst return."
