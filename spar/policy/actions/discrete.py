"""One of several actions, chosen by the graph's scores or given as an index."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import TYPE_CHECKING, Any, ClassVar

import numpy as np

from spar.arrays import Array
from spar.errors import BadInput
from spar.policy.actions.base import ActionSpace, Chooser, Distribution, Noise, refuse_rows
from spar.policy.spec import Spaces
from spar.settings import ExplorationKind

if TYPE_CHECKING:
    from spar.policy.editing import Builder


@dataclass
class EpsilonGreedy:
    """The best action, or with probability epsilon any allowed action. With epsilon zero it is greedy."""

    best: Array
    epsilon: float
    n_actions: int
    masks: Array | None = None

    def mode(self) -> Array:
        return self.best

    def sample(self, rng: Noise) -> Array:
        if not self.epsilon:
            return self.best
        whether, which = rng.random((len(self.best), 2)).T
        other = (which * self._allowed).astype(np.int64)
        if self.masks is not None:
            other = (self.masks.cumsum(axis=1) > other[:, None]).argmax(axis=1)
        return np.where(whether < self.epsilon, other, self.best)

    def log_prob(self, actions: Array) -> Array:
        chances = self.epsilon / self._allowed + (1 - self.epsilon) * (actions == self.best)
        if self.masks is not None:
            chances *= self.masks[np.arange(len(actions)), actions]
        with np.errstate(divide="ignore"):
            return np.asarray(np.log(chances))

    @property
    def _allowed(self) -> Array | int:
        return self.n_actions if self.masks is None else np.asarray(self.masks.sum(axis=1))


@dataclass
class Softmax:
    """An action that is not allowed has a logit of minus infinity."""

    logits: Array
    temperature: float

    def mode(self) -> Array:
        return np.asarray(self.logits.argmax(axis=1))

    def sample(self, rng: Noise) -> Array:
        below = np.exp(self._log_probs).cumsum(axis=1)
        return np.asarray((below > rng.random((len(below), 1)) * below[:, -1:]).argmax(axis=1))

    def log_prob(self, actions: Array) -> Array:
        return np.asarray(self._log_probs[np.arange(len(actions)), actions])

    @cached_property
    def _log_probs(self) -> Array:
        scaled = self.logits.astype(np.float64) / self.temperature
        scaled -= scaled.max(axis=1, keepdims=True)
        return np.asarray(scaled - np.log(np.exp(scaled).sum(axis=1, keepdims=True)))


class Discrete(ActionSpace):
    """The graph gives a score for each action."""

    name, dtype, takes_masks = "logits", np.int64, True
    explorations: ClassVar[tuple[ExplorationKind, ...]] = ("epsilon_greedy", "softmax")

    def __init__(self, spaces: Spaces) -> None:
        super().__init__(spaces)
        self.mask_size, self.n_features, self.n_values = spaces.n_actions, 0, spaces.n_actions or 0
        self.output_shape, self.scale = (self.n_values,), np.ones(self.n_values, np.float32)

    @staticmethod
    def describes(spaces: Spaces) -> bool:
        return spaces.n_actions is not None

    @staticmethod
    def recognises(output: str, dtype: np.dtype[Any], masked: bool, spaces: Spaces | None) -> bool:
        return "logit" in output.lower() or masked or bool(spaces and spaces.n_actions)

    @staticmethod
    def of_output(base: Spaces, shape: tuple[int, ...], mask_size: int | None) -> Spaces:
        return base.replace(n_actions=math.prod(shape))

    @staticmethod
    def of_gymnasium(base: Spaces, space: Any) -> Spaces | None:
        return base.replace(n_actions=int(space.n)) if space.shape == () and getattr(space, "start", 1) == 0 else None

    @staticmethod
    def of_data(base: Spaces, actions: Array) -> Spaces | None:
        if actions.dtype.kind not in "iu" or actions.shape[1] != 1:
            return None
        refuse_rows(actions < 0, "The data set's action", "counted from 0, unless you give --env")
        return base.replace(n_actions=int(actions.max()) + 1)

    def check_output(self, shape: tuple[int, ...], mask_size: int | None) -> None:
        if len(shape) != 1 or mask_size not in (None, shape[0]):
            raise BadInput("its output must hold a score for each discrete action, and its mask an entry for each.")
        if shape != self.output_shape:
            takes = self.spaces.describe_actions()
            raise BadInput(f"it gives scores for {shape[0]} discrete actions, but the task takes {takes}.")

    def validated(self, actions: Array) -> Array:
        actions, count = actions.reshape(len(actions)), self.n_values or 2**31
        wrong = (actions != np.round(actions)) | (actions < 0) | (actions >= count)
        refuse_rows(wrong, "action", f"a whole number from 0 to {count - 1}")
        return actions.astype(self.dtype)

    def check_exploration(self, kind: ExplorationKind, scale: float) -> None:
        super().check_exploration(kind, scale)
        if kind == "epsilon_greedy" and scale > 1:
            raise BadInput("epsilon cannot be over 1.")
        if not self.n_values:
            raise BadInput("exploration needs the number of actions: give --env, or a graph that outputs logits.")

    def chooser(self, exploration: ExplorationKind, scale: float, dtype: np.dtype[Any]) -> Chooser:
        def choose(scores: Array, masks: Array | None) -> tuple[Distribution, Array]:
            usable = np.isfinite(scores) if masks is None else np.isfinite(scores) | ~masks
            faults = np.zeros(len(scores), bool)
            if np.count_nonzero(usable) != usable.size:
                scores, faults = np.where(usable, scores, 0), np.asarray(~usable.all(axis=1))
            scores = scores if masks is None else np.where(masks, scores, -np.inf)
            if exploration == "softmax":
                return Softmax(scores, scale), faults
            return EpsilonGreedy(scores.argmax(axis=1), scale, self.n_values, masks), faults

        return choose

    def served_output(self, name: str, dtype: np.dtype[Any], explores: bool) -> tuple[str, np.dtype[Any]]:
        return "action", np.dtype(self.dtype)

    def export(self, graph: "Builder", output: str, dtype: np.dtype[Any], mask: Callable[[], str]) -> str | None:
        allowed, scores = graph.cast(mask(), bool), graph.cast(output, np.float64)
        zero = graph.zero_if_finite(graph.add("Where", allowed, scores, np.float64(0)), np.float64)
        count = graph.add("MatMul", graph.cast(allowed, np.float32), np.ones(self.n_values, "f"))
        zero = graph.add("Add", zero, graph.zero_if_finite(graph.add("Log", count), np.float64))
        scores = graph.add("Add", graph.add("Where", allowed, scores, np.float64(-np.inf)), zero)
        return graph.add("ArgMax", graph.add("Reshape", scores, np.array([-1, self.n_values])), axis=1, keepdims=0)

    def distance(self, actions: Array, others: Array) -> float:
        return float(np.mean(actions != others))

    def read_log_probs(self, probabilities: Array | None, log_probs: Array | None) -> Array:
        if log_probs is not None:
            refuse_rows(log_probs > 0, "log_prob", "at most 0: it is the natural logarithm of a probability")
        if probabilities is None:
            if log_probs is None:
                raise BadInput(
                    "it has no propensities, and importance sampling needs them: add `probability` or `log_prob`."
                )
            return log_probs
        refuse_rows((probabilities <= 0) | (probabilities > 1), "probability", "over 0 and at most 1")
        if log_probs is not None:
            wrong = np.abs(log_probs - np.log(probabilities)) > 0.01
            refuse_rows(wrong, "log_prob", "the natural logarithm of probability")
        return np.asarray(np.log(probabilities))

    def lacks_support(self, ratios: Array, log_probs: Array) -> bool:
        # A ratio's variance is at most 1 / rarest, so this allows five standard errors.
        rarest = math.exp(np.nanmin(log_probs, initial=0))
        too_light = ratios.mean() < 1 - 5 / math.sqrt(len(ratios) * rarest) - 1e-6
        return bool(too_light or ((log_probs == 0) & (ratios < 1 - 1e-6)).any())

    def weight_growth(self, log_ratios: Array) -> float:
        return math.log(max(float(np.mean(np.exp(2 * np.minimum(log_ratios, 100)))), 1))

    def expectation_points(self, distribution: Distribution, rng: Noise) -> tuple[Array, Array]:
        actions = np.repeat(np.arange(self.n_values)[:, None], len(distribution.mode()), axis=1)
        return actions, np.exp([distribution.log_prob(action) for action in actions])

    def encode(self, actions: Array) -> Array:
        return np.asarray(actions.reshape(len(actions), 1) == np.arange(self.n_values))

    def value_index(self, actions: Array) -> Array:
        return actions


class Indexed(Discrete):
    """The graph gives the action's index. The number of actions may be unknown."""

    name, explorations, finite_is_usable = "index", ("epsilon_greedy",), False
    served_output, export = ActionSpace.served_output, ActionSpace.export

    def __init__(self, spaces: Spaces) -> None:
        super().__init__(spaces)
        self.output_shape = ()

    @staticmethod
    def describes(spaces: Spaces) -> bool:
        return False  # a task alone does not say how a graph gives its action

    @staticmethod
    def recognises(output: str, dtype: np.dtype[Any], masked: bool, spaces: Spaces | None) -> bool:
        return dtype.kind in "iu"

    @staticmethod
    def of_output(base: Spaces, shape: tuple[int, ...], mask_size: int | None) -> Spaces:
        return base.replace(n_actions=mask_size)

    def check_output(self, shape: tuple[int, ...], mask_size: int | None) -> None:
        if shape not in ((), (1,)) or self.spaces.action_shape:
            raise BadInput(
                f"it gives integers of shape {list(shape)}, but the task takes {self.spaces.describe_actions()}."
            )

    def chooser(self, exploration: ExplorationKind, scale: float, dtype: np.dtype[Any]) -> Chooser:
        def choose(best: Array, masks: Array | None) -> tuple[Distribution, Array]:
            best = np.where(usable := (best >= 0) & (best < (self.n_values or np.inf)), best, 0)
            usable = usable if masks is None else usable & masks[np.arange(len(best)), best]
            return EpsilonGreedy(best, scale, self.n_values or 1, masks), ~usable

        return choose
