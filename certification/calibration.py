"""The floor: max(J(π₀), J(π_D)) − ε, with an upper confidence bound standing in for the unknown J(π₀)."""

import time
from collections.abc import Generator, Iterable

import numpy as np

from spar.arrays import Array
from spar.certification.breaches import require_in_range
from spar.certification.outcomes import NOTHING, Ending
from spar.certification.stats.bounds import Betting, lower_bound, upper_bound
from spar.claims import MAX_CALIBRATION_EPISODES, Calibration
from spar.errors import BadInput, SparError
from spar.settings import GateSettings
from spar.task import Task


def calibrate(
    batches: Iterable[Array], version: int, task: Task, delta: float, gate: GateSettings
) -> Generator[int, None, Calibration]:
    """Draw until the bound is tight or the time is up. Yields the count of episodes as it goes."""
    drawn, count, checked = [NOTHING], 0, 0
    deadline = time.monotonic() + gate.calibration_seconds
    for batch in batches:
        drawn.append(batch)
        count += len(batch)
        yield count
        if count > 1.1 * checked:
            checked = count
            calibration = _measured(np.concatenate(drawn), version, task, delta, gate)
            if calibration.tight:
                return calibration
        if time.monotonic() > deadline or count >= MAX_CALIBRATION_EPISODES:
            break
    if not count:
        raise SparError(f"No episode ended in {gate.calibration_seconds:g} s. Raise gate.calibration_seconds.")
    return _measured(np.concatenate(drawn), version, task, delta, gate)


def _measured(outcomes: Array, version: int, task: Task, delta: float, gate: GateSettings) -> Calibration:
    low, high = task.declared_range
    returns = outcomes["return"]
    require_in_range(outcomes, task, f"an episode of version {version}")
    for over in returns[returns > high][:1]:
        raise BadInput(f"Version {version} returned {over:.9g}, outside the declared range of {low:.9g} to {high:.9g}.")
    x = (returns - low) / (high - low)
    at_best = np.where(outcomes["ending"] == Ending.INCOMPLETE, 1, x)
    bets, mean = Betting(0.1), float(returns.mean())
    upper = low + (high - low) * upper_bound(bets, at_best, delta / 2)
    lower, slack = low + (high - low) * lower_bound(bets, x, delta / 2), gate.slack(mean)
    return Calibration(
        version=version,
        task=task,
        delta=delta,
        episodes=len(x),
        mean=mean,
        lower_bound=lower,
        upper_bound=upper,
        # A few lucky returns at the top of the range would meet the first condition alone.
        tight=upper - mean <= slack / 2 and mean - lower <= slack,
    )
