"""Taking one candidate from screening to its verdict, in steps short enough to be interrupted."""

import logging
import time
from collections.abc import Generator
from functools import partial

from spar.certification import risk
from spar.certification.breaches import OutOfRange, first_outlier
from spar.certification.evidence import source_for
from spar.certification.evidence.base import EvidenceSource, Start
from spar.certification.evidence.live import Live
from spar.certification.outcomes import with_columns
from spar.certification.plan import Pilot
from spar.certification.screening import Screening
from spar.certification.simulator.pool import RolloutPool
from spar.certification.stats.projection import rising_target
from spar.claims import Claim
from spar.controller.actions import CONTROLLER, commit
from spar.controller.candidates.calibration import calibrate_incumbent, latest_calibration, seed_gap
from spar.controller.live_breaches import BreachScan
from spar.controller.rules import breaches, floors, trials
from spar.controller.rules.trials import Overtaken
from spar.errors import SimulatorFault, SparError, Unavailable, first_line
from spar.ledger import Stage, State, Version
from spar.policy.spec import Policy
from spar.settings import SOURCES, Settings
from spar.workspace import Workspace

log = logging.getLogger(__name__)
_POLL_SECONDS = 0.5
Steps = Generator[object, None, None]


def claim_for(state: State, settings: Settings, digest: str, floor: float) -> Claim:
    """What a candidate would be held to if its certification began now."""
    gate, traits = settings.gate, SOURCES[settings.source]
    return Claim.checked(
        digest=digest,
        terms=settings.terms,
        floor=floor,
        delta=risk.next_share(state.head, gate),
        source=settings.source,
        bound=gate.bound,
        max_episodes=settings.episode_budget,
        estimator=gate.estimator if traits.weighted else None,
        canary_share=gate.canary_share if traits.serves else None,
    )


def pilot_for(workspace: Workspace, policy: Policy | None, floor: float | None) -> Pilot:
    """The pilot for the next certification. `policy` defaults to the incumbent, and `floor` to the workspace's."""
    state, settings = workspace.ledger.state(), workspace.settings
    policy = policy or workspace.policy(state.head.incumbent)
    floor = floors.current(state, workspace.reloaded().settings).value if floor is None else floor
    with RolloutPool(settings.terms, settings.gate, workspace.folder) as pool:
        source = source_for(settings.source, workspace, pool)
        return source.pilot(policy, claim_for(state, settings, policy.digest, floor))


