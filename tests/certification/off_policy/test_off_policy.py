import csv
import dataclasses
from pathlib import Path

import numpy as np
import pytest
from scipy import stats

from spar.certification.evidence.base import Start
from spar.certification.evidence.logged import Logged
from spar.certification.evidence.tables import read_log
from spar.certification.judge import judge
from spar.certification.off_policy import Evaluator, Log
from spar.certification.off_policy.diagnosis import Diagnosis
from spar.certification.off_policy.return_bounds import own_outcomes
from spar.claims import Claim
from spar.controller.terminal import follow
from spar.episodes import Episodes
from spar.errors import BadInput, Refused
from spar.policy.runner import Runner
from spar.policy.spec import Spaces
from spar.simulation.rollouts import Simulators
from spar.task import Task, Terms
from tests import graphs, tasks
from tests.rig import policy_of

LIMITED = Spaces(observation_shape=(1,), action_shape=(1,), low=(-1,), high=(1,))
DISCRETE = (
    policy_of(tasks.threshold(0.5), exploration="epsilon_greedy", exploration_scale=0.6),
    policy_of(tasks.linear([[0, 1]], output="logits"), exploration="softmax", exploration_scale=0.2),
)
GAUSSIAN = tuple(policy_of(tasks.linear(g), LIMITED, exploration="gaussian", exploration_scale=0.4) for g in (0.6, 1))


def play(policy, count, horizon=3, shift=0.0, seed=0):
    """Rewards in [shift, shift + 1]. A step that earns the least may end the episode, so lengths tell on returns."""
    rng = np.random.default_rng(seed)
    x = rng.uniform(-1, 1, (count * horizon, 1)).astype(np.float32)
    distribution, _ = Runner(policy).distribution(x)
    actions = distribution.sample(rng)
    rewards = (actions == (x[:, 0] > 0)) if actions.ndim == 1 else np.maximum(0, 1 - np.abs(actions - x)[:, 0])
    ends = ((rewards < 0.3) & (rng.random(len(x)) < 0.5)).reshape(count, horizon)
    taken = np.cumsum(ends, axis=1) - ends == 0
    steps = (column[taken.ravel()] for column in (x, actions, rewards + shift, distribution.log_prob(actions)))
    return Log(
        *steps,
        np.ones((taken.sum(), 0), bool),
        taken.sum(axis=1),
        np.ones(count, bool),
        np.zeros(count, bool),
        ends.any(axis=1),
        np.full(count, -1),
        np.zeros(count, int),
        np.zeros((count, 0)),
    )


def truth(policy, task, shift=0.0):
    log = play(policy, 400_000, shift=shift, seed=99)
    return (log.rewards * task.gamma**log.step_numbers).sum() / len(log)


def claim_of(task, floor, **more):
    return Claim(terms=Terms(task=task), floor=floor, delta=0.05, source="off_policy", **more)


@pytest.mark.parametrize("policies", [DISCRETE, GAUSSIAN])
@pytest.mark.parametrize("margin", [0, 0.3, 6])
@pytest.mark.parametrize(
    ("shift", "task"),
    [
        (0, Task(return_range=(0, 3), reward_range=(0, 1))),
        (0, Task(return_range=(0, 3))),
        (-1, Task(return_range=(-3, 0), reward_range=(-1, 0), horizon=3)),
        (-1, Task(return_range=(-3, 0), reward_range=(-1, 0))),
        (-0.5, Task(return_range=(-2, 2), reward_range=(-0.5, 0.5), horizon=3, gamma=0.8)),
    ],
)
def test_estimates_are_unbiased_and_keep_their_known_limits(policies, margin, shift, task):
    logging, candidate = policies
    runner = Runner(logging)
    evaluator = Evaluator(candidate, task, lambda _: runner)
    evaluator.fit(play(logging, 500, shift=shift, seed=1))
    outcomes, expected = evaluator.outcomes(play(logging, 10_000, shift=shift), margin), truth(candidate, task, shift)
    for side in ("low", "high"):
        assert outcomes[side].mean() == pytest.approx(expected, abs=0.005 + 4 * outcomes[side].std() / 100)
    assert outcomes["low"].min() >= task.return_range[0] - margin
    assert outcomes["high"].max() <= task.return_range[1]


TASK = Task(return_range=(0, 3), reward_range=(0, 1), horizon=3)


@pytest.mark.parametrize("policies", [DISCRETE, GAUSSIAN])
def test_the_doubly_robust_estimator_is_chosen_and_is_steadier(policies):
    logging, candidate = policies
    runner = Runner(logging)
    evaluator = Evaluator(candidate, TASK, lambda _: runner)
    claim = claim_of(TASK, 0.95 * truth(candidate, TASK), estimator="doubly_robust")
    claim, _ = evaluator.prepare(claim, play(logging, 3000, seed=1))
    log = play(logging, 20_000)
    outcomes = evaluator.outcomes(log, claim.margin)
    assert claim.estimator == "doubly_robust"
    assert outcomes["low"].var() < evaluator.outcomes(log, 0)["low"].var() / 2
    assert judge(claim, [outcomes]).decision[0] == "pass"


def test_missing_rewards_and_abandoned_episodes_only_lower_the_estimate():
    task = Task(return_range=(-3, 0), reward_range=(-1, 0), horizon=3)
    evaluator, log = Evaluator(DISCRETE[1], task), play(DISCRETE[0], 2000, shift=-1)
    full = evaluator.outcomes(log, 0)["low"]
    for lacking in (
        dataclasses.replace(log, rewards=np.where(np.arange(len(log.rewards)) % 3, log.rewards, np.nan)),
        dataclasses.replace(log, complete=log.lengths == 3),
    ):
        outcomes = evaluator.outcomes(lacking, 0)
        assert (outcomes["low"] <= full + 1e-12).all()
        assert outcomes["low"].mean() < full.mean()
        assert judge(claim_of(task, -0.001), [outcomes]).certificate().incomplete_episodes > 0


