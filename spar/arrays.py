"""The array type that spar's signatures use, and indexing rows of unequal length."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

Array = NDArray[Any]


def spans(starts: Array, lengths: Array) -> Array:
    """The indices of `lengths[i]` rows from `starts[i]`, for each i in turn."""
    return np.asarray(np.arange(lengths.sum()) + np.repeat(starts - (np.cumsum(lengths) - lengths), lengths))
