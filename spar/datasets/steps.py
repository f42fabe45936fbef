"""Cutting columns, with a row for each step, into episodes."""

from collections.abc import Collection
from itertools import repeat

import numpy as np

from spar.arrays import Array
from spar.datasets.dataset import Dataset
from spar.episodes import Episode
from spar.errors import BadInput

Columns = dict[str, Array]
NAMES = {
    "observation": ("observations", "obs", "state", "states"),
    "action": ("actions", "acts"),
    "reward": ("rewards", "rews"),
    "next_observation": ("next_observations", "next_obs", "new_obs", "next_state", "next_states"),
    "terminated": ("terminals", "terminal", "terminateds", "terminations"),
    "truncated": ("timeouts", "timeout", "truncateds", "truncations"),
    "done": ("dones",),
    "episode_end": ("episode_terminals",),
    "episode_start": ("episode_starts",),
    "episode_id": ("episode_ids", "eps_id", "episode"),
    "log_prob": ("action_logp",),
    "probability": ("action_prob",),
}
"""Each column's role, with the other names that it goes by. `done` is either of `terminated` and `truncated`."""
REQUIRED = ("observation", "action", "reward")
WIDE = ("observation", "action", "next_observation")
_FLAGS = ("terminated", "truncated", "done", "episode_end", "episode_start")


def roles_among(names: Collection[str]) -> dict[str, str]:
    found = {role: [name for name in (role, *others) if name in names] for role, others in NAMES.items()}
    if missing := [NAMES[role][0] for role in REQUIRED if not found[role]]:
        raise BadInput(f"it lacks the column {', '.join(missing)}. It has: {', '.join(names)[:200]}.")
    return {role: own[0] for role, own in found.items() if own}


def as_dataset(columns: Columns, horizon: int | None, source: str) -> Dataset:
    columns, notes = _checked(columns), list[str]()
    rows = len(columns["reward"])
    if not rows:
        raise BadInput("it holds no steps.")
    others = np.zeros(rows, bool)  # the next row belongs to another episode
    if "episode_id" in columns:
        _, firsts, numbers = np.unique(columns["episode_id"], return_index=True, return_inverse=True)
        if (np.diff(owners := firsts[numbers]) < 0).any():
            order = np.argsort(owners, kind="stable")
            columns, owners = {role: column[order] for role, column in columns.items()}, owners[order]
        others = np.append(np.diff(owners) != 0, True)
    observations, following = columns["observation"], columns.get("next_observation")
    jumps = _jumps(observations, following)
    ends = _ends(columns, others, jumps, horizon, notes)
    terminated = columns.get("terminated", columns.get("done", np.zeros(rows, bool)))
    if "terminated" not in columns and "truncated" in columns:
        terminated = terminated & ~columns["truncated"]
    unsure = "done" in columns and not {"terminated", "truncated"} & columns.keys()
    if unsure:
        limit = f"one at step {horizon:,} as a time-out, and any other" if horizon else "each"
        notes.append(f"It does not tell time-outs from terminal states. Of its ends, spar takes {limit} as terminal.")

    actions, rewards, log_probs = columns["action"], columns["reward"], _log_probs(columns)
    stops = np.union1d(np.flatnonzero(ends | jumps | others), [rows - 1]) + 1
    starts = np.append(0, stops[:-1])
    full, fresh = stops - starts == horizon, np.append(True, ends | others)
    terminal, whole = terminated[stops - 1] & ~(full & unsure), fresh[starts] & (ends[stops - 1] | full)
    finals = repeat(None) if following is None else following[stops - 1]
    spans = map(slice, starts.tolist(), stops.tolist())
    episodes = [
        Episode(
            observations[own],
            actions[own],
            rewards[own],
            final,
            fell,
            is_whole,
            log_probs=None if log_probs is None else log_probs[own],
        )
        for own, final, fell, is_whole in zip(spans, finals, terminal.tolist(), whole.tolist(), strict=False)
    ]
    return Dataset(episodes, source, tuple(notes))


def one_episode(columns: Columns, terminated: bool, whole: bool, name: str) -> Episode:
    """It may have an observation more than it has actions: the one after the last."""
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


def _ends(columns: Columns, others: Array, jumps: Array, horizon: int | None, notes: list[str]) -> Array:
    """The rows at which an episode came to its own end."""
    marked = np.zeros_like(others)
    for role in {"terminated", "truncated", "done"} & columns.keys():
        marked |= columns[role]
    if "episode_end" in columns:
        if early := int((marked & ~columns["episode_end"]).sum()):
            notes.append(f"Terminal flags that are ignored, because episode_terminals goes on past them: {early:,}.")
        return columns["episode_end"]
    if "episode_start" in columns:
        return np.asarray(marked | np.append(columns["episode_start"][1:], False))
    if {"truncated", "done"} & columns.keys():
        return marked
    if "episode_id" in columns:
        return np.asarray(marked | others)
    if "next_observation" in columns:
        return np.asarray(marked | jumps)
    if horizon is None:
        if not marked.any():
            raise BadInput("it marks no episode's end. Give it `timeouts` or `episode_id`, or set --horizon.")
        notes.append("It marks no time-outs. If there were any, episodes have run together: set --horizon.")
        return marked
    rows = np.arange(len(marked))
    starts = np.maximum.accumulate(np.where(np.roll(marked, 1), rows, 0))
    return np.asarray(marked | ((rows - starts + 1) % horizon == 0))


def _jumps(observations: Array, following: Array | None) -> Array:
    """The rows after which the file does not go on from where the step led."""
    jumps = np.zeros(len(observations), bool)
    if following is not None:
        if following.dtype != observations.dtype:
            following, observations = following.astype(np.float32), observations.astype(np.float32)
        jumps[np.flatnonzero(following[:-1] != observations[1:]) // following[0].size] = True
        # Elsewhere it equals an observation, and those have been checked.
        _require_finite("next_observation", following, np.append(np.flatnonzero(jumps), len(jumps) - 1))
    return jumps


def _log_probs(columns: Columns) -> Array | None:
    if "log_prob" in columns or "probability" not in columns:
        return columns.get("log_prob")
    if not (columns["probability"] > 0).all():
        raise BadInput("each probability must be over 0.")
    return np.asarray(np.log(columns["probability"]))


def _checked(columns: Columns) -> Columns:
    rows, checked = len(np.atleast_1d(columns["observation"])), {}
    for role, column in columns.items():
        if column.dtype.kind not in "fiub" and role != "episode_id":
            raise BadInput(f"each {role} must be numbers.")
        if column.shape[:1] != (rows,):
            raise BadInput(f"{role} has shape {list(column.shape)}, but there are {rows:,} observations.")
        if role not in WIDE and column.size != rows:
            raise BadInput(f"{role} must hold one number for each step.")
        if role != "next_observation":
            _require_finite(role, column)
        elif column.shape != columns["observation"].shape:
            raise BadInput("next observations and observations differ in shape.")
        checked[role] = (
            column if role in WIDE else column.reshape(rows) != 0 if role in _FLAGS else column.reshape(rows)
        )
    return checked


def _require_finite(role: str, column: Array, rows: Array | None = None) -> None:
    part = column if rows is None else column[rows]
    if column.dtype.kind == "f" and not np.isfinite(part).all():
        row = np.argwhere(~np.isfinite(column))[0, 0]
        raise BadInput(f"{role} holds NaN or infinity, first in row {row}.")
