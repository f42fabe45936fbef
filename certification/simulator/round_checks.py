"""Checking that a seed decides a vector environment's round, and that its copies do not share their luck."""

import math
import time

import numpy as np

from spar.arrays import Array
from spar.certification.simulator.reproducibility import EXACT, ROUNDING, Checked, check_seed, gaps_between, streams_in
from spar.episodes import Episode
from spar.errors import BadInput
from spar.features import as_vectors
from spar.simulation.playing import Player, Watcher, as_faults
from spar.simulation.rounds import Rounds

_COMPARED_STEPS, _BRIEF_STEPS, _WHOLE_STEPS = 64, 4, 500
_FEWEST_ROUNDS, _ROUNDS, _EPISODES, _SECONDS = 3, 32, 1024, 1.5
_MOST_NUMBERS = 2**24
_LOG_SURELY = math.log(1e-9)
_FIX = (
    "Draw all randomness from the seed that `reset` is given. If it can be seeded only as it is made, as EnvPool can, "
    "give the factory a parameter `seed`."
)


def check_rounds(rounds: Rounds, player: Player, on_step: Watcher) -> Checked:
    """Raises `BadInput` unless the episodes of its rounds can count as independent."""

    def play(number: int, limit: int | None, rewards_only: bool = False) -> list[Episode]:
        return rounds.play(player, check_seed(number), on_step, limit=limit, rewards_only=rewards_only)

    def streams() -> set[str]:
        with as_faults():
            rounds.reset(check_seed(0))
        return streams_in(rounds.envs[0])

    numbers = rounds.copies * math.prod(player.spec.spaces.observation_shape)
    steps = min(max(_MOST_NUMBERS // numbers, 2), _COMPARED_STEPS)
    first, before, other = play(0, steps), set() if rounds.rebuilt else streams(), play(1, steps)
    wanted, whole, brief = max(_ROUNDS, _EPISODES // rounds.copies), list[list[Episode]](), list[list[Array]]()
    while len(whole) < wanted and sum(max(map(len, own)) or 1 for own in whole) < _WHOLE_STEPS:
        whole.append(play(len(whole), None, rewards_only=True))
    deadline = time.monotonic() + _SECONDS
    while len(brief) < wanted and (len(brief) < _FEWEST_ROUNDS or time.monotonic() < deadline):
        brief.append(list(map(_summary, play(len(brief), min(steps, _BRIEF_STEPS)))))
    same, different = gaps_between(first, play(0, steps)), gaps_between(first, other)
    rounding = np.quantile(same, 0.9) <= max(min(ROUNDING, np.median(different) / 100), 100 * EXACT)
    if (same.max() > EXACT and not (rounding and np.median(same))) or (before and before != streams()):
        raise BadInput(f"The vector environment gave different episodes for the same seed and the same policy. {_FIX}")
    if different.max() <= same.max() and gaps_between(first, first[1:] + first[:1]).max() > ROUNDING:
        raise BadInput(f"The vector environment gives the same episodes whatever the seed. {_FIX}")
    returns = np.array([[episode.rewards.sum() for episode in own] for own in whole])
    if any(_differ_by_round(values) for values in (returns, *np.moveaxis(np.array(brief), 2, 0))):
        raise BadInput(
            "The copies of the vector environment are more alike within a round than between rounds, so their episodes "
            "are not independent. Draw each random quantity, such as gravity or a goal, for each copy by itself."
        )
    return Checked([episode for own in whole for episode in own], True)


def _summary(episode: Episode) -> Array:
    """Its return so far, and its last observation folded into a few numbers."""
    last = as_vectors(episode.observations[-1:]).ravel()
    return np.append(np.bincount(np.arange(len(last)) % 16, last, 16), episode.rewards.sum())


def _differ_by_round(values: Array) -> bool:
    """The Kruskal–Wallis test on [rounds, copies], with Chernoff's bound on the tail of χ²."""
    _, which, counts = np.unique(values.astype(np.float32), return_inverse=True, return_counts=True)
    if len(values) < 2 or values.size - counts.max() < 8:  # a few rare events may fall in one round by chance
        return False
    ranks = (np.cumsum(counts) - counts / 2)[which].reshape(values.shape)
    ratio = values.shape[1] * ranks.mean(axis=1).var(ddof=1) / ranks.var()
    return bool(ratio > 1 and (len(values) - 1) / 2 * (math.log(ratio) + 1 - ratio) < _LOG_SURELY)
