"""All that the operator's page shows."""

from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

from spar.certification.outcomes import candidates_own, with_columns
from spar.certification.stats.checks import checks_of
from spar.controller.operator.narration import sentence
from spar.controller.operator.status import status
from spar.controller.rules import decide, promotion
from spar.errors import Refused
from spar.ledger import OPEN, Ledger, Trial
from spar.workspace import Workspace

_EVENTS_SHOWN = 40


def overview(workspace: Workspace) -> dict[str, Any]:
    ledger, report = workspace.ledger, status(workspace)
    state = ledger.state()
    for candidate in report["candidates"]:
        if candidate["state"] in OPEN and (trial := state.versions[candidate["version"]].trial):
            candidate |= _progress(ledger, ledger.trial(trial))
    try:
        back = decide(state, promotion.Rollback(), workspace.settings, 0)
    except Refused:
        back = None
    latest = ledger.events(max(state.revision - _EVENTS_SHOWN, 0), _EVENTS_SHOWN)
    return report | {
        "name": workspace.settings.task.env or workspace.settings.registry.model,
        "time": datetime.now(UTC).isoformat(timespec="seconds"),
        "fallback": back and state.after(back).head.incumbent,
        "events": [
            {key: event[key] for key in ("id", "time", "actor", "hash")} | {"text": sentence(event)} for event in latest
        ],
    }


def _progress(ledger: Ledger, trial: Trial) -> dict[str, Any]:
    """The lower bound at geometrically spaced episode counts, which together cost little more than the last alone."""
    drawn, count, points, mean = ledger.episodes_drawn(trial.number), 1, [], None
    while count < drawn + (trial.result is None):
        bound, mean = _after(ledger, trial.number, count)
        points.append((count, bound))
        count += max(count // (5 if count < 1000 else 2), 1)
    if trial.result:
        lift = trial.result.lift_lower_bound
        return {
            "bounds": [*points, (drawn, trial.result.lower_bound if lift is None else lift)],
            "mean": trial.result.mean,
        }
    return {"bounds": points, "mean": mean}


@lru_cache(1024)
def _after(ledger: Ledger, trial: int, count: int) -> tuple[float, float | None]:
    """The bound on the lift, or with no comparison on the mean, and the mean, after the trial's first `count` rows."""
    claim, evidence = ledger.trial(trial).claim, with_columns(*ledger.evidence(trial))[:count]
    own = evidence["low"][candidates_own(evidence)]
    return float(checks_of(claim)[0].finding(evidence).bound), float(own.mean()) if len(own) else None
