"""A table with a row for each step."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

import numpy as np

from spar.data import steps
from spar.data.dataset import Dataset
from spar.data.tables import read_table
from spar.errors import about


def read(path: Path, horizon: int | None, mapping: Mapping[str, str]) -> Dataset:
    optional = [role for role in steps.NAMES if role not in steps.REQUIRED]
    table, columns = read_table(path, steps.REQUIRED, optional, mapping, steps.NAMES), {}
    for role in table.columns:
        if role in steps.LABELS:
            columns[role] = table.episodes(role)
        else:
            columns[role] = table.arrays(role) if role in steps.WIDE else table.numbers(role)
    if (actions := columns["action"]).shape[1:] == (1,) and (actions == actions.round()).all():
        columns["action"] = actions[:, 0].astype(np.int64)
    if horizon == 1 and not {"terminated", "done"} & columns.keys():  # a single decision has nothing after it
        columns["terminated"] = np.ones(len(table), bool)
    with about(path):
        dataset = steps.as_dataset(columns, horizon, "table")
    return replace(dataset, layout=table.layout("observation")).noting(*steps.unread(table.unread))
