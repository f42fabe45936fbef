"""NumPy archives: an array for each column, in which episodes may also be marked by an array of indices."""

from pathlib import Path

import numpy as np

from spar.arrays import Array
from spar.data import steps
from spar.data.boundaries import Columns
from spar.data.dataset import Dataset
from spar.errors import BadInput

_INDICES = ("indices", "episode_ends", "episode_starts", "episode_lengths", "traj_lengths")


def read(path: Path, horizon: int | None) -> Dataset:
    if path.suffix.lower() == ".npy":
        raise BadInput("it is one array. Save observations, actions, rewards and terminals with numpy.savez.")
    with np.lib.npyio.NpzFile(path.open("rb"), own_fid=True, allow_pickle=False) as archive:
        names = steps.roles_among(archive.files)
        columns = {role: archive[name] for role, name in names.items()}
        count = len(np.atleast_1d(columns["reward"]))
        marks = {name: archive[name] for name in _INDICES if name in archive.files}
        marks = {name: own for name, own in marks.items() if own.shape != (count,) or name.endswith("lengths")}
        notes = steps.unread(name for name in archive.files if name not in (*names.values(), *marks))
    for name, indices in list(marks.items())[:1]:
        columns = _marked(columns, _stops(name, indices, count))
    return steps.as_dataset(columns, horizon, "NumPy archive").noting(*notes)


def _stops(name: str, indices: Array, count: int) -> Array:
    """The row after each episode's last."""
    if indices.ndim != 1 or (indices.size and indices.dtype.kind not in "iu"):
        raise BadInput(f"{name} must be a list of whole numbers.")
    stops = np.cumsum(indices) if name.endswith("lengths") else indices.astype(int)
    if name == "episode_ends" and stops[-1:].tolist() == [count - 1]:
        stops = stops + 1  # they are the last rows themselves
    elif name in ("indices", "episode_starts"):
        stops = np.append(stops[stops[:1].tolist() == [0] :], count)
    if (np.diff(stops, prepend=0) <= 0).any() or stops[-1:].tolist() != [count]:
        raise BadInput(f"{name} must divide its {count:,} steps into episodes, in order.")
    return np.asarray(stops)


def _marked(columns: Columns, stops: Array) -> Columns:
    """As imitation writes them, there may be one more observation and one flag for each episode."""
    count, observations = stops[-1], columns["observation"]
    ends = np.isin(np.arange(count), stops - 1)
    marked = {role: own for role, own in columns.items() if role != "episode_start"} | {"episode_end": ends}
    if len(observations) == count + len(stops):
        rows = np.delete(np.arange(len(observations)), stops + np.arange(len(stops)))
        marked |= {"observation": observations[rows], "next_observation": observations[rows + 1]}
    for role in {*steps.FLAGS} & marked.keys():
        if len(marked[role]) == len(stops) != count:
            marked[role] = ends & np.repeat(marked[role] != 0, np.diff(stops, prepend=0))
    return marked
