"""What a verdict is likely to cost, from a pilot sample and at no risk."""

import math
import time
from contextlib import closing
from dataclasses import dataclass

import numpy as np

from spar.arrays import Array
from spar.certification.evidence.source import RecentEpisodes, logging_policies, require_propensities
from spar.certification.off_policy import Evaluator, Log
from spar.certification.off_policy.diagnosis import Diagnosis
from spar.certification.off_policy.return_bounds import own_outcomes
from spar.certification.outcomes import NOTHING, effective_sample_size
from spar.certification.screening import FEWEST_EPISODES, MOST_ROLLOUTS
from spar.certification.simulator.pool import RolloutPool
from spar.certification.stats.projection import episodes_to_pass, resampled_episodes_to_pass
from spar.claims import Claim
from spar.errors import Refused
from spar.policy.spec import Policy
from spar.record import Record
from spar.simulation import seeds
from spar.workspace import Workspace


@dataclass(frozen=True)
class Pilot:
    claim: Claim
    outcomes: Array
    seconds_per_episode: float | None = None
    obstacle: str | None = None


class Plan(Record):
    episodes: int | None
    """To pass, if the evidence is like the pilot. None: it would not pass."""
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


def simulated_pilot(claim: Claim, policy: Policy, shadow: RolloutPool, steps: int) -> Pilot:
    batches, taken = [NOTHING], 0
    shadow.wait_until_ready()
    list(shadow.check(policy))
    with closing(shadow.outcomes(policy, seeds.SCREENING.start, range(MOST_ROLLOUTS))) as outcomes:
        began = time.monotonic()
        for batch in outcomes:
            batches.append(batch)
            taken += batch["steps"].sum()
            if taken >= steps and sum(map(len, batches)) >= FEWEST_EPISODES:
                break
    pilot = np.concatenate(batches)
    return Pilot(claim, pilot, (time.monotonic() - began) / len(pilot))


def live_pilot(claim: Claim, policy: Policy, workspace: Workspace) -> Pilot:
    """From recent live episodes, which also give the pace. A canary is taken to be like the incumbent."""
    incumbent = workspace.ledger.state().head.incumbent
    recent = RecentEpisodes(workspace, workspace.settings.gate.screening_steps, incumbent)
    recent.update()
    if len(recent.episodes) < FEWEST_EPISODES:
        raise Refused(f"A plan needs {FEWEST_EPISODES} live episodes of the incumbent, and has {len(recent.episodes)}.")
    times = [episode.ended_at for episode in recent.episodes]
    pace = (max(times) - min(times)) / (len(times) - 1)
    log = Log.of(recent.episodes, policy.spec, claim.terms)
    if claim.canary_share:
        return Pilot(claim, own_outcomes(log, claim.terms.task), pace / claim.canary_share)
    require_propensities(workspace.policy(incumbent))
    evaluator = Evaluator(policy, claim.terms.task, logging_policies(workspace))
    claim, outcomes = evaluator.prepare(claim, log)
    obstacle = Diagnosis(evaluator, log).out_of_reach(claim, outcomes, claim.max_episodes or 1)
    return Pilot(claim, outcomes, pace, obstacle)
