"""Running a policy in copies of a simulator."""

import random
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Protocol

import numpy as np

from spar.arrays import Array
from spar.episodes import Episode
from spar.errors import SimulatorFault, first_line
from spar.metrics import aggregated
from spar.policy.actions.base import ActionSpace, Distribution, Noise
from spar.policy.masks import find_mask, mask_method
from spar.policy.noise import KeyedNoise
from spar.policy.spec import Spec
from spar.simulation.environment import Env, make_env
from spar.task import Requirements, Task

_NONE = Requirements()


class Player(Protocol):
    """A `Runner`, or a learner that explores in its own way."""

    spec: Spec
    actions: ActionSpace

    def advance(
        self, observations: Array, masks: Array | None, states: Array | None, noise: Noise | None
    ) -> tuple[Distribution, Array, Array]: ...


@dataclass(slots=True)
class _Run:
    env: Env
    seed: int
    observation: Any
    info: dict[str, Any]
    context: str | None
    mask_method: Callable[[], Any] | None
    rewards: list[float] = field(default_factory=list)
    observations: list[Array] = field(default_factory=list)
    actions: list[Array] = field(default_factory=list)
    terminated: bool = False
    metrics: defaultdict[str, list[float]] = field(default_factory=lambda: defaultdict(list))
    faulted: bool = False


class Simulators:
    """Runs episodes side by side, so that one inference serves a step of them all."""

    def __init__(self, task: Task, folder: Path, requirements: Requirements = _NONE) -> None:
        self._task, self._folder, self._requirements = task, folder, requirements
        self._metrics = requirements.needed_metrics
        self.envs: list[Env] = []
        self.unreported = {name for name, metric in self._metrics.items() if metric.default is None}
        """The needed metrics that no step's `info` has had yet."""

    def reserve(self, count: int, on_each: Callable[[], None] = lambda: None) -> None:
        while len(self.envs) < count:
            self.envs.append(make_env(self._task, self._folder))
            # A simulator that seeds a global generator as it is made would give every process the same stream.
            random.seed()
            np.random.seed()
            on_each()

    def run(
        self,
        player: Player,
        seeds: Sequence[int],
        on_step: Callable[[], None] = lambda: None,
        *,
        copies: Sequence[Env] = (),
        rewards_only: bool = False,
    ) -> list[Episode]:
        """Plays one episode for each seed, in order. An episode that a policy fault ends is not `complete`.

        With `rewards_only`, episodes come without their observations and actions, and a little faster.
        """
        self.reserve(0 if copies else len(seeds), on_step)
        try:
            runs = [self._start(env, seed) for env, seed in zip(copies or self.envs, seeds, strict=False)]
            rng = np.random.default_rng([1, *seeds])  # a stream apart from the simulators' own
            going, states = runs, None
            while going:
                going, states = self._step(player, going, states, rng, rewards_only)
                on_step()
            finals = _observations(runs, player.spec)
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
                final_observation=final,
                terminated=run.terminated,
                complete=not run.faulted,
                faulted=run.faulted,
                context=run.context,
                flagged=any(run.metrics.get(self._requirements.bad_event or "", ())),
                metrics=self._values(run),
            )
            for run, final in zip(runs, finals, strict=True)
        ]

    def close(self, keep: int = 0) -> None:
        while len(self.envs) > keep:
            self.envs.pop().close()

    def _values(self, run: _Run) -> dict[str, float]:
        self.unreported -= run.metrics.keys()
        values = {}
        for name, metric in self._requirements.limited_metrics.items():
            if not np.isfinite(steps := np.array(run.metrics.get(name, ()), float)).all():
                raise SimulatorFault(f"The simulator's info has a value of {name} that is not finite.")
            values[name] = float(aggregated(steps, np.zeros(len(steps), int), 1, metric)[0])
        return values

    def _start(self, env: Env, seed: int) -> _Run:
        observation, info = env.reset(seed=seed)
        return _Run(env, seed, observation, info, str(info["context"]) if "context" in info else None, mask_method(env))

    def _step(
        self, player: Player, runs: list[_Run], states: Array | None, rng: np.random.Generator, rewards_only: bool
    ) -> tuple[list[_Run], Array | None]:
        spec = player.spec
        observations = _observations(runs, spec)
        if not np.isfinite(observations).all():
            raise SimulatorFault("The simulator returned an observation that is not finite.")
        noise = KeyedNoise([run.seed for run in runs], [len(runs[0].rewards)] * len(runs)) if spec.samples else None
        masks = _masks(runs, player.actions.mask_size) if player.actions.takes_masks else None
        distribution, faults, states = player.advance(observations, masks, states, noise)
        actions = distribution.sample(rng)
        if actions.dtype.kind == "f":  # as a client gives them to the same simulator
            actions = actions.astype(runs[0].env.action_space.dtype, copy=False)
        if not rewards_only:
            for index in np.flatnonzero(~faults).tolist():
                runs[index].observations.append(observations[index])
                runs[index].actions.append(actions[index].copy())  # a simulator may write to what it is given
        horizon, metrics, going = self._task.horizon, self._metrics, []
        for index, (run, action, fault) in enumerate(zip(runs, actions, faults.tolist(), strict=True)):
            if fault:
                run.faulted = True
                continue
            run.observation, reward, terminated, truncated, run.info = run.env.step(action)
            run.rewards.append(float(reward))
            for name in metrics:
                if name in run.info:
                    run.metrics[name].append(float(run.info[name]))
            if terminated:
                run.terminated = True
            elif not truncated and len(run.rewards) != horizon:
                going.append(index)
        return (runs, states) if len(going) == len(runs) else ([runs[index] for index in going], states[going])


def _observations(runs: list[_Run], spec: Spec) -> Array:
    """A `Dict` becomes one vector, with its parts where the policy has them."""
    if not isinstance(first := runs[0].observation, Mapping):
        return np.array([run.observation for run in runs])
    names = list(dict(spec.spaces.parts)) or sorted(first)
    if not first.keys() >= {*names}:
        raise SimulatorFault(f"The simulator observes {', '.join(first)}, and the policy takes {', '.join(names)}.")
    return np.array([np.concatenate([np.ravel(run.observation[name]) for name in names]) for run in runs])


def _masks(runs: list[_Run], n_actions: int | None) -> Array | None:
    given = [find_mask(run.observation, run.info, run.mask_method) for run in runs]
    if (example := next((mask for mask in given if mask is not None), None)) is None:
        return None
    masks = np.array([np.ones_like(example) if mask is None else mask for mask in given], bool).reshape(len(runs), -1)
    if masks.shape[1] != (n_actions or masks.shape[1]) or not masks.any(axis=1).all():
        raise SimulatorFault("The simulator's action mask must have an entry for each action, and allow at least one.")
    return masks
