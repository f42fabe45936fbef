"""Telling a value outside a declared range from one that was only rounded."""

import numpy as np

from spar.arrays import Array


def without_rounding(values: Array | float, limits: tuple[float, float]) -> Array:
    """Clips values that exceed a limit by no more than float32 rounding error, and leaves all others unchanged."""
    low, high = limits
    under, over = (min(1e-5 * abs(limit) + 1e-6, 1e-4 * (high - low)) for limit in limits)
    return np.where((values >= low - under) & (values <= high + over), np.clip(values, low, high), values)
