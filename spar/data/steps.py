"""Cutting columns, with a row for each step, into episodes."""

from collections.abc import Collection, Iterable

import numpy as np

from spar.arrays import Array, spans
from spar.data.boundaries import Columns, cut
from spar.data.dataset import Dataset
from spar.episodes import Episode, Episodes
from spar.errors import BadInput, listed

NAMES = {
    "observation": ("observations", "obs", "state", "states"),
    "action": ("actions", "acts"),
    "reward": ("rewards", "rews", "next.reward"),
    "next_observation": ("next_observations", "next_obs", "new_obs", "next_state", "next_states"),
    "terminated": ("terminals", "terminal", "terminateds", "terminations"),
    "truncated": ("timeouts", "timeout", "truncateds", "truncations"),
    "done": ("dones", "next.done"),
    "episode_end": ("episode_terminals",),
    "episode_start": ("episode_starts",),
    "episode_id": ("episode_ids", "eps_id", "episode", "episode_index"),
    "environment": ("env_id", "env_idx", "env_index"),
    "step": ("timestep", "frame_index"),
    "log_prob": ("action_logp",),
    "probability": ("action_prob", "propensity_score", "pscore"),
    "position": (),
}
"""Each column's role, with the other names that it goes by. `done` is either of `terminated` and `truncated`."""
REQUIRED = ("observation", "action", "reward")
WIDE = ("observation", "action", "next_observation")
LABELS = ("episode_id", "environment")
FLAGS = ("terminated", "truncated", "done", "episode_end", "episode_start")


def roles_among(names: Collection[str]) -> dict[str, str]:
    found = {
        role: [name for name in (role, *others) if name in names]
        for role, others in NAMES.items()
        if role != "position"
    }
    if missing := [NAMES[role][0] for role in REQUIRED if not found[role]]:
        raise BadInput(f"it lacks the column {', '.join(missing)}. It has: {listed(names)}.")
    return {role: own[0] for role, own in found.items() if own}


def as_dataset(columns: Columns, horizon: int | None, source: str) -> Dataset:
    columns = _checked(columns)
    if not len(columns["reward"]):
        raise BadInput("it holds no steps.")
    found = cut(columns, horizon)
    columns, lengths, lasts = found.columns, found.stops - found.starts, found.stops - 1
    observations, following = columns["observation"], columns.get("next_observation")
    finals = np.broadcast_to(observations[0], (len(lasts), *observations.shape[1:]))
    if following is not None:
        finals = following[lasts]  # any other row equals an observation, and those have been checked
        _require_finite("next_observation", following, lasts)
    rows = slice(None) if (np.diff(found.starts) > 0).all() else spans(found.starts, lengths)
    log_probs, never = _log_probs(columns), np.zeros(len(lengths), bool)
    episodes = Episodes(
        *(observations[rows], columns["action"][rows], columns["reward"][rows]),
        *(None if log_probs is None else log_probs[rows], None),
        *(lengths, finals, never | (following is not None), found.terminal, found.complete, never, never),
    )
    dataset = Dataset(episodes, source, tuple(found.notes))
    return dataset.without_cut_offs(horizon, only_last=True) if "truncated" in columns else dataset


def unread(names: Iterable[str]) -> tuple[str, ...]:
    """A note of the columns that play no part."""
    return (f"Columns that are not read: {shown}.",) if (shown := listed(names, 300)) else ()


def one_episode(columns: Columns, terminated: bool, whole: bool, name: str) -> Episode:
    """Builds one episode. The columns may hold one more observation than actions, which is the final one."""
    observations, final = columns["observation"], None
    try:
        if len(observations) == len(columns["action"]) + 1:
            observations, final = observations[:-1], _checked({"observation": observations})["observation"][-1]
        columns = _checked(columns | {"observation": observations})
    except BadInput as error:
        raise BadInput(f"in {name}, {error}") from None
    return Episode(observations, columns["action"], columns["reward"], final, terminated, whole)


def joined(parts: list[Array]) -> Array:
    """An observation with several parts, as one vector for each step."""
    return np.concatenate([part.reshape(len(part), -1) for part in parts], axis=1)


def _log_probs(columns: Columns) -> Array | None:
    if "log_prob" in columns or "probability" not in columns:
        return columns.get("log_prob")
    if not (columns["probability"] > 0).all():
        raise BadInput("each probability must be over 0.")
    return np.asarray(np.log(columns["probability"]))


def _checked(columns: Columns) -> Columns:
    rows, checked = len(np.atleast_1d(columns["observation"])), {}
    for role, column in columns.items():
        if column.dtype.kind not in "fiub" + {"observation": "V", "action": "O"}.get(role, "") and role not in LABELS:
            raise BadInput(f"each {role} must be numbers.")
        if column.shape[:1] != (rows,):
            raise BadInput(f"{role} has shape {list(column.shape)}, but there are {rows:,} observations.")
        if role not in WIDE and column.size != rows:
            raise BadInput(f"{role} must hold one number for each step.")
        if role != "next_observation":
            _require_finite(role, column)
        elif column.shape != columns["observation"].shape:
            raise BadInput("next observations and observations differ in shape.")
        checked[role] = column if role in WIDE else column.reshape(rows) != 0 if role in FLAGS else column.reshape(rows)
    return checked


def _require_finite(role: str, column: Array, rows: Array | None = None) -> None:
    part = column if rows is None else column[rows]
    if column.dtype.kind == "f" and not np.isfinite(part).all():
        row = np.argwhere(~np.isfinite(column))[0, 0]
        raise BadInput(f"{role} holds NaN or infinity, first in row {row}.")
