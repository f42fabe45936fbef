"""All that the operator's page shows."""

from datetime import UTC, datetime
from functools import lru_cache
from typing import Any

import numpy as np

from certification.certificate import Claim
from certification.checks import mean_check
from certification.outcomes import OUTCOME
from controller.narration import sentence
from controller.rules import decide, events
from controller.status import status
from spar.errors import Refused
from spar.ledger import OPEN, Ledger, Trial
from spar.workspace import Workspace

_EVENTS_SHOWN, _CURVES_SHOWN = 40, 6


def overview(workspace: Workspace) -> dict[str, Any]:
    ledger, report = workspace.ledger, status(workspace)
    state = ledger.state()
    tried = [candidate for candidate in report["candidates"] if state.versions[candidate["version"]].trial]
    for candidate in sorted(tried, key=lambda candidate: candidate["state"] in OPEN)[-_CURVES_SHOWN:]:
        candidate["bounds"] = _bounds(ledger, ledger.trial(state.versions[candidate["version"]].trial or 0))
    try:
        back = decide(state, events.Rollback(), workspace.settings, 0)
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


def _bounds(ledger: Ledger, trial: Trial) -> list[tuple[int, float]]:
    """The lower bound after ever more episodes. Each count is half as large again, so all cost little more than one."""
    drawn, count, points = ledger.evidence_size(trial.number) // OUTCOME.itemsize, 1, []
    while count < drawn + (trial.result is None):
        points.append((count, _bound(ledger, trial.number, count)))
        count += max(count // (5 if count < 1000 else 2), 1)
    return [*points, (drawn, trial.result["lower_bound"])] if trial.result else points


@lru_cache(1024)
def _bound(ledger: Ledger, trial: int, count: int) -> float:
    claim, evidence = Claim(**ledger.trial(trial).claim), np.frombuffer(ledger.evidence(trial), OUTCOME)[:count]
    return float(mean_check(claim, "mean return", claim.floor).finding(evidence).bound)