class Evaluation:
    def __init__(self, workspace: Workspace) -> None:
        settings = workspace.settings
        self._workspace = workspace
        self._pool = RolloutPool(settings.terms, settings.gate, workspace.folder)
        self._sources: dict[str, EvidenceSource] = {}
        self._evaluated: Version | None = None
        self._polled_at = 0.0

    def close(self) -> None:
        self._pool.close()

    def evaluate(self, version: Version) -> Steps:
        """Advance the candidate by one stage. Whatever goes wrong on the way, it does not pass."""
        self._evaluated = version
        try:
            yield from self._screen(version) if version.state is Stage.SCREENING else self._certify(version)
        except (Overtaken, Unavailable, OSError):
            raise
        except OutOfRange as error:
            episode = f"{error.episode} for version {version.number}"
            commit(self._workspace, breaches.Breached(version.number, episode, error.outlier))
            commit(self._workspace, trials.GiveUp(version.number, Stage.REFUSED, str(error)))
        except SparError as error:
            stage = Stage.INCONCLUSIVE if isinstance(error, SimulatorFault) else Stage.REFUSED
            commit(self._workspace, trials.GiveUp(version.number, stage, str(error)))
        except Exception as error:  # or the controller would die of this candidate at every start
            log.exception("Evaluating version %d failed", version.number)
            commit(self._workspace, trials.GiveUp(version.number, Stage.INCONCLUSIVE, first_line(error)))

    def _require_still_open(self) -> None:
        """Ends a slow policy's long run once its candidate has been rejected or cancelled."""
        if self._evaluated and time.monotonic() > self._polled_at + _POLL_SECONDS:
            self._polled_at = time.monotonic()
            if self._workspace.ledger.state().versions[self._evaluated.number] != self._evaluated:
                raise Overtaken("The candidate has been closed.")

    def _screen(self, version: Version) -> Steps:
        workspace, state = self._workspace, self._workspace.ledger.state()
        settings, against = workspace.settings, state.head.incumbent
        source, policy = self._source(settings.source), workspace.policy(version.number)
        if version.trial:
            claim = workspace.ledger.trial(version.trial).claim
        else:
            breaches.require_none(state, settings)
            claim = claim_for(state, settings, version.digest, floors.current(state, settings).value)
        screening: Screening | None = None
        if version.rung_of:
            claim = self._rung_claim(claim, state.versions[version.rung_of])
        else:
            claim, screening = yield from source.screen(policy, workspace.policy(against), claim)
        if workspace.ledger.state().head.incumbent != against:
            raise Overtaken("The incumbent has changed.")

        if version.trial:  # it has passed already, so only the comparison is in question
            objection = screening and screening.no_better()
        else:
            if screening and screening.objection(claim) and not screening.no_better():
                claim = yield from self._recovery(claim, state)
            objection = screening and screening.objection(claim)
        if objection:
            commit(workspace, trials.GiveUp(version.number, Stage.REFUSED, objection))
        elif version.trial:
            commit(workspace, trials.Screened(version.number, against))
        else:
            if screening and settings.gate.rising_floor and claim.rule == "floor":
                claim = rising_target(claim, screening.pilot)
            yield from source.check(policy)
            self._record_live_breaches(source)
            commit(workspace, trials.BeginCertification(version.number, against, claim, seed_gap(), source.now()))

    def _certify(self, version: Version) -> Steps:
        ledger = self._workspace.ledger
        trial = ledger.trial(version.trial)
        source, policy = self._source(trial.claim.source), self._workspace.policy(version.number)
        yield from source.check(policy)
        recorded, record = with_columns(*ledger.evidence(trial.number)), partial(ledger.add_evidence, trial.number)
        start = Start(trial.first_seed, trial.started_at, trial.version, recorded, record)
        certificate, evidence = yield from source.certify(policy, trial.claim, start)
        self._record_live_breaches(source)
        outlier = first_outlier(evidence, trial.claim.terms)
        breach = outlier and breaches.Breached(
            version.number, f"episode {outlier.row + 1} of trial {trial.number}", outlier
        )
        commit(self._workspace, trials.Judged(trial, certificate, breach))

    def _record_live_breaches(self, source: EvidenceSource) -> None:
        """The monitor may be a moment behind the episodes that the source has read."""
        if isinstance(source, Live):
            BreachScan(self._workspace, source.joined, CONTROLLER).advance()

    def _recovery(self, claim: Claim, state: State) -> Generator[object, None, Claim]:
        """If the incumbent is shown to be under the floor, the claim that the candidate beats it."""
        workspace = self._workspace
        if not workspace.settings.gate.recovery:
            return claim
        calibration = latest_calibration(workspace, state.head.incumbent)
        if calibration is None:
            if state.incumbent.rule == "floor" and state.incumbent.floor_id == state.head.floor_id:
                return claim
            yield from calibrate_incumbent(workspace, self._pool, CONTROLLER, set_floor=False)
            raise Overtaken("The calibration spent risk.")
        if calibration.upper_bound >= claim.floor:
            return claim
        return claim.replace(floor=calibration.upper_bound, rule="recovery")

    def _rung_claim(self, claim: Claim, candidate: Version) -> Claim:
        """A rung is not screened. It is held to its candidate's floor, with the estimator chosen for that."""
        theirs = self._workspace.ledger.trial(candidate.trial).claim
        estimator = {"estimator": theirs.estimator, "margin": theirs.margin} if claim.source == theirs.source else {}
        return claim.replace(floor=theirs.floor, rule=theirs.rule, **estimator)

    def _source(self, name: str) -> EvidenceSource:
        if name not in self._sources:
            self._sources[name] = source_for(name, self._workspace, self._pool, self._require_still_open)
        return self._sources[name]
