"""Simulators, and running a policy in them."""

import importlib
import logging
import math
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cache
from pathlib import Path
from typing import Any, Protocol

import gymnasium
import numpy as np

from spar.arrays import Array
from spar.distributions import Distribution
from spar.episodes import Episode
from spar.errors import BadInput, SimulatorFault, first_line, require_extra
from spar.policy import Parts, Spaces
from spar.task import Task

Env = gymnasium.Env[Any, Any]


def make_env(task: Task, folder: Path) -> Env:
    """The simulator, with an observation that is a dictionary made one vector."""
    env = _own_env(task, folder)
    if not (parts := _parts(env)):
        return env
    return gymnasium.wrappers.TransformObservation(
        env, lambda observation: np.concatenate([np.ravel(observation[name]) for name, _ in parts]), None
    )


def _parts(env: Env) -> Parts:
    space = getattr(env, "observation_space", None)
    named = sorted(space.items()) if isinstance(space, gymnasium.spaces.Dict) else []
    parts = tuple((name, part.shape) for name, part in named if part.shape is not None)
    return parts if len(parts) == len(named) else ()


def _own_env(task: Task, folder: Path) -> Env:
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
    env = _own_env(task, folder)
    if not hasattr(env, "observation_space") or not hasattr(env, "action_space"):
        raise BadInput(f"{task.env} must make a Gymnasium environment, and made a {type(env).__name__}.")
    parts, actions = _parts(env), env.action_space
    shape = (sum(math.prod(sizes) for _, sizes in parts),) if parts else env.observation_space.shape
    env.close()
    if shape is None:
        raise BadInput(f"{task.env} must observe an array or a Dict of arrays; wrap it in FlattenObservation.")
    if isinstance(actions, gymnasium.spaces.Discrete) and actions.start == 0:
        return Spaces(observation_shape=shape, parts=parts, choices=int(actions.n))
    if not isinstance(actions, gymnasium.spaces.Box):
        raise BadInput(f"{task.env} must take a Box action, or a Discrete one counted from 0, not {actions}.")
    widest = np.finfo(np.float32).max
    low, high = (np.clip(limit, -widest, widest).ravel().tolist() for limit in (actions.low, actions.high))
    return Spaces(observation_shape=shape, parts=parts, action_shape=actions.shape, low=low, high=high)


class Player(Protocol):
    """A `Runner`, or a learner that explores in its own way."""

    dtype: np.dtype[Any]

    def advance(
        self, observations: Array, masks: Array | None, states: Array | None
    ) -> tuple[Distribution, Array, Array]: ...


@dataclass(slots=True)
class _Run:
    env: Env
    observation: Any
    info: dict[str, Any]
    context: str | None
    rewards: list[float] = field(default_factory=list)
    observations: list[Array] = field(default_factory=list)
    actions: list[Array] = field(default_factory=list)
    terminated: bool = False
    flagged: bool = False
    faulted: bool = False


class Simulators:
    """Runs episodes side by side, so that one inference serves a step of them all."""

    def __init__(self, task: Task, folder: Path, bad_event: str | None = None, *, rewards_only: bool = False) -> None:
        """With `rewards_only`, episodes come without their observations and actions, and a little faster."""
        self._rewards_only = rewards_only
        self._task, self._folder, self._bad_event = task, folder, bad_event
        self._envs: list[Env] = []
        self.saw_bad_event_key = False

    def reserve(self, count: int, on_each: Callable[[], None] = lambda: None) -> None:
        while len(self._envs) < count:
            self._envs.append(make_env(self._task, self._folder))
            on_each()

    def run(self, runner: Player, seeds: Sequence[int], on_step: Callable[[], None] = lambda: None) -> list[Episode]:
        """One episode for each seed, in their order. One that the policy's fault ended is not `whole`."""
        self.reserve(len(seeds), on_step)
        try:
            runs = [self._start(env, seed) for env, seed in zip(self._envs, seeds, strict=False)]
            rng = np.random.default_rng([1, *seeds])  # a stream apart from the simulators' own
            going, states = runs, None
            while going:
                going, states = self._step(runner, going, states, rng)
                on_step()
        except SimulatorFault:
            raise
        except Exception as error:
            raise SimulatorFault(f"The simulator raised {type(error).__name__}: {first_line(error)}") from error
        if not all(np.isfinite(run.rewards).all() for run in runs):
            raise SimulatorFault("The simulator returned a reward that is not finite.")
        return [
            Episode(
                np.array(run.observations),
                np.array(run.actions),
                np.array(run.rewards),
                final_observation=np.array(run.observation),
                terminated=run.terminated,
                whole=not run.faulted,
                context=run.context,
                flagged=run.flagged,
            )
            for run in runs
        ]

    def close(self) -> None:
        for env in self._envs:
            env.close()

    def _start(self, env: Env, seed: int) -> _Run:
        observation, info = env.reset(seed=seed)
        return _Run(env, observation, info, str(info["context"]) if "context" in info else None)

    def _step(
        self, runner: Player, runs: list[_Run], states: Array | None, rng: np.random.Generator
    ) -> tuple[list[_Run], Array | None]:
        observations = np.array([run.observation for run in runs], runner.dtype)
        if not np.isfinite(observations).all():
            raise SimulatorFault("The simulator returned an observation that is not finite.")
        distribution, faults, states = runner.advance(observations, _masks(runs), states)
        actions = distribution.sample(rng)
        if not self._rewards_only:
            for index in np.flatnonzero(~faults).tolist():
                runs[index].observations.append(observations[index])
                runs[index].actions.append(actions[index].copy())  # a simulator may write to what it is given
        horizon, event, going = self._task.horizon, self._bad_event, []
        for index, (run, action, fault) in enumerate(zip(runs, actions, faults.tolist(), strict=True)):
            if fault:
                run.faulted = True
                continue
            run.observation, reward, terminated, truncated, run.info = run.env.step(action)
            run.rewards.append(float(reward))
            if event in run.info:
                self.saw_bad_event_key = True
                run.flagged |= bool(run.info[event])
            if terminated:
                run.terminated = True
            elif not truncated and len(run.rewards) != horizon:
                going.append(index)
        return (runs, states) if len(going) == len(runs) else ([runs[index] for index in going], states[going])


def _masks(runs: list[_Run]) -> Array | None:
    """A simulator says which actions are allowed as Gymnasium's do, in `info["action_mask"]`."""
    given = [run.info["action_mask"] for run in runs if "action_mask" in run.info]
    if not given:
        return None
    masks = np.array([run.info.get("action_mask", np.ones_like(given[0])) for run in runs], bool)
    if not masks.any(axis=1).all():
        raise SimulatorFault("The simulator's action_mask allows no action.")
    return masks
