"""How a row of the table of episodes can end."""

from enum import IntEnum
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from spar.arrays import Array


class End(IntEnum):
    """The table holds these names, in lower case."""

    NONE = 0
    TERMINATED = 1
    TRUNCATED = 2
    UNSTATED = 3
    """The client ended it, and did not say which of those it was."""
    FAULT = 4
    HORIZON = 5
    DECISION = 6
    """A single decision, which needs no end."""
    ABANDONED = 7
    SWITCHED = 8
    """Another version answered its next step."""
    CUT_OFF = 9
    """It ran past the limit on an episode's time or steps."""


NAMES = pa.array([end.name.lower() for end in End])


def codes(names: Any, count: int) -> Array:
    if names is None:
        return np.zeros(count, np.int8)
    return np.asarray(pc.index_in(names, NAMES).fill_null(0).to_numpy().astype(np.int8))
