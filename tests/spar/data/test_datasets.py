import json

import h5py
import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.feather
import pytest

from spar.data.loading import read_dataset, write_d4rl
from spar.errors import BadInput
from spar.task import Task
from tests import rig, tasks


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
    return [(len(episode), episode.terminated, episode.complete) for episode in dataset.episodes]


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
    dataset = read_dataset(write(tmp_path, **changes), horizon=3)
    assert outline(dataset) == EXPECTED
    assert dataset.mean_return(Task()) == (3 + 12) / 2


def test_steps_with_no_next_observation_are_counted_as_dropped(tmp_path):
    assert read_dataset(write(tmp_path)).dropped == 0
    assert read_dataset(write(tmp_path, next_observations=None)).dropped == 2


def test_an_unmarked_jump_splits_the_episode_and_neither_part_is_whole(tmp_path):
    dataset = read_dataset(write(tmp_path, timeouts=np.arange(8) == 7))
    assert outline(dataset) == [(3, True, True), (3, False, False), (2, False, False)]


def test_what_is_written_reads_back(tmp_path):
    episodes = read_dataset(write(tmp_path)).episodes[:2]
    write_d4rl(tmp_path / "copy.hdf5", episodes)
    copy = read_dataset(tmp_path / "copy.hdf5")
    assert outline(copy) == EXPECTED[:2]
    assert copy.episodes[1].final_observation == 13


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rewards": None}, "lacks the column rewards"),
        ({"rewards": np.where(np.arange(8) == 4, np.nan, 0)}, "reward holds NaN or infinity, first in row 4"),
        ({"actions": np.zeros((7, 1))}, "there are 8 observations"),
        ({"rewards": np.zeros((8, 2))}, "one number for each step"),
        ({"terminals": np.zeros(8), "timeouts": None, "next_observations": None}, "marks no episode's end"),
    ],
)
def test_a_faulty_file_is_refused_with_its_cause(tmp_path, changes, message):
    with pytest.raises(BadInput, match=message):
        read_dataset(write(tmp_path, **changes))


# Two episodes: three steps that terminate, and two that time out.
SEEN = [np.array([[0, 0.5], [1, 1.5], [2, 2.5], [3, 3.5]]), np.array([[10, 10.5], [11, 11.5], [12, 12.5]])]
FLAT = {
    "obs": np.concatenate([seen[:-1] for seen in SEEN]),
    "next_obs": np.concatenate([seen[1:] for seen in SEEN]),
    "actions": np.array([0, 1, 0, 1, 1]),
    "rewards": np.array([1, 2, 3, 4.25, 5]),
    "dones": np.array([0, 0, 1, 0, 1], bool),
    "truncated": np.array([0, 0, 0, 0, 1], bool),
}
ROWS = slice(0, 3), slice(3, 5)
INTERLEAVED = [0, 3, 1, 4, 2]


def npz(path):
    np.savez(path / "data.npz", **FLAT)
    return path / "data.npz"


def old_d3rlpy(path):
    with h5py.File(path / "data.h5", "w") as file:
        file["observations"], file["actions"], file["rewards"] = FLAT["obs"], FLAT["actions"], FLAT["rewards"]
        file["terminals"], file["episode_terminals"] = [0, 1, 1, 0, 0], FLAT["dones"]
    return path / "data.h5"


def d3rlpy(path):
    with h5py.File(path / "data.h5", "w") as file:
        file["columns"], file["num_episodes"] = ["observations", "actions", "rewards", "terminated"], 2
        for number, rows in enumerate(ROWS):
            file[f"observations_{number}"], file[f"terminated_{number}"] = FLAT["obs"][rows], number == 0
            file[f"actions_{number}"], file[f"rewards_{number}"] = (
                FLAT["actions"][rows, None],
                FLAT["rewards"][rows, None],
            )
    return path / "data.h5"


def minari(path, finals=1):
    (path / "data").mkdir()
    with h5py.File(path / "data" / "main_data.hdf5", "w") as file:
        for number, name in enumerate(("episode_2", "episode_10")):
            rows, seen = ROWS[number], SEEN[number][: len(SEEN[number]) - 1 + finals]
            file[f"{name}/observations/b"], file[f"{name}/observations/a"] = seen[:, 1], seen[:, :1]
            file[f"{name}/actions"], file[f"{name}/rewards"] = FLAT["actions"][rows], FLAT["rewards"][rows]
            file[f"{name}/terminations"] = FLAT["dones"][rows] & ~FLAT["truncated"][rows]
            file[f"{name}/truncations"] = FLAT["truncated"][rows]
    return path


def minari_without_final_observations(path):
    return minari(path, finals=0)


def minari_on_arrow(path):
    for number, rows in enumerate(ROWS):
        (folder := path / "data" / str(number)).mkdir(parents=True)
        flags = {"terminations": FLAT["dones"] & ~FLAT["truncated"], "truncations": FLAT["truncated"]}
        columns = {name: np.pad((FLAT | flags)[name][rows], (0, 1)) for name in ("actions", "rewards", *flags)}
        pyarrow.feather.write_feather(
            pa.table(columns | {"observations": SEEN[number].tolist()}), folder / "part-0.arrow"
        )
    (path / "data" / "metadata.json").write_text("{}")
    return path


