"""A slate: the best few of a request's items, or of the discrete actions, in order."""

import zlib
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from spar.arrays import Array
from spar.errors import BadInput
from spar.policy.actions.base import Chooser, Distribution, refuse_rows
from spar.policy.actions.discrete import Discrete
from spar.policy.actions.items import Items
from spar.policy.noise import Noise
from spar.policy.spec import Spaces
from spar.settings import ExplorationKind

if TYPE_CHECKING:
    from spar.policy.editing import Builder

EMPTY, UNKNOWN = -1, -2
"""At a position for which nothing was left, and at one that a row of a log does not speak of."""
_SAMPLED_SLATES = 8


def position_metric(position: int) -> str:
    """The metric that keeps the reward of a slate's position."""
    return f"position_{position}"


@dataclass
class Ranking:
    """Each position in turn is a choice among what is left. With a softmax that is the Plackett–Luce distribution."""

    choose: Chooser
    scores: Array
    masks: Array
    size: int

    def mode(self) -> Array:
        return np.column_stack([picked for _, _, picked in self._filled(lambda _, choice: choice.mode())])

    def sample(self, rng: Noise) -> Array:
        return np.column_stack([picked for _, _, picked in self._filled(lambda _, choice: choice.sample(rng))])

    def log_prob(self, actions: Array) -> Array:
        if (beyond := (actions >= self.masks.shape[1]).any(axis=1)).any():
            return np.where(beyond, -np.inf, self.log_prob(np.minimum(actions, self.masks.shape[1] - 1)))
        if (actions == UNKNOWN).any():
            return self._of_positions(actions)
        total = np.zeros(len(actions))
        for at, (choice, left, _) in enumerate(self._filled(lambda at, _: np.maximum(actions[:, at], 0))):
            own, empty = actions[:, at], actions[:, at] == EMPTY
            total += np.where(left & ~empty, choice.log_prob(np.maximum(own, 0)), np.where(left | ~empty, -np.inf, 0))
        return total

    def _of_positions(self, actions: Array) -> Array:
        """For rows that each name one item at one position. The earlier positions are sampled, which is unbiased."""
        rng, chances = np.random.default_rng(zlib.crc32(self.scores.tobytes())), np.zeros(len(actions))
        for _ in range(_SAMPLED_SLATES):
            for own, (choice, left, _) in zip(actions.T, self._filled(lambda _, c: c.sample(rng)), strict=True):
                chances += np.exp(choice.log_prob(np.maximum(own, 0))) * (left & (own >= 0))
        with np.errstate(divide="ignore"):
            return np.asarray(np.log(chances / _SAMPLED_SLATES))

    def _filled(self, pick: Callable[[int, Distribution], Array]) -> Iterator[tuple[Distribution, Array, Array]]:
        """For each position: the choice there, the rows that had something left, and what was picked."""
        masks, rows = self.masks.copy(), np.arange(len(self.masks))
        for at in range(self.size):
            left = np.asarray(masks.any(axis=1))
            choice, _ = self.choose(self.scores, masks | ~left[:, None])
            masks[rows, picked := pick(at, choice)] = False
            yield choice, left, np.where(left, picked, EMPTY)


class Slate(Discrete):
    """Inside spar a slate holds positions among the scores. Labels take their place when it is served."""

    name = "slate"
    of_gymnasium, of_data = staticmethod(Items.of_gymnasium), staticmethod(Items.of_data)

    def __init__(self, spaces: Spaces) -> None:
        super().__init__(spaces)
        one = spaces.replace(slate_size=None, action_shape=())
        self._one, self._size = Items(one) if spaces.items else Discrete(one), spaces.slate_size or 1
        self.output_shape, self.takes_masks, self.n_values = self._one.output_shape, self._one.takes_masks, 0

    @staticmethod
    def describes(spaces: Spaces) -> bool:
        return bool(spaces.slate_size)

    @staticmethod
    def recognises(output: str, dtype: np.dtype[Any], masked: bool, spaces: Spaces | None) -> bool:
        return bool(spaces and spaces.slate_size)

    def check_output(self, shape: tuple[int, ...], mask_size: int | None) -> None:
        self._one.check_output(shape, mask_size)
        if self._size > (self.spaces.n_actions or self._size):
            raise BadInput(f"a slate of {self._size} needs more than its {self.spaces.n_actions} actions.")

    def validated(self, actions: Array) -> Array:
        """−1 marks a position that was empty."""
        slates = np.full((len(actions), self._size), EMPTY)
        for at, column in enumerate(actions.reshape(slates.shape).T):
            filled = column != ("" if self.has_texts else EMPTY)
            slates[filled, at] = positions = self._one.positions(self._one.validated(column[filled]))
            if (positions < 0).any():
                raise BadInput("its slates hold actions that are not among the policy's classes. Set policy.n_actions.")
        ordered = np.sort(slates, axis=1)
        refuse_rows(((np.diff(ordered) == 0) & (ordered[:, 1:] >= 0)).any(axis=1), "action", "free of repeats")
        return slates

    def at_positions(self, actions: Array, positions: Array) -> Array:
        """From a log with a row for each position, which are counted from 0."""
        slates = np.full((len(actions), self._size), UNKNOWN)
        slates[np.arange(len(actions)), positions] = self._one.positions(self._one.validated(actions))
        return slates

    def allowed(self, observations: Array, masks: Array | None) -> Array | None:
        return self._one.allowed(observations, masks)

    def forbidden(self, actions: Array, masks: Array) -> Array:
        return np.asarray(((actions >= 0) & ~np.take_along_axis(masks, np.maximum(actions, 0), 1)).any(axis=1))

    def check_exploration(self, kind: ExplorationKind, scale: float) -> None:
        self._one.check_exploration(kind, scale)

    def chooser(self, exploration: ExplorationKind, scale: float, dtype: np.dtype[Any]) -> Chooser:
        choose = self._one.position_chooser(exploration, scale)

        def rank(scores: Array, masks: Array | None) -> tuple[Distribution, Array]:
            allowed = np.ones(scores.shape, bool) if masks is None else masks
            return Ranking(choose, scores, allowed, self._size), choose(scores, masks)[1]

        return rank

    def served(self, actions: Array) -> list[Any]:
        labels = self.spaces.labels
        return [[labels[at] if labels else at for at in slate if at >= 0] for slate in actions.tolist()]

    def tensor(self, served: Sequence[Any], dtype: np.dtype[Any]) -> Array:
        return np.array(
            [slate + ["" if self.has_texts else EMPTY] * (self._size - len(slate)) for slate in served], dtype
        )

    def export(self, graph: "Builder", output: str, dtype: np.dtype[Any], mask: Callable[[], str]) -> str:
        scores = self._one.exported_scores(graph, output, mask)
        rows = graph.add("Gather", graph.add("Shape", scores), np.array([0]))
        padding = graph.add("Expand", np.float64(-np.inf), graph.add("Concat", rows, np.array([self._size]), axis=0))
        values, positions = graph.top(graph.add("Concat", scores, padding, axis=1), self._size)
        filled = graph.cast(graph.add("Greater", values, np.float64(-np.inf)), np.int64)
        counted = graph.add("Mul", graph.add("Add", positions, np.int64(1)), filled)
        if self.spaces.labels:
            labels = self.label_array
            return graph.add("Gather", np.insert(labels, 0, "" if self.has_texts else EMPTY), counted)
        return graph.add("Sub", counted, np.int64(1))
