"""Taking one candidate from screening to its verdict, in steps short enough to be interrupted."""

import logging
import secrets
import time
from collections.abc import Generator
from functools import partial

from spar.certification.breaches import OutOfRange, first_outlier
from spar.certification.evidence import source_for
from spar.certification.evidence.base import EvidenceSource, Start
from spar.certification.evidence.live import Live
from spar.certification.outcomes import with_columns
from spar.certification.simulator.pool import RolloutPool
from spar.certification.stats.projection import rising_target
from spar.controller.actions import CONTROLLER, commit
from spar.controller.candidates.calibration import seed_gap
from spar.controller.candidates.claiming import asked_of, claim_for
from spar.controller.live_breaches import BreachScan
from spar.controller.rules import breaches, floors, trials
from spar.controller.rules.trials import Overtaken
from spar.errors import SimulatorFault, SparError, Unavailable, first_line
from spar.ledger import Stage, Version
from spar.ledger.submission import TRAINER
from spar.settings import SOURCES
from spar.workspace import Workspace

log = logging.getLogger(__name__)
_POLL_SECONDS = 0.5
Steps = Generator[object, None, None]


def same_trial(one: Version | None, other: Version | None) -> bool:
    """A canary that climbs is still in the same trial."""
    return (one and one.replace(split=None)) == (other and other.replace(split=None))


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
            yield from self._screen(version) if version.trial is None else self._certify(version)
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
            if not same_trial(self._workspace.ledger.state().versions[self._evaluated.number], self._evaluated):
                raise Overtaken("The candidate has been closed.")

    def _screen(self, version: Version) -> Steps:
        """Completes the claim of the candidate's next stage, and spends risk on it unless it is unlikely to pass."""
        workspace, state = self._workspace, self._workspace.ledger.state()
        settings, incumbent = workspace.settings, state.incumbent
        name = (version.stages or settings.stages)[len(version.passed or ())]
        source, policy, against, part = self._source(name), workspace.policy(version.number), incumbent, 1.0
        breaches.require_none(state, settings)
        if version.rung_of and SOURCES[name].simulated:
            against = state.versions[version.fallback or incumbent.number]
        elif version.rung_of:  # live traffic shows only the rung before, so the rungs share one margin
            part = (version.tau or 1) - ((incumbent.tau or 0) if incumbent.rung_of == version.rung_of else 0)
        asked = asked_of(settings, name, against.digest, version.asked_margin)._replace(part=part)
        claim = claim_for(state, settings, name, version.digest, floors.for_source(state, settings, name))
        claim, screening = yield from source.screen(policy, workspace.policy(against.number), claim, asked)
        if workspace.ledger.state().head.incumbent != incumbent.number:
            raise Overtaken("The incumbent has changed.")
        if screening and settings.gate.recovery and claim.floor is not None and screening.incumbent < claim.floor:
            claim = claim.replace(floor=None, rule="recovery")
        if screening and len(screening.pilot) and not version.rung_of:
            # The trainer will offer another, and one that is only as good would use up risk for nothing.
            if objection := screening.objection(claim, must_gain=version.origin == TRAINER and not version.passed):
                commit(workspace, trials.GiveUp(version.number, Stage.REFUSED, objection))
                return
            claim = rising_target(claim, screening.pilot) if settings.gate.rising_floor else claim
        yield from source.check(policy)
        self._record_live_breaches(source)
        drawn = seed_gap(), source.now(), secrets.token_hex(16)
        commit(workspace, trials.BeginCertification(version.number, incumbent.number, claim, *drawn))

    def _certify(self, version: Version) -> Steps:
        workspace, ledger = self._workspace, self._workspace.ledger
        trial = ledger.trial(version.trial)
        if trial.result or (trial.claim.traits.serves and not trial.claim.split):
            commit(
                workspace, trials.TryAgain(version.number, "Its trial began before spar compared with the incumbent.")
            )
            return
        source, policy, comparison = (
            self._source(trial.claim.source),
            workspace.policy(version.number),
            trial.claim.comparison,
        )
        yield from source.check(policy)

        def climb(share: float) -> None:
            commit(workspace, trials.Climb(version.number, share))

        start = Start(
            *(trial.first_seed, trial.started_at, trial.version),
            recorded=with_columns(*ledger.evidence(trial.number)),
            record=partial(ledger.add_evidence, trial.number),
            incumbent=workspace.policies.get(comparison.against) if comparison and comparison.against else None,
            incumbent_version=version.screened_against or 0,
            split=version.split.number if version.split else 0,
            climb=climb,
        )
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

    def _source(self, name: str) -> EvidenceSource:
        if name not in self._sources:
            self._sources[name] = source_for(name, self._workspace, self._pool, self._require_still_open)
        return self._sources[name]
