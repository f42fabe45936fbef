"""Answering the steps of episodes, each with the version that it started with."""

import time
import uuid
from collections import OrderedDict
from dataclasses import dataclass
from typing import Any

import numpy as np
from fastapi import HTTPException

from policy_server.deployment import Canary, Deployment, Served
from policy_server.messages import Act, End
from spar.arrays import Array
from spar.experience import ExperienceWriter
from spar.runner import Runner

MAX_OPEN_EPISODES = 100_000


@dataclass(slots=True)
class _Last:
    """An open episode's latest step."""

    reply: dict[str, Any]
    observation_hash: int
    at: float


class Acting:
    def __init__(self, deployment: Deployment, experience: ExperienceWriter, timeout: float) -> None:
        self._deployment, self._experience, self._timeout = deployment, experience, timeout
        self._open: OrderedDict[str, _Last] = OrderedDict()  # the longest silent first
        self._rng = np.random.default_rng()
        self._canary_counts = (0, 0, 0)  # its version, new episodes since it began, and how many it got

    def act(self, request: Act) -> dict[str, Any]:
        now = time.monotonic()
        self._expire(now)
        key = request.episode_id or uuid.uuid4().hex
        last = self._open.get(key)
        expected = last.reply["step"] + 1 if last else 0
        step = expected if request.step is None else request.step
        served = self._version_for(request, last.reply["version"] if last and step else None, step)
        observation = _checked(request.observation, served.runner)
        observation_hash = hash(observation.tobytes())
        retry = last is not None and step == expected - 1 and observation_hash == last.observation_hash
        if last and retry and self._stands(last):
            return last.reply
        if 0 < step < expected and not retry:
            raise HTTPException(409, f"This episode is past step {step}: its next step is {expected}.")

        entry = {
            "episode_id": key,
            "step": step,
            "version": served.version,
            "observation": observation.ravel(),
            "previous_reward": request.reward,
            "context": request.context,
        }
        distribution, faults = served.runner.distribution(observation[None])
        if faults[0]:
            self._experience.append(entry | {"end": "fault"})
            raise HTTPException(422, f"Version {served.version} gives no finite action for this observation.")
        action = distribution.sample(self._rng)
        log_prob = float(distribution.log_prob(action)[0]) if served.runner.explores else None
        self._experience.append(entry | {"action": action.ravel(), "log_prob": log_prob})
        reply = {
            "action": action[0].tolist(),
            "version": served.version,
            "episode_id": key,
            "step": step,
            "log_prob": log_prob,
        }
        self._open[key] = _Last(reply, observation_hash, now)
        self._open.move_to_end(key)
        return reply

    def end(self, key: str, request: End) -> dict[str, Any]:
        self._expire(time.monotonic())
        last = self._open.get(key)
        steps = request.step or (last and last.reply["step"] + 1)
        if not steps:
            raise HTTPException(404, "No such episode is open: it has ended, expired or never begun.")
        entry = {
            "episode_id": key,
            "step": steps,
            "version": last and last.reply["version"],
            "previous_reward": request.reward,
            "end": "terminated" if request.terminated else "truncated",
        }
        if request.observation is not None:
            entry["observation"] = _checked(request.observation, self._deployment.view.incumbent.runner).ravel()
        self._experience.append(entry)
        self._open.pop(key, None)
        return {"episode_id": key, "steps": steps}

    def _version_for(self, request: Act, pin: int | None, step: int) -> Served:
        view = self._deployment.view
        if pin is not None:
            # Only this server's own pin reaches a canary. A client cannot ask for one.
            if view.canary and pin == view.canary.served.version:
                return view.canary.served
            return self._deployment.pinned(pin)
        if request.version is not None:
            return self._deployment.pinned(request.version)
        if step == 0 and view.canary and self._goes_to(view.canary):
            return view.canary.served
        return view.incumbent

    def _stands(self, last: _Last) -> bool:
        """Whether a retry may have the same answer: not if its version has been withdrawn since."""
        view, version = self._deployment.view, last.reply["version"]
        return view.state.may_serve(version) or bool(view.canary and view.canary.served.version == version)

    def _goes_to(self, canary: Canary) -> bool:
        """At random, so that the canary's episodes are a fair sample, and never beyond its share."""
        version, seen, taken = self._canary_counts
        if version != canary.served.version:
            version, seen, taken = canary.served.version, 0, 0
        seen += 1
        goes = self._rng.random() < canary.share and taken + 1 <= min(canary.share * seen, canary.max_episodes)
        self._canary_counts = version, seen, taken + goes
        return goes

    def _expire(self, now: float) -> None:
        while self._open and (
            len(self._open) > MAX_OPEN_EPISODES or next(iter(self._open.values())).at < now - self._timeout
        ):
            self._open.popitem(last=False)


def _checked(observation: Any, runner: Runner) -> Array:
    shape = runner.spec.spaces.observation_shape
    try:
        given = np.asarray(observation)
    except ValueError:
        raise HTTPException(422, f"observation: must be numbers of shape {list(shape)}") from None
    if given.dtype.kind not in "fiub":
        raise HTTPException(422, "observation: must hold only finite numbers")
    if given.shape != shape:
        raise HTTPException(422, f"observation: has shape {list(given.shape)}, and the policy takes {list(shape)}")
    with np.errstate(over="ignore", invalid="ignore"):
        cast = given.astype(runner.dtype)
    if not (np.isfinite(cast) if runner.dtype.kind == "f" else cast == given).all():
        raise HTTPException(422, f"observation: must hold only finite numbers that fit {runner.dtype}")
    return cast
