"""Evidence from shadow rollouts: the policy plays in the simulator."""

import time
from collections.abc import Callable, Generator, Iterable
from contextlib import closing
from typing import TYPE_CHECKING

from spar.arrays import Array
from spar.certification.breaches import require_in_range
from spar.certification.evidence.base import EvidenceSource, Screened, Start
from spar.certification.outcomes import NOTHING, Batches, with_columns
from spar.certification.plan import Pilot
from spar.certification.screening import FEWEST_EPISODES, MOST_ROLLOUTS, Screening
from spar.certification.simulator.pool import RolloutPool
from spar.claims import MAX_CALIBRATION_EPISODES, Claim
from spar.policy.spec import Policy
from spar.simulation import seeds
from spar.task import Terms

if TYPE_CHECKING:
    from spar.workspace import Workspace


class Shadow(EvidenceSource):
    def __init__(self, pool: RolloutPool, screening_steps: int) -> None:
        self._pool, self._screening_steps = pool, screening_steps
        self._incumbent: dict[str, Array] = {}

    def pilot(self, policy: Policy, claim: Claim) -> Pilot:
        batches, steps = [NOTHING], 0
        self._pool.wait_until_ready()
        list(self.check(policy))
        with closing(self._pool.outcomes(policy, seeds.SCREENING.start, range(MOST_ROLLOUTS))) as outcomes:
            began = time.monotonic()
            for batch in outcomes:
                batches.append(batch)
                steps += batch["steps"].sum()
                if steps >= self._screening_steps and sum(map(len, batches)) >= FEWEST_EPISODES:
                    break
        pilot = with_columns(*batches)
        return Pilot(claim, pilot, (time.monotonic() - began) / len(pilot))

    def screen(self, candidate: Policy, incumbent: Policy, claim: Claim) -> Screened:
        pilot, count = NOTHING, FEWEST_EPISODES
        while True:
            pilot = yield from self._extended(candidate, claim.terms, pilot, count)
            known = self._incumbent.get(incumbent.digest, NOTHING)
            known = yield from self._extended(incumbent, claim.terms, known, count, check=False)
            self._incumbent = {incumbent.digest: known}
            screening = Screening(pilot, known["low"][:count])
            spent = pilot["steps"].sum() * 2 > self._screening_steps or count >= MOST_ROLLOUTS
            if spent or screening.settled(claim.floor):
                return claim, screening
            count *= 2

    def check(self, policy: Policy) -> Iterable[object]:
        return self._pool.check(policy)

    def evidence(self, policy: Policy, claim: Claim | None, start: Start) -> Batches:
        budget = (claim and claim.max_episodes) or MAX_CALIBRATION_EPISODES
        return self._pool.outcomes(policy, start.first_seed, range(len(start.recorded), budget))

    def _extended(
        self, policy: Policy, terms: Terms, known: Array, count: int, check: bool = True
    ) -> Generator[None, None, Array]:
        """The `known` outcomes on the screening seeds, and more up to `count`."""
        batches, episodes = [known], range(len(known), count)
        with closing(self._pool.outcomes(policy, seeds.SCREENING.start, episodes, check=check)) as outcomes:
            for batch in outcomes:
                require_in_range(batch, terms, "a screening episode")
                batches.append(batch)
                yield
        return with_columns(*batches)


def create(workspace: "Workspace", pool: RolloutPool, interrupt: Callable[[], None]) -> Shadow:
    return Shadow(pool, workspace.settings.gate.screening_steps)
