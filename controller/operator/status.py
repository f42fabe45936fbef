"""What an operator wants to know of a workspace."""

import time
from collections.abc import Callable
from typing import Any

from spar.certification import risk
from spar.claims import Calibration
from spar.controller import terminal
from spar.controller.background import ERROR_TOPIC
from spar.controller.operator import sight
from spar.controller.rules import breaches, floors
from spar.controller.terminal import number
from spar.ledger import OPEN, Stage, State, Version
from spar.ledger.lease import roles_held
from spar.ledger.notes import MONITOR_TOPIC, MonitorNote
from spar.workspace import Workspace

_CLOSED_SHOWN = 20
_ALERT_SHOWN_SECONDS = 7200


def status(workspace: Workspace) -> dict[str, Any]:
    state, settings = workspace.ledger.state(), workspace.settings
    head, floor, incumbent = state.head, state.floor, state.incumbent
    closed = state.versions.in_stage(set(Stage) - OPEN - {Stage.DEPLOYED, Stage.RETIRED}, _CLOSED_SHOWN)
    running = roles_held(workspace.ledger)
    notes: Callable[..., Any] = workspace.ledger.notes if "controller" in running else lambda *_: {}
    note, errors = notes(MonitorNote, MONITOR_TOPIC).get(""), notes(str, ERROR_TOPIC)
    if problem := workspace.without_settings or workspace.file.problem:
        errors["settings"] = problem
    monitor = note.model_dump() if note and note.version == head.incumbent else None
    left = risk.left(head, settings.gate)
    calibration = floor.calibration if floor else None
    return {
        "deployed": describe(incumbent) | {"certified": incumbent.verdict == "pass"},
        "floor": floor.value if floor and floor.basis != "none" else None,
        "floor_basis": floor.basis if floor and floor.basis != "none" else None,
        "split": head.split and head.split.model_dump(include={"version", "share"}),
        "floor_problem": floors.mismatch(state, settings),
        "calibration": calibration and calibration.model_dump(exclude={"task"}),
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
        "halt": head.halt,
        "alarms": head.alarms,
        "breaches": [
            breach.model_dump(include={"number", "version", "description", "value", "episode_id", "metric"})
            for breach in state.standing_breaches(settings.terms)
        ],
        "monitor": monitor,
        "join": (join := sight.report(workspace)),
        "running": running,
        "page": notes(str, "page").get(""),
        "troubles": errors,
        "warnings": [
            *_warnings(state, workspace, monitor),
            *sight.warnings(join, settings, "controller" in running),
            *errors.values(),
        ],
    }


def describe(version: Version) -> dict[str, Any]:
    hidden = {"number", "created_at", "screened_against", "trial", "floor_id", "fallback", "switch"}
    shown = version.model_dump(mode="json", exclude=hidden | {"passed", "split"})
    serving = version.split if version.state is Stage.CERTIFYING else None
    return (
        {"version": version.number}
        | shown
        | {"stages_passed": len(version.passed or ()), "share": serving and serving.share}
    )


def standing(version: dict[str, Any]) -> str:
    """What a version that has passed is certified for."""
    said = f"with a mean return of at least {number(version['lower_bound'])}"
    if version.get("margin") is not None:
        lift, bound, margin = (number(version[name]) for name in ("lift", "lift_lower_bound", "margin"))
        lift += " per unit" * bool(version.get("per_unit"))
        said = f"with a lift of {lift}, at least {bound} against a margin of {margin}"
    if version["rule"] == "recovery":
        return f"{said}, by the rule of recovery"
    return said if version["floor"] is None else f"{said}, and to clear a floor of {number(version['floor'])}"


def verdict(state: str) -> str | None:
    """The verdict for a submitter, to whom a refusal in screening is a fail too. None until there is one."""
    match state:
        case Stage.SCREENING | Stage.CERTIFYING:
            return None
        case Stage.REFUSED | Stage.FAILED | Stage.REJECTED | Stage.REVOKED:
            return "fail"
        case Stage.INCONCLUSIVE | Stage.STALE | Stage.CANCELLED:
            return "inconclusive"
    return "pass"


