"""One of the items that a request brings. The action is its position in the request."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from spar.arrays import Array
from spar.errors import BadInput
from spar.features import MAX_LENGTH, lengths_of
from spar.policy.actions.base import Chooser, refuse_rows
from spar.policy.actions.discrete import Discrete
from spar.policy.spec import Spaces
from spar.settings import ExplorationKind

if TYPE_CHECKING:
    from spar.policy.editing import Builder


class Items(Discrete):
    """The graph gives a score for each item. A batch's scores are padded, and its masks tell the padding."""

    name, takes_masks = "items", False

    def __init__(self, spaces: Spaces) -> None:
        super().__init__(spaces)
        self.output_shape = (-1,)

    @staticmethod
    def describes(spaces: Spaces) -> bool:
        return bool(spaces.items)

    @staticmethod
    def recognises(output: str, dtype: np.dtype[Any], masked: bool, spaces: Spaces | None) -> bool:
        return bool(spaces and spaces.items)

    @staticmethod
    def of_gymnasium(base: Spaces, space: Any) -> None:
        return None

    @staticmethod
    def of_data(base: Spaces, actions: Array) -> None:
        return None

    def check_output(self, shape: tuple[int, ...], mask_size: int | None) -> None:
        if len(shape) != 1 or mask_size:
            raise BadInput("it must give one score for each item, and take no action mask.")

    def allowed(self, observations: Array, masks: Array | None) -> Array:
        counts = lengths_of(observations[self.spaces.items[0]])
        return np.asarray(np.arange(counts.max(initial=1)) < counts[:, None])

    def check_chosen(self, actions: Array, observations: Array) -> None:
        counts = lengths_of(observations[self.spaces.items[0]])
        refuse_rows(
            (actions.reshape(len(counts), -1) >= counts[:, None]).any(axis=1),
            "action",
            "the position of one of that row's items, counted from 0",
        )

    def check_exploration(self, kind: ExplorationKind, scale: float) -> None:
        Discrete(self.spaces.replace(n_actions=MAX_LENGTH)).check_exploration(kind, scale)

    def chooser(self, exploration: ExplorationKind, scale: float, dtype: np.dtype[Any]) -> Chooser:
        return self.position_chooser(exploration, scale)

    def exported_scores(self, graph: "Builder", output: str, mask: Callable[[], str]) -> str:
        scores = graph.cast(graph.reshape(output, 0, -1), np.float64)
        return graph.add("Add", scores, graph.zero_if_finite(scores, np.float64))
