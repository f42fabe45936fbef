"""An action with several parts: `MultiDiscrete`, `MultiBinary`, or a `Dict` or `Tuple` of any others."""

import math
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from spar.arrays import Array
from spar.errors import BadInput
from spar.policy.actions.base import ActionSpace, Chooser, Distribution
from spar.policy.actions.continuous import Continuous
from spar.policy.actions.discrete import Discrete, Indexed, Switch, counted
from spar.policy.noise import Noise
from spar.policy.spec import Spaces
from spar.settings import ExplorationKind

if TYPE_CHECKING:
    from spar.policy.editing import Builder

BARE = Spaces(observation_shape=())
_LEAVES: dict[str, type[ActionSpace]] = {kind.name: kind for kind in (Continuous, Discrete, Indexed, Switch)}


@dataclass
class Independent:
    """The product of the parts' distributions."""

    parts: list[Distribution]
    space: "Composite"

    def mode(self) -> Array:
        return self.space.joined([part.mode() for part in self.parts])

    def sample(self, rng: Noise) -> Array:
        return self.space.joined([part.sample(rng) for part in self.parts])

    def log_prob(self, actions: Array) -> Array:
        pairs = zip(self.parts, self.space.split(actions), strict=True)
        return np.asarray(np.sum([part.log_prob(own) for part, own in pairs], axis=0))