def test_a_reward_under_its_range_voids_and_one_over_it_is_capped():
    assert (
        own_outcomes(play(DISCRETE[0], 100, shift=5), TASK)["low"].tolist()
        == own_outcomes(play(DISCRETE[0], 100, shift=1), TASK)["low"].tolist()
    )
    outcomes = Evaluator(DISCRETE[1], TASK).outcomes(play(DISCRETE[0], 100, shift=-0.5), 0)
    assert "Void: episode 1" in judge(claim_of(TASK, 1), [outcomes]).certificate().reason


def test_a_long_horizon_is_called_out_of_reach_with_what_would_help():
    task = Task(return_range=(0, 300), reward_range=(0, 1))
    near, far = (policy_of(tasks.linear(g), exploration="gaussian", exploration_scale=0.05) for g in (0.9, 1))
    evaluator, log = Evaluator(far, task), play(near, 100, horizon=300)
    why = Diagnosis(evaluator, log).out_of_reach(claim_of(task, 200), evaluator.outcomes(log, 0), 10**6)
    assert "a horizon of at most 9 steps" in why


def certify_table(tmp_path, log, policy=DISCRETE[1], logging=None, shuffle=False, **columns):
    ids = np.repeat(np.arange(len(log)), log.lengths)
    table = {
        "episode_id": [f"e{len(log) - i}" for i in ids],
        "observation": log.observations.tolist(),
        "action": log.actions.tolist(),
        "reward": log.rewards,
    } | columns
    rows = list(zip(*table.values(), strict=True))
    order = np.argsort(log.step_numbers, kind="stable") if shuffle else range(len(rows))
    with (tmp_path / "log.csv").open("w", newline="") as file:
        csv.writer(file).writerows([list(table), *(rows[at] for at in order)])
    claim = claim_of(TASK, 2)
    source = Logged(policy, claim, read_log(tmp_path / "log.csv", policy.spec, claim.terms), logging, None, None)
    return follow(source.certify(policy, claim, Start()), "", "")[0]


def test_a_table_gives_one_verdict_by_probability_by_logarithm_and_interleaved(tmp_path):
    log = play(DISCRETE[0], 2000)
    first = certify_table(tmp_path, log, log_prob=log.log_probs)
    assert first.verdict == "pass"
    assert 1 < first.effective_sample_size < first.episodes
    for other in (
        certify_table(tmp_path, log, probability=np.exp(log.log_probs)),
        certify_table(tmp_path, log, log_prob=log.log_probs, shuffle=True),
    ):
        assert (other.episodes, other.lower_bound) == (first.episodes, pytest.approx(first.lower_bound))
    assert certify_table(tmp_path, log, logging=DISCRETE[0], log_prob=log.log_probs).claim.estimator == "doubly_robust"


def test_propensities_that_are_missing_confused_or_wrong_are_refused(tmp_path):
    log, gaussian = play(DISCRETE[0], 2000), play(GAUSSIAN[0], 50)
    for message, arguments in [
        ("no propensities", {}),
        ("at most 0", {"log_prob": np.exp(log.log_probs)}),
        ("over 0 and at most 1", {"probability": log.log_probs}),
        ("weights average", {"probability": np.exp(log.log_probs) / 2}),
        ("not those of the logging policy", {"log_prob": log.log_probs, "logging": DISCRETE[1]}),
    ]:
        with pytest.raises(BadInput, match=message):
            certify_table(tmp_path, log, **arguments)
    with pytest.raises(BadInput, match="density"):
        certify_table(tmp_path, gaussian, GAUSSIAN[1], probability=np.exp(gaussian.log_probs))


def test_actions_without_support_are_refused(tmp_path):
    greedy = play(policy_of(tasks.threshold(0.5)), 200)
    with pytest.raises(Refused, match="no support"):
        certify_table(tmp_path, greedy, log_prob=greedy.log_probs)
    two_of_three, third = play(DISCRETE[0], 500), policy_of(tasks.linear([[0, 0, 0]], [0, 0, 1], output="logits"))
    with pytest.raises(Refused, match="no support"):
        certify_table(tmp_path, two_of_three, third, log_prob=two_of_three.log_probs)
    with pytest.raises(Refused, match="no density"):
        Evaluator(policy_of(tasks.linear(1)), TASK)


def test_a_recurrent_candidate_is_weighted_with_the_state_that_it_would_have_had():
    runner = Runner(policy := policy_of(graphs.summing(), exploration="gaussian"))
    episodes = Simulators(Task(env="tests.tasks:SlowFailures"), Path()).run(runner, range(12))
    means = [episode.observations.cumsum(axis=0) for episode in episodes]
    episodes = [
        dataclasses.replace(episode, log_probs=stats.norm(mean, 0.1).logpdf(episode.actions).ravel())
        for episode, mean in zip(episodes, means, strict=True)
    ]
    task = Task(return_range=(0, 10))
    log = Log.of(Episodes.of(episodes), runner.spec, Terms(task=task))
    assert Evaluator(policy, task).outcomes(log, 0)["weight"] == pytest.approx(1, abs=0.02)


def test_a_candidate_that_samples_inside_its_graph_is_refused():
    with pytest.raises(Refused, match="no propensity"):
        Evaluator(policy_of(graphs.sampling()), Task(return_range=(0, 1)))
