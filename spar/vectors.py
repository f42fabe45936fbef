"""Gymnasium's spaces and vector environments, as the client and the rollouts both meet them."""

import sys
from collections.abc import Mapping, Sequence
from typing import Any


def copies_in(env: Any) -> int:
    """How many copies a vector environment has, or zero for a plain one."""
    return int(getattr(env, "num_envs", 0) or getattr(getattr(env, "unwrapped", None), "num_envs", 0))


def single_space(env: Any, side: str) -> Any:
    """The `observation` or `action` space of one copy."""
    holders = (env, getattr(env, "unwrapped", env)) if copies_in(env) else ()
    name = f"single_{side}_space"
    return next((getattr(own, name) for own in holders if hasattr(own, name)), getattr(env, f"{side}_space", None))


def autoreset_mode(env: Any) -> str:
    mode = getattr(env, "metadata", {}).get("autoreset_mode", "NextStep")
    return str(getattr(mode, "value", mode))


def on_host(value: Any) -> Any:
    """With its torch or JAX arrays as NumPy's."""
    if isinstance(value, Mapping):
        return {name: on_host(part) for name, part in value.items()}
    if hasattr(value, "detach"):
        return value.detach().cpu().numpy()
    return value.__array__() if hasattr(value, "__array__") else value


def on_device_of(example: Any, actions: Any) -> Any:
    """As torch's arrays, if the simulator's are."""
    while isinstance(example, Mapping):
        example = next(iter(example.values()))
    if not hasattr(example, "detach"):
        return actions
    if isinstance(actions, dict):
        return {name: on_device_of(example, part) for name, part in actions.items()}
    if isinstance(actions, tuple):
        return tuple(on_device_of(example, part) for part in actions)
    return sys.modules["torch"].as_tensor(actions, device=example.device)


def row_of(batch: Any, at: int) -> Any:
    return {name: row_of(part, at) for name, part in batch.items()} if isinstance(batch, Mapping) else batch[at]


def by_key(infos: Any) -> dict[str, Any]:
    """A vector's `info` as a list for each key, if it came as a dictionary for each copy."""
    if isinstance(infos, Mapping):
        return dict(infos)
    keys = {key for own in infos for key in own}
    columns = {key: [own.get(key) for own in infos] for key in keys}
    columns |= {f"_{key}": [key in own for own in infos] for key in keys}
    return columns | (
        {"final_info": by_key([own.get("final_info") or {} for own in infos])} if "final_info" in keys else {}
    )


def own_info(infos: Mapping[str, Any], at: int, keys: Sequence[str | None]) -> dict[str, Any]:
    """One copy's values of these keys. A vector has zeros for copies that gave none, and says which in `_key`."""
    given = (key for key in keys if key and key in infos and (f"_{key}" not in infos or infos[f"_{key}"][at]))
    return {key: on_host(infos[key][at]) for key in given}


def typed(action: Any, space: Any) -> Any:
    """An action as spar serves it, in the types of its space."""
    import numpy as np  # Gymnasium has brought it

    if isinstance(space, Mapping):
        return {name: typed(action[name], part) for name, part in space.items()}
    if isinstance(space, Sequence):
        return tuple(map(typed, action, space))
    return np.array(action, space.dtype) if space.shape else action


def batched(actions: Sequence[Any], space: Any) -> Any:
    """The served actions of all copies, as a vector environment takes them."""
    import numpy as np

    if isinstance(space, Mapping):
        return {name: batched([own[name] for own in actions], part) for name, part in space.items()}
    if isinstance(space, Sequence):
        return tuple(batched([own[at] for own in actions], part) for at, part in enumerate(space))
    return np.array(actions, space.dtype)
