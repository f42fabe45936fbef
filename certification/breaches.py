"""Returns, rewards and metrics outside their declared ranges, which the guarantee rests on."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from spar.arrays import Array
from spar.certification.outcomes import Ending, metric_column
from spar.episodes import Episodes
from spar.errors import SimulatorFault
from spar.rounding import without_rounding
from spar.scoring import score
from spar.task import Terms


class Outlier(NamedTuple):
    row: int
    value: float | None
    """The return or the metric's value. None if a step's reward is under its range."""
    cause: str
    metric: str | None = None


class OutOfRange(SimulatorFault):
    """An episode that was not evidence has shown that a declared range is wrong."""

    def __init__(self, episode: str, outlier: Outlier) -> None:
        super().__init__(f"Void: {episode} {outlier.cause}. The bound holds only within the declared range.")
        self.episode, self.outlier = episode, outlier


def outliers(returns: Array, reward_under: Array, metrics: Sequence[Array], terms: Terms) -> Iterator[Outlier]:
    """One for each episode, in order. `metrics` has the values of each limited metric."""
    low, _ = terms.task.declared_range
    names, beyond = list(terms.requirements.limited_metrics), _beyond_their_ranges(metrics, terms)
    for at in map(int, np.flatnonzero(np.logical_or.reduce([returns < low, reward_under, *beyond]))):
        if returns[at] < low:
            yield Outlier(
                at, float(returns[at]), f"returned {returns[at]:.9g}, under the declared minimum of {low:.9g}"
            )
        elif reward_under[at]:
            yield Outlier(at, None, "has a reward under the declared range of rewards")
        else:
            name, value = next((n, float(v[at])) for n, v, own in zip(names, metrics, beyond, strict=True) if own[at])
            yield Outlier(at, value, f"has {name} = {value:.9g}, outside its declared range", name)


def out_of_range(episodes: Episodes, terms: Terms) -> Array:
    scores = score(episodes.rewards, episodes.lengths, episodes.complete, episodes.faulted, terms.task)
    beyond = _beyond_their_ranges([episodes.metrics[name] for name in terms.requirements.limited_metrics], terms)
    return np.asarray(np.logical_or.reduce([scores.under_minimum, scores.reward_under_minimum, *beyond]))


def _beyond_their_ranges(metrics: Sequence[Array], terms: Terms) -> list[Array]:
    beyond = []
    for metric, values in zip(terms.requirements.limited_metrics.values(), metrics, strict=True):
        (bottom, top), values = metric.assumed_range, without_rounding(values, metric.range or (0, 1))
        beyond.append((values < bottom) | (values > top))
    return beyond


def first_outlier(outcomes: Array, terms: Terms) -> Outlier | None:
    if not len(outcomes):
        return None
    metrics = [outcomes[metric_column(at)] for at in range(len(terms.requirements.limited_metrics))]
    paired = "control" in (outcomes.dtype.names or ())
    returns = np.fmin(outcomes["return"], outcomes["control"]) if paired else outcomes["return"]
    return next(outliers(returns, outcomes["ending"] == Ending.REWARD_OUT_OF_RANGE, metrics, terms), None)


def require_in_range(outcomes: Array, terms: Terms, episode: str) -> None:
    if outlier := first_outlier(outcomes, terms):
        raise OutOfRange(episode, outlier)