def rllib(path, **changes):
    columns = FLAT | {
        "eps_id": np.array([9, 9, 9, 4, 4]),
        "t": np.array([0, 1, 2, 0, 1]),
        "action_prob": np.full(5, 0.5),
    }
    with (path / "output.json").open("w") as file:
        for rows in (INTERLEAVED[:3], INTERLEAVED[3:]):
            batch = {name: column[rows].tolist() for name, column in columns.items()}
            print(json.dumps({"type": "SampleBatch"} | batch | changes), file=file)
    return path / "output.json"


def frame():
    columns = {name: column.tolist() for name, column in FLAT.items()}
    return pd.DataFrame(columns | {"Episode ID": list("zzzaa")}).iloc[INTERLEAVED]


def parquet(path):
    frame().to_parquet(path / "data.parquet")
    return path / "data.parquet"


def spreadsheet(path):
    table = frame().drop(columns="next_obs")
    table[["obs_0", "obs_1"]] = table.pop("obs").tolist()
    text = table[table.columns[::-1]].to_csv(sep=";", decimal=",", index=False, lineterminator="\r\n")
    (path / "data.csv").write_bytes(f"\ufeffMonday's runs\r\n\r\n{text};;;\r\n".encode())
    return path / "data.csv"


@pytest.mark.parametrize(
    "make",
    [npz, old_d3rlpy, d3rlpy, minari, minari_without_final_observations, minari_on_arrow, rllib, parquet, spreadsheet],
)
def test_each_format_gives_the_same_episodes(tmp_path, make):
    dataset = read_dataset(make(tmp_path))
    assert outline(dataset) == [(3, True, True), (2, False, True)]
    for name, role in (("obs", "observations"), ("actions", "actions"), ("rewards", "rewards")):
        assert (
            np.concatenate([getattr(e, role) for e in dataset.episodes]).ravel().tolist() == FLAT[name].ravel().tolist()
        )
    lacks_finals = make in (old_d3rlpy, d3rlpy, minari_without_final_observations, spreadsheet)
    assert dataset.dropped == lacks_finals
    assert lacks_finals or dataset.episodes[1].final_observation.tolist() == [12, 12.5]


def test_a_done_at_the_horizon_is_a_time_out(tmp_path):
    np.savez(tmp_path / "data.npz", **{name: column for name, column in FLAT.items() if name != "truncated"})
    dataset = read_dataset(tmp_path / "data.npz", horizon=3)
    assert outline(dataset) == [(3, False, True), (2, True, True)]
    assert "does not tell time-outs" in dataset.notes[0]


def test_nothing_pickled_is_loaded(tmp_path):
    np.savez(tmp_path / "data.npz", **FLAT | {"obs": np.array([{}] * 5)})
    (tmp_path / "buffer.pkl").touch()
    for path in (tmp_path / "data.npz", tmp_path / "buffer.pkl", rllib(tmp_path, obs="BCJNGGhA")):
        with pytest.raises(BadInput, match="pickle"):
            read_dataset(path)


def test_inspect_says_what_it_made_of_each_kind_of_file(tmp_path):
    report = rig.spar("inspect", old_d3rlpy(tmp_path), "--json").json
    assert (report["episodes"], report["steps"], report["mean_return"], len(report["notes"])) == (2, 5, 7.625, 2)
    (log := tmp_path / "log.csv").write_text("age,f_1,f_2,item,click\n30,0,1,2,1\n40,1,0,0,0\n")
    assert "--column" in rig.spar("inspect", log).stderr
    flags = ["--column=observation=age,f_*", "--column=action=item", "--column=reward=click", "--horizon=1", "--json"]
    report = rig.spar("inspect", log, *flags).json
    assert (report["episodes"], report["observation_shape"], report["mean_return"], report["dropped"]) == (
        2,
        [3],
        0.5,
        0,
    )
    (monitor := tmp_path / "0.monitor.csv").write_text(
        '#{"t_start": 1.5, "env_id": "CartPole-v1"}\nr,l,t\n9.0,9,0.1\n12.0,12,0.2\n'
    )
    assert "10.5" in rig.spar("inspect", monitor).stdout
    assert rig.spar("inspect", tasks.save(tasks.threshold(0), tmp_path / "p.onnx"), "--json").json["choices"] == 2


def test_logs_may_be_a_data_set_only_if_it_has_propensities(tmp_path):
    policy = tasks.save(tasks.linear(np.eye(2), output="logits"), tmp_path / "policy.onnx")
    flags = ["--floor", 5, "--return-range", 0, 20, "--exploration", "epsilon_greedy:1", "--json"]
    assert rig.spar("certify", policy, "--logs", rllib(tmp_path), *flags).json["mean"] == pytest.approx(7.625)
    assert "no propensities" in rig.spar("certify", policy, "--logs", npz(tmp_path), *flags).stderr