class Composite(ActionSpace):
    """The graph's output, the mask and the action are each one vector, in which the innermost parts follow in order."""

    name = "parts"

    def __init__(self, spaces: Spaces, *kinds: str) -> None:
        """`kinds` says what the graph gives for each innermost part, or for all of them."""
        super().__init__(spaces)
        own = list(leaves_of(spaces))
        kinds = kinds * len(own) if len(kinds) == 1 else kinds or tuple(_usual(leaf).name for leaf in own)
        self.leaves = leaves = [_LEAVES[kind](leaf) for kind, leaf in zip(kinds, own, strict=True)]
        self._outputs = _slices(math.prod(leaf.output_shape) for leaf in leaves)
        self._actions = _slices(math.prod(leaf.spaces.action_shape) for leaf in leaves)
        self._masks = _slices(leaf.mask_size or 0 for leaf in leaves)
        # A part with a density decides how the whole is weighted.
        self._leading = next((leaf for leaf in leaves if not leaf.takes_masks), leaves[0])
        self.dtype, self.mask_size = self._leading.dtype, self._masks[-1].stop or None
        self.explorations = tuple(dict.fromkeys(kind for leaf in leaves for kind in leaf.explorations))
        self.takes_masks, self.finite_is_usable = bool(self.mask_size), all(leaf.finite_is_usable for leaf in leaves)
        self.output_shape, self.scale = (self._outputs[-1].stop,), np.concatenate([leaf.scale for leaf in leaves])
        self.n_features, self.n_values = len(self.scale), 1
        self.switches = [at.start for leaf, at in zip(leaves, self._outputs, strict=True) if isinstance(leaf, Switch)]
        """Where the output holds a switch's log-odds."""

    @property
    def output_kind(self) -> str:
        kinds = [leaf.name for leaf in self.leaves]
        return " ".join([self.name, *(kinds if len(set(kinds)) > 1 else kinds[:1])])

    @staticmethod
    def describes(spaces: Spaces) -> bool:
        return bool(spaces.components)

    @staticmethod
    def recognises(output: str, dtype: np.dtype[Any], masked: bool, spaces: Spaces | None) -> bool:
        return bool(spaces and spaces.components)

    @staticmethod
    def of_output(base: Spaces, shape: tuple[int, ...], mask_size: int | None) -> Spaces:
        return base

    @staticmethod
    def of_gymnasium(base: Spaces, space: Any) -> Spaces | None:
        if hasattr(space, "nvec"):
            return branches(base, space.nvec.ravel().tolist(), space.start.ravel().tolist(), space.shape)
        if hasattr(space, "n") and space.shape:
            return branches(base, [2] * math.prod(space.shape), shape=space.shape)
        if not hasattr(space, "spaces") or not isinstance(space, Mapping | Sequence) or not len(space):
            return None
        named = space.items() if isinstance(space, Mapping) else enumerate(space)
        parts = {
            str(name): next(filter(None, (k.of_gymnasium(BARE, own) for k in (Composite, Discrete, Continuous))), None)
            for name, own in named
        }
        known = {name: part for name, part in parts.items() if part}
        return holding(base, known, "dict" if isinstance(space, Mapping) else "tuple") if known == parts else None

    @staticmethod
    def of_data(base: Spaces, actions: Array) -> None:
        return None

    @classmethod
    def for_output(cls, spaces: Spaces, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Self:
        return cls(spaces, *kinds_for(spaces, dtype, math.prod(shape)))

    def check_output(self, shape: tuple[int, ...], mask_size: int | None) -> None:
        if math.prod(shape) != self.output_shape[0] or mask_size not in (None, self.mask_size):
            raise BadInput(
                f"it gives {math.prod(shape)} numbers{f' and takes a mask of {mask_size}' * bool(mask_size)}, but the "
                f"task takes {self.spaces.describe_actions()}, for which it must give {self.output_shape[0]}."
            )

    def validated(self, actions: Array) -> Array:
        return self.joined([leaf.validated(own) for leaf, own in self._with_leaves(actions, typed=False)])

    def leaves_a_choice(self, masks: Array) -> Array:
        return np.asarray(np.all([masks[:, own].any(axis=1) for own in self._masks if own.stop > own.start], axis=0))

    def forbidden(self, actions: Array, masks: Array) -> Array:
        pairs = zip(self._with_leaves(actions), self._masks, strict=True)
        return np.asarray(
            np.any([leaf.forbidden(own, masks[:, at]) for (leaf, own), at in pairs if leaf.takes_masks], axis=0)
        )

    def served(self, actions: Array) -> list[Any]:
        if self.spaces.container == "array":
            return super().served(actions)
        rows = zip(*(leaf.served(own) for leaf, own in self._with_leaves(actions)), strict=True)
        return [_nested(self.spaces, iter(row)) for row in rows]

    def tensor(self, served: Sequence[Any], dtype: np.dtype[Any]) -> Array:
        return np.array([list(_flat(row)) for row in served], dtype).reshape(len(served), *self.spaces.action_shape)

    def check_exploration(self, kind: ExplorationKind, scale: float) -> None:
        super().check_exploration(kind, scale)
        for leaf in self.leaves:
            leaf.check_exploration(_explored(leaf, kind), scale)

    def chooser(self, exploration: ExplorationKind, scale: float, dtype: np.dtype[Any]) -> Chooser:
        choosers = [leaf.chooser(_explored(leaf, exploration), scale, dtype) for leaf in self.leaves]

        def choose(outputs: Array, masks: Array | None) -> tuple[Distribution, Array]:
            results = [
                own(outputs[:, at].reshape(len(outputs), *leaf.output_shape), None if masks is None else masks[:, mask])
                for own, leaf, at, mask in zip(choosers, self.leaves, self._outputs, self._masks, strict=True)
            ]
            return Independent([part for part, _ in results], self), np.any([faults for _, faults in results], axis=0)

        return choose

    def served_output(self, name: str, dtype: np.dtype[Any], explores: bool) -> tuple[str, np.dtype[Any]]:
        return "action", np.dtype(np.int64) if self._leading.takes_masks else np.promote_types(dtype, np.float32)

    def export(self, graph: "Builder", output: str, dtype: np.dtype[Any], mask: Callable[[], str]) -> str:
        rows, results = graph.reshape(output, -1, *self.output_shape), []
        for leaf, at, masked in zip(self.leaves, self._outputs, self._masks, strict=True):
            own = graph.reshape(graph.columns(rows, range(at.start, at.stop)), -1, *leaf.output_shape)
            own = leaf.export(graph, own, dtype, lambda m=masked: graph.columns(mask(), range(m.start, m.stop))) or own  # type: ignore[misc]
            flat = graph.reshape(own, -1, math.prod(leaf.spaces.action_shape))
            results.append(graph.cast(flat, self.served_output(output, dtype, False)[1]))
        return graph.add("Concat", *results, axis=1)

    def distance(self, actions: Array, others: Array) -> float:
        return max(map(lambda leaf, a, b: leaf.distance(a, b), self.leaves, self.split(actions), self.split(others)))

    def require_propensities(self, explores: bool) -> None:
        self._leading.require_propensities(explores)

    def read_log_probs(self, probabilities: Array | None, log_probs: Array | None) -> Array:
        return self._leading.read_log_probs(probabilities, log_probs)

    def check_logged(self, actions: Array) -> None:
        for leaf, own in self._with_leaves(actions):
            leaf.check_logged(own)

    def lacks_support(self, ratios: Array, log_probs: Array) -> bool:
        return self._leading.lacks_support(ratios, log_probs)

    def weight_growth(self, log_ratios: Array) -> float:
        return self._leading.weight_growth(log_ratios)

    expectation_points = Continuous.expectation_points

    def encode(self, actions: Array) -> Array:
        return np.column_stack([leaf.encode(own) for leaf, own in self._with_leaves(actions)])

    def value_index(self, actions: Array) -> Array:
        return np.zeros(len(actions), int)

    def joined(self, parts: list[Array]) -> Array:
        return (
            np.column_stack([own.reshape(len(own), -1) for own in parts])
            .astype(self.dtype)
            .reshape(-1, *self.spaces.action_shape)
        )

    def split(self, actions: Array) -> list[Array]:
        return [own for _, own in self._with_leaves(actions)]

    def _with_leaves(self, actions: Array, typed: bool = True) -> Iterator[tuple[ActionSpace, Array]]:
        rows = actions.reshape(len(actions), self._actions[-1].stop)
        for leaf, at in zip(self.leaves, self._actions, strict=True):
            own = rows[:, at].reshape(len(rows), *leaf.spaces.action_shape)
            yield leaf, own.astype(leaf.dtype) if typed else own


def branches(
    base: Spaces, sizes: Sequence[int], starts: Sequence[int] = (), shape: tuple[int, ...] | None = None
) -> Spaces:
    parts = (counted(BARE, size, start) for size, start in zip(sizes, starts or [0] * len(sizes), strict=True))
    components = tuple((str(at), part) for at, part in enumerate(parts))
    return base.replace(components=components, action_shape=shape or (len(sizes),))


def holding(base: Spaces, parts: Mapping[str, Spaces], container: str = "dict") -> Spaces:
    size = sum(math.prod(part.action_shape) for part in parts.values())
    return base.replace(components=tuple(parts.items()), container=container, action_shape=(size,))


def leaves_of(spaces: Spaces) -> Iterator[Spaces]:
    for _, part in spaces.components:
        yield from leaves_of(part)
    if not spaces.components:
        yield spaces


def kinds_for(spaces: Spaces, dtype: np.dtype[Any], size: int) -> list[str]:
    """What an output of this type and size gives for each innermost part."""
    leaves = list(leaves_of(spaces))
    if dtype.kind != "f" and all(leaf.n_actions for leaf in leaves):
        return [Indexed.name] * len(leaves)
    if size == len(leaves) and spaces.components and all(leaf.n_actions == 2 for leaf in leaves):
        return [Switch.name] * size
    return [_usual(leaf).name for leaf in leaves]


def _usual(leaf: Spaces) -> type[ActionSpace]:
    return Discrete if leaf.n_actions else Continuous


def _explored(leaf: ActionSpace, kind: ExplorationKind) -> ExplorationKind:
    """Every part explores, at the one scale, in its own way if the stated one is for the other kind of part."""
    return kind if kind == "none" or (kind == "gaussian") != leaf.takes_masks else leaf.explorations[0]


def _slices(sizes: Iterable[int]) -> list[slice]:
    return [slice(*ends) for ends in pairwise(accumulate(sizes, initial=0))]


def _nested(spaces: Spaces, values: Iterator[Any]) -> Any:
    if not spaces.components:
        return next(values)
    parts = {name: _nested(part, values) for name, part in spaces.components}
    if spaces.container == "array":
        return np.reshape([*parts.values()], spaces.action_shape).tolist()
    return parts if spaces.container == "dict" else [*parts.values()]


def _flat(value: Any) -> Iterator[Any]:
    if isinstance(value, dict | list):
        for part in value.values() if isinstance(value, dict) else value:
            yield from _flat(part)
    else:
        yield value
