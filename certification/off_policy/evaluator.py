"""Per-decision importance sampling, and the doubly robust estimator on top of it."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from spar.arrays import Array
from spar.certification.off_policy.finite import LARGEST_OBSERVATION, never_faults
from spar.certification.off_policy.log import Log
from spar.certification.off_policy.return_bounds import ReturnBounds, return_bounds
from spar.certification.off_policy.values import MODELLED_STEPS, ValueModel
from spar.certification.outcomes import Ending, with_columns
from spar.certification.stats.projection import episodes_to_pass
from spar.claims import Claim
from spar.errors import Refused
from spar.policy.loading import SAMPLES
from spar.policy.runner import Runner
from spar.policy.spec import Policy
from spar.task import Task

LoggingPolicies = Callable[[int], Runner]
"""The policy that played an episode, by the episode's version."""

_LARGEST_LOG_WEIGHT = 200.0
_FITTED_STEPS = 50_000
_MARGINS = (0.125, 0.25, 0.5, 1, 2, 4, 8)
"""The margins that `prepare` tries, as multiples of the width of the range of returns."""


class Evaluator:
    """Turns logged episodes into evidence about a candidate."""

    def __init__(
        self,
        policy: Policy,
        task: Task,
        logging: LoggingPolicies | None = None,
        interrupt: Callable[[], None] = lambda: None,
    ) -> None:
        """The doubly robust estimator needs `logging`, for the propensities of the actions not taken."""
        self.candidate = candidate = Runner(policy, interrupt=interrupt)
        self._per_decision = never_faults(policy)
        if candidate.spec.samples:
            raise Refused(f"The policy cannot be certified from logs: {SAMPLES}. Use a simulator or a canary.")
        candidate.actions.require_propensities(candidate.explores)
        self._task, self._logging = task, logging
        self._model: ValueModel | None = None
        self._rng = np.random.default_rng([2, 0])  # fixed, so that running again is no second try

    def prepare(self, claim: Claim, earlier: Log) -> tuple[Claim, Array]:
        """Choose the estimator on episodes that are not evidence. Returns the claim with it, and a pilot.

        Half of them fit a value model. On the other half, the margin that promises the fewest episodes
        wins, and plain importance sampling if none does better.
        """
        plain = claim.replace(estimator="importance_sampling", margin=0), self.outcomes(earlier, 0)
        if claim.estimator != "doubly_robust" or self._logging is None or self.candidate.spec.states:
            return plain
        self.fit(earlier[: len(earlier) // 2])
        if self._model is None:
            return plain
        held_out = _latest(earlier[len(earlier) // 2 :])
        low, high = self._task.declared_range
        claims = [plain[0], *(claim.replace(margin=part * (high - low)) for part in _MARGINS)]
        pilots = [self.outcomes(held_out, option.margin) for option in claims]
        # All estimate the same mean. Compare them at a common mean, so that the lowest variance wins and not luck.
        mean = min(pilots, key=lambda pilot: pilot["low"].var())["low"].mean()
        costs = [
            episodes_to_pass(option.replace(floor=claim.floor + pilot["low"].mean() - mean), pilot)
            for option, pilot in zip(claims, pilots, strict=True)
        ]
        best = min(range(len(claims)), key=lambda at: (costs[at], pilots[at]["low"].var()))
        return (claims[best], pilots[best]) if best else plain

    def fit(self, earlier: Log) -> None:
        log, actions = _latest(earlier), self.candidate.actions
        if len(log.rewards) and actions.n_values:
            gains = np.concatenate([np.diff(self._return_bounds(part).least)[part.taken] for part in log.parts()])
            distribution, _ = log.under(self.candidate)
            self._model = ValueModel(log, gains, actions.expectation_points(distribution, self._rng), actions)

    def outcomes(self, log: Log, margin: float) -> Array:
        """With a margin of zero, plain importance sampling."""
        return with_columns(*(self._estimate(part, margin) for part in log.parts()))

    def log_ratios(self, log: Log) -> tuple[Array, Array]:
        """For each step, log π(a|s) − log μ(a|s), and whether the candidate is at fault there."""
        if not len(log.rewards):
            return np.zeros(0), np.zeros(0, bool)
        distribution, faults = log.under(self.candidate)
        # A step with no propensity gets no weight, which can only lower the estimate.
        return distribution.log_prob(log.actions) - np.nan_to_num(log.log_probs, nan=np.inf), faults

    def _estimate(self, log: Log, margin: float) -> Array:
        bounds = self._return_bounds(log)
        log_ratios, faults = self.log_ratios(log)
        weights = np.exp(np.minimum(np.cumsum(log.padded(log_ratios, 0), axis=1), _LARGEST_LOG_WEIGHT))
        gains, losses = weights * np.maximum(np.diff(bounds.least), 0), weights * np.maximum(-np.diff(bounds.most), 0)
        result = bounds.outcomes
        result["weight"] = weights[:, -1]
        result["low"] = bounds.least[:, 0] + gains.sum(axis=1)
        result["high"] = bounds.most[:, 0] - losses.sum(axis=1)
        if margin and self._model is not None:
            result["low"] += self._control_variate(self._model, log, weights, gains, margin)
        result["ending"][result["ending"] == Ending.POLICY_FAULT] = Ending.INCOMPLETE  # the logging policy's fault
        faulty = log.padded(faults, 0).any(axis=1) & (result["ending"] != Ending.REWARD_OUT_OF_RANGE)
        if self._per_decision and log.padded(faults, 0)[:, 1:].any():
            raise Refused(f"The policy overflows on a logged observation. Keep those under {LARGEST_OBSERVATION:g}.")
        worst, _ = self._task.declared_range
        result["low"][faulty] = np.minimum(result["low"][faulty], worst)
        result["weight"][faulty], result["ending"][faulty] = 0, Ending.POLICY_FAULT
        return result

    def _return_bounds(self, log: Log) -> ReturnBounds:
        """If the candidate might fault, the lower bound stays at the minimum return until the episode ends."""
        bounds = return_bounds(log, self._task)
        if self._per_decision:
            return bounds
        running = np.arange(bounds.least.shape[1]) < np.maximum(log.lengths, 1)[:, None]
        worst, _ = self._task.declared_range
        return replace(bounds, least=np.where(running | ~log.complete[:, None], worst, bounds.least))

    def _control_variate(self, model: ValueModel, log: Log, weights: Array, gains: Array, margin: float) -> Array:
        """Σ_t w_{t−1} E_π q(s_t, ·) − w_t q(s_t, a_t), whose mean is zero for any q fixed before a_t is drawn.

        q is the model cut down, for every action, to slack / weight. The slack is the margin plus all that
        the estimate has gained so far. So no action can cost more than the slack, and the estimate never
        falls more than the margin under the range.
        """
        total, slack = np.zeros(len(log)), np.full(len(log), float(margin))
        before = np.pad(weights, ((0, 0), (1, 0)), constant_values=1)
        for step in range(min(MODELLED_STEPS, log.lengths.max())):
            episodes, rows = log.taken[:, step], np.flatnonzero(log.step_numbers == step)
            observations = log.observations[rows]
            distribution, _ = log.under(self.candidate, rows)
            points, chances = self.candidate.actions.expectation_points(distribution, self._rng)
            actions = np.concatenate([points, log.actions[None, rows]])
            ours = np.array([distribution.log_prob(action) for action in actions])
            theirs = self._logging_log_probs(log, rows, log.versions[episodes], actions)
            with np.errstate(all="ignore"):
                # 0.99 leaves room for rounding between a logged propensity and the same one recomputed.
                limit = 0.99 * slack[episodes] / before[episodes, step] * np.exp(theirs - ours)
            q = np.minimum(model.values(step, observations, actions), np.nan_to_num(limit, nan=0))
            term = before[episodes, step] * (chances * q[:-1]).sum(axis=0) - weights[episodes, step] * q[-1]
            total[episodes] += term
            slack[episodes] += term + gains[episodes, step]
        return total

    def _logging_log_probs(self, log: Log, steps: Array, versions: Array, actions: Array) -> Array:
        result = np.full(actions.shape[:2], -np.inf)
        for version in np.unique(versions).tolist():
            if self._logging and (runner := self._logging(version)).explores:
                rows = versions == version
                distribution, faults = log.under(runner, steps[rows])
                result[:, rows] = np.where(faults, -np.inf, [distribution.log_prob(a[rows]) for a in actions])
        return result


def _latest(log: Log) -> Log:
    """As many of the last episodes as fit the budget of steps, and at least one."""
    return log[-max(1, int((np.cumsum(log.lengths[::-1]) <= _FITTED_STEPS).sum())) :]
