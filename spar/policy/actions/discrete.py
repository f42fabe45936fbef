"""One of several actions, chosen by the graph's scores or given as an index."""

import math
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

import numpy as np

from spar.arrays import Array
from spar.errors import BadInput, listed
from spar.policy.actions.base import ActionSpace, Chooser, Distribution, refuse_rows
from spar.policy.actions.choices import EpsilonGreedy, Labelled, Labels, Softmax
from spar.policy.asking import unclear
from spar.policy.noise import Noise
from spar.policy.spec import Spaces
from spar.settings import ExplorationKind

if TYPE_CHECKING:
    from spar.policy.editing import Builder


class Discrete(ActionSpace):
    """The graph gives a score for each action. An action with a text label is its position, until it is served."""

    name, dtype, takes_masks = "logits", np.int64, True
    explorations: tuple[ExplorationKind, ...] = ("epsilon_greedy", "softmax")

    def __init__(self, spaces: Spaces) -> None:
        super().__init__(spaces)
        self.mask_size, self.n_features, self.n_values = spaces.n_actions, 0, spaces.n_actions or 0
        self.output_shape, self.scale = (self.n_values,), np.ones(self.n_values, np.float32)
        self.has_texts = spaces.has_text_labels
        values = np.arange(self.n_values) if self.has_texts else np.array(spaces.labels, np.int64)
        self._labels = Labels(values) if spaces.labels else None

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
        return counted(base, int(space.n), int(space.start)) if space.shape == () and hasattr(space, "n") else None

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
        if self.has_texts:
            positions = {label: at for at, label in enumerate(self.spaces.labels)}
            actions = np.array([positions.get(label, -1) for label in actions.tolist()])
        elif actions.dtype == object:
            raise BadInput("its actions are text, and the policy's are numbers.")
        if self._labels:
            wrong = actions != np.round(actions) if self.spaces.other_labels else self._labels.positions(actions) < 0
            refuse_rows(wrong, "action", f"one of {listed(map(str, self.spaces.labels))}")
            return actions.astype(self.dtype)
        wrong = (actions != np.round(actions)) | (actions < 0) | (actions >= count)
        refuse_rows(wrong, "action", f"a whole number from 0 to {count - 1}")
        return actions.astype(self.dtype)

    def check_exploration(self, kind: ExplorationKind, scale: float) -> None:
        super().check_exploration(kind, scale)
        if kind == "epsilon_greedy" and scale > 1:
            raise BadInput("epsilon cannot be over 1.")
        if not self.n_values:
            raise unclear("the number of actions, which exploration needs", {"n_actions": 10})

    def served(self, actions: Array) -> list[Any]:
        return [self.spaces.labels[at] for at in actions.tolist()] if self.has_texts else super().served(actions)

    def chooser(self, exploration: ExplorationKind, scale: float, dtype: np.dtype[Any]) -> Chooser:
        choose, labels = self.position_chooser(exploration, scale), self._labels
        if labels is None:
            return choose

        def labelled(outputs: Array, masks: Array | None) -> tuple[Distribution, Array]:
            distribution, faults = choose(outputs, masks)
            return Labelled(distribution, labels), faults

        return labelled

    def position_chooser(self, exploration: ExplorationKind, scale: float) -> Chooser:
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
        return "action", np.dtype(object if self.has_texts else self.dtype)

    def export(self, graph: "Builder", output: str, dtype: np.dtype[Any], mask: Callable[[], str]) -> str | None:
        best = graph.add("ArgMax", self.exported_scores(graph, output, mask), axis=1, keepdims=0)
        return graph.add("Gather", self.label_array, best) if self._labels else best

    @property
    def label_array(self) -> Array:
        return np.array(self.spaces.labels, object if self.has_texts else np.int64)

    def exported_scores(self, graph: "Builder", output: str, mask: Callable[[], str]) -> str:
        """[rows, actions], with minus infinity for those that are not allowed."""
        allowed, scores = graph.cast(mask(), bool), graph.cast(output, np.float64)
        zero = graph.zero_if_finite(graph.add("Where", allowed, scores, np.float64(0)), np.float64)
        count = graph.add("MatMul", graph.cast(allowed, np.float32), np.ones(self.n_values, "f"))
        zero = graph.add("Add", zero, graph.zero_if_finite(graph.add("Log", count), np.float64))
        scores = graph.add("Add", graph.add("Where", allowed, scores, np.float64(-np.inf)), zero)
        return graph.reshape(scores, -1, self.n_values)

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
        values = self._labels.values if self._labels else np.arange(self.n_values)
        actions = np.repeat(values[:, None], len(distribution.mode()), axis=1)
        return actions, np.exp([distribution.log_prob(action) for action in actions])

    def encode(self, actions: Array) -> Array:
        return np.asarray(self.positions(actions).reshape(len(actions), 1) == np.arange(self.n_values))

    def value_index(self, actions: Array) -> Array:
        return np.asarray(np.maximum(self.positions(actions), 0))

    def positions(self, actions: Array) -> Array:
        return self._labels.positions(actions) if self._labels else actions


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
        if len(shape) == 1 and shape[0] > 1 and not self.spaces.n_actions and not self.spaces.action_shape:
            raise unclear("how many actions each of its branches has", {"n_actions": [3] * shape[0]})
        if shape not in ((), (1,)) or self.spaces.action_shape or self.has_texts:
            raise BadInput(
                f"it gives integers of shape {list(shape)}, but the task takes {self.spaces.describe_actions()}."
            )

    def position_chooser(self, exploration: ExplorationKind, scale: float) -> Chooser:
        def choose(best: Array, masks: Array | None) -> tuple[Distribution, Array]:
            best = self.positions(best)
            usable = (best >= 0) & (best < (self.n_values or np.inf))
            usable = usable & (best == np.round(best)) if best.dtype.kind == "f" else usable
            best = np.where(usable, best, 0).astype(np.int64, copy=False)
            usable = usable if masks is None else usable & masks[np.arange(len(best)), best]
            return EpsilonGreedy(best, scale, self.n_values or 1, masks), ~usable

        return choose


class Switch(Discrete):
    """One of two actions. The graph gives one score: the log-odds of the second."""

    name = "switch"

    def __init__(self, spaces: Spaces) -> None:
        super().__init__(spaces)
        self.output_shape = (1,)

    def position_chooser(self, exploration: ExplorationKind, scale: float) -> Chooser:
        choose = super().position_chooser(exploration, scale)
        return lambda odds, masks: choose(np.column_stack([np.zeros(len(odds)), odds]), masks)

    def exported_scores(self, graph: "Builder", output: str, mask: Callable[[], str]) -> str:
        both = graph.add("Mul", graph.cast(output, np.float64), np.array([0.0, 1.0]))
        return super().exported_scores(graph, both, mask)


def counted(base: Spaces, count: int, start: int = 0) -> Spaces:
    return base.replace(n_actions=count, labels=tuple(range(start, start + count)) if start else ())
