"""Running a policy in a vector environment, a round at a time.

A round resets every copy with one seed, and takes only the first episode of each. So short episodes are not favoured,
whichever way the environment resets a copy that has ended.
"""

import warnings
from collections import defaultdict
from collections.abc import Mapping, Sequence
from copy import deepcopy
from pathlib import Path
from typing import Any

import numpy as np
from gymnasium.vector import AsyncVectorEnv, SyncVectorEnv

from spar.arrays import Array
from spar.episodes import Episode
from spar.policy.masks import find_mask, joined, mask_key, vector_mask_method
from spar.policy.noise import KeyedNoise
from spar.policy.spec import Spaces
from spar.simulation.environment import Env, takes_seed
from spar.simulation.playing import (
    Player,
    Playing,
    Watcher,
    as_faults,
    fresh_env,
    is_plain,
    masks_from,
    observations_from,
    parts_in,
    require_finite,
)
from spar.simulation.rollouts import Simulators
from spar.simulation.seeds import seeds_for_copies
from spar.task import Requirements, Task
from spar.vectors import (
    autoreset_mode,
    batched,
    by_key,
    copies_in,
    on_device_of,
    on_host,
    own_info,
    row_of,
    single_space,
)


def open_simulator(
    task: Task, folder: Path, requirements: Requirements | None = None, *, native: bool = False
) -> "Simulators | Rounds":
    env = fresh_env(task, folder, native=native)
    return (Rounds if copies_in(env) else Simulators)(task, folder, requirements, env)


class Rounds(Playing):
    def __init__(self, task: Task, folder: Path, requirements: Requirements | None, first: Env) -> None:
        super().__init__(task, folder, requirements, first)
        self.copies, self.rebuilt = copies_in(first), False
        self.seeded_apart = isinstance(getattr(first, "unwrapped", first), SyncVectorEnv | AsyncVectorEnv)
        if takes_seed(task):
            with as_faults(), warnings.catch_warnings(action="ignore"):
                one, same, other = (repr(on_host(self.reset(seed)[0])) for seed in (1, 1, 2))
            self.rebuilt = one != same or one == other

    def run(
        self, player: Player, seeds: Sequence[int], on_step: Watcher = lambda: None, *, rewards_only: bool = False
    ) -> list[Episode]:
        """A round for each seed. Its episodes are shuffled, as a copy may have a terrain or a robot of its own."""
        episodes = []
        for seed in seeds:
            own = self.play(player, seed, on_step, rewards_only=rewards_only)
            episodes += [own[at] for at in np.random.default_rng([2, seed]).permutation(len(own)).tolist()]
        return episodes

    def reset(self, seed: int) -> tuple[Any, dict[str, Any]]:
        """One that is not seen to follow the seed is made again with it, if its factory takes one, as EnvPool needs."""
        if self.rebuilt:
            self.close()
            self.envs.append(fresh_env(self._task, self._folder, seed=seed))
        env: Any = self.envs[0]
        with warnings.catch_warnings(action="ignore" if self.rebuilt else None):
            observations, info = env.reset(seed=seeds_for_copies(seed, self.copies) if self.seeded_apart else seed)
        return observations, by_key(info)

    def play(
        self, player: Player, seed: int, on_step: Watcher, *, rewards_only: bool = False, limit: int | None = None
    ) -> list[Episode]:
        """One round, in the order of the copies. It stops at the `limit`, or else at the horizon."""
        with as_faults():
            played = _Round(self, player, seed, rewards_only, tuple(self._metrics))
            while played.going.any() and played.steps != (limit or self._task.horizon):
                played.step()
                on_step()
        rewards, lengths = np.array(played.rewards, float).T, played.lengths + played.going * played.steps
        require_finite(rewards[np.arange(played.steps) < lengths[:, None]], "a reward")
        blank = np.zeros((self.copies, 0))
        observations, actions = (np.stack(own, axis=1) if own else blank for own in (played.seen, played.taken))
        finals = [None] * self.copies if rewards_only else played.final_observations(observations, lengths)
        return [
            self._episode(
                rewards[at, :length],
                played.reports.get(at, {}),
                faulted,
                observations=observations[at, :length],
                actions=actions[at, :length],
                final_observation=finals[at],
                terminated=terminated,
                context=played.contexts[at],
            )
            for at, (length, faulted, terminated) in enumerate(
                zip(lengths.tolist(), played.faulted.tolist(), played.terminated.tolist(), strict=True)
            )
        ]


