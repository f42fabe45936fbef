"""A value model for the doubly robust estimator. A poor one costs episodes, never validity."""

from collections.abc import Callable

import numpy as np

from spar.arrays import Array
from spar.certification.off_policy.log import Log
from spar.features import as_vectors
from spar.policy.actions.base import ActionSpace

MODELLED_STEPS = 32
"""Later steps get no model: by then the weights say little anyway."""
_FOURIER_FEATURES = 64
_FEWEST_ROWS = 20


class Features:
    """The inputs, standardised, and random Fourier features of them."""

    def __init__(self, inputs: Array) -> None:
        self._mean, self._deviation = inputs.mean(axis=0), inputs.std(axis=0) + 1e-6
        rng, size = np.random.default_rng(0), inputs.shape[1]
        self._frequencies = rng.standard_normal((size, _FOURIER_FEATURES)) / np.sqrt(size)
        self._phases = rng.uniform(0, 2 * np.pi, _FOURIER_FEATURES)

    def __call__(self, inputs: Array) -> Array:
        z = (inputs - self._mean) / self._deviation
        # The constant is large so that the ridge hardly shrinks it.
        return np.column_stack([np.full(len(z), 10), z, np.cos(z @ self._frequencies + self._phases) / 4])


def regression(inputs: Array, targets: Array) -> Callable[[Array], Array]:
    features = Features(inputs)
    coefficients = _ridge(features(inputs), targets)
    return lambda others: np.nan_to_num(features(others) @ coefficients)


class ValueModel:
    """Predicts the gain still to come after an action, by one ridge regression on random features for each step."""

    def __init__(self, log: Log, gains: Array, points: tuple[Array, Array], space: ActionSpace) -> None:
        """`gains` is each step's rise in the return's lower bound. `points` is the candidate's `expectation_points`."""
        self._space = space
        self._expanded = Features(self._inputs(log.observations, log.actions))
        self._coefficients: dict[int, Array] = {}

        targets = gains.copy()
        for step in reversed(range(min(MODELLED_STEPS, log.lengths.max()))):
            rows = np.flatnonzero(log.step_numbers == step)
            if len(rows) >= _FEWEST_ROWS:
                self._coefficients[step] = self._fit(log.observations[rows], log.actions[rows], targets[rows])
            if step:
                actions, weights = (part[:, rows] for part in points)
                targets[rows - 1] += (weights * self.values(step, log.observations[rows], actions)).sum(axis=0)

    def values(self, step: int, observations: Array, actions: Array) -> Array:
        """[points, rows] for actions [points, rows, ...]. Never negative."""
        if step not in self._coefficients:
            return np.zeros(actions.shape[:2])
        values, table = [], None
        for action in actions:
            if table is None or self._space.n_features:  # otherwise the features are the same for every action
                table = self._features(observations, action) @ self._coefficients[step]
            values.append(table[np.arange(len(table)), self._space.value_index(action)])
        return np.asarray(np.maximum(values, 0))

    def _fit(self, observations: Array, actions: Array, targets: Array) -> Array:
        """One model of all rows. Where there are several outputs, each then gets its own correction of it."""
        features, index = self._features(observations, actions), self._space.value_index(actions)
        shared = _ridge(features, targets)
        if self._space.n_values == 1:
            return shared[:, None]
        residuals = targets - features @ shared
        own = [_ridge(features[index == at], residuals[index == at]) for at in range(self._space.n_values)]
        return np.asarray(shared[:, None] + np.column_stack(own))

    def _inputs(self, observations: Array, actions: Array) -> Array:
        own = [self._space.encode(actions)] if self._space.n_features else []
        return np.column_stack([as_vectors(observations), *own]).astype(np.float64)

    def _features(self, observations: Array, actions: Array) -> Array:
        return self._expanded(self._inputs(observations, actions))


def _ridge(features: Array, targets: Array) -> Array:
    return np.linalg.solve(features.T @ features + np.eye(features.shape[1]), features.T @ targets)
