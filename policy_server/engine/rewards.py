"""The ends of episodes, and rewards that come late."""

from dataclasses import dataclass
from typing import Any

from spar.experience import ExperienceWriter
from spar.policy_server.engine.counters import ENDS, LATE_REWARDS, LOST, TOO_LATE, Counts
from spar.policy_server.engine.deployment import Deployment
from spar.policy_server.engine.episode_table import ENDED, OWED, RETRIED, REWARDED, EpisodeTable
from spar.policy_server.engine.inputs import observations_for
from spar.policy_server.engine.steps import Conflict, Invalid, NotFound, TryAgain


@dataclass
class Rewards:
    deployment: Deployment
    episodes: EpisodeTable
    experience: ExperienceWriter
    counts: Counts
    window: float

    def end(
        self,
        episode_id: str,
        reward: float | None = None,
        observation: Any = None,
        terminated: bool | None = None,
        step: int | None = None,
    ) -> int:
        """Returns the episode's length."""
        slot = self.episodes.get(episode_id)
        steps = step or (slot and slot.step + 1)
        if not steps or len(episode_id) > 256:
            raise NotFound("No such episode is open: it has expired or never begun.")
        if slot and slot.flags & ENDED:
            return slot.step + 1
        runner = self.deployment.view.incumbent.runner
        logged = self.experience.append(
            episode_id=[episode_id],
            step=steps,
            version=slot and slot.version,
            observation=None if observation is None else observations_for(runner, [observation]),
            previous_reward=reward,
            retry=bool(slot and slot.flags & RETRIED) or None,
            end={True: "terminated", False: "truncated", None: "unstated"}[terminated],
        )
        if slot:
            owed = reward is None or steps != slot.step + 1
            self.episodes.end(episode_id, slot._replace(step=steps - 1), owed)
        self.counts[ENDS] += 1
        self.counts[LOST] += not logged
        return steps

    def late(self, episode_id: str, value: float, step: int | None = None, event_id: str | None = None) -> bool:
        """Returns whether it may be in time. Readers of the log do the joining: the episode may be another server's."""
        slot = self.episodes.get(episode_id)
        ended = bool(slot and slot.flags & ENDED)
        single = (slot.step == 0) if slot else self.deployment.view.horizon == 1
        step = 0 if step is None and single else step
        if slot and ended and (step or 0) > slot.step:
            raise Invalid(f"step: this episode ended with step {slot.step}")
        # An episode that has had all of its rewards is evidence at once, and could not take a penalty afterwards.
        if slot and not slot.flags & OWED and (ended if step is None else step < slot.step + ended):
            raise Conflict("That step has had its reward. Where one may come late, leave `reward` out.")
        retry = bool(slot and slot.flags & RETRIED) or None
        if not self.experience.append(
            episode_id=[episode_id], step=step, late_reward=value, event_id=event_id, retry=retry
        ):
            raise TryAgain("The reward could not be logged. Send it again.")
        if slot and slot.step == 0 and (slot := self.episodes.get(episode_id)) and slot.step == 0:
            self.episodes.put(episode_id, slot._replace(flags=slot.flags | REWARDED))
        too_late = slot is not None and (ended or slot.step == 0) and slot.silence > self.window
        self.counts[LATE_REWARDS] += 1
        self.counts[TOO_LATE] += too_late
        return not too_late
