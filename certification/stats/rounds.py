"""Looking for luck that the copies of a vector environment share."""

import math
from collections.abc import Iterable

import numpy as np

from spar.arrays import Array
from spar.errors import BadInput

_LOG_SURELY = math.log(1e-9)


def require_independent_copies(tables: Iterable[Array]) -> None:
    """Each table has some quantity, as [rounds, copies]."""
    if any(map(_differ_by_round, tables)):
        raise BadInput(
            "The copies of the vector environment are more alike within a round than between rounds, so their episodes "
            "are not independent. Draw each random quantity, such as gravity or a goal, for each copy by itself."
        )


def _differ_by_round(values: Array) -> bool:
    """The Kruskal–Wallis test on [rounds, copies], with Chernoff's bound on the tail of χ²."""
    _, which, counts = np.unique(values.astype(np.float32), return_inverse=True, return_counts=True)
    if len(values) < 2 or values.size - counts.max() < 8:  # a few rare events may fall in one round by chance
        return False
    ranks = (np.cumsum(counts) - counts / 2)[which].reshape(values.shape)
    ratio = values.shape[1] * ranks.mean(axis=1).var(ddof=1) / ranks.var()
    return bool(ratio > 1 and (len(values) - 1) / 2 * (math.log(ratio) + 1 - ratio) < _LOG_SURELY)
