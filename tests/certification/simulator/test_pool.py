import numpy as np
import pytest

from spar.certification.outcomes import Ending
from spar.certification.simulator.pool import RolloutPool
from spar.errors import SimulatorFault
from spar.settings import GateSettings
from spar.simulation import seeds
from spar.task import Requirements, Task, Terms
from tests import rig, tasks


def roll(model, episodes, env="Copy", kwargs=None, requirements=None, exploration="none", **gate):
    task = Task(env=f"tests.tasks:{env}", env_kwargs=kwargs or {}, return_range=(0, 10))
    terms = Terms(task=task, requirements=Requirements(**requirements or {}))
    with RolloutPool(terms, GateSettings(**{"workers": 1} | gate), rig.ROOT) as pool:
        policy = rig.policy_of(model, exploration=exploration)
        return np.concatenate(list(pool.outcomes(policy, seeds.EVIDENCE.start, episodes)))


def test_episodes_count_in_the_order_they_started_and_not_as_they_finish():
    returns = roll(tasks.linear(1), range(200), "SlowFailures", workers=2)["return"]
    wins = [np.random.default_rng(seeds.seed_of(seeds.EVIDENCE.start + i)).random(2)[1] < 0.7 for i in range(200)]
    assert (returns == 10 * np.array(wins)).all()


def test_results_depend_neither_on_the_workers_nor_on_a_resumption():
    whole = roll(tasks.linear(0.5), range(96), exploration="gaussian")
    assert (roll(tasks.linear(0.5), range(32, 96), exploration="gaussian", workers=3) == whole[32:]).all()
    assert len(set(whole["return"])) == 96


def test_the_noise_that_would_be_served_is_in_the_evidence():
    assert (roll(tasks.linear(1), range(8))["return"] == 10).all()
    assert (roll(tasks.linear(1), range(8), exploration="gaussian")["return"] < 9.9).all()


def test_a_policy_that_emits_nan_scores_the_worst_and_is_not_dropped():
    outcomes = roll(tasks.linear(1, [0.9], then=["Sqrt"]), range(64))
    faulty = outcomes["ending"] == Ending.POLICY_FAULT
    assert len(outcomes) == 64
    assert 0 < faulty.sum() < 64
    assert (outcomes["low"][faulty] == 0).all()
    assert outcomes["bad"][faulty].all()


def test_contexts_and_bad_events_come_from_the_simulators_info():
    requirements = {"bad_event": "miss", "bad_event_rate": 0.1, "context_floors": {"right": 1}}
    outcomes = roll(tasks.linear(0.1), range(64), requirements=requirements)
    assert set(outcomes["context"]) == {-1, 0}
    assert set(outcomes["bad"]) == {0, 1}
    with pytest.raises(SimulatorFault, match="no key 'mis'"):
        roll(tasks.linear(1), range(2), requirements=requirements | {"bad_event": "mis"})


@pytest.mark.parametrize(
    ("trouble", "message"),
    [("crash", "physics broke"), ("die", "status 7"), ("hang", "hung"), ("endless", "did not end"), ("nan", "finite")],
)
def test_a_simulators_fault_is_named(trouble, message):
    with pytest.raises(SimulatorFault, match=message):
        roll(tasks.linear(1), range(4), kwargs={"trouble": trouble}, episode_seconds=1)
