"""What the engine takes and gives, and why it may refuse."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import repeat
from typing import Any, NamedTuple

MAX_STEP = 2**31 - 2


class Step(NamedTuple):
    """A request for an action. The fields mean what they do in `/v1/act`."""

    observation: Any
    episode_id: str | None = None
    step: int | None = None
    reward: float | None = None
    version: int | None = None
    context: str | None = None
    action_mask: Sequence[bool] | None = None
    state: Any = None
    unit: str | None = None
    metrics: Mapping[str, float] | None = None


Row = tuple[Any, ...]
"""A `Step`, or its fields as a plain tuple, which is quicker to make."""
Answer = tuple[Any, int, str, int, float | None, list[float] | None]
"""The action, version, episode id, step, log-propensity and recurrent state."""


def steps_of(**columns: Iterable[Any] | None) -> list[Row]:
    """Many steps, from a column for each field."""
    ordered = [repeat(None) if (column := columns.get(name)) is None else column for name in Step._fields]
    return list(zip(*ordered, strict=False))


class Rejection(Exception):
    """A request that is not answered. `row` is the one at fault in a batch."""

    def __init__(self, detail: str, row: int | None = None) -> None:
        self.detail, self.row = detail, row


class Invalid(Rejection):
    """The request does not fit the policy, or the policy has no action for it."""


class Conflict(Rejection):
    """The request does not fit what its episode has done so far."""


class NotFound(Rejection):
    """There is no such episode or version."""


class TooManyEpisodes(Rejection):
    """The table of episodes is full."""


class TryAgain(Rejection):
    """The same request may succeed in a moment."""
