"""A table's observations and actions where they are not plain numbers: text, categories, or lists of any length."""

from typing import Any

import numpy as np

from spar.arrays import Array
from spar.data.cells import Column, Table, holds_lists, holds_text, is_number, is_string
from spar.data.parts import slot_of
from spar.data.rllib import PICKLED
from spar.errors import BadInput, about, listed
from spar.feature_types import TEXT, Feature
from spar.features import batch_of, objects
from spar.policy.observations import column_of, features_from
from spar.policy.spec import Spaces

_LZ4 = "BCJNGG"
"""How an LZ4 frame begins in base64."""


def features_for(table: Table, spaces: Spaces, ordered: bool) -> Array:
    """Each feature takes the columns of its name. `ordered` says that the user has stated the inputs' order."""
    columns, names = table.columns["observation"], spaces.names
    slots = {name: slot for name in columns if (slot := slot_of(name, names))}
    needed = [own for own in spaces.features if own.fill is None]
    filling = {
        key: sorted((n for n in slots if slots[n][0] == at), key=slots.__getitem__) for at, key in enumerate(names, 1)
    }
    if not slots and (len(needed) == 1 or (ordered and len(columns) == len(needed))):
        filling |= {own.name: [*columns] if len(needed) == 1 else [[*columns][at]] for at, own in enumerate(needed)}
    if missing := [own.name for own in needed if not filling[own.name]]:
        raise BadInput(
            f"{table.path}: the policy takes {listed(missing)}, and the observation has only the columns "
            f"{listed(columns)}. Name the columns after its inputs, or list them with --column observation=…"
        )
    found = {
        own.name: _column(table, own, {n: columns[n] for n in filling[own.name]})
        for own in spaces.features
        if filling[own.name]
    }
    with about(table.path):
        return features_from(found, spaces)


def features_in(table: Table) -> Array | None:
    """With no policy to go by: a feature for each column, if any of them is text or a list that varies in length."""
    columns = table.columns["observation"]
    lists = {
        name: table.values_in(name, own)
        for name, own in columns.items()
        if holds_lists(own) and (holds_text(own) or _varies(table, name, own))
    }
    texts = {name for name, own in columns.items() if holds_text(own)}
    for name in (name for name in texts if str(columns[name][0]).startswith(_LZ4)):
        raise BadInput(f"{table.path}: {name} {PICKLED}")
    if not lists and not texts:
        return None

    def cells(name: str, column: Column) -> Array:
        if name in texts or holds_lists(column):
            return objects(lists.get(name) or table.values_in(name, column, lists=name not in texts))
        return table.numbers_in(name, column)

    return batch_of({name: cells(name, column) for name, column in columns.items()})


def actions_in(table: Table, shape: tuple[int, ...] | None = None, *, text: bool = False) -> Array:
    """Numbers, unless they are words or are known to be `text`."""
    name, column = next(iter(table.columns["action"].items()))
    if not (text or (shape is None and holds_text(column))):
        return table.arrays("action", shape)
    if not holds_lists(column):
        return np.column_stack(
            [objects([str(cell).strip() for cell in own.to_pylist()]) for own in table.columns["action"].values()]
        )
    lists = table.values_in(name, column)
    width = shape[0] if shape else max(map(len, lists))
    return np.array([[*own[:width], *[""] * (width - len(own))] for own in lists], object)


def _varies(table: Table, name: str, column: Column) -> bool:
    """A few rows of another length among many are mistakes, and are refused as such."""
    lengths = [len(cell) if isinstance(cell, list) else -1 for cell in table.values_in(name, column[:1000])]
    return len({*lengths}) > 2 and -1 not in lengths


def _column(table: Table, feature: Feature, columns: dict[str, Column]) -> Array:
    parts = [_values(table, feature, name, column, alone=len(columns) == 1) for name, column in columns.items()]
    values: Any = parts[0] if len(parts) == 1 else [list(row) for row in zip(*parts, strict=True)]
    try:
        return column_of(feature, values)
    except BadInput:
        for row in range(len(values)):
            with about(f"{table.path}, row {row + 1}"):
                column_of(feature, values[row : row + 1])
        raise


def _values(table: Table, feature: Feature, name: str, column: Column, alone: bool) -> Any:
    if alone and not feature.single:
        return table.values_in(name, column)
    if feature.dtype != TEXT:
        return table.numbers_in(name, column)
    cells = table.values_in(name, column, lists=False)
    return cells if is_string(column) or not is_number(column) else [None if own is None else str(own) for own in cells]
