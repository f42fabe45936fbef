"""Per-decision importance sampling, and the doubly robust estimator on top of it."""

from collections.abc import Callable
from dataclasses import replace
from itertools import product

import numpy as np

from spar.arrays import Array
from spar.certification.comparing import Asked, baseline_of, goodness
from spar.certification.off_policy.finite import LARGEST_OBSERVATION, never_faults
from spar.certification.off_policy.log import Log
from spar.certification.off_policy.return_bounds import ReturnBounds, own_outcomes, return_bounds
from spar.certification.off_policy.values import MODELLED_STEPS, ValueModel
from spar.certification.outcomes import Ending, comparison_columns, for_comparison, metric_column, with_columns
from spar.certification.stats.projection import episodes_to_pass
from spar.claims import Claim
from spar.errors import Refused
from spar.policy.loading import SAMPLES
from spar.policy.runner import Runner
from spar.policy.spec import Policy
from spar.settings import Estimator
from spar.task import Task, Terms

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

    def prepare(self, claim: Claim, earlier: Log, asked: Asked | None = None) -> tuple[Claim, Array]:
        """Choose the estimator on episodes that are not evidence. Returns the claim with it, and a pilot.

        Half of them fit a value model. On the other half, the margin that promises the fewest episodes
        wins, and plain importance sampling if none does better.
        """
        terms, baseline = (
            asked and claim.terms,
            baseline_of(own_outcomes(earlier, self._task), self._task.declared_range),
        )

        def option(estimator: Estimator, margin: float, log: Log) -> tuple[Claim, Array]:
            pilot, own = self.outcomes(log, margin, terms), claim.replace(estimator=estimator, margin=margin)
            return asked.sized(own, pilot, baseline) if asked else own, pilot

        plain = option("importance_sampling", 0, earlier)
        if claim.estimator != "doubly_robust" or self._logging is None or self.candidate.spec.stateful:
            return plain
        self.fit(earlier[: len(earlier) // 2])
        if self._model is None:
            return plain
        held_out = _latest(earlier[len(earlier) // 2 :])
        low, high = self._task.declared_range
        options = [option("importance_sampling", 0, held_out)]
        options += [option("doubly_robust", part * (high - low), held_out) for part in _MARGINS]
        # All estimate the same means. Compare them at common ones, so that the lowest variance wins and not luck.
        column = "lift" if asked else "low"
        _, steadiest = min(options, key=lambda own: own[1][column].var())
        costs = []
        for own, pilot in options:
            floor = None if own.floor is None else own.floor + pilot["low"].mean() - steadiest["low"].mean()
            own, pilot = own.replace(floor=floor), pilot.copy()
            if asked:
                pilot["lift"] += max(steadiest["lift"].mean(), 0) - pilot["lift"].mean()
                own = asked.sized(own, pilot, baseline)
            costs.append((episodes_to_pass(own, pilot), pilot[column].var()))
        return options[best] if (best := costs.index(min(costs))) else plain

    def fit(self, earlier: Log) -> None:
        log, actions = _latest(earlier), self.candidate.actions
        if len(log.rewards) and actions.n_values:
            gains = np.concatenate([np.diff(self._return_bounds(part).least)[part.taken] for part in log.parts()])
            distribution, _ = log.under(self.candidate)
            self._model = ValueModel(log, gains, actions.expectation_points(distribution, self._rng), actions)

    def outcomes(self, log: Log, margin: float, compared: Terms | None = None) -> Array:
        """With a margin of zero, plain importance sampling. With terms, it is `compared` with the logging policy."""
        return with_columns(*(self._estimate(part, margin, compared) for part in log.parts()))

    def log_ratios(self, log: Log) -> tuple[Array, Array]:
        """For each step, log π(a|s) − log μ(a|s), and whether the candidate is at fault there."""
        if not len(log.rewards):
            return np.zeros(0), np.zeros(0, bool)
        distribution, faults = log.under(self.candidate)
        # A step with no propensity gets no weight, which can only lower the estimate.
        return distribution.log_prob(log.actions) - np.nan_to_num(log.log_probs, nan=np.inf), faults

    def _estimate(self, log: Log, margin: float, compared: Terms | None) -> Array:
        bounds = self._return_bounds(log)
        log_ratios, faults = self.log_ratios(log)
        weights = np.exp(np.minimum(np.cumsum(log.padded(log_ratios, 0), axis=1), _LARGEST_LOG_WEIGHT))
        gains, losses = weights * np.maximum(np.diff(bounds.least), 0), weights * np.maximum(-np.diff(bounds.most), 0)
        result, theirs = bounds.outcomes.copy(), np.zeros(len(log))
        result["weight"] = weights[:, -1]
        result["low"] = bounds.least[:, 0] + gains.sum(axis=1)
        result["high"] = bounds.most[:, 0] - losses.sum(axis=1)
        if margin and self._model is not None:
            result["low"] += self._control_variate(self._model, log, weights, gains, margin)
            theirs = self._logging_control_variate(self._model, log, margin) if compared else theirs
        result["ending"][result["ending"] == Ending.POLICY_FAULT] = Ending.INCOMPLETE  # the logging policy's fault
        faulty = log.padded(faults, 0).any(axis=1) & (result["ending"] != Ending.REWARD_OUT_OF_RANGE)
        if self._per_decision and log.padded(faults, 0)[:, 1:].any():
            raise Refused(f"The policy overflows on a logged observation. Keep those under {LARGEST_OBSERVATION:g}.")
        worst, _ = self._task.declared_range
        result["low"][faulty] = np.minimum(result["low"][faulty], worst)
        result["weight"][faulty], result["ending"][faulty] = 0, Ending.POLICY_FAULT
        return _compared(result, bounds, theirs, log, margin, compared) if compared else result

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

    def _logging_control_variate(self, model: ValueModel, log: Log, margin: float) -> Array:
        """The same for the logging policy's own return, so that the two cancel wherever the policies agree.

        q is cut down so that the sum never rises over the margin.
        """
        total = np.zeros(len(log))
        for step, version in product(range(min(MODELLED_STEPS, log.lengths.max())), np.unique(log.versions).tolist()):
            own = log.versions[log.taken[:, step]] == version
            episodes, rows = np.flatnonzero(log.taken[:, step])[own], np.flatnonzero(log.step_numbers == step)[own]
            if len(rows) and self._logging and (runner := self._logging(version)).explores:
                distribution, faults = log.under(runner, rows)
                points, chances = runner.actions.expectation_points(distribution, self._rng)
                q = model.values(step, log.observations[rows], np.concatenate([points, log.actions[None, rows]]))
                q = np.minimum(q, 0.99 * (margin - total[episodes]))
                total[episodes] += np.where(faults, 0, np.nan_to_num((chances * q[:-1]).sum(axis=0) - q[-1]))
        return total

    def _logging_log_probs(self, log: Log, steps: Array, versions: Array, actions: Array) -> Array:
        result = np.full(actions.shape[:2], -np.inf)
        for version in np.unique(versions).tolist():
            if self._logging and (runner := self._logging(version)).explores:
                rows = versions == version
                distribution, faults = log.under(runner, steps[rows])
                result[:, rows] = np.where(faults, -np.inf, [distribution.log_prob(a[rows]) for a in actions])
        return result


def _compared(result: Array, bounds: ReturnBounds, theirs: Array, log: Log, margin: float, terms: Terms) -> Array:
    """The candidate's estimate less the logged return. `theirs` is the control variate of that return.

    What is unknown is at its least where the weight is over 1, and at its most elsewhere. The rest of an episode that
    broke off has no weight, so it is at its least for the candidate and at its most for the logging policy.
    """
    rows, own, (low, high) = (
        for_comparison(result, terms.requirements),
        bounds.outcomes["low"],
        terms.task.declared_range,
    )
    discount = np.where(log.complete, np.maximum(1 - result["weight"], 0), 1)
    rows["lift"] = result["low"] - (own + theirs) - discount * (bounds.best - own)
    rows["lift_high"] = result["high"] - own
    rows["stake"], rows["counter_stake"] = 1 / (high - low + 2 * margin), 1 / (high - low)
    for at, metric in terms.requirements.held_metrics.items():
        (lift, stake), values, weight = (
            comparison_columns(at),
            result[metric_column(at)],
            result["weight"] * log.complete,
        )
        rows[lift] = (weight - 1) * goodness(values, metric, weight < 1)
        rows[stake] = 1 / np.ptp(metric.range or (0, 1))
    return rows


def _latest(log: Log) -> Log:
    """As many of the last episodes as fit the budget of steps, and at least one."""
    return log[-max(1, int((np.cumsum(log.lengths[::-1]) <= _FITTED_STEPS).sum())) :]
