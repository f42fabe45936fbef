"""The gate alone, for returns that are already at hand."""

from collections.abc import Iterable, Sized

import numpy as np

from spar.arrays import Array
from spar.certification import outcomes
from spar.certification.drawing import concluded
from spar.certification.judge import judge
from spar.claims import Certificate, Claim
from spar.errors import BadInput
from spar.settings import BoundKind
from spar.task import Task, Terms


def certify_returns(
    returns: Iterable[float],
    *,
    floor: float,
    return_range: tuple[float, float],
    delta: float = 0.05,
    bound: BoundKind = "betting",
    max_episodes: int | None = None,
) -> Certificate:
    """Test whether the mean of independent returns, given in the order they started, is at least `floor`.

    A policy whose mean is under the floor passes with probability at most `delta`, provided that no return
    can fall under `return_range`. An iterator is read one return at a time, and no further than needed.
    """
    task = Task.checked(return_range=tuple(return_range))
    if bound == "hoeffding" and isinstance(returns, Sized) and max_episodes is None:
        max_episodes = len(returns) or 1
    claim = Claim.checked(
        terms=Terms(task=task), floor=floor, delta=delta, source="returns", bound=bound, max_episodes=max_episodes
    )
    limits = task.declared_range
    if isinstance(returns, Sized):
        known = outcomes.of_returns(_finite(returns if isinstance(returns, np.ndarray) else list(returns), 0), limits)
        return concluded(weighed := judge(claim, [known]), known[weighed.episodes :])
    return concluded(judge(claim, (outcomes.of_returns(_finite([x], at), limits) for at, x in enumerate(returns))))


def _finite(returns: Array | list[float], seen: int) -> Array:
    try:
        values = np.asarray(returns, np.float64)
    except (TypeError, ValueError) as error:
        raise BadInput(f"Returns must be numbers: {error}") from None
    if values.ndim != 1:
        raise BadInput(f"Returns must be one number for each episode, not an array of shape {list(values.shape)}.")
    if not np.isfinite(values).all():
        at = int(np.argmin(np.isfinite(values)))
        raise BadInput(f"Return {seen + at + 1} is {values[at]}. Score a failed episode as the worst return.")
    return values
