"""Applying an event to a workspace. The controller's rules reach the ledger only through this module."""

import getpass

from spar.claims import Claim
from spar.controller.rules import alarms, decide, promotion
from spar.controller.rules.event import Event
from spar.errors import BadInput, Refused
from spar.ledger import Stage, State
from spar.settings import Switch
from spar.workspace import Workspace

CONTROLLER = "controller"
ANONYMOUS = "loopback"
"""The actor that is recorded for a local caller of the API while no tokens exist."""


def operator() -> str:
    try:
        return getpass.getuser()
    except (KeyError, OSError):  # a container may run under an id with no name
        return "operator"


def commit(workspace: Workspace, event: Event, actor: str = CONTROLLER) -> State:
    settings = workspace.settings
    if workspace.without_settings and not isinstance(event, promotion.Rollback | promotion.Pause | promotion.Reject):
        raise BadInput(workspace.without_settings)
    return workspace.ledger.apply(lambda state, now: decide(state, event, settings, now), actor)


def approve(workspace: Workspace, version: int, switch: Switch | None, reason: str, actor: str) -> State:
    """Checks first that the switch can be carried out, so that a refusal changes nothing."""
    switch = switch or workspace.settings.promotion.switch
    candidate = workspace.ledger.state().version(version)
    if candidate.state is Stage.AWAITING_APPROVAL:
        workspace.policy(version)
        _require_observed(workspace.ledger.trial(candidate.trial).claim)
        if switch != "hard" and not candidate.rung_of:
            from spar.controller.ladder import next_rung  # imports ONNX, which a hard switch does without

            next_rung(workspace, candidate.replace(switch=switch, fallback=workspace.ledger.state().head.incumbent))
    return commit(workspace, promotion.Approve(version, switch, reason, None if actor == ANONYMOUS else actor), actor)


def _require_observed(claim: Claim) -> None:
    """Version 0.1.0, whose claims have no `metrics`, took live episodes never to have had a named bad event."""
    requirements = claim.terms.requirements
    if not claim.traits.simulated and requirements.needed_metrics and "metrics" not in requirements.model_fields_set:
        raise Refused(f"Its live episodes could not report {requirements.bad_event!r}. Reject it, and submit it again.")


def rollback(workspace: Workspace, to: int | None, reason: str, actor: str, leaving: int | None = None) -> State:
    return go_back(workspace, promotion.Rollback(to, reason, leaving), actor)


def go_back(workspace: Workspace, event: promotion.Rollback | alarms.Alarm, actor: str) -> State:
    """Checks first that the policy to go back to is intact."""
    state = workspace.ledger.state()
    change = decide(state, event, workspace.settings, 0)
    if change and (target := state.after(change).head.incumbent) != state.head.incumbent:
        workspace.policy(target)
    return commit(workspace, event, actor)
