"""Whether spar can see: how far behind the join is, and how much of the rewards is being lost."""

import time
from typing import Any

from spar.controller.terminal import duration
from spar.ledger.notes import JOIN_TOPIC, JoinNote
from spar.settings import Settings
from spar.workspace import Workspace

TOTALS = {
    "episodes": "Episodes in the table.",
    "abandoned": "Episodes that were abandoned or cut short.",
    "rewards": "Rewards that the joiner has read.",
    "missing": "Steps whose reward is unknown.",
    "too_late": "Rewards that came after their window.",
    "unmatched": "Rewards for no known episode.",
    "duplicate": "Rewards whose event id had been counted.",
    "no_such_step": "Rewards for a step that their episode does not have.",
    "conflict": "Rewards whose event id had been counted with another step or value.",
    "past_horizon": "Rewards for steps past the horizon.",
    "ambiguous": "Episodes whose rewards could be another's.",
}
_WORRYING_SHARE, _WORRYING_LAG = 0.01, 30
_ADVICE = {
    "missing_share": "of recent steps have no known reward. Set task.default_reward if no reward means zero.",
    "too_late_share": "of recent rewards came after their window. Lengthen server.reward_window.",
    "unmatched_share": "of recent rewards name no known episode or step, or reuse an event id. See stray_rewards/.",
    "ambiguous_share": "of recent episodes are ambiguous. Give each episode, and each reward, an id of its own.",
    "abandoned_share": "of recent episodes were abandoned, or ended before the horizon with no terminal state.",
}


def report(workspace: Workspace) -> dict[str, Any] | None:
    """None until the log has first been joined."""
    if (note := workspace.ledger.read_note(JOIN_TOPIC, JoinNote)) is None:
        return None
    return {
        "lag_seconds": note.current_lag,
        "last_episode_age_seconds": max(time.time() - (note.last_episode_at or note.began_at), 0),
        **note.shares,
        "totals": {name: note.totals.get(name, 0) for name in TOTALS},
    }


def line(join: dict[str, Any]) -> str:
    age = join["last_episode_age_seconds"]
    last = f"the last episode {duration(age)} ago" if join["totals"]["episodes"] else "no episode yet"
    shares = (f"{join[f'{name}_share']:.1%} {name.replace('_', ' ')}" for name in ("missing", "too_late", "unmatched"))
    return f"{duration(join['lag_seconds'])} behind, {last}; rewards are {', '.join(shares)}"


def warnings(join: dict[str, Any] | None, settings: Settings, running: bool) -> list[str]:
    if join is None:
        return []
    found = [f"{join[name]:.1%} {advice}" for name, advice in _ADVICE.items() if join[name] >= _WORRYING_SHARE]
    if running and join["lag_seconds"] > _WORRYING_LAG + settings.storage.lag_seconds:
        found.append(f"The join is {duration(join['lag_seconds'])} behind, and so is the monitor.")
    elif (
        running
        and (age := join["last_episode_age_seconds"]) > settings.server.episode_timeout + settings.server.reward_window
    ):
        found.append(f"No live episode has ended for {duration(age)}, so the monitor sees nothing.")
    return found
