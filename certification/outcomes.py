"""Evidence: one row of numbers for each episode, in the order that the episodes started."""

import hashlib
from collections.abc import Generator, Sequence
from enum import IntEnum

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
NOTHING = np.zeros(0, OUTCOME)
Batches = Generator[Array, None, None]
"""Outcomes in start order. A batch is empty while there is nothing new, so the caller can attend to other things."""


def with_columns(*batches: Array, columns: Columns | None = None) -> Array:
    """The batches as one array, by default with the current columns. Any that a batch lacks are zero."""
    dtype = OUTCOME if columns is None else np.dtype([*dict(columns).items()])
    return np.concatenate([np.zeros(0, dtype), *(b if b.dtype == dtype else require_fields(b, dtype) for b in batches)])


def of_returns(returns: Array, limits: tuple[float, float]) -> Array:
    outcomes = np.zeros(len(returns), OUTCOME)
    outcomes["return"] = without_rounding(returns, limits)
    outcomes["low"] = outcomes["high"] = np.minimum(outcomes["return"], limits[1])
    outcomes["weight"], outcomes["context"] = 1, -1
    return outcomes


def of_rollouts(episodes: Sequence[Episode], terms: Terms) -> Array:
    """An episode that the policy's fault ended scores the worst return, and counts as a bad event."""
    limits = terms.task.declared_range
    outcomes = of_returns(np.array([e.total(terms.task) if e.complete else limits[0] for e in episodes]), limits)
    outcomes["bad"] = [not episode.complete or is_bad(episode, terms.requirements) for episode in episodes]
    outcomes["context"] = context_numbers([episode.context for episode in episodes], terms.requirements)
    outcomes["ending"] = [Ending.COMPLETE if episode.complete else Ending.POLICY_FAULT for episode in episodes]
    outcomes["steps"] = [len(episode) for episode in episodes]
    return outcomes


def is_bad(episode: Episode, requirements: Requirements) -> bool:
    return episode.flagged or (episode.terminated and requirements.bad_event == "terminated")


def context_numbers(contexts: Sequence[str | None], requirements: Requirements) -> list[int]:
    numbers: dict[str | None, int] = {name: at for at, name in enumerate(sorted(requirements.context_floors))}
    return [numbers.get(context, -1) for context in contexts]


def effective_sample_size(outcomes: Array) -> float:
    weights = outcomes["weight"] / (outcomes["weight"].max(initial=0) or 1)
    return float(weights.sum() ** 2 / ((weights**2).sum() or 1))


def fingerprint(outcomes: Array) -> str:
    return hashlib.sha256(outcomes.tobytes()).hexdigest()
