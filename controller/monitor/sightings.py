"""Live episodes as the monitor sees them. It certifies nothing, so it takes what was observed."""

from typing import Any

import numpy as np

from spar.arrays import Array
from spar.certification.outcomes import context_numbers, of_returns
from spar.certification.stats.checks import Check, checks_of
from spar.claims import Claim
from spar.columns import cells, numbers
from spar.joining.endings import End
from spar.joining.outcomes import SCORED, Outcomes, coin_times, reported
from spar.scoring import UNBOUNDED
from spar.task import Terms

COLUMNS = (
    *SCORED,
    "repeated_fault",
    "number",
    "version",
    "started",
    "closed",
    "split",
    "share",
    "time",
    "drawn",
    "metrics",
    "context",
)
FELL, FAULTED = 1, 2


def requirement_checks(terms: Terms) -> list[Check]:
    """While a requirement holds, the mean of its check's `opposite_values` is at most that test's m."""
    return checks_of(Claim(terms=terms, floor=None, delta=0.5, source="returns")) if terms.task.return_range else []


def sighting_type(checks: int) -> np.dtype[Any]:
    """`least` and `most` differ only if the episode was abandoned, and are NaN if it is left out.

    `breaks` has each check's value with the unknown at its best, and then at its worst.
    """
    own = {
        "least": "<f8",
        "most": "<f8",
        "started": "<i8",
        "row": "<i8",
        "version": "<i4",
        "split": "<i4",
        "share": "<f8",
    }
    return np.dtype([*own.items(), ("drawn", "<i8"), ("fell", "u1"), ("breaks", "<f4", (2, checks))])


def sightings(outcomes: Outcomes, terms: Terms, checks: list[Check]) -> Array:
    """A lost reward is left out. The rest stand for it if they are most of the episode's, and include the last."""
    scores, rows, lengths, task = outcomes.observed, outcomes.rows, outcomes.lengths, terms.task
    least, most = scores.least, scores.most
    if (lost := ~outcomes.abandoned & ~outcomes.faulted & (~outcomes.complete | (scores.unknown > 0))).any():
        steps = np.minimum(lengths, task.horizon) if task.horizon else lengths
        known = steps - scores.unknown
        enough = (
            outcomes.complete & (2 * known >= steps) & ~np.isnan(np.append(outcomes.rewards, np.nan)[outcomes.lasts])
        )
        estimate = np.clip(
            scores.observed * steps / np.maximum(known, 1), *task.return_range or (-UNBOUNDED, UNBOUNDED)
        )
        least, most = (np.where(lost, np.where(enough, estimate, np.nan), own) for own in (least, most))
    seen = np.empty(len(rows), sighting_type(len(checks)))
    seen["least"], seen["most"], seen["share"] = least, most, numbers(rows, "share", 0.0)
    for name in ("started", "version", "split"):
        seen[name] = numbers(rows, name)
    seen["drawn"] = coin_times(rows) if seen["split"].any() else 0
    seen["fell"] = FELL * (outcomes.ending == End.TERMINATED) + FAULTED * outcomes.faulted
    if checks:
        sides = [_outcomes(outcomes, terms, side) for side in (0, 1)]
        values = np.transpose([[check.opposite_values(own)[:, 0] for check in checks] for own in sides], (2, 0, 1))
        seen["breaks"] = np.sort(values, axis=1)
    leave_out(seen, numbers(rows, "repeated_fault", False) | (outcomes.decision & ~outcomes.ended))
    return seen


def leave_out(seen: Array, which: Array) -> None:
    if which.any():
        seen["least"][which] = seen["most"][which] = seen["breaks"][which] = np.nan


def _outcomes(outcomes: Outcomes, terms: Terms, side: int) -> Array:
    """With all that is unknown at one end of its range, or at the other."""
    rows, requirements, scores = outcomes.rows, terms.requirements, outcomes.observed
    metrics = {}
    for name, metric in requirements.needed_metrics.items():
        values, report = outcomes.metric(name, metric), reported(rows, name)
        # An event that has been reported has happened, whatever else is unknown.
        guess = np.where(np.nan_to_num(report) != 0, report, side) if metric.range is None else metric.range[side]
        metrics[name] = np.where(np.isnan(values), guess, values)
    limited = [metrics[name] for name in requirements.limited_metrics]
    result = of_returns((scores.most, scores.least)[side], terms.task.declared_range, limited)
    if requirements.bad_event in metrics:
        result["bad"] = (metrics[requirements.bad_event] != 0) | outcomes.faulted
    else:
        unsaid = outcomes.abandoned | (
            (outcomes.ending == End.UNSTATED) & (outcomes.lengths < (terms.task.horizon or 0))
        )
        result["bad"] = (outcomes.ending == End.TERMINATED) | outcomes.faulted | (unsaid & bool(side))
    if requirements.context_floors and (contexts := cells(rows, "context")) is not None:
        result["context"] = context_numbers(contexts.to_pylist(), requirements)
    return result
