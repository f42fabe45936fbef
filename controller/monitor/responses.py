"""What the monitor does about what it has seen."""

import time
from contextlib import suppress
from dataclasses import replace

from spar.controller import actions
from spar.controller.monitor.contest import Contest
from spar.controller.monitor.place import Place
from spar.controller.monitor.watch import Concern
from spar.controller.rules import alarms
from spar.controller.rules.event import Event
from spar.controller.rules.trials import Overtaken
from spar.controller.terminal import number
from spar.errors import BadInput
from spar.ledger import Stage, State
from spar.workspace import Workspace

ACTOR = "monitor"
_ALERT_SECONDS = 3600


def answer(workspace: Workspace, state: State, place: Place, concern: Concern) -> None:
    """Events roll back at once. A drop is first compared with the fallback, and the unknown only pauses."""
    head, memory = state.head, place.seen.memory
    if not alarms.may_raise(head, concern.kind == "unknown") or (concern.kind == "dropped" and head.split):
        return
    fallback = _usable(workspace, state, alarms.fallback(state))
    if concern.kind == "dropped" and workspace.settings.monitor.rollback:
        _commit(workspace, alarms.Dropped(*place.watched, concern.reason, fallback, concern.abandoned))
        memory.concerns["dropped"] = concern
        place.seen.memory = memory if fallback else memory.lowered()
    elif concern.kind == "broken" and fallback is None:  # a pause would keep its successor out
        _commit(workspace, alarms.Dropped(*place.watched, concern.reason, None))
        memory.missed.append(concern.requirement or "")
        memory.concerns = {kind: own for kind, own in memory.concerns.items() if own.requirement != concern.requirement}
    else:
        _go_back(
            workspace,
            alarms.Alarm(
                *place.watched, concern.reason, workspace.settings.monitor.rollback, concern.kind == "unknown"
            ),
        )


def look_for_a_slide(workspace: Workspace, state: State, place: Place) -> None:
    """Margins must not add up over several promotions."""
    ceiling, settings = place.seen.memory.level.ceiling, workspace.settings
    if place.best is None or ceiling is None or state.head.split or state.head.halt or not settings.monitor.rollback:
        return
    version, level = place.best
    if ceiling < level - settings.gate.slack(level):
        place.best = None
        if _usable(workspace, state, version):
            reason = f"Live returns are under {number(ceiling)}, and version {version} held {number(level)}."
            _commit(workspace, alarms.Dropped(*place.watched, reason, version))


def look_after_a_collapse(workspace: Workspace, state: State, place: Place) -> None:
    """A split in an outage says little. It is held again if returns come back, but not to where they were."""
    seen, slack = place.seen, workspace.settings.gate.slack
    now, ceiling = seen.memory.level.value, seen.memory.level.ceiling
    if seen.collapse is None or now is None or ceiling is None or state.head.split or state.head.halt:
        return
    fallback, before, during = seen.collapse
    if ceiling >= before - slack(before) or not _usable(workspace, state, fallback):
        seen.collapse = None
    elif now > during + slack(before):
        reason = f"Live returns have come back to {number(now)}, and were {number(before)} before they collapsed."
        _commit(workspace, alarms.Dropped(*place.watched, reason, fallback))


def settle(workspace: Workspace, state: State, contest: Contest, foreseen: Contest) -> None:
    """`foreseen` also has the episodes that are held back. Only a win of the fallback is sure in that."""
    assert state.head.split
    if "better" in (contest.verdict, foreseen.verdict):
        summary = (contest if contest.verdict == "better" else foreseen).summary
        _go_back(workspace, alarms.Alarm(state.head.incumbent, state.head.watched_since, summary, split=contest.split))
    elif contest.verdict:
        _commit(workspace, alarms.Kept(contest.split, contest.summary))
    elif (share := contest.share(state.head.split.share)) != state.head.split.share:
        _commit(workspace, alarms.Reshare(contest.split, share))


def alert(workspace: Workspace, state: State, place: Place, too_late: int) -> None:
    """`too_late` is the count of all rewards that have come after their window."""
    seen, now, window = place.seen, time.time(), workspace.settings.server.reward_window
    if seen.unknown > seen.unknown_alerted and abs(now - seen.alerted_at) > _ALERT_SECONDS:
        reason = (
            f"{seen.unknown:,} of {seen.episodes:,} live episodes were abandoned, or lacked a reward after "
            f"{window:g} s. Set task.default_reward if no reward means zero."
        )
        _commit(workspace, alarms.Alert("rewards_missing", place.watched[0], reason))
        seen.unknown_alerted, seen.alerted_at = seen.unknown, now
    if too_late > place.too_late:
        passed = [state.incumbent, *state.versions.in_stage({Stage.AWAITING_APPROVAL, Stage.SWITCHING})]
        for version in [own.number for own in passed if own.verdict == "pass" and not own.traits.simulated][-1:]:
            if version != place.too_late_alerted[0] or abs(now - place.too_late_alerted[1]) > _ALERT_SECONDS:
                reason = (
                    f"{too_late - place.too_late:,} rewards have come after the window of {window:g} s, and its "
                    "certificate does not count them. They are in stray_rewards/. Lengthen server.reward_window."
                )
                _commit(workspace, alarms.Alert("rewards_too_late", version, reason))
                place.too_late_alerted = version, now
        place.too_late = too_late


def _usable(workspace: Workspace, state: State, version: int | None) -> int | None:
    """That version, if it may serve and its policy is intact."""
    if version and state.may_serve(version) and state.versions[version].digest != state.incumbent.digest:
        with suppress(BadInput):
            workspace.policy(version)
            return version
    return None


def _commit(workspace: Workspace, event: Event) -> None:
    with suppress(Overtaken):
        actions.commit(workspace, event, ACTOR)


def _go_back(workspace: Workspace, alarm: alarms.Alarm) -> None:
    with suppress(Overtaken):
        try:
            actions.go_back(workspace, alarm, ACTOR)
        except BadInput as error:
            actions.commit(workspace, replace(alarm, reason=f"{alarm.reason} {error}", may_roll_back=False), ACTOR)
