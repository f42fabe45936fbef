import resource
import signal
import time

import numpy as np
import pandas as pd
import pytest

from spar.experience import ExperienceReader, ExperienceWriter
from spar.experience.parquet import compact
from spar.settings import ServerSettings

WINDOW = 0.3


@pytest.fixture
def writer(tmp_path):
    writer = ExperienceWriter(tmp_path)
    yield writer
    writer.close()


def step(writer, key, number, reward=None, version=1, action=0.5, **more):
    arrays = {"observation": np.array([[number]]), "action": None if "end" in more else np.array([[action]])}
    return writer.append(episode_id=[key], step=number, version=version, previous_reward=reward, **arrays | more)


def late(writer, key, number, value, event=None):
    writer.append(episode_id=[key], step=number, late_reward=value, event_id=event)


def reader(folder, timeout=600, window=0, in_start_order=True, **options):
    settings = ServerSettings(episode_timeout=timeout, reward_window=window)
    return ExperienceReader(folder, settings, in_start_order=in_start_order, **options)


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
    assert not episode.complete
    assert len(episode) == 1


def test_the_rest_of_an_episode_does_not_pass_for_a_whole_one(tmp_path, writer):
    step(writer, "a", 0)
    step(writer, "a", 0, 1.0, observation=np.array([[7]]))
    step(writer, "a", 1, 1.0, end="terminated")
    assert [episode.complete for episode in reader(tmp_path).poll()] == [False]


def test_a_step_that_two_servers_answered_counts_once_with_the_last_answer(tmp_path, writer):
    for number, action in ((0, 0.1), (0, 0.2), (1, 0.3), (1, 0.4)):
        step(writer, "a", number, 1.0 if number else None, action=action)
    step(writer, "a", 2, 2.0, end="terminated")
    (episode,) = reader(tmp_path).poll()
    assert (episode.complete, episode.actions.ravel().tolist(), episode.rewards.tolist()) == (True, [0.2, 0.4], [1, 2])


def test_late_rewards_come_in_any_order_add_up_and_count_once(tmp_path, writer):
    step(writer, "a", 0)
    step(writer, "a", 1)
    late(writer, "a", 1, 5.0, "purchase")
    step(writer, "a", 2, end="terminated")
    for number, value, event in ((0, 1.0, None), (0, 1.0, None), (1, 5.0, "purchase"), (1, -2.0, "refund")):
        late(writer, "a", number, value, event)
    assert list(reader(tmp_path, window=600).poll()) == []  # another penalty may yet come
    time.sleep(2 * WINDOW)
    late(writer, "a", 0, 100.0, "after the window")
    (episode,) = reader(tmp_path, window=WINDOW).poll()
    assert (episode.complete, episode.rewards.tolist()) == (True, [1, 3])


def test_a_missing_reward_stays_missing(tmp_path, writer):
    step(writer, "a", 0)
    step(writer, "a", 1, end="terminated")
    assert np.isnan(next(reader(tmp_path).poll()).rewards).all()


@pytest.mark.parametrize(
    ("story", "returns"),
    [
        ("visit 5 visit 7", [5, 7]),
        ("visit visit 5 7", [None, None]),
        ("visit visit 5", [None, None]),
        ("visit 5 visit 7 -9", [None, None]),
        ("other visit 5", [None]),
        ("other 5 visit 7", [7]),
    ],
)
def test_a_late_reward_under_a_reused_id_counts_only_if_it_is_plain_whose_it_is(tmp_path, writer, story, returns):
    for at, event in enumerate(story.split()):
        if event in ("visit", "other"):
            step(writer, "a", 0, version=1 + (event == "other"))
            step(writer, "a", 1, version=1 + (event == "other"), end="terminated")
        else:
            late(writer, "a", 0, float(event), str(at))
    time.sleep(3)
    rewards = [episode.rewards.item() for episode in reader(tmp_path, window=3, version=1).poll()]
    assert [None if np.isnan(reward) else reward for reward in rewards] == returns


@pytest.mark.parametrize(("sent", "rewards"), [((0, None), [0, 5]), ((None, 0), [5, 0]), ((None, None), [np.nan] * 2)])
def test_a_reward_that_names_no_step_goes_to_the_only_one_that_lacks_a_reward(tmp_path, writer, sent, rewards):
    step(writer, "a", 0)
    step(writer, "a", 1, sent[0])
    step(writer, "a", 2, sent[1], end="terminated")
    late(writer, "a", None, 5.0)
    time.sleep(WINDOW)
    np.testing.assert_array_equal(next(reader(tmp_path, window=WINDOW).poll()).rewards, rewards)


