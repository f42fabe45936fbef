"""Running a policy in copies of a simulator."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from spar.arrays import Array
from spar.episodes import Episode
from spar.policy.masks import find_mask, mask_method
from spar.policy.noise import KeyedNoise
from spar.simulation.environment import Env
from spar.simulation.playing import (
    Player,
    Playing,
    Watcher,
    as_faults,
    fresh_env,
    is_plain,
    masks_from,
    observations_from,
    require_finite,
)
from spar.vectors import typed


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


class Simulators(Playing):
    """Runs episodes side by side, so that one inference serves a step of them all."""

    def reserve(self, count: int, on_each: Watcher = lambda: None) -> None:
        while len(self.envs) < count:
            self.envs.append(fresh_env(self._task, self._folder))
            on_each()

    def run(
        self,
        player: Player,
        seeds: Sequence[int],
        on_step: Watcher = lambda: None,
        *,
        copies: Sequence[Env] = (),
        rewards_only: bool = False,
    ) -> list[Episode]:
        """Plays one episode for each seed, in order. An episode that a policy fault ends is not `complete`.

        With `rewards_only`, episodes come without their observations and actions, and a little faster.
        """
        self.reserve(0 if copies else len(seeds), on_step)
        with as_faults():
            runs = [self._start(env, seed) for env, seed in zip(copies or self.envs, seeds, strict=False)]
            rng = np.random.default_rng([1, *seeds])  # a stream apart from the simulators' own
            going, states = runs, None
            while going:
                going, states = self._step(player, going, states, rng, rewards_only)
                on_step()
            spaces = player.spec.spaces  # a last observation may have no items left
            finals = (
                [None] * len(runs) if spaces.features else observations_from([run.observation for run in runs], spaces)
            )
        episodes = [
            self._episode(
                np.array(run.rewards),
                run.metrics,
                run.faulted,
                observations=np.array(run.observations),
                actions=np.array(run.actions),
                final_observation=final,
                terminated=run.terminated,
                context=run.context,
            )
            for run, final in zip(runs, finals, strict=True)
        ]
        for episode in episodes:
            require_finite(episode.rewards, "a reward")
        return episodes

    def _start(self, env: Env, seed: int) -> _Run:
        observation, info = env.reset(seed=seed)
        return _Run(env, seed, observation, info, str(info["context"]) if "context" in info else None, mask_method(env))

    def _step(
        self, player: Player, runs: list[_Run], states: Array | None, rng: np.random.Generator, rewards_only: bool
    ) -> tuple[list[_Run], Array | None]:
        spec, space, masks = player.spec, runs[0].env.action_space, None
        require_finite(
            observations := observations_from([run.observation for run in runs], spec.spaces), "an observation"
        )
        noise = KeyedNoise([run.seed for run in runs], [len(runs[0].rewards)] * len(runs)) if spec.samples else None
        if player.actions.takes_masks:
            masks = masks_from([find_mask(run.observation, run.info, run.mask_method) for run in runs], player.actions)
        distribution, faults, states = player.advance(observations, masks, states, noise)
        given: Any
        given = actions = distribution.sample(rng)
        if not is_plain(spec.spaces):
            given = [typed(action, space) for action in player.actions.served(actions)]
        elif actions.ndim > 1 or actions.dtype.kind == "f":  # as a client gives them to the same simulator
            given = actions = actions.astype(space.dtype, copy=False)
        if not rewards_only:
            for index in np.flatnonzero(~faults).tolist():
                runs[index].observations.append(observations[index])
                runs[index].actions.append(actions[index].copy())  # a simulator may write to what it is given
        horizon, metrics, going = self._task.horizon, self._metrics, []
        for index, (run, action, fault) in enumerate(zip(runs, given, faults.tolist(), strict=True)):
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
