"""What the deployed version is held to."""

from typing import NamedTuple

from spar.ledger import State
from spar.settings import MonitorSettings
from spar.task import Task
from spar.workspace import Workspace


class Standard(NamedTuple):
    """What a version is held to. With no level, only the tripwire watches it."""

    level: float | None
    task: Task


def standard_of(workspace: Workspace, state: State) -> Standard:
    """A certified version is held to its floor. Version 1 may be under it, and gets its calibrated lower bound − ε."""
    level, task = _standard(workspace, state)
    return Standard(level, task.replace(default_reward=workspace.settings.task.default_reward))


def _standard(workspace: Workspace, state: State) -> Standard:
    version = state.incumbent
    if version.trial is not None:
        return Standard(version.floor, workspace.ledger.trial(version.trial).claim.terms.task)
    for trial in workspace.ledger.calibrations(version.number):
        if trial.result:
            bound = trial.result.lower_bound
            return Standard(bound - workspace.settings.gate.slack(bound), trial.result.task)
    if state.floor and state.head.fell_back_to == version.number:  # an alarm of a fallback only pauses promotion
        return Standard(state.floor.value, state.floor.terms.task)
    return Standard(None, workspace.settings.task)


def false_alarm_episodes(settings: MonitorSettings, task: Task) -> int:
    """The default is far higher at horizon 1, where episodes arrive by the million."""
    return settings.false_alarm_episodes or (10**9 if task.horizon == 1 else 20_000)
