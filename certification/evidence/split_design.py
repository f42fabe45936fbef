"""Designing a live split from the incumbent's recent episodes: its margin, its centre, and how units count."""

from collections.abc import Callable

import numpy as np

from spar.arrays import Array
from spar.certification.comparing import Asked, baseline_of
from spar.certification.evidence.live import thinning
from spar.certification.off_policy.values import regression
from spar.certification.screening import FEWEST_LOGGED_EPISODES
from spar.certification.split import designed, unit_totals
from spar.claims import Claim, Scope, SplitDesign
from spar.columns import Table, cells, numbers, present
from spar.feature_columns import observations_in
from spar.features import as_vectors
from spar.joining.clock import nanoseconds
from spar.joining.hashing import hash_texts
from spar.settings import GateSettings

_WORTH_PREDICTING, _WIDEST_OBSERVATION = 0.9, 1024
"""A model is used if it leaves at most this share of the variance on episodes that it was not fitted to."""
_USUAL_VISITS = 20


def design_for(claim: Claim, asked: Asked, rows: Table, outcomes: Array, gate: GateSettings, rate: float = 0) -> Claim:
    """With no episodes to go by, a margin in percent is taken of the floor, or else is zero."""
    task, scope = claim.terms.task, Scope(units=gate.canary_units, contexts=gate.canary_contexts)
    returns, units = outcomes["low"], unit_hashes(rows)
    baseline = baseline_of(outcomes, task.declared_range) if len(rows) else abs(claim.floor or 0)
    centre = float(returns.mean()) if len(rows) else sum(task.declared_range) / 2
    most = gate.unit_episodes or (_USUAL_VISITS if task.horizon == 1 else 1)
    design = SplitDesign(shares=gate.shares, centre=centre, scope=scope, unit_window=gate.unit_window)
    design, residuals = design.replace(unit_episodes=most, unit_centre=centre), returns - centre
    if per_unit := bool(units.any() and (units != 0).mean() >= 0.5):
        windows = numbers(rows, "started")[units != 0] // nanoseconds(gate.unit_window)
        returns, units = returns[units != 0], units[units != 0] ^ windows
        counts = np.unique(units, return_counts=True)[1]
        # Heavy users should weigh what they do. But a robot must not gain by falling sooner, and so more often.
        most = gate.unit_episodes or max(int(np.quantile(counts, 0.99 if task.horizon == 1 else 0.1)), 1)
        totals = unit_totals(returns, units, most)
        design = design.replace(per_unit=True, unit_episodes=most, unit_centre=float(totals.mean()))
        baseline, residuals = baseline * float(np.minimum(counts, most).mean()), totals - totals.mean()
    elif len(rows) >= FEWEST_LOGGED_EPISODES and 0 < _first_observations(rows).shape[1] <= _WIDEST_OBSERVATION:
        half = len(rows) // 2
        predictions = predictor(rows.slice(0, half), outcomes[:half])(rows.slice(half))
        predictions = np.clip(
            predictions, *(limits := np.clip(np.quantile(predictions, [0.001, 0.999]), *task.declared_range))
        )
        if np.mean((returns[half:] - predictions) ** 2) < _WORTH_PREDICTING * returns[half:].var():
            design, residuals = design.replace(predicted=tuple(limits.tolist())), returns[half:] - predictions
    claim = claim.replace(every=thinning(rate, max(claim.min_duration, gate.unit_window * per_unit)))
    informative = min(len(residuals), 10 * int(np.count_nonzero(np.diff(residuals))))
    return designed(claim, asked, design, baseline, residuals, informative)


def predictor(rows: Table, outcomes: Array) -> Callable[[Table], Array]:
    """Predicts a return from the first observation, which comes before the coin."""
    if not len(rows):
        return lambda others: np.zeros(len(others))
    inputs = _first_observations(rows)
    model, width = regression(inputs, outcomes["low"]), inputs.shape[1]
    return lambda others: model(own if (own := _first_observations(others)).size else np.zeros((len(others), width)))


def unit_hashes(rows: Table) -> Array:
    """Zero for an episode with no unit."""
    if (units := cells(rows, "unit")) is None:
        return np.zeros(len(rows), np.int64)
    return np.where(present(rows, "unit"), hash_texts(units, 0), 0)


def _first_observations(rows: Table) -> Array:
    """An episode that faulted at once has its observation only as the final one."""
    lengths, finals = numbers(rows, "steps"), cells(rows, "final_observation")
    steps = (
        as_vectors(observations_in(own.flatten()))
        if (own := cells(rows, "observations")) is not None
        else np.zeros((0, 0))
    )
    firsts = (
        np.zeros((len(rows), steps.shape[1])) if finals is None else as_vectors(observations_in(finals)).astype(float)
    )
    if len(steps):
        firsts[lengths > 0] = steps[(np.cumsum(lengths) - lengths)[lengths > 0]]
    return firsts
