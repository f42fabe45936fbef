"""What a client can ask, free of sockets: each call yields its requests, and is sent their replies."""

import os
from collections.abc import Generator, Sequence
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote

T = TypeVar("T")
Call = Generator[tuple[str, dict[str, Any]], Any, T]


class Reply(NamedTuple):
    action: Any
    version: int
    episode_id: str
    step: int
    log_prob: float | None
    state: list[float] | None = None


def start(
    observation: Any, *, episode_id: str | None = None, context: str | None = None, action_mask: Any = None
) -> Call[Reply]:
    """The first action of an episode."""
    body = {"observation": observation, "episode_id": episode_id or _new_id(), "step": 0, "context": context}
    return Reply(**(yield "/v1/act", body | {"action_mask": action_mask}))


def step(last: Reply, observation: Any, reward: float | None = None, *, action_mask: Any = None) -> Call[Reply]:
    """The next action, given what the last one led to. Leave the reward out if it will come late."""
    pin = {"episode_id": last.episode_id, "step": last.step + 1, "version": last.version, "state": last.state}
    return Reply(**(yield "/v1/act", pin | {"observation": observation, "reward": reward, "action_mask": action_mask}))


def step_many(
    lasts: Sequence[Reply | None],
    observations: Any,
    rewards: Sequence[float | None] | None = None,
    *,
    contexts: Sequence[str | None] | None = None,
    action_masks: Any = None,
) -> Call[list[Reply]]:
    """A step of each of many episodes, in one request. One whose last reply is None starts."""
    body = {
        "observations": observations,
        "episode_ids": [last.episode_id if last else _new_id() for last in lasts],
        "steps": [last.step + 1 if last else 0 for last in lasts],
        "rewards": None if rewards is None else [r if last else None for last, r in zip(lasts, rewards, strict=True)],
        "versions": [last and last.version for last in lasts],
        "contexts": contexts,
        "action_masks": action_masks,
        "states": [last and last.state for last in lasts],
    }
    columns = yield "/v1/act/batch", body
    return list(map(Reply, *(columns[f"{name}s"] for name in Reply._fields)))


def decide(observation: Any, *, context: str | None = None, action_mask: Any = None) -> Call[Reply]:
    """A single decision, whose reward comes late or never."""
    return Reply(**(yield "/v1/act", {"observation": observation, "context": context, "action_mask": action_mask}))


def end(last: Reply, observation: Any = None, reward: float | None = None, *, terminated: bool) -> Call[None]:
    """End the episode. `terminated` is false if it only ran out of time."""
    name = quote(last.episode_id, safe="").replace(".", "%2E")
    body = {"observation": observation, "reward": reward, "step": last.step + 1, "terminated": bool(terminated)}
    yield f"/v1/episodes/{name}/end", body


def reward(episode_id: str, value: float, *, step: int | None = None, event_id: str | None = None) -> Call[bool]:
    """A late reward, for `step` or else the only step that lacks one. Returns false if it is known to be too late."""
    body = {"episode_id": episode_id, "step": step, "value": value, "event_id": event_id or _new_id()}
    return bool((yield "/v1/rewards", body)["status"] == "accepted")


def _new_id() -> str:
    """The client makes the id, not the server, so that a retry carries the same id."""
    return os.urandom(16).hex()
