"""A per-process cache of the hidden states of recurrent policies."""

from collections import OrderedDict
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from spar.arrays import Array
from spar.policy_server.engine.steps import Conflict, Invalid

MAX_BYTES = 128 * 2**20
_OVERHEAD_BYTES = 1024


class CachedState(NamedTuple):
    step: int
    version: int
    before: Array
    """The state before that step, from which a retry is answered."""
    after: Array

    @property
    def size(self) -> int:
        return _OVERHEAD_BYTES + 2 * self.after.nbytes


class StateCache:
    """An LRU cache, keyed by the episode's seed so that a reused episode id does not get an old state."""

    def __init__(self) -> None:
        self._entries: OrderedDict[int, CachedState] = OrderedDict()
        self._bytes = 0

    def state(
        self, seed: int, step: int, version: int, size: int, sent: Sequence[Any] | None, echo: int | None
    ) -> Array:
        """A version that takes over in mid-episode starts from zeros. Any other loss of state is an error."""
        kept = self._entries.get(seed)
        if kept and (kept.step, kept.version) == (step, version):
            return kept.before
        before = echo if sent is not None and echo is not None else kept.version if kept else echo
        if before not in (None, version):
            return np.zeros(size, np.float32)
        if sent is not None:
            state = np.array(sent, np.float64)
            if state.shape != (size,) or not np.abs(state).max() <= np.finfo(np.float32).max:
                raise Invalid(f"state: must be the {size} numbers of the last reply")
            return state.astype(np.float32)
        if step == 0:
            return np.zeros(size, np.float32)
        if kept is None or kept.step != step - 1:
            raise Conflict("This process lacks the episode's recurrent state. Send the last reply's `state`.")
        return kept.after

    def keep(self, seed: int, kept: CachedState) -> None:
        self.forget(seed)
        self._entries[seed] = kept
        self._bytes += kept.size
        while self._bytes > MAX_BYTES:
            self.forget(next(iter(self._entries)))

    def forget(self, seed: int) -> None:
        if kept := self._entries.pop(seed, None):
            self._bytes -= kept.size