@pytest.mark.parametrize(
    ("anonymous", "horizon", "rewarded", "whole"),
    [(True, None, True, True), (None, 1, True, True), (True, None, False, False), (True, 10, True, False)],
)
def test_a_single_decision_needs_no_end_unless_the_task_is_longer(
    tmp_path, writer, anonymous, horizon, rewarded, whole
):
    step(writer, "a", 0, anonymous=anonymous)
    if rewarded:
        late(writer, "a", 0, 1.0)
    time.sleep(WINDOW)
    (episode,) = reader(tmp_path, window=WINDOW, horizon=horizon).poll()
    assert episode.complete == whole


def test_an_episode_that_goes_on_under_the_id_it_was_given_outlives_the_window(tmp_path, writer):
    step(writer, "a", 0, anonymous=True)
    step(writer, "a", 1, 1.0)
    time.sleep(2 * WINDOW)
    step(writer, "a", 2, 2.0, end="truncated")
    (episode,) = reader(tmp_path, window=WINDOW).poll()
    assert (episode.complete, episode.terminated, episode.rewards.tolist()) == (True, False, [1, 2])


def test_an_episode_counts_once_it_passes_the_horizon(tmp_path, writer):
    for number in range(4):
        step(writer, "a", number, 1.0)
    (episode,) = reader(tmp_path, horizon=2).poll()
    assert (episode.complete, episode.rewards.tolist()) == (True, [1, 1])


def test_a_reader_follows_a_segment_into_parquet_that_pandas_opens(tmp_path, writer):
    following = reader(tmp_path)
    step(writer, "a", 0, action_mask=np.array([[True, False]]))
    compact(tmp_path)
    assert list(following.poll()) == []
    step(writer, "a", 1, 2.0)
    step(writer, "a", 2, 3.0, end="terminated")
    with next(tmp_path.glob("*.log")).open("ab") as file:
        file.write(b'\x40\0\0\0\0\0\0\0{"torn": ')
    writer.close()
    (episode,) = following.poll()
    assert (episode.rewards.tolist(), episode.masks.tolist()) == ([2, 3], [[True, False], [True, True]])
    other = ExperienceWriter(tmp_path)
    step(other, "b", 0)
    assert pd.read_parquet(tmp_path)["step"].tolist() == [0, 1, 2]


def test_a_damaged_frame_costs_its_own_episode_and_no_other(tmp_path, writer, caplog):
    for name, reward in (("a", 1.0), ("b", 2.0), ("c", 3.0)):
        step(writer, name, 0)
        step(writer, name, 1, reward, end="terminated")
    (segment := next(tmp_path.glob("*.log"))).write_bytes(segment.read_bytes().replace(b'reward":2.0', b'reward":9.0'))
    time.sleep(0.6)
    episodes = list(reader(tmp_path, timeout=0.5).poll())
    assert [(e.id, e.rewards.item()) for e in episodes if e.complete] == [("a", 1), ("c", 3)]
    assert (len(episodes), "is damaged" in caplog.text) == (3, True)


def test_an_open_segment_of_the_first_format_is_read_and_compacted(tmp_path):
    head = b'{"arrays":{},"time":1.0,"episode_id":["a"],"step":0,"version":1,"end":"fault"}'
    (tmp_path / "_1000000000-7.v1.log").write_bytes(len(head).to_bytes(4, "little") + bytes(4) + head)
    assert [episode.faulted for episode in reader(tmp_path).poll()] == [True]
    compact(tmp_path)
    assert pd.read_parquet(tmp_path / "1000000000-7.v1.parquet")["episode_id"].tolist() == ["a"]


def test_many_records_read_the_same_from_parquet(tmp_path, writer):
    rng, names = np.random.default_rng(0), list(map(str, range(300)))
    for number in range(40):
        step(writer, "other", number, 0.0)
        arrays = {"observation": rng.random((300, 100), np.float32), "action": rng.integers(9, size=300)}
        writer.append(episode_id=names, step=number, version=1, previous_reward=rng.random(300).tolist(), **arrays)
    before = list(reader(tmp_path, timeout=600, horizon=39).poll())
    writer.close()
    assert [path.suffix for path in tmp_path.iterdir()] == [".parquet"]
    assert len(before) == 301
    for one, other in zip(before, reader(tmp_path, horizon=39).poll(), strict=True):
        for name in ("observations", "actions", "rewards"):
            np.testing.assert_array_equal(getattr(one, name), getattr(other, name))


def test_a_full_disk_spoils_the_episodes_that_lost_a_step_and_no_others(tmp_path, writer):
    step(writer, "hit", 0)
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (next(tmp_path.iterdir()).stat().st_size + 20, limits[1]))
    try:
        wide = np.zeros((1, 1000))
        written = [step(writer, "hit", number, -9.0, observation=wide) for number in (1, 2, 3)]
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    assert written == [False] * 3
    assert len(list(tmp_path.iterdir())) == 1
    step(writer, "hit", 4, 1.0, end="terminated")
    step(writer, "later", 0)
    step(writer, "later", 1, 1.0, end="terminated")
    assert [episode.complete for episode in reader(tmp_path).poll()] == [False, True]
