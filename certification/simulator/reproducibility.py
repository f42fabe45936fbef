"""Checking that a seed decides a simulator's episode. If it does not, its episodes need not be independent."""

import gc
import random
import time
from collections.abc import Callable, Sequence
from types import FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np
from gymnasium.wrappers import TimeLimit

from spar.arrays import Array
from spar.episodes import Episode
from spar.errors import BadInput
from spar.features import as_vectors
from spar.simulation import seeds
from spar.simulation.environment import Env
from spar.simulation.playing import Player, as_faults
from spar.simulation.rollouts import Simulators

_MOST_EPISODES, _MOST_STEPS = 256, 500
"""The check plays complete episodes until it reaches either limit."""
_BRIEF_STEPS, _COMPARED_STEPS, _SEARCHED_OBJECTS = 16, 4, 20_000
_AGEING_RESETS, _AGED_STEPS, _AGEING_SECONDS = (11, 13, 17, 23, 31, 43, 59, 79), 6, 1
EXACT, ROUNDING = 1e-6, 1e-2
"""Relative differences: one that is always allowed, and the most that a simulator that is not bit-exact may show."""
_FIX = (
    "In `reset`, call `super().reset(seed=seed)`. Draw all randomness from `self.np_random`, none of it in `__init__`, "
    "and carry nothing over from one episode to the next."
)


class Checked(NamedTuple):
    episodes: list[Episode]
    side_by_side: bool
    """Whether copies of the simulator can share a process without affecting each other."""


class SeedCheck:
    """Plays some seeds on one copy, while a neighbour runs beside it, and then again on another copy alone."""

    def __init__(self, simulators: Simulators, player: Player, several: bool, on_step: Callable[[], None]) -> None:
        """Unless `several`, only one copy exists at a time."""
        self._simulators, self._player, self._several, self._on_step = simulators, player, several, on_step
        self._uses_global_streams, self._allowed_gap = False, EXACT

    def run(self) -> Checked:
        """Raises `BadInput` unless the seed decides the episode."""
        for beside in (True, False)[not self._several :]:
            if episodes := self._reproducible_episodes(beside):
                self._require_no_drift(self._simulators.envs[-1])
                return Checked(episodes, beside and not self._uses_global_streams)
        raise BadInput(f"The simulator gave different episodes for the same seed and the same policy. {_FIX}")

    def _reproducible_episodes(self, beside: bool) -> list[Episode] | None:
        episodes, unseeded = self._first_pass(beside)
        other = self._fresh_copy()
        if unseeded & _streams_after_reset(other, check_seed(1)):
            raise BadInput(f"Every copy of the simulator replays one random stream, whatever the seed. {_FIX}")
        gaps = gaps_between(episodes, again := self._replay(other, len(episodes)))
        if not gaps.any():
            return episodes
        # Rounding differs between any two runs. A stream, or a draw that belongs to one copy, repeats in one of these.
        same_copy = gaps_between(again, self._replay(other, len(episodes))).max()
        same_history = gaps_between(episodes, self._first_pass(beside)[0]).max()
        if not (rounding := min(same_copy, same_history)):
            return episodes if gaps.max() <= EXACT else None
        self._allowed_gap = max(ROUNDING, 2 * gaps.max())
        return episodes if np.quantile(gaps, 0.9) <= min(ROUNDING, 100 * max(rounding, EXACT)) else None

    def _require_no_drift(self, env: Env) -> None:
        """A curriculum, or a list of scenarios that is walked in order, shows only after many resets."""
        brief, deadline = TimeLimit(env, _AGED_STEPS), time.monotonic() + _AGEING_SECONDS
        young = [self._play([brief], [check_seed(number)]) for number in range(len(_AGEING_RESETS))]
        for number, resets in enumerate(_AGEING_RESETS):
            while (resets := resets - 1) >= 0 and time.monotonic() < deadline:
                _reset(env, check_seed(_MOST_EPISODES + resets))
                self._on_step()
            if _gap(young[number], self._play([brief], [check_seed(number)])) > self._allowed_gap:
                raise BadInput(f"The simulator's episodes change with the number of resets before them. {_FIX}")

    def _first_pass(self, beside: bool) -> tuple[list[Episode], set[str]]:
        """Plays episodes on a fresh copy. Also returns the initial states of its RNGs that a reset does not restore."""
        copies = [self._fresh_copy(), *([TimeLimit(self._fresh_copy(), _BRIEF_STEPS)] if beside else [])]
        shared, own = _global_streams(), _streams_after_reset(copies[0], check_seed(0))
        episodes, steps = list[Episode](), 0
        while len(episodes) < _MOST_EPISODES and steps < _MOST_STEPS:
            episodes.append(self._play(copies, [check_seed(len(episodes)), check_seed(_MOST_EPISODES + len(episodes))]))
            steps += len(episodes[-1])
        self._uses_global_streams |= shared != _global_streams()
        return episodes, own - _streams_after_reset(copies[0], check_seed(0))

    def _replay(self, env: Env, count: int) -> list[Episode]:
        """Replays the seeds with a different history: after part of another episode, and in reverse order."""
        self._play([TimeLimit(env, _BRIEF_STEPS)], [check_seed(_MOST_EPISODES)])
        return [self._play([env], [check_seed(number)]) for number in reversed(range(count))][::-1]

    def _play(self, copies: Sequence[Env], chosen: list[int]) -> Episode:
        return self._simulators.run(self._player, chosen[: len(copies)], self._on_step, copies=copies)[0]

    def _fresh_copy(self) -> Env:
        if not self._several:
            self._simulators.close()
        self._simulators.reserve(len(self._simulators.envs) + 1, self._on_step)
        return self._simulators.envs[-1]


