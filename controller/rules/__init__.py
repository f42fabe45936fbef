"""The promotion rules: a pure function of state and event. Nothing here reads a clock, a file or a socket."""

from dataclasses import replace
from typing import assert_never

from spar.controller.rules import alarms, breaches, events, floors, promotion, tokens, trials
from spar.controller.rules.events import Event
from spar.ledger import Change, Head, Stage, State, Version
from spar.ledger.submission import submit
from spar.settings import Settings

__all__ = ["Event", "decide", "events"]


def decide(state: State, event: Event, settings: Settings, now: float) -> Change | None:
    """What the event changes, or None if nothing. Raises `Refused` if the rules forbid it."""
    change = _decide(state, event, settings, now)
    if change is None:
        return None
    # Whatever changes the incumbent, or lifts a halt, gives the monitor a fresh start.
    was = state.head
    rows = tuple(
        row.replace(watched_since=now)
        if isinstance(row, Head) and (row.incumbent != was.incumbent or (was.halt and not row.halt))
        else row
        for row in change.rows
    )
    return replace(change, rows=rows)


def _decide(state: State, event: Event, settings: Settings, now: float) -> Change | None:
    match event:
        case events.Created():
            return _found(event, now)
        case events.Submit():
            return submit(state, now, digest=event.digest, origin=event.origin)
        case events.Approve():
            return promotion.approve(state, event, settings)
        case events.Reject():
            return promotion.reject(state, event)
        case events.Rollback():
            return promotion.rollback(state, event)
        case events.Alarm():
            return alarms.alarm(state, event)
        case events.Alert():
            return Change(event.kind, event.version, event.reason, ())
        case events.IssueToken():
            return tokens.issue(state, event, now)
        case events.RevokeToken():
            return tokens.revoke(state, event)
        case events.Restored():
            head = state.head.replace(paused=True, next_seed=state.head.next_seed + event.seed_gap)
            return Change("restored", None, event.reason, (head,))
        case events.Clear():
            return promotion.clear(state, event)
        case events.Pause():
            return promotion.pause(state, event)
        case events.AddRung():
            return promotion.add_rung(state, event, now)
        case events.Arrive():
            return promotion.arrive(state, event, settings)
        case events.SettingsRead():
            return floors.follow_settings(state, settings)
        case events.DeclareFloor():
            return floors.declare(state, event, settings)
        case events.Calibrated():
            return floors.calibrated(state, event, settings)
        case events.BeginCalibration():
            return trials.begin_calibration(state, event, settings, now)
        case events.BeginCertification():
            return trials.begin_certification(state, event, settings, now)
        case events.Screened():
            return trials.screened(state, event)
        case events.GiveUp():
            return trials.give_up(state, event)
        case events.Judged():
            return trials.judged(state, event, settings)
        case events.Breached():
            return breaches.record(state, event, settings)
        case events.Dismiss():
            return breaches.dismiss(state, event)
        case events.Reinstate():
            return floors.reinstate(state, event, settings)
    assert_never(event)


def _found(event: events.Created, now: float) -> Change:
    head = Head(workspace=event.workspace, incumbent=1, next_seed=event.first_seed)
    first = Version(number=1, digest=event.digest, state=Stage.DEPLOYED, origin=event.origin, created_at=now)
    return Change("founded", 1, event.origin, (head, first))
