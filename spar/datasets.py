"""Offline data sets in D4RL's HDF5 layout."""

import io
from dataclasses import dataclass
from pathlib import Path

import h5py
import numpy as np

from spar.arrays import Array
from spar.episodes import Episode
from spar.errors import BadInput, first_line
from spar.files import write_durably
from spar.policy import Spaces
from spar.task import Task

_REQUIRED = ("observations", "actions", "rewards", "terminals")
_OPTIONAL = ("timeouts", "next_observations")


@dataclass(frozen=True)
class Dataset:
    episodes: list[Episode]

    @property
    def steps(self) -> int:
        return sum(map(len, self.episodes))

    @property
    def dropped(self) -> int:
        """Last steps that make no transition, because the file lacks the observation after them."""
        return sum(not episode.terminated and episode.final_observation is None for episode in self.episodes)

    def mean_return(self, task: Task) -> float | None:
        """Over whole episodes only."""
        returns = [episode.total(task) for episode in self.episodes if episode.whole]
        return float(np.mean(returns)) if returns else None

    def check_fit(self, spaces: Spaces) -> None:
        first = self.episodes[0]
        for name, found, wanted in (
            ("observations", first.observations.shape[1:], spaces.observation_shape),
            ("actions", first.actions.shape[1:], spaces.action_shape),
        ):
            if np.prod(found) != np.prod(wanted):
                raise BadInput(f"The data set's {name} have shape {list(found)}, and the task's {list(wanted)}.")
        if spaces.choices and not all(np.isin(e.actions, range(spaces.choices)).all() for e in self.episodes):
            raise BadInput(f"The data set's actions must be whole numbers from 0 to {spaces.choices - 1}.")


def read_d4rl(path: Path, horizon: int | None = None) -> Dataset:
    """`horizon` finds the time-outs of a file that marks them in no other way."""
    columns = _columns(path)
    observations, following = columns["observations"], columns.get("next_observations")
    terminals = columns["terminals"].astype(bool)
    ends = terminals | columns.get("timeouts", np.zeros(len(terminals))).astype(bool)
    breaks = np.zeros_like(ends)
    if following is not None:
        breaks[:-1] = (following[:-1] != observations[1:]).reshape(len(ends) - 1, following[0].size).any(axis=1)
    if "timeouts" not in columns:
        ends |= breaks if following is not None else _time_limits(terminals, horizon)

    episodes = []
    start, from_the_start = 0, True
    for last in np.union1d(np.flatnonzero(ends | breaks), [len(ends) - 1]):
        rows = slice(start, last + 1)
        episodes.append(
            Episode(
                observations[rows],
                columns["actions"][rows],
                columns["rewards"][rows],
                final_observation=None if following is None else following[last].copy(),
                terminated=bool(terminals[last]),
                whole=from_the_start and (bool(ends[last]) or last + 1 - start == horizon),
            )
        )
        start, from_the_start = last + 1, bool(ends[last])
    return Dataset(episodes)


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


def _time_limits(terminals: Array, horizon: int | None) -> Array:
    if horizon is None:
        if not terminals.any():
            raise BadInput("The data set marks no episode's end. Give it a `timeouts` column, or set --horizon.")
        return np.zeros_like(terminals)
    rows = np.arange(len(terminals))
    starts = np.maximum.accumulate(np.where(np.roll(terminals, 1), rows, 0))
    return np.asarray((rows - starts + 1) % horizon == 0)


def _columns(path: Path) -> dict[str, Array]:
    if not path.is_file():
        raise BadInput(f"There is no data set file {path}.")
    try:
        with h5py.File(path, "r") as file:
            present = [name for name in _REQUIRED + _OPTIONAL if isinstance(file.get(name), h5py.Dataset)]
            columns = {name: np.asarray(file[name]) for name in present}
    except OSError as error:
        raise BadInput(f"{path} is not a readable HDF5 file: {first_line(error)}") from None
    if missing := [name for name in _REQUIRED if name not in columns]:
        raise BadInput(f"{path} lacks the column {', '.join(missing)}.")
    rows = len(np.atleast_1d(columns["observations"]))
    if not rows:
        raise BadInput(f"{path} holds no steps.")
    for name, column in columns.items():
        if column.dtype.kind not in "fiub":
            raise BadInput(f"{path}: {name} must hold numbers.")
        if column.shape[:1] != (rows,):
            raise BadInput(f"{path}: {name} has shape {list(column.shape)}, but there are {rows} observations.")
        if column.dtype.kind == "f" and not np.isfinite(column).all():
            row = np.argwhere(~np.isfinite(column))[0, 0]
            raise BadInput(f"{path}: {name} holds NaN or infinity, first in row {row}.")
        if name in ("rewards", "terminals", "timeouts"):
            if column.size != rows:
                raise BadInput(f"{path}: {name} must hold one number for each step.")
            columns[name] = column.reshape(rows)
    if columns.get("next_observations", columns["observations"]).shape != columns["observations"].shape:
        raise BadInput(f"{path}: next_observations and observations differ in shape.")
    return columns
