"""Measuring the incumbent, at a cost in risk."""

import secrets
from collections.abc import Generator
from contextlib import closing

from spar.certification.breaches import Outlier, OutOfRange
from spar.certification.calibration import MAX_EPISODES, Calibration, calibrate
from spar.certification.evidence.source import source_for
from spar.certification.outcomes import NOTHING
from spar.certification.simulator.pool import RolloutPool
from spar.controller.actions import commit
from spar.controller.rules import events
from spar.errors import BadInput
from spar.workspace import Workspace


def seed_gap() -> int:
    return secrets.randbelow(2**14)


def breach_of(version: int, episode: str, outlier: Outlier) -> events.Breached:
    return events.Breached(version, f"{episode} {outlier.cause}", outlier.value)


def calibrate_incumbent(
    workspace: Workspace,
    pool: RolloutPool,
    actor: str,
    *,
    set_floor: bool,
    dataset_mean: float | None = None,
    reason: str = "",
) -> Generator[int, None, Calibration]:
    """In the simulator, or without one on the live episodes that start from now. Yields the count of episodes."""
    settings = workspace.settings
    settings.task.declared_range  # noqa: B018  (refuse before any risk is spent)
    simulated = settings.task.env is not None and settings.source == "shadow"
    claim = {"source": "shadow" if simulated else "canary", "max_episodes": MAX_EPISODES}
    source, incumbent = source_for(str(claim["source"]), workspace, pool), workspace.ledger.state().head.incumbent
    try:
        for _ in source.check(workspace.policy(incumbent), settings.terms) if simulated else ():
            yield 0
        state = commit(workspace, events.BeginCalibration(claim, seed_gap()), actor)
        trial = workspace.ledger.trial(state.head.trials)
        with closing(source.evidence(workspace.policy(trial.version), trial, NOTHING)) as batches:
            calibration = yield from calibrate(batches, trial.version, settings.task, trial.delta, settings.gate)
    except OutOfRange as error:
        commit(workspace, breach_of(incumbent, error.episode, error.outlier), actor)
        raise BadInput(
            f"Calibration stopped: {error.episode} {error.outlier.cause}. Declare a range that holds."
        ) from None
    calibration = calibration.replace(dataset_mean=dataset_mean)
    floor = calibration.floor(settings.gate) if set_floor else None
    commit(workspace, events.Calibrated(trial, calibration.model_dump(mode="json"), floor, reason), actor)
    return calibration


def latest_calibration(workspace: Workspace, version: int) -> Calibration | None:
    """Of this version, for the task as it is now."""
    for trial in reversed(workspace.ledger.trials_of(version)):
        if trial.purpose == "calibration" and trial.result:
            calibration = Calibration(**trial.result)
            if calibration.task.same_returns(workspace.settings.task):
                return calibration
    return None
