"""One live episode, as its records and its late rewards come in."""

import math
from dataclasses import dataclass, field

import numpy as np

from spar.episodes import Episode
from spar.experience.segments import Entry


@dataclass(slots=True, eq=False)
class Joining:
    first: Entry
    heard_at: float
    wanted: bool
    """Whether the reader yields it. If not, it is tracked only so that no other episode gets its late rewards."""
    earlier: "Joining | None" = None
    """The episode before it with the same id, while that may still get late rewards."""
    earlier_owed_until: float = 0
    """Until when an earlier episode with this id is waiting for a reward that has not come."""
    steps: list[Entry] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    """The rewards that came with requests, with NaN where a request had none."""
    events: dict[str | int | None, Entry] = field(default_factory=dict)
    """Late rewards by their id, or if they have none by their step."""
    over: bool = False
    complete: bool = False
    faulted: bool = False
    last: Entry | None = None
    """The record after the last step, if one came."""
    one_step: bool = False
    """Whether it is a single decision, unless another step follows."""
    retried: bool = False
    """Whether its first step was asked for more than once."""
    ambiguous: bool = False
    """Whether a late reward came that may or may not be its own."""
    settled: bool = False
    episode: Episode | None = None

    @property
    def owed(self) -> bool:
        """Whether late rewards may still come."""
        return not self.steps or len(self.rewards) < len(self.steps) or any(map(math.isnan, self.rewards))

    def unrewarded(self) -> list[int]:
        """The steps that have had no reward, with a request or late."""
        late, sent = {event.step for event in self.events.values()}, self.rewards
        return [at for at in range(len(self.steps)) if at not in late and (at >= len(sent) or math.isnan(sent[at]))]

    def repeats(self, entry: Entry) -> bool:
        """Whether this is its last step again: from a server that had not seen it, or with another mask."""
        if self.over or not self.steps or entry.step != len(self.steps) - 1 or entry.end or entry.retry is False:
            return False
        if entry.step == 0 and self.events:  # a client that has sent the reward is not retrying
            return False
        before = self.steps[-1]
        return entry.version == before.version and np.array_equal(entry.observation, before.observation)  # type: ignore[arg-type]

    def take_late_reward(self, event: Entry) -> None:
        """Adds a late reward. If several episodes with this id could have earned it, all become ambiguous."""
        self.retried |= bool(event.retry)
        if self.earlier and not self.earlier.settled:
            if event.event_id and (event.event_id in self.events or event.event_id in self.earlier.events):
                return
            if event.time <= self.earlier_owed_until or (event.step or 0) not in self.unrewarded():
                same_id: Joining | None = self
                while same_id and not same_id.ambiguous:
                    same_id.ambiguous, same_id = True, same_id.earlier
        self.events.setdefault(event.event_id or event.step, event)

    def forget(self) -> None:
        self.settled, self.earlier, self.steps, self.rewards, self.events = True, None, [], [], {}

    def _joined_rewards(self) -> list[float]:
        count, events = len(self.steps), list(self.events.values())
        rewards = self.rewards + [math.nan] * (count - len(self.rewards))
        if not (self.owed if self.ambiguous else events):
            return rewards
        # A reward that names no step belongs to the only step that lacks one. Steps past the horizon may lack one too.
        went_on = self.last is not None and self.last.end is None
        lacking = self.unrewarded() if count > 1 else [0]
        unplaced = any(event.step is None for event in events) and (len(lacking) != 1 or went_on)
        if self.ambiguous or unplaced:
            return [math.nan] * count
        for event in events:
            if (step := lacking[0] if event.step is None else event.step) < count:
                rewards[step] = (0 if math.isnan(rewards[step]) else rewards[step]) + (event.late_reward or 0)
        return rewards

    def joined(self, horizon: int | None) -> Episode:
        steps, last = self.steps, self.last
        # Identical visits under one id look like retries of one decision, which any one of them could reward.
        merged = len(steps) == 1 and (self.retried or bool(last and last.retry)) and (horizon == 1 or self.events)
        rewards = np.array([math.nan] * len(steps) if self.faulted or merged else self._joined_rewards(), float)
        # An episode that has taken all of its steps needs no end but its last reward.
        finished = last is None and (self.one_step or len(steps) == horizon) and not np.isnan(rewards[-1])
        masks = [step.action_mask for step in steps]
        given = next((mask for mask in masks if mask is not None), None)
        return Episode(
            np.array([step.observation for step in steps], float),
            np.array([step.action for step in steps], float),
            rewards,
            final_observation=None if last is None or last.observation is None else last.observation.astype(float),
            terminated=self.one_step or (last is not None and last.end == "terminated"),
            complete=not self.faulted and (self.complete or bool(finished)),
            faulted=self.faulted,
            log_probs=np.array([step.log_prob for step in steps], float),
            masks=None if given is None else np.array([np.ones_like(given) if m is None else m for m in masks]),
            version=self.first.version,
            context=self.first.context,
            flagged=last is not None and last.end == "unstated" and len(steps) < (horizon or 0),
            ended_at=self.heard_at,
            id=self.first.episode_id,
        )