class _Round:
    """The policy goes on playing the copies whose first episode is over, as they must be given sound actions."""

    def __init__(self, rounds: Rounds, player: Player, seed: int, rewards_only: bool, metrics: Sequence[str]) -> None:
        self._example, self._info = rounds.reset(seed)
        self._env: Any = rounds.envs[0]
        self._player, self._rewards_only, self._metrics, count = player, rewards_only, metrics, rounds.copies
        self._observations, self._mode, self._space = (
            on_host(self._example),
            autoreset_mode(self._env),
            single_space(self._env, "action"),
        )
        self._mask_method = vector_mask_method(self._env) if player.actions.takes_masks else None
        self._rng, self._keys = np.random.default_rng([1, seed]), (seed << 24) + np.arange(count)
        self._rows: Array | None = None
        """The copy whose observation each one is answered for, while some await a reset and have no sound one."""
        self._states: Array | None = None
        self._finals: dict[int, Any] = {}
        self.steps, self.going, self.lengths = 0, np.ones(count, bool), np.zeros(count, int)
        self.terminated, self.faulted = np.zeros(count, bool), np.zeros(count, bool)
        self.rewards, self.seen, self.taken = list[Array](), list[Array](), list[Array]()
        self.reports = defaultdict[int, dict[str, list[float]]](dict)
        contexts = (own_info(self._info, at, ["context"]).get("context") for at in range(count))
        self.contexts = [None if own is None else str(own) for own in contexts]

    def step(self) -> None:
        player, spaces = self._player, self._player.spec.spaces
        require_finite(
            observations := _batch(self._observations, spaces, self._rows, len(self.going)), "an observation"
        )
        noise = KeyedNoise(self._keys, np.full(len(self.going), self.steps)) if player.spec.samples else None
        masks = self._masks() if player.actions.takes_masks else None
        distribution, faults, self._states = player.advance(observations, masks, self._states, noise)
        actions = distribution.sample(self._rng)
        if faults.any():
            self.faulted |= (failing := faults & self.going)
            self._end(failing)
        if not self._rewards_only:
            self.seen.append(observations.copy())  # a simulator may write to the same arrays at each step
            self.taken.append(actions.copy())
        given = (
            actions.astype(self._space.dtype, copy=False)
            if is_plain(spaces)
            else batched(player.actions.served(actions), self._space)
        )
        *results, info = self._env.step(on_device_of(self._example, given))
        self._info = by_key(info)
        self._observations, rewards, terminated, truncated = map(on_host, results)
        self.rewards.append(np.array(rewards, float).reshape(len(self.going)))
        self.steps, self._rows, done = (
            self.steps + 1,
            None,
            np.logical_or(terminated, truncated).reshape(len(self.going)),
        )
        for at in np.flatnonzero(self.going).tolist() if self._metrics else ():
            info = self._info.get("final_info", self._info) if done[at] else self._info
            for name, value in own_info(info, at, self._metrics).items():
                self.reports[at].setdefault(name, []).append(float(value))
        if done.any():
            self._after_ends(done, np.reshape(terminated, len(done)).astype(bool))

    def final_observations(self, seen: Array, lengths: Array) -> list[Any]:
        """Where the environment does not give one, the last observation stands in."""
        spaces, finals = self._player.spec.spaces, self._finals
        finals |= {at: row_of(self._observations, at) for at in np.flatnonzero(self.going).tolist()}
        return [
            observations_from([finals[at]], spaces)[0] if at in finals and not spaces.features else seen[at, length - 1]
            for at, length in enumerate(lengths.tolist())
        ]

    def _end(self, which: Array) -> None:
        self.lengths[which], self.going = self.steps, self.going & ~which

    def _after_ends(self, done: Array, terminated: Array) -> None:
        ending = done & self.going
        finals = self._info.get("final_obs") if self._mode == "SameStep" else self._observations
        if finals is not None and not self._rewards_only:
            self._finals |= {at: deepcopy(row_of(on_host(finals), at)) for at in np.flatnonzero(ending).tolist()}
        self.terminated |= ending & terminated
        self._end(ending)
        if self._mode == "Disabled" and self.going.any():
            observations, info = self._env.reset(options={"reset_mask": done})
            self._observations, self._info = on_host(observations), _merged(self._info, by_key(info), done)
        elif self._mode == "NextStep":
            self._rows = np.where(done, done.argmin(), np.arange(len(done)))

    def _masks(self) -> Array | None:
        observations, info = self._observations, self._info
        keys = [mask_key(info)]
        if not (keys[0] or self._mask_method or (isinstance(observations, Mapping) and mask_key(observations))):
            return None
        allowed = on_host(self._mask_method()) if self._mask_method else [None] * len(self.going)
        rows = range(len(self.going)) if self._rows is None else self._rows.tolist()
        found = ((at, find_mask(row_of(observations, at), own_info(info, at, keys), None)) for at in rows)
        return masks_from([joined(allowed[at]) if mask is None else mask for at, mask in found], self._player.actions)


def _merged(before: dict[str, Any], after: dict[str, Any], reset: Array) -> dict[str, Any]:
    """The masks in `info`, after only some copies have been reset."""
    key = mask_key(after) or mask_key(before)
    masks = [own_info(after if own else before, at, [key]).get(key or "") for at, own in enumerate(reset.tolist())]
    return {key: masks} if key else {}


def _batch(observations: Any, spaces: Spaces, rows: Array | None, count: int) -> Array:
    if spaces.features:
        return observations_from([row_of(observations, at) for at in (range(count) if rows is None else rows)], spaces)
    if isinstance(observations, Mapping):
        observations = np.hstack(
            [np.reshape(observations[name], (count, -1)) for name in parts_in(observations, spaces)]
        )
    return np.asarray(observations if rows is None else observations[rows])