def watching(report: dict[str, Any]) -> str:
    """One line on the monitor's view of the deployed version."""
    monitor = report["monitor"]
    if "controller" not in report["running"]:
        return "not watched: no controller is running"
    if not monitor or monitor["mean"] is None:
        return "no complete episode yet"
    seen = f"{monitor['episodes']:,} episodes, lately averaging {number(monitor['mean'])}"
    seen += " where their rewards are known" * bool(monitor["missing_rewards"])
    if monitor["level"] is None:
        return f"{seen}; its level is still being measured"
    return f"{seen}; held to {number(monitor['level'])}, and {monitor['suspicion']:.0%} of the way to an alarm"


def lines_of(report: dict[str, Any]) -> list[str]:
    deployed, spending = report["deployed"], report["risk"]
    said = f"certified {standing(deployed)}" if deployed["certified"] else "not certified: it is the first policy"
    lines = [
        f"Deployed  version {deployed['version']} ({deployed['digest'][:12]}), {said}",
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
    lines.append(f"Live      {watching(report)}")
    lines += [f"Join      {sight.line(report['join'])}"] if report.get("join") else []
    if report["page"]:
        lines.append(f"Page      {report['page']}")
    lines += [f"Note      {warning}" for warning in report["warnings"]]
    listed = report["candidates"]
    bounds = ("lower_bound", "lift", "lift_lower_bound")
    rows = [
        (c["version"], c["state"], *(number(c.get(name)) for name in bounds), c["origin"], c["reason"]) for c in listed
    ]
    return (
        [*lines, "", *terminal.table(["Version", "State", "Bound", "Lift", "At least", "Origin", "Why"], rows)]
        if rows
        else lines
    )


def _regime(calibration: Calibration | None, workspace: Workspace) -> str | None:
    """How the calibrated policy compares with the data set, with ε as the tolerance."""
    if not calibration or calibration.dataset_mean is None:
        return None
    gap = calibration.mean - calibration.dataset_mean
    if abs(gap) <= workspace.settings.gate.slack(calibration.dataset_mean):
        return "comparable"
    return "superior" if gap > 0 else "inferior"


def _warnings(state: State, workspace: Workspace, monitor: dict[str, Any] | None) -> list[str]:
    gate, floor, warnings = workspace.settings.gate, state.floor, []
    if state.head.paused:
        warnings.append(state.head.halt or "Promotion is paused.")
    if split := state.head.split:
        warnings.append(
            f"Live returns have dropped. Version {split.version} gets {split.share:.0%} of episodes, to compare."
        )
    warnings += monitor["notices"] if monitor else []
    if state.head.fell_back_to == state.head.incumbent and not state.head.halt:
        what = f"An alarm led back to version {state.head.incumbent}. {state.incumbent.reason}"
        warnings.append(f"{what} `spar resume` acknowledges that.")
    if monitor and monitor["missing_rewards"] and time.time() < monitor["alerted_at"] + _ALERT_SHOWN_SECONDS:
        warnings.append(f"{monitor['missing_rewards']:,} live episodes of this version lack a reward or an end.")
    warnings += filter(None, [breaches.obstacle(state, workspace.settings), floors.mismatch(state, workspace.settings)])
    if floor and (calibration := floor.calibration):
        if calibration.version == state.head.incumbent and calibration.mean < floor.value:
            warnings.append("The deployed policy measures under the floor. The guarantee covers only its successors.")
        if not calibration.tight and floor.basis == "calibrated":
            warnings.append("Calibration ran out of time with loose bounds. A longer one would likely lower the floor.")
    if gate.delta > risk.budget(state.head, gate):
        warnings.append(f"gate.delta is {gate.delta:g}, but it cannot be raised once risk has been spent.")
    for version in state.candidates:
        if version.state is Stage.CERTIFYING and version.split:
            share = f"{version.split.share:.0%}"
            warnings.append(f"Version {version.number} is a canary: it gets {share} of episodes, and is not certified.")
        if version.state is Stage.AWAITING_APPROVAL and not version.rung_of:
            then = "deploys it" if workspace.settings.promotion.approvers == 1 else "by two operators deploys it"
            if version.approved_by:
                then = f"by another operator than {version.approved_by} deploys it"
            warnings.append(f"Version {version.number} has passed. `spar approve {version.number}` {then}.")
    return warnings
