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


def vector_mask_method(env: Any) -> Callable[[], Any] | None:
    """A function that gives every copy's mask, if they have `action_masks`."""
    if not hasattr(core := getattr(env, "unwrapped", env), "call"):
        return mask_method(core)
    # Asking a copy in another process for an attribute that it lacks would end that process.
    return (lambda: core.call(METHOD)) if all(core.call("has_wrapper_attr", METHOD)) else None


def find_mask(observation: Any, info: Mapping[str, Any], method: Callable[[], Any] | None) -> Any:
    """The action mask from `info`, the observation or `method`, or None if every action is allowed."""
    for source in (info, observation):
        if isinstance(source, Mapping) and (key := mask_key(source)):
            return joined(source[key])
    return method and joined(method())


def joined(mask: Any) -> Any:
    """Gymnasium gives a tuple with a mask for each branch."""
    nested = (
        isinstance(mask, tuple | list) and len(mask) and hasattr(mask[0], "__len__") and not isinstance(mask[0], str)
    )
    return [bool(entry) for part in mask for entry in joined(part)] if nested else mask
