"""What clients send, as arrays that fit the policy."""

from collections.abc import Collection, Sequence
from typing import Any

import numpy as np

from spar.arrays import Array
from spar.errors import BadInput
from spar.policy.masks import find_mask
from spar.policy.observations import fitted, observations_of
from spar.policy.runner import Runner
from spar.policy_server.engine.steps import Invalid, Rejection


def observations_for(runner: Runner, given: Sequence[Any], cast: bool = True) -> Array:
    """With `cast`, in the graph's own type, which they must fit."""
    try:
        return _observations(runner, given, cast)
    except Rejection as rejection:
        if len(given) == 1:
            rejection.row = 0
            raise
    # Find the row at fault. There may be none, if some are named parts and some are vectors.
    rows: list[Array] = []
    try:
        for observation in given:
            rows.append(_observations(runner, [observation], cast))
    except Rejection as rejection:
        rejection.row = len(rows)
        raise
    return np.concatenate(rows)


def masks_for(runner: Runner, given: Sequence[Any], observations: Sequence[Any]) -> Array | None:
    """A mask may also come as a part of the observation."""
    size = runner.actions.mask_size
    if size and runner.spec.spaces.names:
        pairs = zip(given, observations, strict=True)
        given = [find_mask(row, {}, None) if mask is None else mask for mask, row in pairs]
    if given.count(None) == len(given):
        return None
    for row, mask in enumerate(given):
        if mask is not None and not size:
            raise Invalid("action_mask: needs a policy with a known number of discrete actions", row)
        if mask is not None and not (
            isinstance(mask, Collection) and len(mask) == size and {*map(type, mask)}.isdisjoint((list, str))
        ):
            raise Invalid(f"action_mask: must have {size} entries, and allow at least one", row)
    masks = np.array([[True] * (size or 0) if mask is None else mask for mask in given], bool)
    for row in np.flatnonzero(~runner.actions.leaves_a_choice(masks)).tolist():
        each = " in each branch" * bool(runner.spec.spaces.components)
        raise Invalid(f"action_mask: must have {size} entries, and allow at least one{each}", row)
    return masks


def _observations(runner: Runner, given: Sequence[Any], cast: bool) -> Array:
    try:
        observations = observations_of(given, runner.spec.spaces)
        if observations.dtype.names or not cast:
            return observations
        if runner.spec.spaces.parts:
            for name, rows in runner.graph.inputs_of(observations).items():
                fitted(rows, runner.graph.session.inputs[name].dtype)
        return fitted(observations, np.dtype(float) if runner.spec.taken else runner.dtype)
    except BadInput as error:
        raise Invalid(str(error)) from None
