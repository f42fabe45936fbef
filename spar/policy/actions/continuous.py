"""Continuous actions within limits, with Gaussian exploration."""

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import numpy as np

from spar.arrays import Array
from spar.errors import BadInput, Refused
from spar.policy.actions.base import ActionSpace, Chooser, Distribution
from spar.policy.noise import Noise
from spar.policy.spec import Spaces
from spar.settings import ExplorationKind

if TYPE_CHECKING:
    from spar.policy.editing import Builder

_WIDEST = float(np.finfo(np.float32).max)
_SAMPLED_ACTIONS = 16


@dataclass
class Gaussian:
    """Noise around a mean, clipped to the limits. With a scale of zero it is the mean alone."""

    mean: Array
    scale: float
    low: Array
    high: Array

    def mode(self) -> Array:
        return np.asarray(np.minimum(np.maximum(self.mean, self.low), self.high), self.mean.dtype)

    def sample(self, rng: Noise) -> Array:
        """In float64 whatever the graph's type, because a rounded action would not have the stated density."""
        if not self.scale:
            return self.mode()
        actions = self.mean + self.scale * rng.standard_normal(self.mean.shape)
        return np.asarray(np.minimum(np.maximum(actions, self.low), self.high))

    def log_prob(self, actions: Array) -> Array:
        """A density inside the limits, and at a limit the probability of the whole tail beyond it."""
        from scipy.special import log_ndtr

        z = (actions.astype(np.float64) - self.mean) / self.scale
        each = -0.5 * z**2 - np.log(self.scale * np.sqrt(2 * np.pi))
        rounded = actions.astype(np.float32)  # the precision of the limits, so that 0.4 in a table is at a limit of 0.4
        for at_limit, sign in ((rounded == self.low, 1), (rounded == self.high, -1)):
            each[at_limit] = log_ndtr(sign * z[at_limit])
        each[(rounded < self.low) | (rounded > self.high)] = -np.inf
        return np.asarray(each.sum(axis=tuple(range(1, each.ndim))))


