"""Folders of Parquet files, and archives that mark their episodes by indices."""

import msgpack
import numpy as np
import pandas as pd
import pytest

from spar.data.loading import read_dataset
from spar.errors import BadInput

LENGTHS = np.array([3, 1, 4])
STOPS, REWARDS = np.cumsum(LENGTHS), np.arange(8.0)
SEEN = np.arange(22.0).reshape(11, 2)
"""Each episode's observations, with its final one."""
ACTED_ON = np.delete(SEEN, STOPS + np.arange(3), axis=0)


def check(path):
    episodes = read_dataset(path).episodes
    assert (episodes.lengths.tolist(), episodes.rewards.tolist(), episodes.complete.all()) == (
        [3, 1, 4],
        [*REWARDS],
        True,
    )
    assert (episodes.observations == ACTED_ON).all()
    return episodes


@pytest.mark.parametrize(
    "marks",
    [
        {"episode_ends": STOPS},
        {"episode_ends": STOPS - 1},
        {"episode_starts": STOPS - LENGTHS},
        {"traj_lengths": LENGTHS},
    ],
)
def test_an_archive_may_mark_episodes_by_indices(tmp_path, marks):
    np.savez(tmp_path / "a.npz", obs=ACTED_ON, actions=REWARDS[:, None], rewards=REWARDS, **marks)
    check(tmp_path / "a.npz")


def test_imitation_s_archive_has_a_final_observation_and_a_flag_for_each_episode(tmp_path):
    columns = {
        "obs": SEEN,
        "acts": np.ones(8, int),
        "rews": REWARDS,
        "terminal": [True, False, True],
        "infos": np.array([None] * 8),
    }
    np.savez(tmp_path / "a.npz", indices=STOPS[:-1], **columns)
    episodes = check(tmp_path / "a.npz")
    assert (episodes.terminated.tolist(), episodes.final_observations[:, 0].tolist()) == (
        [True, False, True],
        [6, 10, 20],
    )
    np.savez(tmp_path / "a.npz", indices=[4, 3], **columns)
    with pytest.raises(BadInput, match="indices must divide its 8 steps"):
        read_dataset(tmp_path / "a.npz")


def test_a_lerobot_folder(tmp_path):
    frames = pd.DataFrame({"observation.state": [*ACTED_ON], "action": [*ACTED_ON / 9], "next.reward": REWARDS})
    frames["episode_index"], frames["frame_index"] = np.repeat(range(3), LENGTHS), [0, 1, 2, 0, 0, 1, 2, 3]
    frames["next.done"] = [False, True, True, False, False, False, True, True]
    for name in ("meta/episodes", "data/chunk-000"):
        (tmp_path / name).mkdir(parents=True)
    (tmp_path / "meta" / "info.json").write_text("{}")
    pd.DataFrame({"length": LENGTHS}).to_parquet(tmp_path / "meta/episodes/file-000.parquet")
    for number, own in frames.groupby("episode_index"):
        own.to_parquet(tmp_path / f"data/chunk-000/episode_{9 + number}.parquet")
    assert check(tmp_path).terminated.tolist() == [True, False, True]


def packed(value):
    own = np.asarray(value)
    return {b"nd": bool(own.ndim), b"type": own.dtype.str, b"data": own.tobytes()} | (
        {b"kind": b"", b"shape": own.shape} if own.ndim else {}
    )


def test_rllib_s_episodes_are_put_together_from_their_chunks(tmp_path):
    def chunk(number, first, last):
        at, back = STOPS[number] - LENGTHS[number], min(first, 1)

        def buffer(rows, start, more=0):
            return {"data": [*rows[start + first - back : start + last + more]], "lookback": back}

        state = {
            "id_": str(number),
            "t_started": first,
            "t": last,
            "is_terminated": last == LENGTHS[number],
            "is_truncated": False,
        }
        state |= {
            "observations": buffer(SEEN, at + number, 1),
            "actions": buffer(np.ones(8, "i"), at),
            "rewards": buffer(REWARDS, at),
        }
        return msgpack.packb(state | {"extra_model_outputs": {"action_logp": buffer(-REWARDS, at)}}, default=packed)

    for number, items in enumerate([[chunk(0, 0, 3), chunk(1, 0, 1), chunk(2, 2, 4)], [chunk(2, 0, 2)]]):
        pd.DataFrame({"item": items}).to_parquet(tmp_path / f"{number}.parquet")
    assert check(tmp_path).log_probs.tolist() == [*-REWARDS]


def test_rllib_s_pickled_columns_are_refused_by_name(tmp_path):
    pd.DataFrame({"eps_id": ["a"], "obs": ["BCJNGGhAjwAA"], "actions": [0], "rewards": [1.0]}).to_parquet(
        tmp_path / "0.parquet"
    )
    with pytest.raises(BadInput, match=r"obs is compressed with pickle.*output_compress_columns"):
        read_dataset(tmp_path)
