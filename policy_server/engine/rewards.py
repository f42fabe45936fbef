"""The ends of episodes, and rewards that come late."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import repeat
from typing import Any

import numpy as np

from spar.experience import ExperienceWriter
from spar.policy.actions.slates import position_metric
from spar.policy_server.engine.counters import ENDS, LATE_REWARDS, LOST, TOO_LATE, Counts
from spar.policy_server.engine.deployment import Deployment
from spar.policy_server.engine.episode_table import ENDED, OWED, RETRIED, EpisodeTable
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
        metrics: Mapping[str, float] | None = None,
    ) -> int:
        """Returns the episode's length."""
        slot = self.episodes.get(episode_id)
        steps = step or (slot and slot.step + 1)
        if not steps or len(episode_id) > 256:
            raise NotFound("No such episode is open: it has expired or never begun.")
        if slot and slot.flags & ENDED:
            return slot.step + 1
        runner = self.deployment.view.incumbent.runner
        if runner.spec.spaces.features and [] in (
            observation.values() if isinstance(observation, dict) else [observation]
        ):
            observation = None  # at its end, an episode may have no items left
        logged = self.experience.append(
            episode_id=[episode_id],
            step=steps,
            version=slot and slot.version,
            observation=None if observation is None else observations_for(runner, [observation]),
            previous_reward=reward,
            metrics=[metrics] if metrics else None,
            retry=bool(slot and slot.flags & RETRIED) or None,
            end={True: "terminated", False: "truncated", None: "unstated"}[terminated],
        )
        if slot:
            owed = reward is None or steps != slot.step + 1
            self.episodes.end(episode_id, slot._replace(step=steps - 1), owed)
        self.counts[ENDS] += 1
        self.counts[LOST] += not logged
        return steps

    def late(
        self,
        episode_ids: Sequence[str],
        values: Sequence[float],
        steps: Sequence[int | None] | None = None,
        event_ids: Sequence[str | None] | None = None,
        metrics: Sequence[Mapping[str, float] | None] | None = None,
        positions: Sequence[int | None] | None = None,
        strict: bool = False,
    ) -> list[int]:
        """Takes all of the rewards or none. Returns the rows that are known to be too late.

        If it is `strict`, a reward for a step that has had its own is a conflict, though it is still logged.
        The joiner matches them to their episodes, which may be another server's.
        """
        metrics = metrics if positions is None else self._by_position(values, positions, metrics)
        placed = list(steps or repeat(None, len(episode_ids)))
        single, oldest = self.deployment.view.horizon == 1, self.episodes.tick_at(-self.window)
        first_steps, retried, too_late, refused = [], [], [], False
        for row, (slot, step) in enumerate(zip(self.episodes.get_many(episode_ids), placed, strict=True)):
            if slot is None:
                placed[row] = 0 if step is None and single else step
                continue
            _, _, last, _, flags, _, _, heard_at = slot
            ended = flags & ENDED
            if last == 0:
                first_steps.append(episode_ids[row])
                placed[row] = step = step or 0
            if ended and (step or 0) > last:
                raise Invalid(f"step: this episode ended with step {last}", row)
            # An episode that has had all of its rewards is evidence at once, and could not take a penalty afterwards.
            paid = not flags & OWED and (ended if step is None else step < last + ended)
            refused |= strict and bool(paid)
            if flags & RETRIED:
                retried.append(row)
            if (paid and ended) or (heard_at < oldest and (ended or last == 0)):
                too_late.append(row)
        retry = np.isin(np.arange(len(placed)), retried).tolist() if retried else None
        if not self.experience.append(
            episode_id=episode_ids,
            step=placed,
            late_reward=values,
            event_id=event_ids,
            metrics=metrics,
            retry=retry,
            end="refused" if refused else None,
        ):
            raise TryAgain("The reward could not be logged. Send it again.")
        if refused:
            raise Conflict("That step has had its reward. Where one may come late, leave `reward` out.")
        self.episodes.mark_rewarded(first_steps)
        self.counts[LATE_REWARDS] += len(placed)
        self.counts[TOO_LATE] += len(too_late)
        return too_late

    def _by_position(
        self,
        values: Sequence[float],
        positions: Sequence[int | None],
        metrics: Sequence[Mapping[str, float] | None] | None,
    ) -> list[Mapping[str, float] | None]:
        """A position's reward is a part of its slate's, and is also kept as the metric `position_N`."""
        size, result = (
            self.deployment.view.incumbent.runner.spec.spaces.slate_size,
            list(metrics or repeat(None, len(values))),
        )
        for row, position in enumerate(positions):
            if position is not None:
                if position >= (size or 0):
                    raise Invalid(f"position: must be from 0 to {size - 1}" if size else "position: needs slates", row)
                result[row] = {**(result[row] or {}), position_metric(position): values[row]}
        return result