def check_seed(number: int) -> int:
    return seeds.seed_of(seeds.SCREENING[-1 - number])


def gaps_between(episodes: list[Episode], others: list[Episode]) -> Array:
    return np.array(list(map(_gap, episodes, others)))


def _gap(one: Episode, other: Episode) -> float:
    """The distance between two runs just after they diverge. Later steps are ignored, as chaos amplifies rounding."""
    steps = min(len(one), len(other))
    if not steps or one.context != other.context:
        return float(len(one) != len(other) or one.context != other.context)
    seen = _relative(one.observations, other.observations, steps)
    gaps = np.maximum(seen, _relative(one.rewards, other.rewards, steps))
    if (len(one), one.terminated, one.flagged) != (len(other), other.terminated, other.flagged):
        gaps = np.append(gaps, 1)
    start = int(np.argmax(gaps > 0))
    return float(gaps[start : start + _COMPARED_STEPS].max())


def _relative(one: Array, other: Array, steps: int) -> Array:
    one, other = (as_vectors(rows[:steps]).astype(float) for rows in (one, other))
    return np.asarray(np.abs(one - other).mean(axis=1) / (1 + np.abs(one).mean(axis=1)))


def _global_streams() -> list[str]:
    return [str(random.getstate()), str(np.random.get_state(legacy=False))]


def _reset(env: Env, seed: int) -> None:
    with as_faults():
        env.reset(seed=seed)


def _streams_after_reset(env: Env, seed: int) -> set[str]:
    """The state of each generator that the simulator holds. It shows a stream whose effects are too rare to be seen."""
    _reset(env, seed)
    return streams_in(env)


def streams_in(env: Env) -> set[str]:
    states, seen, waiting = set(), {id(env)}, list[Any]([env])
    for thing in waiting:
        if isinstance(thing, np.random.BitGenerator):
            states.add(str(thing.state))
        elif type(thing) is random.Random:
            states.add(str(thing.getstate()))
        elif len(seen) < _SEARCHED_OBJECTS and not isinstance(thing, type | ModuleType | FunctionType):
            held = [part for part in gc.get_referents(thing)[:1000] if id(part) not in seen]
            seen.update(map(id, held))
            waiting += held
    return states
