"""Checking that a seed decides a vector environment's round, and that its copies do not share their luck."""

import math
import time

import numpy as np

from spar.arrays import Array
from spar.certification.simulator.reproducibility import EXACT, ROUNDING, check_seed, gaps_between, streams_in
from spar.certification.stats.rounds import require_independent_copies
from spar.episodes import Episode
from spar.errors import BadInput
from spar.features import as_vectors
from spar.simulation.playing import Player, Watcher, as_faults
from spar.simulation.rounds import Rounds

_COMPARED_STEPS, _BRIEF_STEPS = 64, 4
_FEWEST_ROUNDS, _ROUNDS, _EPISODES, _SECONDS = 3, 32, 1024, 1.5
_MOST_NUMBERS = 2**24
_FIX = (
    "Draw all randomness from the seed that `reset` is given, and keep no running statistics, as NormalizeReward does. "
    "If it can be seeded only as it is made, as EnvPool can, give the factory a parameter `seed`."
)


def check_rounds(rounds: Rounds, player: Player, on_step: Watcher) -> None:
    """Raises `BadInput` unless the episodes of its rounds can count as independent."""

    def play(number: int, limit: int) -> list[Episode]:
        return rounds.play(player, check_seed(number), on_step, limit=limit)

    def streams() -> set[str]:
        with as_faults():
            rounds.reset(check_seed(0))
        return streams_in(rounds.envs[0])

    numbers = rounds.copies * math.prod(player.spec.spaces.observation_shape)
    steps = min(max(_MOST_NUMBERS // numbers, 2), _COMPARED_STEPS)
    first, before, other = play(0, steps), set() if rounds.rebuilt else streams(), play(1, steps)
    wanted, brief = max(_ROUNDS, _EPISODES // rounds.copies), list[list[Array]]()
    deadline = time.monotonic() + _SECONDS
    while len(brief) < wanted and (len(brief) < _FEWEST_ROUNDS or time.monotonic() < deadline):
        brief.append(list(map(_summary, play(len(brief), min(steps, _BRIEF_STEPS)))))
    same, different = gaps_between(first, play(0, steps)), gaps_between(first, other)
    rounding = np.quantile(same, 0.9) <= max(min(ROUNDING, np.median(different) / 100), 100 * EXACT)
    if (same.max() > EXACT and not (rounding and np.median(same))) or (before and before != streams()):
        raise BadInput(f"The vector environment gave different episodes for the same seed and the same policy. {_FIX}")
    if different.max() <= same.max() and gaps_between(first, first[1:] + first[:1]).max() > ROUNDING:
        raise BadInput(f"The vector environment gives the same episodes whatever the seed. {_FIX}")
    require_independent_copies(np.moveaxis(np.array(brief), 2, 0))


def _summary(episode: Episode) -> Array:
    """Its return and its metrics so far, and its last observation folded into a few numbers."""
    last = as_vectors(episode.observations[-1:]).ravel()
    return np.append(
        np.bincount(np.arange(len(last)) % 16, last, 16),
        np.nan_to_num([episode.rewards.sum(), episode.flagged, *episode.metrics.values()]),
    )
