"""Matching a file's named columns with the parts of a policy's observation."""

import re
from collections.abc import Sequence
from itertools import accumulate, pairwise

import numpy as np

from spar.arrays import Array
from spar.errors import BadInput, listed
from spar.policy.masks import mask_key
from spar.policy.spec import Parts

Layout = tuple[tuple[str, int], ...]
"""The name and width of each column that a file's observation was joined from, in order."""


def column_order(layout: Layout, parts: Parts, ordered: bool, ignored: Sequence[str] = ()) -> Array | None:
    """Indices that bring a file's observation into the order of `parts`, or None if it is to be taken as it stands.

    Names decide wherever they match. Where they do not, `ordered` says that the user has stated the inputs' order.
    """
    if len(layout) < 2 or not parts:
        return None
    names, keys = [name for name, _ in layout], list(dict(parts))
    cells = [np.arange(*span) for span in pairwise(accumulate((width for _, width in layout), initial=0))]
    slots = [slot_of(name, keys) for name in names]
    own = [at for at, name in enumerate(names) if slots[at] or not (name == mask_key(names) or slot_of(name, ignored))]
    if {slot and slot[0] for slot in (slots[at] for at in own)} == set(range(1, len(keys) + 1)):
        return np.concatenate([cells[at] for at in sorted(own, key=lambda at: slots[at] or ())])
    starts = list(accumulate((int(np.prod(shape)) for _, shape in parts), initial=0))
    in_place = all(not p or starts[p[0] - 1] <= cell[0] < starts[p[0]] for p, cell in zip(slots, cells, strict=True))
    one_vector = not any(slots) and len({re.sub(r"\d+", "", name) for name in names}) == 1
    if one_vector or (ordered and in_place):
        return None
    raise BadInput(
        f"spar cannot tell which of the columns {listed(names)} holds each of {', '.join(keys)}. Name the "
        "columns after those, or list the graph's inputs in the columns' order as policy.inputs in spar.toml."
    )


def slot_of(column: str, keys: Sequence[str], prefixed: bool = True) -> tuple[int, int] | None:
    """For a column such as `goal`, `goal_0` or `obs.goal[0]`: its part, counted from 1, and its number in that."""
    column = re.sub(r"[- ]", "_", column.strip())  # as converters write the names of inputs
    for prefix in ("", r".*[_./]")[: 1 + prefixed]:
        for key in sorted(keys, key=len, reverse=True):
            if match := re.fullmatch(
                rf"{prefix}{re.escape(re.sub('[- ]', '_', key))}(?:[_.\[]?(\d+)\]?)?", column, re.IGNORECASE
            ):
                return keys.index(key) + 1, int(match[1] or 0)
    return None
