"""Telling a value outside a declared range from one that was only rounded."""

import numpy as np

from spar.arrays import Array


def without_rounding(values: Array | float, limits: tuple[float, float]) -> Array:
    """A value that is outside a limit by no more than a sum in float32 can be is at that limit."""
    low, high = limits
    under, over = (min(1e-5 * abs(limit) + 1e-6, 1e-4 * (high - low)) for limit in limits)
    return np.where((values >= low - under) & (values <= high + over), np.clip(values, low, high), values)
