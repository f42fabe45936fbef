"""Making the user's simulator, and reading its spaces."""

import importlib
import inspect
import logging
import math
import sys
from contextlib import closing
from functools import cache
from pathlib import Path
from typing import Any

import gymnasium

from spar.errors import BadInput, first_line, require_extra
from spar.feature_types import Feature
from spar.policy.actions import spaces_of_gymnasium
from spar.policy.spec import Spaces
from spar.task import Task
from spar.vectors import single_space

Env = gymnasium.Env[Any, Any]
NATIVE_COPIES = 256


def make_env(task: Task, folder: Path, *, native: bool = False, seed: int | None = None) -> Env:
    """A `module:factory` is looked for on the path, then in `folder` and in the current directory.

    With `native`, a task that has a vector form of its own is made in that.
    """
    if task.env is None:
        raise BadInput("This needs a simulator: give --env, or task.env in spar.toml.")
    module, _, name = task.env.rpartition(":")
    if module:
        sys.path += [place for place in (str(folder), str(Path.cwd())) if place not in sys.path]
    elif name in gymnasium.registry and "mujoco" in str(gymnasium.registry[name].entry_point):
        require_extra("mujoco", "mujoco")
        importlib.import_module("mujoco").set_mju_user_warning(_mujoco_warning)
    try:
        if factory := _factory(task):
            env: Env = factory(**task.env_kwargs, **({} if seed is None else {"seed": seed}))
            return env
        if module:
            importlib.import_module(module)
        if (
            (spec := gymnasium.registry.get(name))
            and spec.vector_entry_point
            and (not spec.entry_point or (native and not task.env_kwargs))
        ):
            limit = {"max_episode_steps": task.horizon} if task.horizon else {}
            options = {"num_envs": NATIVE_COPIES} | limit | task.env_kwargs
            return gymnasium.make_vec(name, vectorization_mode="vector_entry_point", **options)  # type: ignore[return-value, arg-type]
        return gymnasium.make(task.env, max_episode_steps=task.horizon, disable_env_checker=True, **task.env_kwargs)
    except Exception as error:
        raise BadInput(f"Cannot make the task {task.env}: {first_line(error)}") from None


def takes_seed(task: Task) -> bool:
    """Whether the simulator's factory has a parameter `seed` that the task leaves open."""
    factory = _factory(task)
    return bool(factory and "seed" in inspect.signature(factory).parameters and "seed" not in task.env_kwargs)


def _factory(task: Task) -> Any:
    module, _, name = (task.env or "").rpartition(":")
    return getattr(importlib.import_module(module), name) if module and name.isidentifier() else None


@cache
def _mujoco_warning(message: str) -> None:
    """Left alone, MuJoCo repeats itself and writes a log into the current folder. Deprecations are Gymnasium's."""
    if "deprecated" not in message:
        logging.getLogger(__name__).warning("MuJoCo: %s", message)


def spaces_of(task: Task, folder: Path) -> Spaces:
    with closing(make_env(task, folder)) as env:
        return spaces_in(env, task)


def spaces_in(env: Env, task: Task) -> Spaces:
    if hasattr(env, "env_method"):
        raise BadInput(
            f"{task.env} makes a Stable-Baselines3 VecEnv. Return a Gymnasium environment, or a vector of them."
        )
    if not hasattr(env, "observation_space") or not hasattr(env, "action_space"):
        raise BadInput(f"{task.env} must make a Gymnasium environment, and made a {type(env).__name__}.")
    observations, actions = single_space(env, "observation"), single_space(env, "action")
    if not (spaces := spaces_of_gymnasium(_observed(observations, task), actions)):
        raise BadInput(
            f"{task.env} takes actions of {actions}. spar serves Box, Discrete, MultiDiscrete and MultiBinary, and a "
            "Dict or a Tuple of those."
        )
    return spaces.replace(negotiable=True)


def _observed(space: Any, task: Task) -> Spaces:
    """A part that spar cannot take counts as a list of no type, and stands in the way only of a policy that uses it."""
    if not (named := isinstance(space, gymnasium.spaces.Dict)) and space.shape is not None:
        return Spaces(observation_shape=space.shape)
    if not named and not isinstance(space, gymnasium.spaces.Text | gymnasium.spaces.Sequence):
        raise BadInput(
            f"{task.env} observes a {type(space).__name__}. spar takes an array, Text, a Sequence or a Dict of those, "
            "so wrap it in FlattenObservation."
        )
    parts = sorted(space.items()) if named else [("observation", space)]
    if any(part.shape is None for _, part in parts):
        features = (
            Feature(name=name, dtype="float64", shape=own.shape or (), ragged=own.shape is None) for name, own in parts
        )
        return Spaces(observation_shape=(), features=tuple(features))
    shapes = tuple((name, part.shape) for name, part in parts)
    return Spaces(
        observation_shape=(sum(math.prod(own) for _, own in shapes),), parts=shapes, gymnasium_order=tuple(space)
    )