class Continuous(ActionSpace):
    name, explorations, dtype = "action", ("gaussian",), np.float64

    def __init__(self, spaces: Spaces) -> None:
        super().__init__(spaces)
        self.output_shape, self.n_features, self.n_values = spaces.action_shape, math.prod(spaces.action_shape), 1
        half = np.subtract(spaces.high, spaces.low) / 2 if spaces.low and spaces.high else np.ones(self.n_features)
        self.scale = np.where((half > 0) & (half < 5e5), half, 1).astype(np.float32)

    @staticmethod
    def of_output(base: Spaces, shape: tuple[int, ...], mask_size: int | None) -> Spaces:
        return base.replace(action_shape=shape)

    @staticmethod
    def of_gymnasium(base: Spaces, space: Any) -> Spaces | None:
        if not hasattr(space, "low"):
            return None
        low, high = np.clip([space.low.ravel(), space.high.ravel()], -_WIDEST, _WIDEST).astype(float).tolist()
        return base.replace(action_shape=space.shape, low=tuple(low), high=tuple(high))

    @staticmethod
    def of_data(base: Spaces, actions: Array) -> Spaces:
        low, high = (tuple(limit.astype(float).tolist()) for limit in (actions.min(axis=0), actions.max(axis=0)))
        return base.replace(action_shape=actions.shape[1:], low=low, high=high)

    def check_output(self, shape: tuple[int, ...], mask_size: int | None) -> None:
        if shape != self.output_shape:
            raise BadInput(
                f"it gives actions of shape {list(shape)}, but the task takes {self.spaces.describe_actions()}."
            )

    def narrowed(self, low: Any, high: Any) -> Spaces:
        size, spaces = self.n_features, self.spaces
        if not spaces.action_shape or any(np.size(limit or 0) not in (1, size) for limit in (low, high)):
            raise BadInput(f"policy.action_low and action_high need continuous actions, and one number or {size} each.")
        low = np.maximum(np.full(size, spaces.low or -_WIDEST), -_WIDEST if low is None else low).astype(np.float32)
        high = np.minimum(np.full(size, spaces.high or _WIDEST), _WIDEST if high is None else high).astype(np.float32)
        if (low >= high).any():
            raise BadInput("policy.action_low and action_high leave no room for an action.")
        return spaces.replace(low=tuple(low.tolist()), high=tuple(high.tolist()))

    def chooser(self, exploration: ExplorationKind, scale: float, dtype: np.dtype[Any]) -> Chooser:
        low, high = self._limits(dtype if exploration == "none" else np.dtype(float))

        def choose(outputs: Array, _: Array | None) -> tuple[Distribution, Array]:
            finite = np.isfinite(outputs)
            if np.count_nonzero(finite) == finite.size:  # quicker than all()
                return Gaussian(outputs, scale, low, high), np.zeros(len(outputs), bool)
            faults = np.asarray(~finite.reshape(len(outputs), -1).all(axis=1))
            return Gaussian(np.where(finite, outputs, 0), scale, low, high), faults

        return choose

    def served_output(self, name: str, dtype: np.dtype[Any], explores: bool) -> tuple[str, np.dtype[Any]]:
        return name, np.promote_types(dtype, np.float32) if explores else dtype  # float16 would round the noise

    def export(self, graph: "Builder", output: str, dtype: np.dtype[Any], mask: Callable[[], str]) -> str:
        wide = np.promote_types(dtype, np.float32)
        low, high = (limit.astype(wide) for limit in self._limits(dtype))
        action = graph.add("Add", values := graph.cast(output, wide), graph.zero_if_finite(values, wide))
        return graph.cast(graph.add("Min", graph.add("Max", action, low), high), dtype)

    def distance(self, actions: Array, others: Array) -> float:
        return float(np.linalg.norm(self.encode(actions - others), axis=1).max())

    def require_propensities(self, explores: bool) -> None:
        if not explores:
            raise Refused(
                "A policy with continuous actions and no exploration has no density to weight by. "
                "Give it Gaussian exploration, or certify it in a simulator."
            )

    def read_log_probs(self, probabilities: Array | None, log_probs: Array | None) -> Array:
        if log_probs is None:
            raise BadInput(
                "it has no propensities in known units. Add `log_prob`, the logarithm of the action's density."
            )
        return log_probs

    def check_logged(self, actions: Array) -> None:
        """Actions that pile up on one value have no density there, so only the candidate's own limits may do that."""
        actions = self.encode(actions).astype(np.float32)
        seen = actions.min(axis=0), actions.max(axis=0)
        for extremes, limit in zip(seen, self._limits(actions.dtype), strict=True):
            piled = ((actions == extremes).sum(axis=0) > max(5, len(actions) / 100)) & (extremes != limit.ravel())
            for value in extremes[piled][:1]:
                raise BadInput(
                    f"The logged actions were clipped at {value:.9g}, which is no limit of the candidate's. Log each "
                    "action as it was sampled, or give the candidate the same limits."
                )

    def lacks_support(self, ratios: Array, log_probs: Array) -> bool:
        return not ratios.any()

    def weight_growth(self, log_ratios: Array) -> float:
        """For Gaussians this is twice the KL divergence, which a sample measures far better than a second moment."""
        return -2 * float(np.mean(np.maximum(log_ratios, -100)))

    def expectation_points(self, distribution: Distribution, rng: Noise) -> tuple[Array, Array]:
        actions = np.array([distribution.sample(rng) for _ in range(_SAMPLED_ACTIONS)])
        return actions, np.full(actions.shape[:2], 1 / _SAMPLED_ACTIONS)

    def encode(self, actions: Array) -> Array:
        return actions.reshape(len(actions), self.n_features)

    def value_index(self, actions: Array) -> Array:
        return np.zeros(len(actions), int)

    def _limits(self, dtype: np.dtype[Any]) -> tuple[Array, Array]:
        """In float32. For float16 they are rounded inwards to that type, so that no action rounds past a limit."""
        limits = []
        for declared, outwards in ((self.spaces.low, -1), (self.spaces.high, 1)):
            limit = np.array(outwards * np.inf if declared is None else declared, np.float32)
            if dtype == np.float16:
                with np.errstate(over="ignore"):
                    rounded = limit.astype(dtype)
                inwards = np.nextafter(rounded, np.float16(-outwards * np.inf))
                limit = np.where(outwards * rounded > outwards * limit, inwards, rounded).astype(np.float32)
            limits.append(limit if declared is None else limit.reshape(self.output_shape))
        return limits[0], limits[1]
