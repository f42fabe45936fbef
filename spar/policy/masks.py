"""Finding which discrete actions are allowed, wherever Gymnasium, Stable-Baselines3, RLlib or Tianshou put that."""

from collections.abc import Callable, Collection, Mapping
from typing import Any

METHOD = "action_masks"
_KEYS = ("action_mask", "action_masks")
_TIANSHOU_KEYS = {"obs", "mask", "agent_id"}


def mask_key(keys: Collection[str]) -> str | None:
    """The key that holds the mask, among those of an observation or an `info`."""
    for key in _KEYS:
        if key in keys:
            return key
    return "mask" if "mask" in keys and "obs" in keys and _TIANSHOU_KEYS.issuperset(keys) else None


def mask_method(env: Any) -> Callable[[], Any] | None:
    """The environment's `action_masks`, under any wrappers."""
    try:
        method = env.get_wrapper_attr(METHOD) if hasattr(env, "get_wrapper_attr") else getattr(env, METHOD)
    except AttributeError:
        return None
    return method if callable(method) else None


def find_mask(observation: Any, info: Mapping[str, Any], method: Callable[[], Any] | None) -> Any:
    """The action mask from `info`, the observation or `method`, or None if every action is allowed."""
    for source in (info, observation):
        if isinstance(source, Mapping) and (key := mask_key(source)):
            return source[key]
    return method and method()
