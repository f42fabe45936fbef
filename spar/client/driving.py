"""Playing a Gymnasium environment, or a vector of them, with the server's actions."""

from typing import Any

from spar.client import calls
from spar.client.calls import Call, Reply


def play(env: Any, episodes: int = 1, *, seed: int | None = None) -> Call[list[float]]:
    """Play episodes to their ends. Returns their returns in the order in which they started."""
    if hasattr(env, "num_envs"):
        return (yield from _play_vector(env, episodes, seed))
    returns = []
    for number in range(episodes):
        observation, info = env.reset(seed=None if number else seed)
        reply = yield from calls.start(
            observation, context=_text(info.get("context")), action_mask=info.get("action_mask")
        )
        returns.append(0.0)
        while True:
            observation, reward, terminated, truncated, info = env.step(_typed(reply.action, env.action_space))
            returns[-1] += float(reward)
            if terminated or truncated:
                yield from calls.end(reply, observation, float(reward), terminated=terminated)
                break
            reply = yield from calls.step(reply, observation, float(reward), action_mask=info.get("action_mask"))
    return returns


def _play_vector(env: Any, episodes: int, seed: int | None) -> Call[list[float]]:
    """An environment that has no episode left to play repeats its last action until the others are done."""
    mode = getattr(env.metadata.get("autoreset_mode"), "value", "NextStep")
    observations, infos = env.reset(seed=seed)
    actions, rewards = env.action_space.sample(), [0.0] * env.num_envs
    lasts: list[Reply | None] = [None] * env.num_envs
    returns: list[float] = []
    playing: dict[int, int] = {}  # an environment's place in the vector, and its episode's in the returns
    resetting: list[int] = []
    while playing or len(returns) < episodes:
        for at in range(env.num_envs):
            if at not in playing and at not in resetting and len(returns) < episodes:
                playing[at] = len(returns)
                returns.append(0.0)
        if playing:
            replies = yield from calls.step_many(
                [lasts[at] for at in playing],
                [_row(observations, at) for at in playing],
                [rewards[at] for at in playing],
                contexts=[None if lasts[at] else _text(_told(infos, "context", at)) for at in playing],
                action_masks=[_told(infos, "action_mask", at) for at in playing],
            )
            for at, reply in zip(playing, replies, strict=True):
                lasts[at], actions[at] = reply, reply.action
        observations, earned, terminated, truncated, infos = env.step(actions)
        rewards, done = earned.tolist(), terminated | truncated
        for at in list(playing):
            returns[playing[at]] += rewards[at]
            if done[at] and (last := lasts[at]):
                final = infos["final_obs"][at] if mode == "SameStep" else _row(observations, at)
                yield from calls.end(last, final, rewards[at], terminated=terminated[at])
                lasts[at] = None
                del playing[at]
        if mode == "NextStep":
            resetting = done.nonzero()[0].tolist()
        elif mode == "Disabled" and done.any():
            observations, fresh = env.reset(options={"reset_mask": done})
            for key in fresh.keys() & infos.keys() & {"action_mask", "context"}:
                infos[key][done] = fresh[key][done]
            infos = fresh | infos
    return returns


def _typed(action: Any, space: Any) -> Any:
    import numpy as np  # Gymnasium has brought it

    return np.array(action, space.dtype) if space.shape else action


def _row(batch: Any, at: int) -> Any:
    return {name: part[at] for name, part in batch.items()} if isinstance(batch, dict) else batch[at]


def _told(infos: dict[str, Any], key: str, at: int) -> Any:
    return infos[key][at] if key in infos else None


def _text(context: object) -> str | None:
    return None if context is None else str(context)
