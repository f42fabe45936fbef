"""What an operator wants to know of a workspace."""

from typing import Any

from certification import risk
from controller import terminal
from controller.rules import floors
from controller.terminal import number
from spar.ledger import OPEN, Stage, State, Version
from spar.ledger.lease import roles_held
from spar.workspace import Workspace

_CLOSED_SHOWN = 20


def status(workspace: Workspace) -> dict[str, Any]:
    state, settings = workspace.ledger.state(), workspace.settings
    head, floor, incumbent = state.head, state.floor, state.incumbent
    others = [v for v in state.versions.values() if v.state not in (Stage.DEPLOYED, Stage.RETIRED)]
    closed = [version for version in others if version.state not in OPEN][-_CLOSED_SHOWN:]
    left = risk.left(head, settings.gate)
    calibration = floor.calibration if floor else None
    return {
        "deployed": describe(incumbent) | {"certified": incumbent.verdict == "pass"},
        "floor": floor and floor.value,
        "floor_basis": floor and floor.basis,
        "floor_problem": floors.mismatch(state, settings),
        "calibration": calibration and {key: value for key, value in calibration.items() if key != "task"},
        "regime": _regime(calibration, workspace),
        "return_range": settings.task.return_range,
        "paused": head.paused,
        "risk": {
            "delta": risk.budget(head, settings.gate),
            "spent": head.risk_spent,
            "left": left,
            "next": risk.next_share(head, settings.gate) if left else None,
            "trials": head.trials,
        },
        "candidates": [describe(v) for v in sorted([*closed, *state.candidates], key=lambda v: v.number)],
        "running": roles_held(workspace.ledger),
        "warnings": _warnings(state, workspace),
    }


def describe(version: Version) -> dict[str, Any]:
    shown = {
        "digest",
        "state",
        "reason",
        "origin",
        "verdict",
        "lower_bound",
        "floor",
        "rule",
        "source",
        "rung_of",
        "tau",
    }
    return {"version": version.number} | version.model_dump(mode="json", include=shown)


def show(report: dict[str, Any]) -> None:
    deployed, spending = report["deployed"], report["risk"]
    standing = "not certified: it is the first policy"
    if deployed["certified"]:
        goal = "to beat its predecessor (recovery)" if deployed["rule"] == "recovery" else "to clear its floor"
        standing = f"certified {goal}, with a mean return of at least {number(deployed['lower_bound'])}"
    lines = [
        f"Deployed  version {deployed['version']} ({deployed['digest'][:12]}), {standing}",
        f"Floor     {number(report['floor'])} ({report['floor_basis']})" if report["floor_basis"] else "Floor     none",
    ]
    if calibration := report["calibration"]:
        lines.append(
            f"Baseline  version {calibration['version']} averaged {number(calibration['mean'])} in "
            f"{calibration['episodes']:,} episodes, and is between {number(calibration['lower_bound'])} and "
            f"{number(calibration['upper_bound'])}"
        )
    if report["regime"]:
        lines.append(f"Regime    {report['regime']}: the data set averages {number(calibration['dataset_mean'])}")
    lines.append(f"Risk      {spending['left']:.3g} left of {spending['delta']:g}")
    terminal.say(*lines, *(f"Note      {warning}" for warning in report["warnings"]))
    if report["candidates"]:
        terminal.say("")
        rows = [
            (c["version"], c["state"], number(c["lower_bound"]), c["origin"], c["reason"]) for c in report["candidates"]
        ]
        terminal.table(["Version", "State", "Bound", "Origin", "Why"], rows)


def _regime(calibration: dict[str, Any] | None, workspace: Workspace) -> str | None:
    """How the calibrated policy compares with the data set, with ε as the tolerance."""
    if not calibration or calibration["dataset_mean"] is None:
        return None
    gap = calibration["mean"] - calibration["dataset_mean"]
    if abs(gap) <= workspace.settings.gate.slack(calibration["dataset_mean"]):
        return "comparable"
    return "superior" if gap > 0 else "inferior"


def _warnings(state: State, workspace: Workspace) -> list[str]:
    gate, floor, warnings = workspace.settings.gate, state.floor, []
    if state.head.paused:
        warnings.append("Promotion is paused.")
    if why := floors.mismatch(state, workspace.settings):
        warnings.append(why)
    if floor and (calibration := floor.calibration):
        if calibration["version"] == state.head.incumbent and calibration["mean"] < floor.value:
            warnings.append("The deployed policy measures under the floor. The guarantee covers only its successors.")
        if not calibration["tight"] and floor.basis == "calibrated":
            warnings.append(
                "Calibration ran out of time before its bounds were tight. A longer one would likely lower the floor."
            )
    if gate.delta > risk.budget(state.head, gate):
        warnings.append(f"gate.delta is {gate.delta:g}, but a budget that has been spent on cannot be raised.")
    for version in state.candidates:
        if version.state is Stage.CERTIFYING and version.source == "canary":
            warnings.append(f"Version {version.number} is a canary: it serves some episodes, and is not certified.")
        if version.state is Stage.AWAITING_APPROVAL and not version.rung_of:
            warnings.append(f"Version {version.number} has passed. `spar approve {version.number}` deploys it.")
    return warnings
