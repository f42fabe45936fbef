"""Measuring the incumbent, at a cost in risk."""

import secrets
from collections.abc import Generator
from contextlib import closing

from spar.certification.breaches import OutOfRange
from spar.certification.calibration import calibrate
from spar.certification.evidence import source_for
from spar.certification.evidence.base import Start
from spar.certification.evidence.canary import Canary
from spar.certification.simulator.pool import RolloutPool
from spar.claims import Calibration
from spar.controller.actions import commit, operator
from spar.controller.live_breaches import BreachScan
from spar.controller.rules import breaches, floors, trials
from spar.errors import BadInput
from spar.workspace import Workspace


def seed_gap() -> int:
    return secrets.randbelow(2**14)


def calibrate_incumbent(
    workspace: Workspace,
    pool: RolloutPool,
    actor: str,
    *,
    dataset_mean: float | None = None,
    reason: str = "",
) -> Generator[int, None, Calibration]:
    """Calibrates in the simulator, or without one on live episodes from now on. Yields the count of episodes."""
    settings = workspace.settings
    settings.task.declared_range  # noqa: B018  (refuse before any risk is spent)
    name = settings.simulated_stage or "canary"
    source, incumbent = source_for(name, workspace, pool), workspace.ledger.state().head.incumbent
    policy, since, patience = workspace.policy(incumbent), source.now(), 0.0
    try:
        for _ in source.await_calibration(policy, since or 0) if isinstance(source, Canary) else source.check(policy):
            yield 0
        if isinstance(source, Canary):
            _require_no_live_breach(workspace, source, actor)
            server = settings.server
            patience = (
                server.reward_window + server.episode_timeout + (server.episode_limit or 10 * server.episode_timeout)
            )
        state = commit(workspace, trials.BeginCalibration(name, seed_gap(), since), actor)
        trial = next(t for t in workspace.ledger.calibrations(state.head.incumbent) if t.number == state.head.trials)
        start = Start(trial.first_seed, trial.started_at, trial.version)
        with closing(source.evidence(workspace.policy(trial.version), None, start)) as batches:
            drawing = calibrate(batches, trial.version, settings.terms, trial.delta, settings.gate, patience)
            calibration = yield from drawing
        if isinstance(source, Canary):
            _require_no_live_breach(workspace, source, actor)
    except OutOfRange as error:
        commit(workspace, breaches.Breached(incumbent, error.episode, error.outlier), actor)
        raise BadInput(
            f"Calibration stopped: {error.episode} {error.outlier.cause}. Declare a range that holds."
        ) from None
    calibration = calibration.replace(dataset_mean=dataset_mean)
    commit(workspace, floors.Calibrated(trial, calibration, calibration.floor(settings.gate), reason), actor)
    return calibration


def _require_no_live_breach(workspace: Workspace, source: Canary, actor: str) -> None:
    BreachScan(workspace, source.joined, actor).advance()
    breaches.require_none(workspace.ledger.state(), workspace.settings)


def recalibrate(workspace: Workspace, reason: str, seconds: float | None) -> Generator[int, None, None]:
    """Set a new floor. Yields the count of episodes."""
    settings = workspace.settings
    if seconds:
        workspace = workspace.with_settings(settings.replace(gate=settings.gate.replace(calibration_seconds=seconds)))
    mean = dataset.mean_return(settings.task) if (dataset := workspace.dataset()) else None
    with RolloutPool(settings.terms, settings.gate, workspace.folder) as pool:
        yield from calibrate_incumbent(workspace, pool, operator(), dataset_mean=mean, reason=reason)
