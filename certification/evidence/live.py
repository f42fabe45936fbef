"""What the sources that read the experience log have in common."""

import time
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Iterable, Iterator

import numpy as np

from spar.arrays import Array
from spar.certification.evidence.base import EvidenceSource, Start
from spar.certification.off_policy import Log
from spar.certification.outcomes import Batches
from spar.certification.plan import Pilot
from spar.certification.screening import FEWEST_EPISODES
from spar.certification.simulator.pool import RolloutPool
from spar.claims import Claim
from spar.episodes import Episode
from spar.errors import Refused, SimulatorFault
from spar.policy.spec import Policy
from spar.workspace import Workspace

WAIT_SECONDS, RECENT_SEGMENTS, _STEPS_PER_BATCH = 0.1, 48, 20_000


class RecentEpisodes:
    """The latest live episodes, up to about a number of steps."""

    def __init__(self, workspace: Workspace, steps: int, version: int | None = None) -> None:
        self.episodes: deque[Episode] = deque()
        self.steps, self._budget = 0, steps
        since, horizon = workspace.recently(RECENT_SEGMENTS), workspace.settings.task.horizon
        self._reader = workspace.reader(since=since, horizon=horizon, version=version, in_start_order=False)

    def update(self, until: float = np.inf) -> None:
        for episode in self._reader.poll():
            if episode.ended_at < until:
                self.episodes.append(episode)
                self.steps += len(episode)
            while len(self.episodes) > FEWEST_EPISODES and self.steps - len(self.episodes[0]) >= self._budget:
                self.steps -= len(self.episodes.popleft())


class Live(EvidenceSource):
    def __init__(self, workspace: Workspace, pool: RolloutPool, interrupt: Callable[[], None]) -> None:
        self._workspace, self._settings, self._pool, self._interrupt = workspace, workspace.settings, pool, interrupt

    def check(self, policy: Policy) -> Iterable[object]:
        if why := self._settings.requirements.unobservable_live:
            raise Refused(why)
        return ()

    def pilot(self, policy: Policy, claim: Claim) -> Pilot:
        """The pilot is the incumbent's recent episodes, which also give the rate of traffic."""
        (recent := self._of_incumbent()).update()
        if (count := len(recent.episodes)) < FEWEST_EPISODES:
            raise Refused(f"A plan needs {FEWEST_EPISODES} live episodes of the incumbent, and has {count}.")
        pace = float(np.ptp([episode.ended_at for episode in recent.episodes])) / (count - 1)
        pilot = self._pilot_on(Log.of(recent.episodes, policy.spec, claim.terms), policy, claim)
        return pilot._replace(seconds_per_episode=pace / (claim.canary_share or 1))

    @abstractmethod
    def _pilot_on(self, log: Log, policy: Policy, claim: Claim) -> Pilot: ...

    def _of_incumbent(self) -> RecentEpisodes:
        incumbent = self._workspace.ledger.state().head.incumbent
        return RecentEpisodes(self._workspace, self._settings.gate.screening_steps, incumbent)

    def _fresh(self, policy: Policy, start: Start, version: int | None) -> Iterator[Log]:
        """Episodes that began after the risk was spent: nothing that trained or screened the policy is among them."""
        workspace, terms = self._workspace, self._settings.terms
        since = start.time + workspace.shared * self._settings.storage.lag_seconds  # clocks differ
        reader = workspace.reader(since=since, horizon=terms.task.horizon, version=version, in_start_order=True)
        while True:
            episodes, steps = [], 0
            for episode in reader.poll():
                episodes.append(episode)
                if (steps := steps + len(episode)) > _STEPS_PER_BATCH:
                    yield Log.of(episodes, policy.spec, terms)
                    episodes, steps = [], 0
            yield Log.of(episodes, policy.spec, terms)
            time.sleep(WAIT_SECONDS)


def after(recorded: Array, batches: Iterable[Array]) -> Batches:
    """Skips the recorded outcomes. Raises if late records reordered the log, as an episode could then count twice."""
    for batch in batches:
        again, before, recorded = batch[: len(recorded)], recorded[: len(batch)], recorded[len(batch) :]
        if not np.allclose(again["return"], before["return"]) or (again["steps"] != before["steps"]).any():
            raise SimulatorFault("The experience log no longer begins with the evidence that was recorded.")
        yield batch[len(again) :]
