import numpy as np
import pytest

from spar.episodes import Episode, Episodes
from spar.policy.spec import Spaces
from spar.training.config import Config
from spar.training.replay import Replay


def replay(megabytes=1):
    return Replay(Spaces(observation_shape=(1,), action_shape=(1,)), Config(discount=0.5), megabytes)


def episode(first=0, rewards=(1, 1, 1, 1), **ending):
    count = len(rewards)
    return Episode(first + np.arange(count)[:, None], np.zeros((count, 1)), np.array(rewards, float), **ending)


def transitions(*episodes):
    """observation → (reward, discount, next observation)"""
    memory = replay()
    memory.add(Episodes.of(episodes))
    batch = memory.sample(500, (250,))
    rows = zip(batch.observations, batch.rewards, batch.discounts, batch.next_observations, strict=True)
    return {first.item(): tuple(value.item() for value in rest) for first, *rest in rows}


def test_a_time_out_bootstraps_from_the_true_final_observation():
    found = transitions(episode(final_observation=np.array([9])))
    assert found == {0: (1.75, 0.125, 3), 1: (1.75, 0.125, 9), 2: (1.5, 0.25, 9), 3: (1, 0.5, 9)}


def test_a_terminal_state_does_not_bootstrap():
    assert [row[1] for _, row in sorted(transitions(episode(terminated=True)).items())] == [0.125, 0, 0, 0]


def test_no_transition_crosses_into_the_next_episode():
    found = transitions(episode(), episode(100))
    assert sorted(found) == [0, 1, 2, 100, 101, 102]
    assert all(0 < following - first <= 3 for first, (_, _, following) in found.items())


def test_a_missing_reward_is_not_learned_from():
    assert sorted(transitions(episode(rewards=[1, np.nan, 1, 1], terminated=True))) == [2, 3]


def test_memory_is_bounded_and_batches_mix_old_with_recent():
    memory = replay(200 * 20 / 2**20)
    memory.add(Episodes.of([episode(rewards=np.zeros(500), terminated=True)]), recent=False)
    memory.add(Episodes.of([episode(1000, rewards=[0], terminated=True)]))
    assert len(memory) == 100
    assert (memory.sample(1000, (750,)).observations == 1000).float().mean() == pytest.approx(0.75, abs=0.02)
