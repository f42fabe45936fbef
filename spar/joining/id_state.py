"""What the joiner remembers of each episode id between batches. Times are nanoseconds on its clock."""

from typing import Any, NamedTuple

import numpy as np

from spar.arrays import Array
from spar.columns import Table, numbers, table_of
from spar.joining.runs import Runs

_STORED_LESS = {"heard": "episode", "head": "episode", "due": "heard", "deadline": "due"}
"""These are stored as differences, which are mostly zero and so take no room."""


class IdState(NamedTuple):
    """A column for each. An episode is known by the time of its first record, which no other record has."""

    episode: Array
    """The episode or the fragment of the id's last request, or zero if the id is new."""
    heard: Array
    due: Array
    """When that is final, unless another request comes."""
    head: Array
    """The episode that takes late rewards, or zero. A fragment takes none."""
    deadline: Array
    """Until when it takes them."""
    shared_until: Array
    """Until when an earlier episode under this id could also take them."""
    owed_until: Array
    """The same, for an earlier episode that still lacks a reward."""
    lacking: Array
    """How many of the head's steps have had no reward, less one."""
    rewarded_step: Array
    """The step of the head's last late reward plus two. One is for a reward that named none, and zero for no reward."""
    rewarded: Array
    """Whether a late reward has come since the last request."""
    step: Array
    version: Array
    observation_hash: Array
    end: Array
    anonymous: Array
    fragment: Array
    owed: Array
    """Whether a step has been followed by a request without its reward."""

    @classmethod
    def recall(cls, ids: Runs, keys: Array, worth_asking: Array) -> "IdState":
        asked = np.flatnonzero(worth_asking)
        found, table = ids.latest(keys[asked])
        rows, columns = asked[found], {}
        for name in cls._fields:
            columns[name] = np.zeros(len(keys), _TYPES.get(name, np.int64))
            if name in table.schema.names:
                columns[name][rows] = numbers(table, name, _TYPES.get(name, int)(0))
            if base := _STORED_LESS.get(name):
                columns[name] += columns[base]
        return cls(**columns)

    def as_table(self, keys: Array) -> Table:
        columns = {name: own.astype(_TYPES.get(name, np.int64), copy=False) for name, own in self._asdict().items()}
        return table_of(
            key=keys, **columns | {name: columns[name] - columns[base] for name, base in _STORED_LESS.items()}
        )


_TYPES: dict[str, Any] = {
    **dict.fromkeys(["lacking", "rewarded_step", "step", "version", "observation_hash"], np.int32),
    **dict.fromkeys(["rewarded", "anonymous", "fragment", "owed"], bool),
    "end": np.int8,
}


def needed_until(table: Table) -> int:
    """The time after which these stored rows only tell a reward that is too late from one that matches nothing."""
    due = numbers(table, "episode") + numbers(table, "heard") + numbers(table, "due")
    return int(max((due + np.maximum(numbers(table, "deadline"), 0)).max(), numbers(table, "shared_until").max()))
