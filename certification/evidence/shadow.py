"""Evidence from shadow rollouts: the policy plays in the simulator."""

import time
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from typing import TYPE_CHECKING

from spar.arrays import Array
from spar.certification.breaches import require_in_range
from spar.certification.comparing import Asked, baseline_of, paired
from spar.certification.evidence.base import EvidenceSource, Screened, Start
from spar.certification.outcomes import NOTHING, Batches, fault_share, of_returns, with_columns
from spar.certification.plan import Pilot
from spar.certification.screening import FEWEST_EPISODES, MOST_ROLLOUTS, Screening
from spar.certification.simulator.pool import RolloutPool
from spar.claims import MAX_CALIBRATION_EPISODES, Claim
from spar.policy.spec import Policy
from spar.simulation import seeds
from spar.task import Terms

if TYPE_CHECKING:
    from spar.workspace import Workspace


_FEWEST_STEPS = 1000


class Shadow(EvidenceSource):
    def __init__(self, pool: RolloutPool, screening_steps: int) -> None:
        self._pool, self._screening_steps = pool, screening_steps
        self._incumbent: dict[str, Array] = {}

    def pilot(self, policy: Policy, claim: Claim, incumbent: Policy | None, asked: Asked | None) -> Pilot:
        batches, steps = [NOTHING], 0
        self._pool.wait_until_ready()
        list(self.check(policy))
        with closing(
            self._played(policy, incumbent, claim.terms, seeds.SCREENING.start, range(MOST_ROLLOUTS))
        ) as outcomes:
            began = time.monotonic()
            for batch in outcomes:
                batches.append(batch)
                steps += batch["steps"].sum()
                if steps >= self._screening_steps and sum(map(len, batches)) >= FEWEST_EPISODES:
                    break
        pilot = with_columns(*batches)
        if asked:
            claim = _sized(claim, asked, pilot)
        return Pilot(claim, pilot, (time.monotonic() - began) / len(pilot))

    def screen(self, candidate: Policy, incumbent: Policy, claim: Claim, asked: Asked) -> Screened:
        ours, count = NOTHING, FEWEST_EPISODES
        while True:
            ours = yield from self._extended(candidate, claim.terms, ours, count)
            known = self._incumbent.get(incumbent.digest, NOTHING)
            known = yield from self._extended(incumbent, claim.terms, known, count)
            self._incumbent = {incumbent.digest: known}
            pilot = paired(ours, known[:count], claim.terms)
            claim, screening = (
                _sized(claim, asked, pilot),
                Screening(pilot, float(known["low"][:count].mean()), None, fault_share(known[:count])),
            )
            spent = ours["steps"].sum() * 2 > self._screening_steps or count >= MOST_ROLLOUTS
            # Short episodes are cheap, and a larger pilot sizes the bets and the margin better.
            if spent or (screening.settled(claim) and ours["steps"].sum() >= _FEWEST_STEPS):
                return claim, screening
            count *= 2

    def check(self, policy: Policy) -> Iterable[object]:
        return self._pool.check(policy)

    def evidence(self, policy: Policy, claim: Claim | None, start: Start) -> Batches:
        episodes = range(len(start.recorded), (claim and claim.max_episodes) or MAX_CALIBRATION_EPISODES)
        if claim is None or claim.comparison is None:
            return self._pool.outcomes(policy, start.first_seed, episodes)
        return self._played(policy, start.incumbent, claim.terms, start.first_seed, episodes)

    def _played(self, policy: Policy, incumbent: Policy | None, terms: Terms, first: int, episodes: range) -> Batches:
        with closing(self._pool.outcomes(policy, first, episodes, beside=incumbent)) as batches:
            for batch in batches:
                half = len(batch) // 2
                yield paired(batch[:half], batch[half:], terms) if incumbent and half else batch

    def _extended(self, policy: Policy, terms: Terms, known: Array, count: int) -> Generator[None, None, Array]:
        """The `known` outcomes on the screening seeds, and more up to `count`."""
        batches, episodes = [known], range(len(known), count)
        with closing(self._pool.outcomes(policy, seeds.SCREENING.start, episodes)) as outcomes:
            for batch in outcomes:
                require_in_range(batch, terms, "a screening episode")
                batches.append(batch)
                yield
        return with_columns(*batches)


def _sized(claim: Claim, asked: Asked, pilot: Array) -> Claim:
    limits = claim.terms.task.declared_range
    return asked.sized(claim, pilot, baseline_of(of_returns(pilot["control"], limits), limits))


def create(workspace: "Workspace", pool: RolloutPool, interrupt: Callable[[], None]) -> Shadow:
    return Shadow(pool, workspace.settings.gate.screening_steps)
