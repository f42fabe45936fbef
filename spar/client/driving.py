"""Playing a Gymnasium environment, or a vector of them, with the server's actions."""

from collections.abc import Sequence
from typing import Any

from spar.client import calls
from spar.client.calls import Call, Reply
from spar.errors import BadInput
from spar.policy import masks
from spar.vectors import (
    autoreset_mode,
    batched,
    by_key,
    copies_in,
    on_device_of,
    on_host,
    own_info,
    row_of,
    single_space,
    typed,
)


def play(
    env: Any, episodes: int = 1, *, seed: int | None = None, unit: str | None = None, metrics: Sequence[str] = ()
) -> Call[list[float]]:
    """Play episodes to their ends. Returns their returns in the order in which they started.

    `metrics` names the keys of each step's `info` to report.
    """
    if hasattr(env, "env_method"):
        raise BadInput("play takes a Gymnasium environment or vector environment, and not a VecEnv.")
    if copies_in(env):
        return (yield from _play_vector(env, episodes, seed, unit, metrics))
    returns, method = [], masks.mask_method(env)

    def mask() -> Any:
        return masks.find_mask(observation, info, method) if not hasattr(env.action_space, "low") else None

    for number in range(episodes):
        observation, info = env.reset(seed=None if number else seed)
        reply = yield from calls.start(observation, context=_text(info.get("context")), action_mask=mask(), unit=unit)
        returns.append(0.0)
        while True:
            observation, reward, terminated, truncated, info = env.step(typed(reply.action, env.action_space))
            returns[-1] += float(reward)
            reported = _metrics_in(info, metrics)
            if terminated or truncated:
                yield from calls.end(reply, observation, float(reward), terminated=terminated, metrics=reported)
                break
            reply = yield from calls.step(reply, observation, float(reward), action_mask=mask(), metrics=reported)
    return returns


def _play_vector(
    env: Any, episodes: int, seed: int | None, unit: str | None, metrics: Sequence[str]
) -> Call[list[float]]:
    """An environment that has no episode left to play repeats its last action until the others are done."""
    mode, space, count = autoreset_mode(env), single_space(env, "action"), copies_in(env)
    example, together = env.reset(seed=seed)
    observations, together = on_host(example), by_key(together)
    infos = [_own_info(together, at) for at in range(count)]
    discrete = not hasattr(space, "low")
    method = masks.vector_mask_method(env) if discrete else None
    actions, rewards = [space.sample()] * count, [0.0] * count
    lasts: list[Reply | None] = [None] * count
    returns: list[float] = []
    playing: dict[int, int] = {}  # maps an environment's index to its episode's index in `returns`
    resetting: list[int] = []
    while playing or len(returns) < episodes:
        for at in range(count):
            if at not in playing and at not in resetting and len(returns) < episodes:
                playing[at] = len(returns)
                returns.append(0.0)
        if playing:
            rows, allowed = (
                {at: row_of(observations, at) for at in playing},
                method() if method else [None] * len(lasts),
            )
            found = {at: masks.find_mask(row, infos[at], None) if discrete else None for at, row in rows.items()}
            replies = yield from calls.step_many(
                [lasts[at] for at in playing],
                list(rows.values()),
                [rewards[at] for at in playing],
                contexts=[None if lasts[at] else _text(infos[at].get("context")) for at in playing],
                action_masks=[masks.joined(allowed[at]) if mask is None else mask for at, mask in found.items()],
                units=None if unit is None else [unit] * len(playing),
                metrics=[_metrics_in(infos[at], metrics) if lasts[at] else None for at in playing] if metrics else None,
            )
            for at, reply in zip(playing, replies, strict=True):
                lasts[at], actions[at] = reply, reply.action
        *results, together = env.step(on_device_of(example, batched(actions, space)))
        (observations, earned, terminated, truncated), together = map(on_host, results), by_key(together)
        rewards, done = earned.tolist(), terminated | truncated
        infos = [_own_info(together, at, metrics) for at in range(count)]
        for at in list(playing):
            returns[playing[at]] += rewards[at]
            if done[at] and (last := lasts[at]):
                finals = together.get("final_obs") if mode == "SameStep" else observations
                final = None if finals is None else row_of(on_host(finals), at)
                info = _own_info(together.get("final_info", together), at, metrics)
                reported = _metrics_in(info, metrics)
                yield from calls.end(last, final, rewards[at], terminated=terminated[at], metrics=reported)
                lasts[at] = None
                del playing[at]
        if mode == "NextStep":
            resetting = done.nonzero()[0].tolist()
        elif mode == "Disabled" and done.any():
            example, together = env.reset(options={"reset_mask": done})
            observations, together = on_host(example), by_key(together)
            infos = [_own_info(together, at) if done[at] else info for at, info in enumerate(infos)]
    return returns


def _own_info(infos: dict[str, Any], at: int, metrics: Sequence[str] = ()) -> dict[str, Any]:
    return own_info(infos, at, (masks.mask_key(infos), "context", *metrics))


def _metrics_in(info: dict[str, Any], names: Sequence[str]) -> calls.Metrics:
    return {name: float(info[name]) for name in names if name in info} or None


def _text(context: object) -> str | None:
    return None if context is None else str(context)
