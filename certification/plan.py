"""What a verdict is likely to cost, from a pilot sample and at no risk."""

import math
from typing import NamedTuple

import numpy as np

from spar.arrays import Array
from spar.certification.outcomes import effective_sample_size
from spar.certification.stats.projection import episodes_to_pass, resampled_episodes_to_pass
from spar.claims import Claim
from spar.record import Record


class Pilot(NamedTuple):
    claim: Claim
    outcomes: Array
    seconds_per_episode: float | None = None
    obstacle: str | None = None


class Plan(Record):
    episodes: int | None
    """The episodes needed to pass if the evidence is like the pilot, or None if it would never pass."""
    episodes_if_lucky: int | None
    episodes_if_unlucky: int | None
    """The 10th and 90th percentiles over resamples of the pilot."""
    seconds: float | None
    chance_within_budget: float
    max_episodes: int | None
    floor: float
    delta: float
    pilot_episodes: int
    pilot_mean: float
    effective_sample_size: float
    obstacle: str | None


def plan(pilot: Pilot) -> Plan:
    claim, outcomes = pilot.claim, pilot.outcomes
    costs = resampled_episodes_to_pass(claim, outcomes)
    likely, lucky, unlucky = (
        None if math.isinf(cost) else int(cost)
        for cost in (episodes_to_pass(claim, outcomes), *np.quantile(costs, [0.1, 0.9], method="nearest"))
    )
    return Plan(
        episodes=likely,
        episodes_if_lucky=lucky,
        episodes_if_unlucky=unlucky,
        seconds=likely and pilot.seconds_per_episode and likely * pilot.seconds_per_episode,
        chance_within_budget=float(np.mean(np.isfinite(costs) & (costs <= (claim.max_episodes or np.inf)))),
        max_episodes=claim.max_episodes,
        floor=claim.floor,
        delta=claim.delta,
        pilot_episodes=len(outcomes),
        pilot_mean=float(outcomes["low"].mean()),
        effective_sample_size=effective_sample_size(outcomes),
        obstacle=pilot.obstacle,
    )
