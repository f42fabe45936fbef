import h5py
import numpy as np
import pytest

from spar.datasets import read_d4rl, write_d4rl
from spar.errors import BadInput
from spar.task import Task


def write(path, **changes):
    """Three steps that terminate, three that time out, and two that the file cuts off."""
    observations = np.array([0, 1, 2, 10, 11, 12, 20, 21.0])[:, None]
    columns = {
        "observations": observations,
        "next_observations": observations + 1,
        "actions": np.zeros((8, 1)),
        "rewards": np.arange(8.0),
        "terminals": np.arange(8) == 2,
        "timeouts": np.arange(8) == 5,
    } | changes
    with h5py.File(path / "data.hdf5", "w") as file:
        for name, column in columns.items():
            if column is not None:
                file[name] = column
    return path / "data.hdf5"


def outline(dataset):
    return [(len(episode), episode.terminated, episode.whole) for episode in dataset.episodes]


EXPECTED = [(3, True, True), (3, False, True), (2, False, False)]


@pytest.mark.parametrize(
    "changes",
    [
        {},
        {"timeouts": None},
        {"next_observations": None},
        {"timeouts": None, "next_observations": None},
        {"rewards": np.arange(8.0)[:, None], "terminals": (np.arange(8) == 2).astype(np.float32)[:, None]},
        {"metadata/algorithm": "SAC", "infos/seed": 3},
        {"timeouts": np.isin(np.arange(8), [2, 5])},
    ],
)
def test_each_layout_gives_the_same_episodes(tmp_path, changes):
    dataset = read_d4rl(write(tmp_path, **changes), horizon=3)
    assert outline(dataset) == EXPECTED
    assert dataset.mean_return(Task()) == (3 + 12) / 2


def test_steps_with_no_next_observation_are_counted_as_dropped(tmp_path):
    assert read_d4rl(write(tmp_path)).dropped == 0
    assert read_d4rl(write(tmp_path, next_observations=None)).dropped == 2


def test_an_unmarked_jump_splits_the_episode_and_neither_part_is_whole(tmp_path):
    dataset = read_d4rl(write(tmp_path, timeouts=np.arange(8) == 7))
    assert outline(dataset) == [(3, True, True), (3, False, False), (2, False, False)]


def test_what_is_written_reads_back(tmp_path):
    episodes = read_d4rl(write(tmp_path)).episodes[:2]
    write_d4rl(tmp_path / "copy.hdf5", episodes)
    copy = read_d4rl(tmp_path / "copy.hdf5")
    assert outline(copy) == EXPECTED[:2]
    assert copy.episodes[1].final_observation == 13


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rewards": None}, "lacks the column rewards"),
        ({"rewards": np.where(np.arange(8) == 4, np.nan, 0)}, "rewards holds NaN or infinity, first in row 4"),
        ({"actions": np.zeros((7, 1))}, "there are 8 observations"),
        ({"rewards": np.zeros((8, 2))}, "one number for each step"),
        ({"terminals": np.zeros(8), "timeouts": None, "next_observations": None}, "marks no episode's end"),
    ],
)
def test_a_faulty_file_is_refused_with_its_cause(tmp_path, changes, message):
    with pytest.raises(BadInput, match=message):
        read_d4rl(write(tmp_path, **changes))
