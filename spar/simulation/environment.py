"""Making the user's simulator, and reading its spaces."""

import importlib
import logging
import math
import sys
from contextlib import closing
from functools import cache
from pathlib import Path
from typing import Any

import gymnasium

from spar.errors import BadInput, first_line, require_extra
from spar.policy.actions import KINDS
from spar.policy.spec import Parts, Spaces
from spar.task import Task

Env = gymnasium.Env[Any, Any]


def _parts(env: Env) -> Parts:
    space = getattr(env, "observation_space", None)
    named = sorted(space.items()) if isinstance(space, gymnasium.spaces.Dict) else []
    parts = tuple((name, part.shape) for name, part in named if part.shape is not None)
    return parts if len(parts) == len(named) else ()


def make_env(task: Task, folder: Path) -> Env:
    """A `module:factory` is looked for on the path, then in `folder` and in the current directory."""
    if task.env is None:
        raise BadInput("This needs a simulator: give --env, or task.env in spar.toml.")
    module, _, name = task.env.rpartition(":")
    if module:
        sys.path += [place for place in (str(folder), str(Path.cwd())) if place not in sys.path]
    elif name in gymnasium.registry and "mujoco" in str(gymnasium.registry[name].entry_point):
        require_extra("mujoco", "mujoco")
        importlib.import_module("mujoco").set_mju_user_warning(_mujoco_warning)
    try:
        if module and name.isidentifier():
            env: Env = getattr(importlib.import_module(module), name)(**task.env_kwargs)
            return env
        return gymnasium.make(task.env, max_episode_steps=task.horizon, disable_env_checker=True, **task.env_kwargs)
    except Exception as error:
        raise BadInput(f"Cannot make the task {task.env}: {first_line(error)}") from None


@cache
def _mujoco_warning(message: str) -> None:
    """Left alone, MuJoCo repeats itself and writes a log into the current folder. Deprecations are Gymnasium's."""
    if "deprecated" not in message:
        logging.getLogger(__name__).warning("MuJoCo: %s", message)


def spaces_of(task: Task, folder: Path) -> Spaces:
    with closing(make_env(task, folder)) as env:
        return spaces_in(env, task)


def spaces_in(env: Env, task: Task) -> Spaces:
    if not hasattr(env, "observation_space") or not hasattr(env, "action_space"):
        raise BadInput(f"{task.env} must make a Gymnasium environment, and made a {type(env).__name__}.")
    parts, actions = _parts(env), env.action_space
    order = tuple(env.observation_space) if parts else ()  # type: ignore[arg-type]
    shape = (sum(math.prod(sizes) for _, sizes in parts),) if parts else env.observation_space.shape
    if shape is None:
        raise BadInput(f"{task.env} must observe an array or a Dict of arrays; wrap it in FlattenObservation.")
    base = Spaces(observation_shape=shape, parts=parts, gymnasium_order=order)
    if not (spaces := next(filter(None, (kind.of_gymnasium(base, actions) for kind in KINDS)), None)):
        raise BadInput(f"{task.env} must take a Box action, or a Discrete one counted from 0, not {actions}.")
    return spaces
