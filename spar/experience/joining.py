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
    steps: list[Entry] = field(default_factory=list)
    rewards: list[float] = field(default_factory=list)
    """Those that came with a request. NaN where it had none."""
    events: dict[str | int, Entry] = field(default_factory=dict)
    """Late rewards by their id, or if they have none by their step."""
    over: bool = False
    whole: bool = False
    faulted: bool = False
    last: Entry | None = None
    """The record after the last step, if one came."""
    one_step: bool = False
    """Whether it is a single decision, unless another step follows."""
    episode: Episode | None = None

    @property
    def owed(self) -> bool:
        """Whether late rewards may still come."""
        return len(self.rewards) < len(self.steps) or any(map(math.isnan, self.rewards))

    def repeats(self, entry: Entry) -> bool:
        """Whether this is its last step again, from a server that had not seen it."""
        if self.over or not self.steps or entry.step != len(self.steps) - 1 or entry.end:
            return False
        before = self.steps[-1]
        return entry.version == before.version and np.array_equal(entry.observation, before.observation)  # type: ignore[arg-type]

    def forfeit(self, *, only_late: bool = False) -> None:
        """Count rewards as missing: all of them, or only those that a late one could have changed."""
        if not only_late or self.events or any(map(math.isnan, self.rewards)):
            self.rewards, self.events = [], {}

    def settle(self, horizon: int | None) -> None:
        steps, last = self.steps, self.last
        rewards = np.array(self.rewards + [math.nan] * (len(steps) - len(self.rewards)), float)
        for event in self.events.values():
            if event.step < len(steps):
                rewards[event.step] = np.nan_to_num(rewards[event.step]) + event.late_reward
        # An episode that has taken all of its steps needs no end but its last reward.
        finished = last is None and (self.one_step or len(steps) == horizon) and not np.isnan(rewards[-1])
        masks = [step.action_mask for step in steps]
        given = next((mask for mask in masks if mask is not None), None)
        self.episode = Episode(
            np.array([step.observation for step in steps], float),
            np.array([step.action for step in steps], float),
            rewards,
            final_observation=None if last is None or last.observation is None else last.observation.astype(float),
            terminated=self.one_step or (last is not None and last.end == "terminated"),
            whole=self.whole or bool(finished),
            faulted=self.faulted,
            log_probs=np.array([step.log_prob for step in steps], float),
            masks=None if given is None else np.array([np.ones_like(given) if m is None else m for m in masks]),
            version=self.first.version,
            context=self.first.context,
            ended_at=self.heard_at,
        )
        self.steps, self.rewards, self.events = [], [], {}
