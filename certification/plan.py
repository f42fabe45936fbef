"""What a verdict is likely to cost, from a pilot sample and at no risk."""

import math
from typing import NamedTuple

import numpy as np

from spar.arrays import Array
from spar.certification.outcomes import candidates_own, effective_sample_size, flag
from spar.certification.stats.projection import chance_to_pass, episodes_to_pass, resampled_episodes_to_pass
from spar.claims import Claim
from spar.record import Record


class Pilot(NamedTuple):
    claim: Claim
    outcomes: Array
    seconds_per_episode: float | None = None
    obstacle: str | None = None


class Option(Record):
    """One source of evidence, in brief."""

    source: str
    episodes: int | None = None
    seconds: float | None = None
    exposure: int | None = None
    """The live episodes that the candidate would serve before it is certified."""
    chance_within_budget: float = 0
    note: str = ""


class Plan(Record):
    episodes: int | None
    """The episodes needed to pass if the evidence is like the pilot, or None if it would never pass."""
    episodes_if_lucky: int | None
    episodes_if_unlucky: int | None
    """The 10th and 90th percentiles over resamples of the pilot."""
    seconds: float | None
    chance_within_budget: float
    max_episodes: int | None
    floor: float | None
    margin: float | None
    delta: float
    pilot_episodes: int
    pilot_mean: float
    effective_sample_size: float
    obstacle: str | None
    exposure: int | None
    sources: tuple[Option, ...] = ()
    recommended: str | None = None


def plan(pilot: Pilot) -> Plan:
    claim, outcomes = pilot.claim, pilot.outcomes
    costs, own = resampled_episodes_to_pass(claim, outcomes), outcomes[candidates_own(outcomes)]
    likely, lucky, unlucky = (
        None if math.isinf(cost) else int(cost)
        for cost in (episodes_to_pass(claim, outcomes), *np.quantile(costs, [0.1, 0.9], method="nearest"))
    )
    return Plan(
        episodes=likely,
        episodes_if_lucky=lucky,
        episodes_if_unlucky=unlucky,
        seconds=likely and pilot.seconds_per_episode and likely * pilot.seconds_per_episode,
        chance_within_budget=chance_to_pass(claim, outcomes),
        max_episodes=claim.max_episodes,
        floor=claim.floor,
        margin=claim.comparison.margin if claim.comparison else None,
        delta=claim.delta,
        pilot_episodes=int((~flag(outcomes, "unit_total")).sum()),
        pilot_mean=float(own["low"].mean()) if len(own) else 0,
        effective_sample_size=effective_sample_size(outcomes),
        obstacle=pilot.obstacle,
        exposure=likely and round(likely * len(own) / len(outcomes)) * claim.traits.serves,
    )
