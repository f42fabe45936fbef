"""HDF5 files, from D4RL, d3rlpy and Minari."""

import io
from itertools import count, takewhile
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from spar.arrays import Array
from spar.datasets import steps
from spar.datasets.dataset import Dataset
from spar.episodes import Episode
from spar.files import write_durably


def read(path: Path, horizon: int | None) -> Dataset:
    with h5py.File(path, "r") as file:
        if "num_episodes" in file and "columns" in file:
            return _of_episodes([_d3rlpy(file, number) for number in range(int(file["num_episodes"][()]))], "d3rlpy")
        if numbers := sorted(int(name[8:]) for name in file if name.startswith("episode_") and name[8:].isdigit()):
            return _of_episodes([_minari(file, f"episode_{number}") for number in numbers], "Minari")
        columns = {role: _array(file[name]) for role, name in steps.roles_among(list(file)).items()}
    return steps.as_dataset(columns, horizon, "d3rlpy" if "episode_end" in columns else "D4RL")


def _of_episodes(episodes: list[Episode], source: str) -> Dataset:
    return Dataset([episode for episode in episodes if len(episode)], source)


def _array(node: Any) -> Array:
    if isinstance(node, h5py.Group):
        return steps.joined([_array(node[name]) for name in sorted(node)])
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
    """Whole episodes, each with its final observation."""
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
