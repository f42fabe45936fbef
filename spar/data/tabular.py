"""A table with a row for each step."""

from collections.abc import Mapping, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

import numpy as np

from spar.arrays import Array
from spar.data import steps
from spar.data.cells import Table
from spar.data.dataset import Dataset
from spar.data.table_features import actions_in, features_in
from spar.data.tables import read_table
from spar.errors import BadInput, about


def read(path: Path, horizon: int | None, mapping: Mapping[str, str], parts: Sequence[str] = ()) -> Dataset:
    optional = [role for role in steps.NAMES if role not in steps.REQUIRED]
    table, columns = read_table(path, steps.REQUIRED, optional, mapping, steps.NAMES, parts=parts), {}
    notes = list(steps.unread(table.unread))
    columns["action"], features = actions_in(table), features_in(table)
    columns["observation"] = table.arrays("observation") if features is None else features
    if "next_observation" in table.columns and features is None:
        columns["next_observation"] = table.arrays("next_observation")
    for role in table.columns.keys() - {*steps.WIDE, "position"}:
        columns[role] = table.episodes(role) if role in steps.LABELS else table.numbers(role)
    if positions_in(table, horizon) is not None:
        columns.pop("episode_id", None)
        notes.append("Each row is one position of a slate, and counts as a decision.")
    elif (own := table.columns.get("position")) and not own.keys() & table.columns["observation"].keys():
        notes[:] = steps.unread([*table.unread, *own])
    if (actions := columns["action"]).shape[1:] == (1,) and (
        actions.dtype == object or (actions == actions.round()).all()
    ):
        columns["action"] = actions[:, 0] if actions.dtype == object else actions[:, 0].astype(np.int64)
    if horizon == 1 and not {"terminated", "done"} & columns.keys():  # a single decision has nothing after it
        columns["terminated"] = np.ones(len(table), bool)
    if lerobot := (path / "meta" / "info.json").exists() and "episode_id" in columns:
        columns["episode_end"] = np.diff(columns["episode_id"], append=-1) != 0
    with about(path):
        dataset = steps.as_dataset(columns, horizon, "LeRobot" if lerobot else "table")
    return replace(dataset, layout=table.layout("observation") if features is None else ()).noting(*notes)


def positions_in(table: Table, horizon: int | None) -> Array | None:
    """Each row's position in a slate. Elsewhere a column of that name is something else, such as a robot's."""
    if horizon == 1 and "position" in table.columns:
        with suppress(BadInput):
            if np.isin(positions := table.numbers("position"), np.arange(65)).all():
                return positions.astype(int)
    return None
