"""What the deployed version is held to, before it has been measured live."""

import math
from typing import NamedTuple

from spar.certification.outcomes import candidates_own, with_columns
from spar.ledger import State
from spar.settings import MonitorSettings
from spar.task import Task, Terms
from spar.workspace import Workspace


class Standard(NamedTuple):
    estimate: float | None
    """Its mean return in its trial, or in its calibration."""
    floor: float | None
    terms: Terms


def standard_of(workspace: Workspace, state: State) -> Standard:
    """A certified version has the terms and the floor of its certificate. The first has the workspace's."""
    version, terms, estimate = state.incumbent, workspace.settings.terms, None
    floor = state.floor.value if state.floor and state.floor.basis != "none" else None
    if version.trial is not None and (certificate := workspace.ledger.trial(version.trial).result):
        terms, floor = certificate.claim.terms, version.floor
        if certificate.mean is not None:
            # A trial stops when it has been lucky, so its mean is a little high.
            room = max(certificate.mean - certificate.lower_bound, 0)
            estimate = certificate.mean - _doubt(workspace, version.trial, room)
    elif results := [trial.result for trial in workspace.ledger.calibrations(version.number) if trial.result]:
        estimate = results[0].lower_bound if results[0].task.same_returns(terms.task) else None
    task = terms.task.replace(default_reward=workspace.settings.task.default_reward)
    return Standard(estimate, floor, terms.replace(task=task))


def _doubt(workspace: Workspace, trial: int, room: float) -> float:
    """Two standard errors of a trial's mean, and no more than the `room` down to its bound."""
    evidence = with_columns(*workspace.ledger.evidence(trial))
    own = evidence["low"][candidates_own(evidence)]
    return min(2 * float(own.std()) / math.sqrt(len(own)), room) if len(own) else room


def false_alarm_episodes(settings: MonitorSettings, task: Task) -> int:
    """The default is far higher at horizon 1, where episodes arrive by the million."""
    return settings.false_alarm_episodes or (10**9 if task.horizon == 1 else 20_000)
