"""What each kind of action space must provide."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, ClassVar, Protocol, Self

import numpy as np

from spar.arrays import Array
from spar.errors import BadInput
from spar.policy.asking import unclear
from spar.policy.noise import Noise
from spar.policy.spec import Spaces
from spar.settings import ExplorationKind

if TYPE_CHECKING:
    from spar.policy.editing import Builder


class Distribution(Protocol):
    """A policy's action distribution for each row of a batch."""

    def mode(self) -> Array:
        """The action without exploration."""

    def sample(self, rng: Noise) -> Array: ...

    def log_prob(self, actions: Array) -> Array:
        """The log-propensity of each row's action, exactly as it is served."""


Chooser = Callable[[Array, Array | None], tuple[Distribution, Array]]
"""Maps a graph's outputs and the masks to the action distribution, and to the rows whose output is unusable."""


class ActionSpace(ABC):
    name: ClassVar[str]
    """The name that a policy's `output_kind` stores."""
    explorations: tuple[ExplorationKind, ...]
    """The kinds of exploration that it supports. The trainer uses the first."""
    dtype: type[np.generic]
    takes_masks = False
    finite_is_usable = True
    """Whether every finite output of the graph gives an action."""
    output_shape: tuple[int, ...]
    """The shape of the graph's output for one observation. A size of −1 depends on the observation."""
    mask_size: int | None = None
    n_features: int
    n_values: int
    """A value function takes `n_features` numbers of an action, and has `n_values` outputs among which it picks."""
    scale: Array
    """A typical size for each number of an encoded action, so that noise and penalties suit any units."""

    def __init__(self, spaces: Spaces) -> None:
        self.spaces = spaces

    @property
    def output_kind(self) -> str:
        """Its name, and after it any further words that its constructor takes."""
        return self.name

    # Recognising the kind. Each `of_` method returns `base` with its actions filled in, or None for another kind.

    @staticmethod
    def describes(spaces: Spaces) -> bool:
        return True

    @staticmethod
    def recognises(output: str, dtype: np.dtype[Any], masked: bool, spaces: Spaces | None) -> bool:
        return True

    @staticmethod
    @abstractmethod
    def of_output(base: Spaces, shape: tuple[int, ...], mask_size: int | None) -> Spaces: ...

    @staticmethod
    @abstractmethod
    def of_gymnasium(base: Spaces, space: Any) -> Spaces | None: ...

    @staticmethod
    @abstractmethod
    def of_data(base: Spaces, actions: Array) -> Spaces | None: ...

    @classmethod
    def for_output(cls, spaces: Spaces, dtype: np.dtype[Any], shape: tuple[int, ...]) -> Self:
        return cls(spaces)

    # Validation and serving.

    @abstractmethod
    def check_output(self, shape: tuple[int, ...], mask_size: int | None) -> None:
        """Raises `BadInput` unless a graph with this output and mask fits the task."""

    def validated(self, actions: Array) -> Array:
        """Actions from a user's file, in this space's shape and type. Raises `BadInput` for any that is not one."""
        return actions.reshape(len(actions), *self.spaces.action_shape).astype(self.dtype, copy=False)

    def allowed(self, observations: Array, masks: Array | None) -> Array | None:
        """The masks that its chooser takes."""
        return masks if self.takes_masks else None

    def leaves_a_choice(self, masks: Array) -> Array:
        """The rows whose mask allows an action."""
        return np.asarray(masks.any(axis=1))

    def forbidden(self, actions: Array, masks: Array) -> Array:
        """The rows whose mask does not allow their action."""
        return np.asarray((self.encode(actions) & ~masks).any(axis=1))

    def served(self, actions: Array) -> list[Any]:
        """As clients and simulators get them."""
        return list(actions.tolist())

    def tensor(self, served: Sequence[Any], dtype: np.dtype[Any]) -> Array:
        """Served actions as one array."""
        return np.array(served, dtype)

    def narrowed(self, low: object, high: object) -> Spaces:
        raise BadInput("policy.action_low and action_high need continuous actions.")

    def check_exploration(self, kind: ExplorationKind, scale: float) -> None:
        if kind not in self.explorations:
            unfit = f"{kind} exploration does not fit its output; use {' or '.join(self.explorations)}."
            if "gaussian" not in self.explorations:
                raise BadInput(unfit)
            kinds = ({"output_kind": own} for own in ("logits", "probabilities"))
            raise unclear("whether its output scores discrete actions", *kinds, first=f"{unfit} ")

    @abstractmethod
    def chooser(self, exploration: ExplorationKind, scale: float, dtype: np.dtype[Any]) -> Chooser:
        """`dtype` is that of the graph's output."""

    def served_output(self, name: str, dtype: np.dtype[Any], explores: bool) -> tuple[str, np.dtype[Any]]:
        """The name and type under which the action leaves spar, given those of the graph's output."""
        return name, dtype

    def export(self, graph: "Builder", output: str, dtype: np.dtype[Any], mask: Callable[[], str]) -> str | None:
        """Adds nodes that turn the graph's output into the action. Returns their result, or None if none is needed."""
        return None

    @abstractmethod
    def distance(self, actions: Array, others: Array) -> float:
        """How far apart two policies' actions on the same observations are."""

    # Propensities.

    def require_propensities(self, explores: bool) -> None:  # noqa: B027
        """Raises `Refused` if a candidate's actions have no propensity to weight logged ones by."""

    @abstractmethod
    def read_log_probs(self, probabilities: Array | None, log_probs: Array | None) -> Array:
        """The log-propensities, from whichever of these columns a log has."""

    def check_logged(self, actions: Array) -> None:  # noqa: B027
        """Raises `BadInput` if the logged actions cannot have the propensities that were logged with them."""

    @abstractmethod
    def lacks_support(self, ratios: Array, log_probs: Array) -> bool:
        """Whether the importance ratios show that the logging policy never takes some of the candidate's actions."""

    @abstractmethod
    def weight_growth(self, log_ratios: Array) -> float:
        """The logarithm of the factor by which each step multiplies the second moment of the weights."""

    @abstractmethod
    def expectation_points(self, distribution: Distribution, rng: Noise) -> tuple[Array, Array]:
        """Actions [points, rows, ...] and weights [points, rows] whose weighted sum is an unbiased expectation."""

    # Encoding, for learners.

    @abstractmethod
    def encode(self, actions: Array) -> Array:
        """One vector for each action, as wide as `scale`."""

    @abstractmethod
    def value_index(self, actions: Array) -> Array:
        """Which of a value function's outputs belongs to each action."""


def refuse_rows(wrong: Any, column: str, demand: str) -> None:
    for row in np.flatnonzero(wrong)[:1]:
        raise BadInput(f"{column} in row {row + 1} must be {demand}.")
