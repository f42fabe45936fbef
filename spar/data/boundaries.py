"""Finding where episodes begin and end, in columns with a row for each step."""

from dataclasses import dataclass

import numpy as np

from spar.arrays import Array
from spar.errors import BadInput

Columns = dict[str, Array]
_CHANCE = 1e-3


@dataclass(frozen=True)
class Cut:
    columns: Columns
    """The columns, with each episode's rows together and a vector environment's reset rows removed."""
    starts: Array
    stops: Array
    terminal: Array
    complete: Array
    notes: list[str]


def cut(columns: Columns, horizon: int | None) -> Cut:
    """Episodes come in the order of their first rows."""
    notes: list[str] = []
    columns, group_ends = _grouped(columns | {"row": np.arange(len(columns["reward"]))})
    if len(resets := _reset_rows(columns, group_ends, horizon, notes)):
        kept = np.delete(np.arange(len(group_ends)), resets)
        group_ends[resets - 1] |= group_ends[resets]
        columns, group_ends = {role: column[kept] for role, column in columns.items()}, group_ends[kept]
    rows, jumps = len(group_ends), _jumps(columns)
    ends = _ends(columns, group_ends, jumps, horizon, notes)
    terminated = columns.get("terminated", columns.get("done", np.zeros(rows, bool)))
    if "terminated" not in columns and "truncated" in columns:
        terminated = terminated & ~columns["truncated"]
    unsure = "done" in columns and not {"terminated", "truncated"} & columns.keys()
    if unsure:
        limit = f"one at step {horizon:,} as a time-out, and any other" if horizon else "each"
        notes.append(f"It does not tell time-outs from terminal states. Of its ends, spar takes {limit} as terminal.")

    stops = np.union1d(np.flatnonzero(ends | jumps | group_ends), [rows - 1]) + 1
    starts = np.append(0, stops[:-1])
    if "step" in columns:
        _require_in_order(columns, stops)
    full, fresh = stops - starts == horizon, np.append(True, ends | group_ends)
    if horizon and (beyond := int(np.maximum(stops - starts - horizon, 0).sum())):
        notes.append(f"Steps beyond the horizon of {horizon:,}, whose rewards are in no return: {beyond:,}.")
    terminal = terminated[stops - 1] & ~(full & unsure)
    complete = fresh[starts] & (ends[stops - 1] | (stops - starts >= (horizon or np.inf)))
    order = np.argsort(columns["row"][starts], kind="stable")
    return Cut(columns, starts[order], stops[order], terminal[order], complete[order], notes)


def _grouped(columns: Columns) -> tuple[Columns, Array]:
    """Groups the rows by episode or environment. Returns the columns, and a mask of each group's last row."""
    rows, keys = len(columns["reward"]), [columns[role] for role in ("environment", "episode_id") if role in columns]
    if not keys:
        return columns, np.zeros(rows, bool)
    key = keys[0] if len(keys) == 1 else _numbered(keys[0]) * rows + _numbered(keys[1])
    _, firsts, numbers = np.unique(key, return_index=True, return_inverse=True)
    if (np.diff(owners := firsts[numbers]) < 0).any():
        order = np.argsort(owners, kind="stable")
        columns, owners = {role: column[order] for role, column in columns.items()}, owners[order]
    return columns, np.append(np.diff(owners) != 0, True)


def _numbered(labels: Array) -> Array:
    return np.unique(labels, return_inverse=True)[1]


def _marked(columns: Columns) -> Array:
    marked = np.zeros(len(columns["reward"]), bool)
    for role in {"terminated", "truncated", "done"} & columns.keys():
        marked |= columns[role]
    return marked


def _reset_rows(columns: Columns, group_ends: Array, horizon: int | None, notes: list[str]) -> Array:
    """Gymnasium's vector environments answer the call after an end with a reset: no action, and a reward of 0."""
    marked, rewards, none = _marked(columns), columns["reward"], np.zeros(0, int)
    after = np.flatnonzero(marked[:-1]) + 1
    firsts = np.append(0, np.flatnonzero(group_ends[:-1]) + 1)
    if "episode_id" not in columns:
        after = after[~group_ends[after - 1]]
    elif (copies := columns.get("environment")) is not None:  # the reset may carry either episode's id
        after = after[copies[after] == copies[after - 1]]
    if not len(after) or "episode_end" in columns or rewards[after].any() or marked[after].any():
        return none
    following = columns.get("next_observation")
    if following is not None and (following[after - 1] != columns["observation"][after]).any():
        return none
    lengths = np.diff(np.flatnonzero(marked), prepend=-1)
    one_longer = np.sum(lengths == lengths.max()) > 1 and lengths.max() == (horizon or lengths[0]) + 1
    # A task whose first reward is always 0 also has one in the very first row.
    by_chance = np.mean(np.delete(rewards, after) == 0) ** len(after) > _CHANCE or not rewards[firsts[0]]
    if by_chance and not (one_longer and (following is not None or horizon)):
        if following is not None:
            notes.append("Each episode begins where the last led, with a reward of 0. If that is a reset, drop it.")
        return none
    notes.append(f"Rows that are dropped, as they are a vector environment's resets and not steps: {len(after):,}.")
    return after


def _ends(columns: Columns, group_ends: Array, jumps: Array, horizon: int | None, notes: list[str]) -> Array:
    """The rows at which an episode came to its own end."""
    marked = _marked(columns)
    if "episode_end" in columns:
        if early := int((marked & ~columns["episode_end"]).sum()):
            notes.append(f"Terminal flags that are ignored, because episode_terminals goes on past them: {early:,}.")
        return columns["episode_end"]
    if "episode_start" in columns:
        next_starts = np.append(columns["episode_start"][1:], False)
        return np.asarray(marked | next_starts & ~(group_ends & ("episode_id" not in columns)))
    if {"truncated", "done"} & columns.keys():
        return marked
    if "episode_id" in columns:
        return np.asarray(marked | group_ends)
    if "next_observation" in columns:
        return np.asarray(marked | (jumps & ~group_ends))
    if horizon is None:
        if not marked.any():
            raise BadInput("it marks no episode's end. Give it `timeouts` or `episode_id`, or set --horizon.")
        notes.append("It marks no time-outs. If there were any, episodes have run together: set --horizon.")
        return marked
    rows = np.arange(len(marked))
    starts = np.maximum.accumulate(np.where(np.roll(marked | group_ends, 1), rows, 0))
    return np.asarray(marked | ((rows - starts + 1) % horizon == 0))


def _jumps(columns: Columns) -> Array:
    """A mask of the rows whose next observation is not the observation in the next row."""
    jumps = np.zeros(len(columns["reward"]), bool)
    if (following := columns.get("next_observation")) is not None:
        observations = columns["observation"]
        if following.dtype != observations.dtype:
            following, observations = following.astype(np.float32), observations.astype(np.float32)
        jumps[np.flatnonzero(following[:-1] != observations[1:]) // following[0].size] = True
    return jumps


def _require_in_order(columns: Columns, stops: Array) -> None:
    backwards = np.setdiff1d(np.flatnonzero(np.diff(columns["step"]) <= 0) + 1, stops)
    for row in columns["row"][backwards][:1]:
        raise BadInput(
            f"the step in row {row + 1} does not follow the one before in its episode. Sort the rows, drop repeated "
            "ones, and give each episode its own episode_id or name its copy with --column environment=NAME."
        )
