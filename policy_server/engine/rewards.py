"""The ends of episodes, and rewards that come late."""

from typing import Any

from spar.experience import ExperienceWriter
from spar.policy_server.engine.episode_table import ENDED, OWED, RETRIED, REWARDED, EpisodeTable
from spar.policy_server.engine.inputs import observations_for
from spar.policy_server.follower import Deployment
from spar.policy_server.http import metrics
from spar.policy_server.http.messages import End, Rejection, Reward
from spar.policy_server.http.metrics import Metrics


class Rewards:
    def __init__(
        self,
        deployment: Deployment,
        places: EpisodeTable,
        experience: ExperienceWriter,
        counted: Metrics,
        window: float,
    ) -> None:
        self._deployment, self._places, self._experience = deployment, places, experience
        self._counts, self._window = counted.counts, window

    def end(self, name: str, request: End) -> dict[str, Any]:
        place = self._places.get(name)
        steps = request.step or (place and place.step + 1)
        if not steps or len(name) > 256:
            raise Rejection(404, "No such episode is open: it has expired or never begun.")
        if place and place.flags & ENDED:
            return {"episode_id": name, "steps": place.step + 1}
        runner, final = self._deployment.view.incumbent.runner, request.observation
        logged = self._experience.append(
            episode_id=[name],
            step=steps,
            version=place and place.version,
            observation=None if final is None else observations_for(runner, [final]),
            previous_reward=request.reward,
            end={True: "terminated", False: "truncated", None: "unstated"}[request.terminated],
        )
        if place:
            owed = request.reward is None or steps != place.step + 1
            self._places.end(name, place._replace(step=steps - 1), owed)
        self._counts[metrics.ENDED] += 1
        self._counts[metrics.LOST] += not logged
        return {"episode_id": name, "steps": steps}

    def late(self, request: Reward) -> dict[str, Any]:
        """An episode that this server does not know may be another's, so the readers of the log do the joining."""
        place = self._places.get(request.episode_id)
        ended = bool(place and place.flags & ENDED)
        single = (place.step == 0) if place else self._deployment.view.horizon == 1
        step = 0 if request.step is None and single else request.step
        if place and ended and (step or 0) > place.step:
            raise Rejection(422, f"step: this episode ended with step {place.step}")
        # An episode that has had all of its rewards is evidence at once, and could not take a penalty afterwards.
        if place and not place.flags & OWED and (ended if step is None else step < place.step + ended):
            raise Rejection(409, "That step has had its reward. Where one may come late, leave `reward` out.")
        name, retry = request.episode_id, bool(place and place.flags & RETRIED) or None
        if not self._experience.append(
            episode_id=[name], step=step, late_reward=request.value, event_id=request.event_id, retry=retry
        ):
            raise Rejection(503, "The reward could not be logged. Send it again.")
        if place and place.step == 0 and (place := self._places.get(name)) and place.step == 0:
            self._places.put(name, place._replace(flags=place.flags | REWARDED))
        too_late = place is not None and (ended or place.step == 0) and place.silence > self._window
        self._counts[metrics.LATE_REWARDS] += 1
        self._counts[metrics.TOO_LATE] += too_late
        return {"status": "too_late" if too_late else "accepted"}
