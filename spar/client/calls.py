"""What a client can ask, free of sockets: each call yields its requests, and is sent their replies."""

import os
from collections.abc import Generator, Mapping, Sequence
from typing import Any, NamedTuple, TypeVar
from urllib.parse import quote

T = TypeVar("T")
Call = Generator[tuple[str, dict[str, Any]], Any, T]
Metrics = Mapping[str, float] | None


class Reply(NamedTuple):
    action: Any
    version: int
    episode_id: str
    step: int
    log_prob: float | None
    state: list[float] | None = None


def start(
    observation: Any,
    *,
    episode_id: str | None = None,
    context: str | None = None,
    action_mask: Any = None,
    unit: str | None = None,
    metrics: Metrics = None,
) -> Call[Reply]:
    """The first action of an episode."""
    body = {"observation": observation, "episode_id": episode_id or _new_id(), "step": 0, "context": context}
    return Reply(**(yield "/v1/act", body | {"action_mask": action_mask} | _given(unit=unit, metrics=metrics)))


def step(
    last: Reply, observation: Any, reward: float | None = None, *, action_mask: Any = None, metrics: Metrics = None
) -> Call[Reply]:
    """The next action, given what the last one led to. Leave the reward out if it will come late."""
    pin = {"episode_id": last.episode_id, "step": last.step + 1, "version": last.version, "state": last.state}
    body = {"observation": observation, "reward": reward, "action_mask": action_mask}
    return Reply(**(yield "/v1/act", pin | body | _given(metrics=metrics)))


def step_many(
    lasts: Sequence[Reply | None],
    observations: Any,
    rewards: Sequence[float | None] | None = None,
    *,
    contexts: Sequence[str | None] | None = None,
    action_masks: Any = None,
    units: Sequence[str | None] | None = None,
    metrics: Sequence[Metrics] | None = None,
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
    columns = yield "/v1/act/batch", body | _given(units=units, metrics=metrics)
    return list(map(Reply, *(columns[f"{name}s"] for name in Reply._fields)))


def decide(
    observation: Any,
    *,
    context: str | None = None,
    action_mask: Any = None,
    unit: str | None = None,
    metrics: Metrics = None,
) -> Call[Reply]:
    """A single decision, whose reward comes late or never."""
    body = {"observation": observation, "context": context, "action_mask": action_mask}
    return Reply(**(yield "/v1/act", body | _given(unit=unit, metrics=metrics)))


def end(
    last: Reply, observation: Any = None, reward: float | None = None, *, terminated: bool, metrics: Metrics = None
) -> Call[None]:
    """End the episode. `terminated` is false if it only ran out of time."""
    name = quote(last.episode_id, safe="").replace(".", "%2E")
    body = {"observation": observation, "reward": reward, "step": last.step + 1, "terminated": bool(terminated)}
    yield f"/v1/episodes/{name}/end", body | _given(metrics=metrics)


def reward(
    episode_id: str,
    value: float,
    *,
    step: int | None = None,
    event_id: str | None = None,
    metrics: Metrics = None,
    position: int | None = None,
) -> Call[bool]:
    """A late reward, for `step` or else the only step that lacks one. Returns false if it is known to be too late."""
    body = {"episode_id": episode_id, "step": step, "value": value, "event_id": event_id or _new_id()}
    return bool((yield "/v1/rewards", body | _given(metrics=metrics, position=position))["status"] == "accepted")


def reward_many(
    episode_ids: Sequence[str],
    values: Sequence[float],
    *,
    steps: Sequence[int | None] | None = None,
    event_ids: Sequence[str | None] | None = None,
    metrics: Sequence[Metrics] | None = None,
    positions: Sequence[int | None] | None = None,
) -> Call[list[bool]]:
    """Late rewards in one request, which takes all or none. Returns false for each that is known to be too late."""
    if not len(episode_ids) and not len(values):
        return []
    batch, sent = _new_id()[:16], [None] * len(episode_ids) if event_ids is None else event_ids
    body = {"episode_ids": episode_ids, "values": values, "steps": steps, "metrics": metrics} | _given(
        positions=positions
    )
    reply = yield "/v1/rewards/batch", body | {"event_ids": [own or f"{batch}-{at}" for at, own in enumerate(sent)]}
    in_time = [True] * len(episode_ids)
    for row in reply["too_late"]:
        in_time[row] = False
    return in_time


def _given(**fields: Any) -> dict[str, Any]:
    """Leaves out what is None."""
    return {name: value for name, value in fields.items() if value is not None}


def _new_id() -> str:
    """The client makes the id, not the server, so that a retry carries the same id."""
    return os.urandom(16).hex()
