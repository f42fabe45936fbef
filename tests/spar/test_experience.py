import time

import numpy as np
import pandas as pd
import pytest

from spar.experience import ExperienceReader, ExperienceWriter
from spar.experience.segments import compact


@pytest.fixture
def writer(tmp_path):
    return ExperienceWriter(tmp_path)


def step(writer, key, number, reward=None, version=1, **more):
    entry = {"episode_id": key, "step": number, "version": version, "previous_reward": reward}
    writer.append(entry | {"observation": [number], "action": None if "end" in more else [0.5]} | more)


def reader(folder, timeout=600, in_start_order=True, **options):
    return ExperienceReader(folder, timeout, in_start_order=in_start_order, **options)


def test_evidence_waits_for_the_episode_that_started_first(tmp_path, writer):
    ordered, eager = reader(tmp_path), reader(tmp_path, in_start_order=False)
    step(writer, "slow", 0)
    step(writer, "quick", 0)
    step(writer, "quick", 1, 9.0, end="terminated")
    assert list(ordered.poll()) == []
    assert len(list(eager.poll())) == 1
    step(writer, "slow", 1, 1.0)
    step(writer, "slow", 2, 2.0, end="truncated")
    slow, quick = ordered.poll()
    assert (slow.rewards.tolist(), slow.terminated, slow.final_observation) == ([1, 2], False, 2)
    assert (quick.rewards.tolist(), quick.terminated) == ([9], True)


def test_episodes_that_began_earlier_are_left_out(tmp_path, writer):
    step(writer, "old", 0)
    since = time.time()
    step(writer, "old", 1, 1.0, end="terminated")
    assert list(reader(tmp_path, since=since).poll()) == []


@pytest.mark.parametrize("rest", [{"number": 1, "version": 2}, {"number": 2}, {"number": 1, "end": "fault"}, None])
def test_a_changed_version_a_gap_a_fault_or_silence_leaves_the_episode_not_whole(tmp_path, writer, rest):
    step(writer, "a", 0)
    if rest:
        step(writer, "a", reward=1.0, **rest)
    (episode,) = reader(tmp_path, timeout=600 if rest else 1e-9).poll()
    assert not episode.whole
    assert len(episode) == 1


def test_the_rest_of_an_episode_does_not_pass_for_a_whole_one(tmp_path, writer):
    step(writer, "a", 0)
    step(writer, "a", 0, 1.0)
    step(writer, "a", 1, 1.0, end="terminated")
    assert [episode.whole for episode in reader(tmp_path).poll()] == [False]


def test_a_missing_reward_stays_missing(tmp_path, writer):
    step(writer, "a", 0)
    step(writer, "a", 1, end="terminated")
    assert np.isnan(next(reader(tmp_path).poll()).rewards).all()


def test_an_episode_counts_once_it_passes_the_horizon(tmp_path, writer):
    for number in range(4):
        step(writer, "a", number, 1.0)
    (episode,) = reader(tmp_path, horizon=2).poll()
    assert (episode.whole, episode.rewards.tolist()) == (True, [1, 1])


def test_a_reader_follows_a_segment_into_parquet_that_pandas_opens(tmp_path, writer):
    following = reader(tmp_path)
    step(writer, "a", 0)
    compact(tmp_path)
    assert list(following.poll()) == []
    step(writer, "a", 1, 3.0, end="terminated")
    with next(tmp_path.glob("*.jsonl")).open("ab") as file:
        file.write(b'{"torn": ')
    writer.close()
    assert [episode.rewards.tolist() for episode in following.poll()] == [[3]]
    assert pd.read_parquet(tmp_path)["step"].tolist() == [0, 1]


def test_a_log_that_cannot_be_written_is_counted_and_raises_nothing(tmp_path):
    (tmp_path / "file").touch()
    writer = ExperienceWriter(tmp_path / "file" / "experience")
    step(writer, "a", 0)
    assert writer.lost == 1
