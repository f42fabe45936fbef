"""HDF5 files, from D4RL, d3rlpy and Minari."""

import io
from dataclasses import replace
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from spar.arrays import Array
from spar.data import steps
from spar.data.dataset import Dataset
from spar.data.parts import Layout
from spar.episodes import Episode, Episodes
from spar.system.files import write_durably


def read(path: Path, horizon: int | None, limit: int | None = None) -> Dataset:
    """`limit` is the length at which the task timed out, if that is known."""
    with h5py.File(path, "r") as file:
        if "num_episodes" in file and "columns" in file:
            episodes = [_d3rlpy(file, number) for number in range(int(file["num_episodes"][()]))]
            return Dataset(Episodes.of(list(filter(len, episodes))), "d3rlpy").without_cut_offs(horizon)
        if numbers := sorted(int(name[8:]) for name in file if name.startswith("episode_") and name[8:].isdigit()):
            episodes, first = [_minari(file, f"episode_{number}") for number in numbers], file[f"episode_{numbers[0]}"]
            dataset = Dataset(Episodes.of(list(filter(len, episodes))), "Minari", layout=_layout(first["observations"]))
            return dataset.without_cut_offs(horizon, limit)
        names = steps.roles_among(list(file))
        columns = {role: _array(file[name]) for role, name in names.items()}
        layout = _layout(file[names["observation"]])
        notes = steps.unread(name for name in file if name not in names.values())
    dataset = steps.as_dataset(columns, horizon, "d3rlpy" if "episode_end" in columns else "D4RL")
    return replace(dataset, layout=layout).noting(*notes)


def _layout(node: Any) -> Layout:
    return tuple((name, _array(node[name])[0].size) for name in _keys(node)) if isinstance(node, h5py.Group) else ()


def _keys(group: Any) -> list[str]:
    """The keys sorted by name, except that Minari's tuple members (`_index_0` and so on) sort by number."""
    return sorted(group, key=lambda name: f"_index_{name[7:]:0>9}" if name.startswith("_index_") else name)


def _array(node: Any) -> Array:
    if isinstance(node, h5py.Group):
        return steps.joined([_array(node[name]) for name in _keys(node)])
    return np.asarray(node[()])


def _d3rlpy(file: Any, number: int) -> Episode:
    name = f"observations_{number}"
    parts = takewhile(file.__contains__, (f"{name}_{part}" for part in count()))
    columns = {
        "observation": _array(file[name]) if name in file else steps.joined([_array(file[part]) for part in parts]),
        "action": _array(file[f"actions_{number}"]),
        "reward": _array(file[f"rewards_{number}"]),
    }
    return steps.one_episode(columns, bool(file[f"terminated_{number}"][()]), True, f"episode {number}")


def _minari(file: Any, name: str) -> Episode:
    group = file[name]
    terminated, truncated = (bool(group[flags][-1:].any()) for flags in ("terminations", "truncations"))
    columns = {role: _array(group[f"{role}s"]) for role in steps.REQUIRED}
    return steps.one_episode(columns, terminated, terminated or truncated, name)


def write_d4rl(path: Path, episodes: list[Episode]) -> None:
    """Writes complete episodes, each of which needs its final observation."""
    lasts = [np.arange(len(episode)) == len(episode) - 1 for episode in episodes]
    with h5py.File(content := io.BytesIO(), "w") as file:
        for name in ("observations", "actions", "rewards"):
            file[name] = np.concatenate([getattr(episode, name) for episode in episodes])
        file["next_observations"] = np.concatenate(
            [np.concatenate([e.observations[1:], np.asarray(e.final_observation)[None]]) for e in episodes]
        )
        terminals = np.concatenate([last & e.terminated for last, e in zip(lasts, episodes, strict=True)])
        file["terminals"], file["timeouts"] = terminals, np.concatenate(lasts) & ~terminals
    write_durably(path, content.getvalue())
