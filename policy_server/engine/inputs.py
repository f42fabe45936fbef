"""What clients send, as arrays that fit the policy."""

from collections.abc import Sequence
from functools import cache
from typing import Any

import numpy as np

from spar.arrays import Array
from spar.policy.graph import split
from spar.policy.masks import find_mask, mask_key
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
    n_actions = runner.actions.mask_size
    if n_actions and runner.parts:
        pairs = zip(given, observations, strict=True)
        given = [find_mask(row, {}, None) if mask is None else mask for mask, row in pairs]
        given = [mask if mask is None else _shaped([mask], (n_actions,), "action_mask")[0].tolist() for mask in given]
    if given.count(None) == len(given):
        return None
    for row, mask in enumerate(given):
        if mask is not None and not n_actions:
            raise Invalid("action_mask: needs a policy with a known number of discrete actions", row)
        if mask is not None and (len(mask) != n_actions or not any(mask)):
            raise Invalid(f"action_mask: must have {n_actions} entries, and allow at least one", row)
    return np.array([[True] * (n_actions or 0) if mask is None else mask for mask in given], bool)


def _observations(runner: Runner, given: Sequence[Any], cast: bool) -> Array:
    spec, parts = runner.spec, runner.spec.spaces.parts
    if parts and isinstance(given[0], dict):
        names = dict(parts).keys()
        if not all(isinstance(row, dict) and names in (row.keys(), row.keys() - {mask_key(row)}) for row in given):
            raise Invalid(f"observation: must have the parts {', '.join(dict(parts))}")
        pieces = [_shaped([row[name] for row in given], shape, f"observation.{name}") for name, shape in parts]
        observations = np.concatenate([piece.reshape(len(given), -1) for piece in pieces], axis=1)
    else:
        observations = _shaped(given, spec.spaces.observation_shape, "observation")
    if not cast:
        return observations
    if len(spec.inputs) == len(parts):
        for name, piece in zip(spec.inputs, split(observations, parts), strict=True):
            _cast(piece, runner.graph.session.inputs[name].dtype)
    return _cast(observations, runner.dtype)


def _shaped(given: Sequence[Any], shape: tuple[int, ...], name: str) -> Array:
    try:
        array = np.array(given, None if isinstance(given[0], np.ndarray) else np.float64)
    except (ValueError, TypeError):
        raise Invalid(f"{name}: must be numbers of shape {list(shape)}") from None
    if array.shape[1:] != shape:
        raise Invalid(f"{name}: has shape {list(array.shape[1:])}, and the policy takes {list(shape)}")
    return array


def _cast(array: Array, dtype: np.dtype[Any]) -> Array:
    if array.dtype == dtype and dtype.itemsize < 8 and dtype.kind != "f":
        return array
    if np.count_nonzero(np.abs(array) <= _largest(dtype)) == array.size:  # a comparison with NaN is false
        if dtype.kind == "f":
            return array.astype(dtype, copy=False)
        with np.errstate(invalid="ignore"):
            if ((cast := array.astype(dtype)) == array).all():
                return cast
    raise Invalid(f"observation: must hold only finite numbers that fit {dtype}")


@cache
def _largest(dtype: np.dtype[Any]) -> np.float64:
    """Integers pass through float64, on their way here and into the log."""
    return np.float64(np.finfo(dtype).max if dtype.kind == "f" else 2**53 - 1)
