"""The floor: max(J(π₀), J(π_D)) − ε, with an upper confidence bound standing in for the unknown J(π₀)."""

from collections.abc import Generator, Iterable

import numpy as np

from spar.arrays import Array
from spar.certification.breaches import require_in_range
from spar.certification.outcomes import FAULTY, NOTHING, Ending, fault_share, unknowns, with_columns
from spar.certification.stats.bounds import Betting, lower_bound, upper_bound
from spar.claims import MAX_CALIBRATION_EPISODES, Calibration
from spar.errors import BadInput, Refused, SparError
from spar.settings import GateSettings
from spar.system import clocks
from spar.task import Task, Terms

_MOST_UNKNOWN = 0.1


def calibrate(
    batches: Iterable[Array], version: int, terms: Terms, delta: float, gate: GateSettings, patience: float = 0
) -> Generator[int, None, Calibration]:
    """Draw until the bound is tight or the time is up. Yields the count of episodes as it goes.

    With `patience`, the time runs from the first episode's end, which may take that many seconds more.
    """
    drawn, count, checked = [NOTHING], 0, 0
    deadline = clocks.steady() + gate.calibration_seconds + patience
    for batch in batches:
        if patience and len(batch) and not count:
            deadline = clocks.steady() + gate.calibration_seconds
        drawn.append(batch)
        count += len(batch)
        yield count
        if count > 1.1 * checked:
            checked = count
            if count >= 8 and (faults := fault_share(with_columns(*drawn))) > 0.9:
                raise BadInput(f"Version {version} sets no floor: it {FAULTY.format(faults)}")
            calibration = _measured(with_columns(*drawn), version, terms, delta, gate)
            if calibration.tight:
                return calibration
        if clocks.steady() > deadline or count >= MAX_CALIBRATION_EPISODES:
            break
    if not count:
        raise SparError(f"No episode ended in {gate.calibration_seconds:g} s. Raise gate.calibration_seconds.")
    require_known(outcomes := with_columns(*drawn), terms.task, gate)
    return _measured(outcomes, version, terms, delta, gate)


def require_known(outcomes: Array, task: Task, gate: GateSettings) -> None:
    """An unknown return counts as the best in the upper bound, so many would set a floor that none can clear."""
    unknown = outcomes["ending"] == Ending.INCOMPLETE
    if unknown.sum() <= _MOST_UNKNOWN * len(outcomes):
        return
    if np.mean((task.declared_range[1] - outcomes["low"]) * unknown) > gate.slack(float(outcomes["low"].mean())):
        raise Refused(f"The incumbent cannot be calibrated. {unknowns(outcomes)}")


def _measured(outcomes: Array, version: int, terms: Terms, delta: float, gate: GateSettings) -> Calibration:
    task = terms.task
    low, high = task.declared_range
    returns = outcomes["return"]
    require_in_range(outcomes, terms, f"an episode of version {version}")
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
