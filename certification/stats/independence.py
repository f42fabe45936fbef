"""Looking for signs that episodes are not independent draws from one distribution, which a pass assumes.

Such signs only ever take a pass away, so they cannot weaken the guarantee.
"""

import numpy as np

from spar.arrays import Array
from spar.certification.outcomes import flag
from spar.certification.stats.arms import Balance
from spar.certification.stats.checks import LiftCheck, checks_of
from spar.claims import Claim

_BLOCKS = 10
_UNEVEN = 4.5
"""F on 9 degrees of freedom, which independent episodes exceed about once in 10,000 times."""
_CORRELATED = 5
"""In standard errors."""


def doubt(claim: Claim, outcomes: Array) -> str | None:
    """Why a pass on these episodes, or on the first of them, cannot be trusted."""
    if claim.split and (imbalance := Balance().add(~flag(outcomes, "in_control"), outcomes["share"])):
        return imbalance[1]
    for check in checks_of(claim):
        values = check.values(outcomes)
        values = values[~np.isnan(values[:, 0])]
        if not len(values):
            continue
        if (values.mean(axis=0) < check.test.m - 1e-9).all():
            return f"The first episodes met the {check.name}, but all {len(outcomes):,} together do not."
        if isinstance(check, LiftCheck):
            continue
        columns = zip(values.T, check.test.m, strict=True)
        if all(_in_runs(column) and not _blocks_clear(column, m, claim) for column, m in columns):
            return (
                f"The episodes are not independent: they come in runs or drift, and allowing for that they do not "
                f"show the {check.name}. Are they sorted, or do the same users or conditions come back?"
            )
    return None


def _in_runs(values: Array) -> bool:
    if len(values) < 2 * _BLOCKS or values.min() == values.max():
        return False
    # Ranks, so that a few heavy importance weights do not look like a run.
    _, which, counts = np.unique(values, return_inverse=True, return_counts=True)
    ranks = (np.cumsum(counts) - counts / 2)[which]
    z = (ranks - ranks.mean()) / ranks.std()
    between = sum(block.sum() ** 2 / len(block) for block in np.array_split(z, _BLOCKS))
    uneven = between / (_BLOCKS - 1) > _UNEVEN * (len(z) - between) / (len(z) - _BLOCKS)
    return bool(uneven or z[1:] @ z[:-1] > _CORRELATED * np.sqrt(len(z)))


def _blocks_clear(values: Array, level: float, claim: Claim) -> bool:
    """Whether the means of consecutive blocks, which depend on each other far less, still clear the level."""
    from scipy.special import stdtrit

    means = np.array([block.mean() for block in np.array_split(values, _BLOCKS)])
    return bool(means.mean() + stdtrit(_BLOCKS - 1, claim.delta) * means.std(ddof=1) / np.sqrt(_BLOCKS) >= level)
