"""A value model for the doubly robust estimator. A poor one costs episodes, never validity."""

import numpy as np

from spar.arrays import Array
from spar.certification.off_policy.log import Log
from spar.policy.distributions import Distribution

MODELLED_STEPS = 32
"""Later steps get no model: by then the weights say little anyway."""
_WAVES = 64
_SAMPLED_ACTIONS = 16
_FEWEST_ROWS = 20


def expectation_points(
    distribution: Distribution, n_actions: int | None, rng: np.random.Generator
) -> tuple[Array, Array]:
    """Actions [points, rows, ...] and weights [points, rows] whose weighted sum is an unbiased expectation."""
    rows = len(distribution.mode())
    if n_actions:
        actions = np.repeat(np.arange(n_actions)[:, None], rows, axis=1)
        return actions, np.exp([distribution.log_prob(action) for action in actions])
    actions = np.array([distribution.sample(rng) for _ in range(_SAMPLED_ACTIONS)])
    return actions, np.full(actions.shape[:2], 1 / _SAMPLED_ACTIONS)


class ValueModel:
    """What the candidate still stands to secure after an action: ridge regression on random features, by step."""

    def __init__(self, log: Log, gains: Array, points: tuple[Array, Array], n_actions: int | None) -> None:
        """`gains` is what each logged step secured, and `points` are the candidate's at each of them."""
        self._n_actions = n_actions
        inputs = self._inputs(log.observations, log.actions)
        self._mean, self._deviation = inputs.mean(axis=0), inputs.std(axis=0) + 1e-6
        rng, size = np.random.default_rng(0), inputs.shape[1]
        self._frequencies = rng.standard_normal((size, _WAVES)) / np.sqrt(size)
        self._phases = rng.uniform(0, 2 * np.pi, _WAVES)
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
        coefficients = self._coefficients[step]
        if self._n_actions:
            table = self._features(observations, actions[0]) @ coefficients
            values = table[np.arange(len(observations)), actions]
        else:
            values = np.array([self._features(observations, action) @ coefficients[:, 0] for action in actions])
        return np.asarray(np.maximum(values, 0))

    def _fit(self, observations: Array, actions: Array, targets: Array) -> Array:
        """One model of all rows. Each discrete action then gets its own correction of it."""
        features = self._features(observations, actions)
        shared = _ridge(features, targets)
        if not self._n_actions:
            return shared[:, None]
        residuals = targets - features @ shared
        return np.column_stack(
            [shared + _ridge(features[actions == a], residuals[actions == a]) for a in range(self._n_actions)]
        )

    def _inputs(self, observations: Array, actions: Array) -> Array:
        parts = [observations] if self._n_actions else [observations, actions]
        return np.column_stack([part.reshape(len(part), -1) for part in parts]).astype(np.float64)

    def _features(self, observations: Array, actions: Array) -> Array:
        z = (self._inputs(observations, actions) - self._mean) / self._deviation
        # The constant is large so that the ridge hardly shrinks it.
        return np.column_stack([np.full(len(z), 10), z, np.cos(z @ self._frequencies + self._phases) / 4])


def _ridge(features: Array, targets: Array) -> Array:
    return np.linalg.solve(features.T @ features + np.eye(features.shape[1]), features.T @ targets)
